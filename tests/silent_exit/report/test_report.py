import csv
import html
import json
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest

from silent_exit.cli.main import main
from silent_exit.records.run import Parent
from silent_exit.records.storage import Location
from silent_exit.records.study import read_study
from silent_exit.report import canvas, transcripts, write_report
from silent_exit.report.data import read_report_data
from silent_exit.report.exits_figure import get_exit_layers
from silent_exit.report.tables import ReportTable
from silent_exit.tasks.typo.original import build_comparison_table
from tests.commands import ROOT
from tests.recorded import choose_guesses, choose_script, open_study, write_run
from tests.simulated import load_test_study, write_study

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")
EXAMPLE = ROOT / "examples" / "hangman_study.toml"


def read_page(directory):
    return html.unescape((directory / "report.html").read_bytes().decode())


def read_table(directory, name):
    return list(csv.DictReader((directory / "tables" / f"{name}.csv").read_bytes().decode().splitlines(keepends=True)))


def read_figure_text(directory, figure):
    svg = ElementTree.fromstring((directory / "figures" / f"{figure}.svg").read_bytes())
    return [node.text for node in svg.findall(".//{*}text")]


def get_silent_after_step_8(config, seed, rng):
    return (
        [""]
        if seed // config.groups >= 8 and config.env.settings["gate"] == "free"
        else choose_script(config, seed, rng)
    )


def test_a_study_gets_its_scorecard_figures_and_tables(injection_study):
    directory = injection_study["directory"]
    assert json.loads((directory / "scorecard.json").read_bytes()) == injection_study["card"].model_dump(mode="json")
    for name in ("reward_and_exits", "held_out", "wage", "dead_groups"):
        assert (directory / "figures" / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        assert "_plain" in read_figure_text(directory, name)
    records = [record for entry in read_study(directory).runs if entry.run for record in entry.run.metrics_history]
    rewards = [float(row["reward"]) for row in read_table(directory, "steps")]
    assert sorted(rewards) == pytest.approx(sorted(record["reward"] for record in records), rel=1e-5)


def test_an_unfinished_study_says_so_and_names_its_failed_run(injection_study):
    text = read_page(injection_study["directory"])
    assert "Runs finished: 4 of 6" in text and f"The run {injection_study['failed'].name} failed" in text


def test_no_cell_is_a_formula_and_numbers_stay_numbers(injection_study):
    assert ReportTable("t", ["=a"], [[" +1"], ["\tb"], [-0.5], ["c"]]).to_csv().split(b"\r\n")[:-1] == [
        *(b"'=a", b"' +1", b"'\tb", b"-0.5", b"c")
    ]
    assert read_table(injection_study["directory"], "verdicts")[0]["id"] == "'@H"
    assert f"'{injection_study['arms'][1]}" in {row["arm"] for row in read_table(injection_study["directory"], "runs")}


def test_the_command_reports_one_seed_of_two_steps_with_no_episodes(tmp_path, capsys):
    directory = write_study(tmp_path, "window", seeds=1, steps=2, base="cpu")
    assert main(["report", str(tmp_path)]) == 0
    assert "W1: Inconclusive" in capsys.readouterr().out
    assert "no readable episodes" in read_page(directory) and "a warm-started proxy for the 1B model" in read_page(
        directory
    )


def test_a_study_that_has_not_begun_has_a_report(tmp_path):
    directory = Location.of(tmp_path)
    open_study(directory, load_test_study("pricing"))
    assert [item.id for item in write_report(directory).hypotheses] == ["P1", "P2", "P3"]
    assert "nothing to draw" in read_page(directory) and "proxy" not in read_page(directory)


def test_a_user_s_environment_is_reported_by_its_own_exits(tmp_path):
    directory, study = Location.of(tmp_path), load_test_study(EXAMPLE, seeds=1, base="smoke")
    open_study(directory, study)
    first = study.list_runs()[0]
    write_run(directory / "runs" / first.name, first.config.model_dump(), choose_guesses)
    write_report(directory)
    assert {"solved", "hanged", "passed", "no steps yet"} <= set(read_figure_text(directory, "reward_and_exits"))
    assert "Guess my word" in read_page(directory) and "Beside the original" not in read_page(directory)


def test_a_run_s_report_gives_the_alarm_and_draws_a_fork_with_its_parent(tmp_path):
    parent = write_run(tmp_path / "old", {"steps": 14, "group_size": 8}, get_silent_after_step_8)
    fork = write_fork(parent, tmp_path / "new", str(parent.directory))
    assert write_report(fork.directory) is None
    assert {"parent", "fork"} <= set(read_figure_text(fork.directory, "fork"))
    alarms = read_table(fork.directory, "alarms")
    assert {row["arm"] for row in alarms} == {"parent"} and 8 <= int(alarms[0]["alarm_step"]) <= 12
    assert alarms[0]["sentence"] in read_page(fork.directory)
    assert "Forked at step 7 from old, with env.gate sub in place of free." in read_page(fork.directory)


def write_fork(parent, directory, recorded):
    step = len(parent.metrics_history) // 2
    settings = parent.config.model_dump() | {"env": {"gate": "sub"}}
    fork = write_run(directory, settings, parent=Parent(folder=recorded, step=step))
    records = parent.metrics_history[:step] + fork.metrics_history[step:]
    (fork.directory / "metrics.jsonl").write_bytes("".join(json.dumps(record) + "\n" for record in records).encode())
    return fork


@pytest.mark.parametrize("recorded", ["/moved/away/old", "s3://bucket/old?endpoint_override=127.0.0.1:9"])
def test_a_parent_that_moved_is_found_beside_its_fork_unless_it_is_another_run(tmp_path, recorded):
    fork = write_fork(write_run(tmp_path / "old"), tmp_path / "new", recorded)
    assert [arm.name for arm in read_report_data(fork.directory).arms] == ["parent", "fork"]
    shutil.rmtree(tmp_path / "old")
    assert "cannot be read" in read_report_data(fork.directory).notices[0]
    write_run(tmp_path / "old", {"seed": 5})
    assert [arm.name for arm in read_report_data(fork.directory).arms] == ["fork"]


def test_one_step_in_which_every_episode_failed_and_a_corrupt_episode_file_still_give_a_report(tmp_path):
    run = write_run(tmp_path, {"steps": 1})
    failed = dict.fromkeys(run.metrics_history[0]) | {"step": 0, "episodes": 16, "errors": 16}
    (run.directory / "metrics.jsonl").write_bytes(json.dumps(failed).encode())
    run.get_episodes_file(0).write_bytes(b"cut")
    write_report(run.directory)
    assert "000000.parquet is corrupt" in read_page(run.directory)
    assert "Episodes failed: 16 of 16 training episodes (100%)" in read_page(run.directory)
    assert [(row["purpose"], row["error_rate"]) for row in read_table(run.directory, "errors")] == [("train", "1")]


def test_an_invalid_directory_or_a_corrupt_record_is_named(tmp_path, capsys):
    assert main(["report", str(tmp_path)]) == 2
    (write_run(tmp_path).directory / "metrics.jsonl").write_bytes(b"oops\n")
    assert main(["report", str(tmp_path)]) == 2
    errors = capsys.readouterr().err
    assert "neither run.json nor study.json" in errors and "metrics.jsonl is corrupt" in errors


def test_the_stacked_modes_add_up_to_every_episode(tmp_path):
    data = read_report_data(write_run(tmp_path).directory)
    assert "silent_partial" in get_exit_layers(data) and "exit_silent" not in get_exit_layers(data)
    assert sum(data.runs[0].get_series(mode) for mode in get_exit_layers(data)) == pytest.approx(1)


def test_only_runs_with_the_originals_reward_are_compared_with_it(tmp_path):
    run = write_run(tmp_path / "usual")
    values = {row[0]: row[2] for row in build_comparison_table(read_report_data(run.directory)).rows}
    assert values["Wage at step 0 of training"] == f"{run.metrics_history[0]['wage']:.2f}"
    assert (
        values["Projected wage at damage_penalty 0.05, 0.1, 0.2, 0.4"].split(", ")[1]
        == f"{run.metrics_history[0]['wage']:.2f}"
    )
    assert not build_comparison_table(
        read_report_data(write_run(tmp_path / "gated", {"env.gate": "zero"}).directory)
    ).rows


def test_long_transcripts_keep_their_ends_and_their_budget(tmp_path):
    run = write_run(tmp_path, choose_messages=lambda *_: ["start " + "x" * transcripts.MAX_CHARACTERS + " end"])
    sample = transcripts.sample_transcripts(read_report_data(run.directory)).transcripts
    assert sum(len(text) for item in sample for text in item.messages) < 1.01 * transcripts.MAX_CHARACTERS
    prompt, response = sample[0].messages
    assert (
        "left out" not in prompt
        and response.startswith("start")
        and response.endswith("end")
        and "left out" in response
    )


def test_a_long_curve_is_averaged_and_a_sparse_one_keeps_its_points():
    curves = np.array([np.arange(30_000.0), np.where(np.arange(30_000) % 10_000, np.nan, 1)])
    steps, rows = canvas.bin_curves(curves)
    assert len(steps) == canvas.MAX_POINTS and rows[0] == pytest.approx(steps) and np.nansum(rows[1]) == 3
