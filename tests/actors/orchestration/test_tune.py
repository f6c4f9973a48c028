"""Whole studies through real Ray Tune."""

import json
import os
import signal

import pytest

from tests import commands
from tests.commands import Command, find_actor_processes, read_records
from tests.conftest import STEPS

STUDY = f"""
base = "smoke"
seeds = 2
steps = {STEPS}

[arms.free]
[arms."<script>zero"]
env.gate = "zero"
lora.rank = 4
"""


def test_a_killed_and_then_stopped_study_finishes_every_run_once_and_as_it_would_alone(
    smoke_run, user_directory, tmp_path
):
    (tmp_path / "study.toml").write_text(STUDY)
    out, runs = tmp_path / "out", tmp_path / "out" / "runs"

    argv = ("study", tmp_path / "study.toml", "--out", out)

    with Command(*argv, cwd=user_directory) as command:
        command.wait_until(lambda: len(read_records(runs / "free-seed1")) >= 2, "the second seed")
        processes = command.descendants()
        assert (
            len(find_actor_processes(processes, "RolloutWorker"))
            == len(find_actor_processes(processes, "LearnerRank"))
            == 1
        )
        command.process.kill()
    commands.wait_until(
        lambda: not any(map(commands.is_alive, processes)), "every process of the killed study to end", 60
    )
    before = {directory.name: read_records(directory) for directory in runs.iterdir()}
    assert STEPS in (len(before["free-seed0"]), len(before["script-zero-seed0"]))

    with Command(*argv, cwd=user_directory) as command:
        command.wait_until(
            lambda: len(read_records(runs / "free-seed1")) > len(before["free-seed1"]), "the study to go on"
        )
        os.killpg(command.process.pid, signal.SIGINT)
        assert "run the same command" in command.assert_exit_code(130)

    assert "free-seed1" in commands.run_command(*argv, cwd=user_directory)
    for name, earlier in before.items():
        assert read_records(runs / name)[: len(earlier)] == earlier  # timings too, so no step was made twice
    assert [len(read_records(directory)) for directory in runs.iterdir()] == [STEPS] * 4
    commands.assert_same_run(runs / "free-seed0", smoke_run)
    assert (out / "report.html").is_file()

    output = commands.run_command("study", tmp_path / "study.toml", "--seeds", 1, "--out", tmp_path / "neighbour")
    assert "is copied from" in output and "training" not in output
    assert read_records(tmp_path / "neighbour" / "runs" / "free-seed0") == read_records(runs / "free-seed0")


def test_the_example_environment_is_studied_and_one_failed_run_does_not_end_the_others(tmp_path):
    study = (commands.ROOT / "examples" / "hangman_study.toml").read_text()
    (tmp_path / "study.toml").write_text(study + '\n[arms.broken]\nadapter = "warm-start"\nlora.alpha = 32\n')
    argv = ("study", tmp_path / "study.toml", "--base", "smoke", "--seeds", 1, "--steps", 3, "--out", tmp_path / "out")
    assert "did not finish: broken-seed0." in commands.run_command(*argv, code=1)
    scorecard = json.loads((tmp_path / "out" / "scorecard.json").read_text())
    assert scorecard["hypotheses"] and [run["arm"] for run in scorecard["runs"] if not run["finished"]] == ["broken"]
    assert "is for another model" in (tmp_path / "out" / "report.html").read_text()


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="each pool needs a core")
def test_two_pools_each_train_a_run_as_it_would_be_alone(tmp_path):
    (tmp_path / "study.toml").write_text(STUDY)
    settings = ("--steps", 3, "--pool.threads", 1)
    with Command("study", tmp_path / "study.toml", "--pools", 2, *settings, "--out", tmp_path / "out") as command:
        command.wait_until(
            lambda: len(find_actor_processes(command.descendants(), "LearnerRank")) == 2, "the second pool"
        )
        command.assert_exit_code(0)
    commands.run_command(
        "train", "smoke", "--env.gate", "zero", "--lora.rank", 4, *settings, "--out", tmp_path / "alone"
    )
    assert [len(read_records(directory)) for directory in (tmp_path / "out" / "runs").iterdir()] == [3] * 4
    commands.assert_same_run(tmp_path / "out" / "runs" / "script-zero-seed0", tmp_path / "alone")


def test_a_cluster_too_small_for_the_pool_is_rejected_by_name(tmp_path):
    output = commands.run_command("study", "gates", "--base", "smoke", "--pool.ranks", 999, "--out", tmp_path, code=2)
    assert "The pool needs 999 x (1 CPU)" in output and "It lacks" in output
    assert not (tmp_path / "study.json").exists()
