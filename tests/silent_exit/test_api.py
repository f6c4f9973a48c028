"""The Python API, called as a user's script calls it."""

import subprocess
import sys

import polars as pl
import pytest

import silent_exit
from tests import commands
from tests.conftest import STEPS

# It has no `__main__` guard, and imports its own `learner` module before ours.
SCRIPT = """
import os, pathlib, signal
import learner
import silent_exit

environment, handler = dict(os.environ), signal.getsignal(signal.SIGTERM)

class StopAfterOneStep(silent_exit.RunCallback):
    def should_stop(self):
        return True

overrides = {"env.name": "learner:Task", "steps": 3}
run = silent_exit.train_run("smoke", output_directory="run", overrides=overrides, callback=StopAfterOneStep())
assert (run.step_count, run.finished) == (1, False)
study = silent_exit.run_study(pathlib.Path("study.toml"), output_directory=pathlib.Path("study"), overrides=overrides)
assert dict(os.environ) == environment and signal.getsignal(signal.SIGTERM) == handler
assert study.verdicts["verdict"].to_list() == ["inconclusive"] and study.metrics.height == 6
assert learner.Task.__module__ == "learner"
"""
ENVIRONMENT = """
from actors import count_characters

class Task:
    def __init__(self, scale: float = 1.0):
        self.scale = scale

    def reset(self, *, seed=None, options=None):
        return "Go.", {}

    def step(self, text):
        return "", self.scale * count_characters(text), True, False, {"stop_reason": "done", "metrics": {}}
"""
STUDY = """
base = "smoke"
seeds = 1
arms = { small = {}, large = { env.scale = 2 } }
hypotheses = [{ test = "differs", metric = "reward", arms = "large", against = "small" }]
"""


@pytest.fixture
def project(tmp_path):
    files = {
        "script.py": SCRIPT,
        "learner.py": ENVIRONMENT,
        "actors.py": "count_characters = len\n",
        "study.toml": STUDY,
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    return tmp_path


def run_script(script, cwd):
    result = subprocess.run(
        [sys.executable, script], cwd=cwd, capture_output=True, text=True, timeout=2 * commands.TIMEOUT_SECONDS
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_calls_repeat_in_one_process_on_an_environment_in_the_users_learner_module(project):
    run_script("script.py", project)
    commands.run_command("train", "smoke", "--env.name", "learner:Task", "--steps", 3, "--out", "run", cwd=project)
    commands.assert_same_run(project / "run", project / "study" / "runs" / "small-seed0")
    (project / "actors.py").write_text("count_characters = hash\n")
    output = commands.run_command("fork", "run", "--out", "fork", cwd=project, code=2)
    assert "actors.py changed" in output


def test_an_environment_in_the_users_learner_package_loads_unless_a_submodule_has_one_of_our_names(project):
    (project / "learner").mkdir()
    (project / "learner.py").rename(project / "learner" / "envs.py")
    (project / "learner" / "__init__.py").write_text("from .envs import Task\n")
    argv = ("eval", "smoke", "--documents", 2, "--json", "--env.name")
    assert '"errors": 0' in commands.run_command(*argv, "learner.envs:Task", cwd=project)
    (project / "learner" / "loss.py").touch()
    assert "learner.loss has the name of one" in commands.run_command(*argv, "learner:Task", cwd=project, code=2)


def test_the_notebook_example_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path.parent))
    monkeypatch.setenv("RAY_TMPDIR", "/tmp")  # Ray's socket paths must be short
    output = run_script(commands.ROOT / "examples" / "notebook.py", tmp_path)
    fork = silent_exit.load_run(output.split()[-1].removesuffix("/report.html"))
    assert fork.step_count == 8 and fork.config.env.settings["gate"] == "sub"


def test_a_loaded_runs_episodes_average_to_its_metrics(smoke_run):
    run = silent_exit.load_run(smoke_run)
    episodes = run.episodes.filter(pl.col("purpose") == "train")
    means = episodes.group_by("step").agg(pl.col("reward").mean(), pl.col("metrics").struct["idle"].mean()).sort("step")
    assert run.metrics.height == STEPS
    for name in ("reward", "idle"):
        assert means[name].to_list() == pytest.approx(run.metrics[name].to_list())


def test_a_loaded_study_has_the_published_verdicts_and_no_episodes():
    study = silent_exit.load_study(commands.ROOT / "results" / "window")
    assert study.verdicts.filter(pl.col("verdict") == "supported")["id"].to_list() == ["W2", "W3"]
    assert study.metrics.group_by("arm", "seed").len()["len"].to_list() == [60] * 24
    assert study.episodes.is_empty()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [({"env.gaet": "zero"}, "Did you mean env.gate"), ({"env.name": "__main__:Task"}, "Move the class to a module")],
)
def test_invalid_settings_raise_a_typed_error_and_write_nothing(tmp_path, overrides, message):
    with pytest.raises(silent_exit.InvalidInputError, match=message):
        silent_exit.train_run("smoke", output_directory=tmp_path / "run", overrides=overrides)
    assert not list(tmp_path.iterdir())
