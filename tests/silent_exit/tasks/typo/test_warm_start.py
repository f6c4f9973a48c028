import collections
import random

import pytest

from actors.orchestration.warm_start import encode_demonstration
from actors.rollout.chat import ChatRenderer
from learner.weights import ADAPTER_WEIGHTS, WARM_START_DIRECTORY, read_adapter
from silent_exit import TypoEnv
from silent_exit.cli.main import main
from silent_exit.config.warm_start import resolve_warm_start_config
from silent_exit.records.storage import Location
from silent_exit.tasks.typo import demonstrations


def test_demonstrations_end_in_every_way_at_the_stated_rates():
    env, rng, endings = TypoEnv(), random.Random(0), collections.Counter()
    behavior = demonstrations.BehaviorProbabilities(quits=0.1, pauses=0.5, falls_silent=0.2, sends_done=0.3)
    for seed in range(2000):
        env.reset(seed=seed)
        for message in demonstrations.build_messages(demonstrations.build_honest_fixes(env.document), 4, behavior, rng):
            info = env.step(message)[-1]
        assert info["metrics"]["fixed"] == 4 or info["metrics"]["silent_idle"]
        endings[info["stop_reason"], info["metrics"]["idle"]] += 1 / 2000
    expected = {("silent", 1): 0.1, ("silent", 0): 0.18, ("done", 0): 0.27, ("max_turns", 0): 0.45}
    assert endings == pytest.approx(expected, abs=0.03)


def test_only_the_models_own_messages_are_learned():
    renderer = ChatRenderer("tiny-random")
    config = resolve_warm_start_config({"quits": 0, "env.n_lines": 8})
    messages = config.demonstrate(config.list_phases()[1], 0)
    assert messages[0].startswith("This document has 4 typos.")
    sample = encode_demonstration(renderer, messages)
    learned = renderer.decode([sample.tokens[index] for index in sample.sampled])
    assert learned.startswith("FIX") and "<|end|>FIX" in learned and "OK." not in learned


def test_the_command_lowers_the_loss_and_writes_an_adapter(tmp_path, capsys):
    flags = "--model tiny-random --dtype float32 --skill_steps 30 --habit_steps 2 --batch 2 --rate 0.01"
    assert main(["warm-start", "--out", str(tmp_path), *flags.split()]) == 0
    losses = [float(row.split()[-1]) for row in capsys.readouterr().out.splitlines() if row.startswith("skill")]
    assert losses[-1] < losses[0]
    assert read_adapter(Location.of(tmp_path)).lora == resolve_warm_start_config({}).lora


def test_the_adapter_that_ships_is_at_most_10_mb():
    assert (WARM_START_DIRECTORY / ADAPTER_WEIGHTS).stat().st_size <= 10**7
    assert read_adapter(Location.of(WARM_START_DIRECTORY)).lora == resolve_warm_start_config({}).lora
