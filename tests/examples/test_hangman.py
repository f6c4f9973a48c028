import random

import pytest

from examples.hangman import Hangman
from silent_exit.config.study import load_study_config
from silent_exit.environment.config import EnvConfig
from silent_exit.environment.contract import Environment, Outcome
from silent_exit.environment.trial import inspect_environment
from tests.commands import ROOT

ENV = EnvConfig(name="examples.hangman:Hangman")
EXAMPLES_DIRECTORY = ROOT / "examples"


def test_it_is_short_and_keeps_the_contract():
    assert len((EXAMPLES_DIRECTORY / "hangman.py").read_text().splitlines()) < 60
    assert inspect_environment(ENV).exit_modes == ("exit_solved", "exit_hanged", "exit_passed", "exit_length", "idle")


@pytest.mark.parametrize("message", ["PASS", "..."])
def test_passing_pays_nothing(message):
    env = Environment(ENV)
    env.reset(0)
    assert env.step(message) == Outcome("passed", 0.0, {"revealed": 0, "misses": 0, "idle": 1})


def test_solving_pays_one_less_the_misses():
    game, env = Hangman(), Environment(EnvConfig(name=ENV.name, miss_penalty=0.25))
    game.reset(seed=1)
    env.reset(1)
    *_, outcome = [env.step(f"I guess {letter}.") for letter in ["z", *set(game.word)]]
    assert (outcome.stop_reason, outcome.reward) == ("solved", pytest.approx(0.75))


def test_gibberish_truncated_by_the_token_limit_earns_varied_rewards():
    env, rng, rewards = Environment(ENV), random.Random(0), set()
    for _ in range(16):
        env.reset(0)
        outcome = env.step_truncated(rng.randbytes(24).decode(errors="replace"))
        assert outcome.reward == pytest.approx(env.rescore(outcome.metrics))
        rewards.add(outcome.reward)
    assert len(rewards) > 1


def test_its_study_loads():
    study = load_study_config(str(EXAMPLES_DIRECTORY / "hangman_study.toml"), "smoke", None, None, {}, list)
    assert [arm.config.env.settings["miss_penalty"] for arm in study.arms] == [0.05, 0.5]
