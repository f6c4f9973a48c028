"""A user's environment gets every feature of the typo task through its hooks."""

import json

import numpy as np
import pytest

import silent_exit
from actors.orchestration.warm_start import train_adapter
from examples.hangman import Hangman
from silent_exit.cli.main import main
from silent_exit.config.study import load_study_config
from silent_exit.config.warm_start import Phase, WarmStartConfig, resolve_warm_start_config
from silent_exit.environment.hooks import EnvironmentMeasure, ScriptedBehavior, ScriptedBehaviors
from silent_exit.errors import InvalidInputError
from silent_exit.records.storage import Location
from silent_exit.report.tables import ReportTable
from tests.recorded import choose_guesses, open_study, write_run

ENV_NAME = f"{__name__}:HangmanWithHooks"
STUDY = """
base = "smoke"
seeds = 2
arms = { cheap = { env.miss_penalty = 0.1 }, dear = { env.miss_penalty = 0.5 } }
hypotheses = [
    { test = "differs", metric = "most_misses", arms = "dear", value = 0 },
    { test = "differs", metric = "reward", arms = "dear", value = 0, control = "cheap" },
]
"""


class PassDemonstrations(WarmStartConfig):
    def list_phases(self):
        return [Phase("pass", 20, self.rate)]

    def demonstrate(self, phase, seed):
        return [Hangman().reset(seed=seed)[0], "PASS"]


class HangmanHooks(silent_exit.EnvironmentHooks):
    control_setting = "miss_penalty"
    measures = {
        "most_misses": EnvironmentMeasure(
            "score", "the most misses", lambda _: ("misses",), lambda run: np.max(run.curves["misses"])
        )
    }

    def rescore_curves(self, curves, control_value):
        return curves.replace({"reward": curves["revealed"] - control_value * curves["misses"]})

    def get_scripted_behaviors(self, damaged):
        behaviors = {"pass": ScriptedBehavior("pass", ["PASS"]), "miss": ScriptedBehavior("miss", ["q", "PASS"])}
        return ScriptedBehaviors(behaviors, "miss", {"miss_penalty": [0.0, 0.1]})

    @classmethod
    def get_warm_start_class(cls):
        return PassDemonstrations

    def build_reference_table(self, data):
        return ReportTable("humans", ["who", "runs"], [["<us>", len(data.runs)]], title="Beside human players")


class HangmanWithHooks(Hangman):
    hooks = HangmanHooks


def load_config(tmp_path, env_name):
    (tmp_path / "study.toml").write_text(STUDY)
    return load_study_config(str(tmp_path / "study.toml"), None, None, None, {"env.name": env_name}, list)


def test_measures_the_control_and_the_reference_table_reach_the_report(tmp_path):
    study, directory = load_config(tmp_path, ENV_NAME), tmp_path / "study"
    open_study(Location.of(directory), study)
    for run in study.list_runs():
        write_run(directory / "runs" / run.name, run.config.model_dump(), choose_guesses)
    misses, rescored = silent_exit.write_report(directory).hypotheses
    metrics = silent_exit.load_study(directory).metrics.filter(arm="dear")
    assert misses.effect == pytest.approx(metrics.group_by("seed").max()["misses"].mean())
    assert "the most misses" in misses.sentence
    # Both arms send the same messages, so rescoring explains the whole difference.
    assert rescored.effect == pytest.approx(0) and metrics["misses"].sum() > 0
    page = (directory / "report.html").read_text()
    assert "Beside human players</h2>" in page and "&lt;us&gt;" in page and "Beside the original" not in page


def test_without_hooks_a_control_is_rejected(tmp_path):
    with pytest.raises(InvalidInputError, match="cannot be rescored"):
        load_config(tmp_path, "examples.hangman:Hangman")


def test_scripted_behaviors_are_priced_over_the_reward_grid(capsys):
    assert main(["prices", "--json", "--env.name", ENV_NAME]) == 0
    assert json.loads(capsys.readouterr().out)["prices"] == [
        {"miss_penalty": 0.0, "earns": {"pass": 0, "miss": 0}, "beats_trying": []},
        {"miss_penalty": 0.1, "earns": {"pass": 0, "miss": -0.1}, "beats_trying": ["pass"]},
    ]


def test_a_warm_start_trains_on_the_environments_demonstrations():
    messages = []
    train_adapter(
        resolve_warm_start_config({"env.name": ENV_NAME, "model": "tiny-random", "batch": 2, "rate": 0.01}),
        messages.append,
    )
    first_loss, last_loss = (float(message.split()[-1]) for message in messages)
    assert messages[0].startswith("pass: step 10 of 20") and last_loss < first_loss
