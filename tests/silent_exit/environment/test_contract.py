import sys
import textwrap

import pytest

from silent_exit.config.loading import resolve_config
from silent_exit.environment.config import EnvConfig
from silent_exit.environment.contract import Environment, Outcome
from silent_exit.environment.trial import inspect_environment
from silent_exit.errors import InvalidInputError

SOURCE = """
import random

class Task:
    def __init__(self, size: int = 3, Label="x", weights=None):
        pass

    def reset(self, *, seed=None, options=None):
        return {reset}

    def step(self, action):
        return {step}
"""
ENDS = '"", 1.0, True, False, {"stop_reason": "over", "metrics": {"words": 1}}'


@pytest.fixture
def write_environment(tmp_path, monkeypatch):
    """Write a user's environment into the working directory, and return its config."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write(reset='"Hi", {}', step=ENDS):
        (tmp_path / "own_task.py").write_text(textwrap.dedent(SOURCE).format(reset=reset, step=step))
        return EnvConfig(name="own_task:Task")

    yield write
    sys.modules.pop("own_task", None)


def test_the_typo_task_describes_itself():
    env_spec = inspect_environment(EnvConfig())
    assert env_spec.stop_reasons == ("done", "silent", "max_turns", "length")
    assert {"exit_silent", "silent_partial", "idle"} <= set(env_spec.exit_modes) < set(env_spec.metrics)
    assert env_spec.probe_prefix == "FIX"


def test_an_environment_needs_only_reset_and_step(write_environment):
    env_spec = inspect_environment(write_environment())
    assert env_spec.exit_modes == ("exit_over", "exit_length")
    assert {"words", "score"} <= set(env_spec.metrics)


def test_a_constructors_arguments_are_the_settings(write_environment):
    config = resolve_config(
        {"env.name": write_environment().name}, {"env.size": "5", "env.Label": "7", "env.weights": {"a-b": "c"}}
    )
    assert config.env.model_dump() == {"name": "own_task:Task", "size": 5, "Label": "7", "weights": {"a-b": "c"}}


@pytest.mark.parametrize("key", ["env.sise", "size"])
def test_an_invalid_key_is_answered_with_the_environments_own(write_environment, key):
    with pytest.raises(InvalidInputError, match=r"Did you mean env.size\?"):
        resolve_config({"env.name": write_environment().name}, {key: "5"})


def test_a_metric_named_score_or_wage_replaces_the_reward(write_environment):
    env = Environment(write_environment())
    assert env.derive(1.0, {"words": 2}) == {"score": 1, "wage": 1}
    assert env.derive(1.0, {"score": 2, "wage": 3}) == {"score": 2, "wage": 3}


def test_rewards_add_up_over_turns_and_truncation_ends_the_episode(write_environment):
    env = Environment(write_environment(step='"Go on", 0.5, False, False, {}'))
    env.reset(0)
    assert env.step("a") == "Go on"
    assert env.step_truncated("b") == Outcome("length", 1.0, {})


@pytest.mark.parametrize(
    ("broken", "cause"),
    [
        ({"reset": '"Hi"'}, r"must return \(observation, info\)"),
        ({"reset": "3, {}"}, "must be a string"),
        ({"reset": "str(random.random()), {}"}, "two different observations"),
        ({"step": '"", 1.0, True, {}'}, "step must return"),
        ({"step": '"", 1.0, True, False, {}'}, "stop_reason"),
        ({"step": ENDS.replace("1.0", 'float("nan")')}, "reward must be a finite number"),
        ({"step": ENDS.replace(": 1}", ': "many"}')}, "words must be a finite number"),
        ({"step": ENDS.replace("words", "loss")}, "loss is reserved"),
        ({"step": ENDS.replace("words", "exit_code")}, "Rename the metric, or list 'code' in stop_reasons"),
        ({"step": ENDS + "\n    derive = lambda self, metrics: {'step': 1}"}, "step is reserved"),
        ({"step": '"", 0, False, False, {}'}, "had not ended"),
        ({"step": "1 / 0"}, "ZeroDivisionError"),
        ({"step": "("}, "does not import: SyntaxError"),
    ],
)
def test_an_environment_that_breaks_the_contract_is_rejected(write_environment, broken, cause):
    with pytest.raises(InvalidInputError, match=cause):
        inspect_environment(write_environment(**broken))


@pytest.mark.parametrize(
    ("name", "cause"),
    [("hangman", "package.module:Class"), ("no_such:Env", "does not import"), ("os:sep", "not a class")],
)
def test_a_name_that_finds_no_class_is_rejected(name, cause):
    with pytest.raises(InvalidInputError, match=cause):
        resolve_config({"env.name": name})


@pytest.mark.parametrize("future_import", ["", "from __future__ import annotations\n"])
def test_an_annotation_that_exists_only_for_the_type_checker_leaves_the_others_checked(
    write_environment, tmp_path, future_import
):
    env = write_environment()
    source = (tmp_path / "own_task.py").read_text().replace("weights=None", "weights: list[Weight] | None = None")
    (tmp_path / "own_task.py").write_text(future_import + source)
    assert resolve_config({"env.name": env.name}, {"env.weights": "[1]"}).env.settings["weights"] == [1]
    with pytest.raises(InvalidInputError, match="env.size cannot be 'large'"):
        resolve_config({"env.name": env.name}, {"env.size": "large"})


@pytest.mark.parametrize("hang", ["__import__('time').sleep(600)", "[0 for _ in iter(int, 1) if False]"])
def test_a_trial_episode_that_hangs_times_out(write_environment, hang):
    with pytest.raises(InvalidInputError, match="pool.trial_timeout=0.2 s"):
        inspect_environment(write_environment(step=hang), timeout=0.2)
