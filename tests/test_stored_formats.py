"""A run, a study and an eval that release 0.4.0 stored, in stored/format-1, open in every command."""

import json
import shutil

import polars as pl
import pytest

from tests import commands
from tests.commands import read_records


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(commands.ROOT / "tests" / "stored" / "format-1", tmp_path / "stored")


def read_prompts(run_directory):
    return pl.read_parquet(run_directory / "episodes")["messages"].list.first()


def test_a_run_resumes_with_its_prompt_and_gives_the_records_of_an_uninterrupted_run(stored, tmp_path):
    # A settings file that names no prompt, like the `gpu` preset.
    preset = (commands.ROOT / "configs" / "runs" / "smoke.toml").read_text()
    (stored / "run.toml").write_text(preset.replace('instructions = "brief"', ""))
    original_records = read_records(stored / "run")
    commands.run_command("train", stored / "run.toml", "--lora.rank", 1, "--steps", 4, "--out", stored / "run")
    commands.run_command("train", "smoke", "--lora.rank", 1, "--steps", 4, "--out", tmp_path / "new")
    assert read_records(stored / "run")[:2] == original_records
    assert read_prompts(stored / "run").str.starts_with("This document has 4 typos.").all()
    for key in ("reward", "grad_norm"):
        expected = [record[key] for record in read_records(tmp_path / "new")]
        assert [record[key] for record in read_records(stored / "run")] == pytest.approx(expected, rel=1e-3)


def test_a_run_forks_and_reports(stored):
    commands.run_command("fork", stored / "run", "--env.gate", "sub", "--steps", 3, "--out", stored / "fork")
    assert read_records(stored / "fork")[:2] == read_records(stored / "run") and len(read_records(stored / "fork")) == 3
    assert read_prompts(stored / "fork").str.starts_with("This document has 4 typos.").all()
    commands.run_command("report", stored / "fork")
    assert (stored / "fork" / "figures" / "fork.png").is_file()


def test_a_study_reports_and_resumes(stored):
    assert "H1: Inconclusive" in commands.run_command("report", stored / "study")
    original_records = read_records(stored / "study" / "runs" / "sub-seed0")
    commands.run_command("study", stored / "study.toml", "--steps", 3, "--out", stored / "study")
    assert read_records(stored / "study" / "runs" / "sub-seed0")[:2] == original_records
    scorecard = json.loads((stored / "study" / "scorecard.json").read_text())
    assert [run["steps"] for run in scorecard["runs"]] == [3, 3]
    assert [notice["kind"] for notice in scorecard["notices"]] == ["extended"]


@pytest.mark.parametrize("name", ["run", "eval", "study/runs/free-seed0"])
def test_episodes_are_rescored(stored, name):
    result = json.loads(commands.run_command("prices", stored / name, "--env.gate", "sub", "--json"))
    recorded, done_fraction = result["recorded"]["reward"], result["recorded"]["exits"]["exit_done"]["share"]
    assert result["changes"] == {"env.gate": ["free", "sub"]}
    assert result["rescored"]["reward"] == pytest.approx(recorded - 0.25 * (1 - done_fraction))


def test_a_rejected_study_command_changes_no_file(stored):
    def read_files():
        return {file: file.read_bytes() for file in stored.rglob("*") if file.is_file() and file.name != ".lock"}

    shutil.rmtree(stored / "study" / "runs" / "sub-seed0" / "checkpoints")
    original_files = read_files()
    command = ("study", stored / "study.toml", "--out", stored / "study")
    assert "no checkpoint" in commands.run_command(*command, "--steps", 3, code=2)
    assert "It lacks" in commands.run_command(*command, "--seeds", 2, "--pool.workers", 999, code=2)
    assert read_files() == original_files
    assert "H1: " in commands.run_command(*command)
