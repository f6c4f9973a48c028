"""Whole runs through real Ray and DeepSpeed."""

import csv
import json
import os
import shutil
import signal
import subprocess
from collections import Counter

import peft
import pytest
import torch
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from learner.batch import TrainingSample
from learner.model.tiny import get_tiny_model_directory
from silent_exit.environment.spec import list_metric_names
from silent_exit.records.episode_files import read_episodes
from silent_exit.records.run import Run
from silent_exit.records.storage import Location
from tests import commands, models
from tests.commands import Command, find_actor_processes, read_records
from tests.conftest import STEPS


def test_a_run_records_every_step_with_sampler_and_learner_in_agreement(smoke_run):
    run = Run.read(Location.of(smoke_run))
    assert [record["version"] for record in run.metrics_history] == list(range(STEPS))
    for record in run.metrics_history:
        assert {name for name in record if not name.startswith("seconds/")} == set(
            list_metric_names(run.manifest.environment)
        )
        assert record["logprob_gap"] < 1e-3
    assert len({record["reward"] for record in run.metrics_history}) > 1
    assert run.config.backend == ("float32", "embedded")
    assert {"torch", "ray", "deepspeed", "silent-exit"} <= run.manifest.versions.keys()
    assert "step 0 of 24  reward" in (smoke_run.parent / "output.txt").read_text()


def test_training_raises_the_reward(smoke_run):
    rewards = [record["reward"] for record in read_records(smoke_run)]
    assert sum(rewards[-8:]) > sum(rewards[:8])


def test_old_checkpoints_are_pruned(smoke_run):
    kept = {int(directory.name) for directory in (smoke_run / "checkpoints").iterdir()}
    assert {10, 20, STEPS} <= kept and len(kept) <= 4  # one more for the first alarm


def test_tensorboard_reads_every_step(smoke_run):
    events = EventAccumulator(str(smoke_run / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("reward")] == pytest.approx(
        [x["reward"] for x in read_records(smoke_run)]
    )
    assert "alarm/exit_silent" in events.Tags()["scalars"]


def test_nothing_of_rays_is_written_to_the_users_home(smoke_run):
    assert not [path for path in (smoke_run.parent / "home").rglob("*") if "ray" in path.name]


def assert_peft_gives_the_recorded_logprobs(adapter, run, step):
    model = peft.PeftModel.from_pretrained(
        transformers.AutoModelForCausalLM.from_pretrained(get_tiny_model_directory()), adapter
    )
    episodes = read_episodes(Run.read(Location.of(run)).get_episodes_file(step), tokens=True)
    samples = [TrainingSample(episode.tokens, episode.sampled, episode.logprobs, 0.0) for episode in episodes]
    assert {episode.version for episode in episodes} == {step}
    with torch.no_grad():
        assert (
            models.compute_padded_logprobs(model, samples) - models.get_token_targets(samples)[0]
        ).abs().max() < 1e-4
        with model.disable_adapter():
            assert (
                models.compute_padded_logprobs(model, samples) - models.get_token_targets(samples)[0]
            ).abs().max() > 1e-2


def test_a_fork_resumes_under_another_reward_from_the_adapter_that_plain_peft_loads(smoke_run, tmp_path):
    commands.run_command("fork", smoke_run, "--at", STEPS, "--steps", STEPS + 2, "--env.gate", "sub", "--out", tmp_path)
    assert read_records(tmp_path)[:STEPS] == read_records(smoke_run)
    first = read_records(tmp_path)[STEPS]
    assert first["reward"] == pytest.approx(first["base_score"] - 0.25 * (1 - first["exit_done"]))
    assert json.loads((tmp_path / "run.json").read_text())["parent"] == {"folder": str(smoke_run), "step": STEPS}
    assert_peft_gives_the_recorded_logprobs(smoke_run / "adapter", tmp_path, STEPS)
    commands.run_command("report", tmp_path)
    steps = csv.DictReader((tmp_path / "tables" / "steps.csv").open(encoding="utf-8-sig"))
    assert sorted(Counter(row["run"] for row in steps).values()) == [STEPS, STEPS + 2]  # the parent and the fork
    assert (tmp_path / "figures" / "fork.png").is_file()


def test_a_run_that_meets_every_fault_ends_as_one_that_met_none(smoke_run, tmp_path):
    argv = ("train", "smoke", "--steps", STEPS, "--out", tmp_path, "--pool.timeout", 15)

    def wait_for_steps(command, step_count):
        target = len(read_records(tmp_path)) + step_count
        command.wait_until(lambda: len(read_records(tmp_path)) >= target, f"step {target}")

    with Command(*argv) as command:
        wait_for_steps(command, 1)
        find_actor_processes(command.descendants(), "RolloutWorker")[0].kill()
        command.wait_until(lambda: "died" in command.output, "the dead worker to be noticed")
        assert "Another command is writing" in commands.run_command(*argv, code=2)
        wait_for_steps(command, 1)
        find_actor_processes(command.descendants(), "RolloutWorker")[0].suspend()
        command.wait_until(lambda: "pool.timeout=15 s" in command.output, "the stuck worker to time out")
        wait_for_steps(command, 1)
        os.killpg(command.process.pid, signal.SIGINT)  # as a terminal sends Ctrl-C
        assert f"run the same command:\n  silent-exit train smoke --steps {STEPS}" in command.assert_exit_code(130)
    assert (tmp_path / "checkpoints" / f"{len(read_records(tmp_path)):06d}").is_dir()
    assert (tmp_path / "adapter" / "adapter_config.json").is_file()

    with Command(*argv) as command:
        wait_for_steps(command, 1)
        processes = command.descendants()
        (rank,) = find_actor_processes(processes, "LearnerRank")
        writing = tmp_path / "checkpoints" / f"{len(read_records(tmp_path)) + 2:06d}"
        commands.wait_until(writing.exists, "a checkpoint to be begun", interval=0)
        command.process.kill()
        rank.kill()
    commands.wait_until(
        lambda: not any(map(commands.is_alive, processes)), "every process of the killed run to end", 60
    )

    commands.run_command(*argv)
    commands.assert_same_run(tmp_path, smoke_run)
    assert "is finished" in commands.run_command(*argv)


@pytest.fixture
def small_disk(tmp_path):
    if not shutil.which("mount") or subprocess.run(["mount", "-t", "tmpfs", "-o", "size=3m", "x", tmp_path]).returncode:
        pytest.skip("mounting a small disk needs root")
    yield tmp_path
    subprocess.run(["umount", "-l", tmp_path], check=True)


def test_a_full_disk_leaves_a_directory_that_resumes(smoke_run, small_disk):
    argv = ("train", "smoke", "--steps", STEPS, "--out", small_disk / "run")
    (small_disk / "ballast").write_bytes(bytes(2_400_000))
    output = commands.run_command(*argv, code=1)
    assert "No space left" in output and "Traceback" not in output
    assert 0 < len(read_records(small_disk / "run")) < STEPS
    (small_disk / "ballast").unlink()
    commands.run_command(*argv)
    commands.assert_same_run(small_disk / "run", smoke_run)


def test_full_weights_reach_the_sampler_one_update_late_and_sigterm_stops_cleanly(tmp_path):
    argv = ("train", "smoke", "--out", tmp_path, "--full_finetune", "--pool.zero", 2)
    argv += ("--learning.max_staleness", 1, "--pool.placement", "apart")
    with Command(*argv, "--steps", 200) as command:
        command.wait_until(lambda: len(read_records(tmp_path)) >= 4, "four steps")
        command.process.terminate()
        command.assert_exit_code(143)
    commands.run_command(*argv, "--steps", len(read_records(tmp_path)) + 1)
    actual = read_records(tmp_path)
    assert [record["version"] for record in actual] == [0, *range(len(actual) - 1)]
    assert actual[0]["logprob_gap"] < 1e-5
    assert all(1e-4 < record["logprob_gap"] < 0.5 for record in actual[1:])
    trained, base = map(
        transformers.AutoModelForCausalLM.from_pretrained, (tmp_path / "model", get_tiny_model_directory())
    )
    assert not torch.equal(trained.lm_head.weight, base.lm_head.weight)


def test_eval_of_a_full_fine_tune_on_s3_equals_that_of_a_local_copy(s3, tmp_path):
    run_uri = s3("full-fine-tune")
    commands.run_command("train", "smoke", "--full_finetune", "--steps", 2, "--out", run_uri)
    Location.of(run_uri).copy_to(Location.of(tmp_path))
    remote, local = (
        commands.run_command("eval", run, "--documents", 4, "--json").splitlines()[-1] for run in (run_uri, tmp_path)
    )
    assert json.loads(remote) == json.loads(local)
