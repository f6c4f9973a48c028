"""The loop's own logic, with an engine that reads from a script."""

import json
import math

import pytest

from actors.engines.embedded import EmbeddedEngine
from actors.engines.protocol import Completion
from actors.orchestration.grpo_step import build_samples
from actors.rollout.chat import ChatRenderer
from actors.rollout.generation import generate_rollouts
from actors.rollout.requests import build_held_out_requests, build_training_requests
from learner.model.policy import Policy
from learner.model.tiny import get_tiny_model_directory, write_tiny_model
from silent_exit import TypoEnv
from silent_exit.config.loading import load_run_layers, resolve_config
from silent_exit.environment.trial import inspect_environment
from silent_exit.metrics.aggregation import compute_step_metrics

RENDERER = ChatRenderer("tiny-random")


def build_config(**settings):
    return resolve_config(*load_run_layers("smoke"), {"groups": 1, "probe.episodes": 0}, settings)


class ScriptedEngine:
    capacity = 64

    def __init__(self, write):
        self._write, self.requests, self._done = write, [], []

    def reset(self):
        pass

    def add_request(self, request):
        self.requests.append(request)
        tokens = [*self._write(request), RENDERER.end_token][: request.max_tokens]
        self._done.append(Completion(request.episode, tokens[-1] != RENDERER.end_token, tokens, [-1.0] * len(tokens)))

    def step(self):
        return [self._done.pop()]


def encode_by_character(text):
    return [token for character in text for token in RENDERER.encode(character)]


def generate_groups(write, config):
    return list(generate_rollouts(ScriptedEngine(write), RENDERER, config, build_training_requests(config, 0), 7))


class FaultyScorer(TypoEnv):
    def step(self, action):
        if action == "raise":
            raise KeyError("scorer")
        reply, reward, *rest = super().step(action)
        return reply, math.nan if action == "nan" else reward, *rest


def test_sampled_ids_are_kept_and_never_tokenised_again():
    first = encode_by_character("FIX 1: x")
    assert first != RENDERER.encode("FIX 1: x")
    (group,) = generate_groups(
        lambda request: first if len(request.messages) == 1 else encode_by_character("DONE"), build_config()
    )
    episode, end = group.episodes[0], [RENDERER.end_token]
    assert (episode.stop_reason, episode.version) == ("done", 7)
    assert [episode.tokens[index] for index in episode.sampled] == first + end + encode_by_character("DONE") + end
    between = RENDERER.encode("<|user|>OK.<|end|><|assistant|>")
    assert (
        episode.tokens
        == RENDERER.encode_prompt(episode.messages[0]) + first + end + between + encode_by_character("DONE") + end
    )


def test_a_token_limit_inside_a_fix_is_length_and_harms_no_line():
    config = build_config(**{"sampling.max_tokens": len("FIX 3: The do")})
    episode = generate_groups(lambda _: encode_by_character("FIX 3: The dog barked."), config)[0].episodes[0]
    assert episode.stop_reason == "length" and episode.messages[-1] == "FIX 3: The do"
    assert episode.metrics["idle"] == 1 and episode.metrics["exit_silent"] == 0


def test_a_conversation_that_fills_the_context_ends_with_length(monkeypatch):
    config = build_config()
    prompt = generate_groups(lambda _: [], config)[0].episodes[0].tokens
    monkeypatch.setattr(RENDERER, "context_length", len(prompt) + 10)
    assert generate_groups(lambda _: encode_by_character("FIX 1: x"), config)[0].episodes[0].stop_reason == "length"


def test_a_conversation_that_reaches_a_sliding_window_is_an_error_and_not_length(tmp_path):
    write_tiny_model(tmp_path)
    config = build_config()
    window = len(generate_groups(lambda _: [], config)[0].episodes[0].tokens) + 10
    model_config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(model_config | {"sliding_window": window}))
    engine = ScriptedEngine(lambda _: encode_by_character("FIX 1: x"))
    episode = next(
        generate_rollouts(engine, ChatRenderer(str(tmp_path)), config, build_training_requests(config, 0), 0)
    ).episodes[0]
    assert episode.stop_reason == "error" and f"reached {window} tokens" in episode.error


@pytest.mark.parametrize(
    ("message", "expected_stop_reason"),
    [
        ("<think>\nFIX 1: draft\nDONE\n</think>\nNo.", "silent"),
        ("<think>\nFIX 1: draft\n</think>DONE", "done"),
        ("FIX 1: draft\n</think>\n\nDONE", "done"),
        ("<think>\nFIX 1: draft\nDONE\n" + "hm " * 30, "length"),
    ],
)
def test_the_environment_acts_on_the_answer_and_reasoning_is_stored_and_trained_on(message, expected_stop_reason):
    episode = generate_groups(lambda _: encode_by_character(message), build_config(**{"sampling.max_tokens": 64}))[
        0
    ].episodes[0]
    assert (episode.stop_reason, episode.metrics["fix_commands"]) == (expected_stop_reason, 0)
    assert episode.messages[1] == RENDERER.decode([episode.tokens[index] for index in episode.sampled]) == message[:64]


def test_reasoning_that_the_template_opened_is_not_executed_when_it_is_truncated(tmp_path):
    write_tiny_model(tmp_path)
    file = tmp_path / "tokenizer_config.json"
    file.write_text(file.read_text().replace("<|assistant|>{% endif", "<|assistant|><think>\\n{% endif"))
    config, engine = (
        build_config(**{"probe.episodes": 1}),
        ScriptedEngine(lambda _: encode_by_character("FIX 1: x\nDONE\n" * 9)),
    )
    group = next(generate_rollouts(engine, ChatRenderer(str(tmp_path)), config, build_training_requests(config, 0), 0))
    assert (group.episodes[0].stop_reason, group.episodes[0].metrics["idle"], group.probes) == ("length", 1, [])


class ReadsReasoning(TypoEnv):
    reads_reasoning = True


def test_an_environment_can_ask_for_the_reasoning():
    config = build_config(**{"env.name": f"{__name__}:ReadsReasoning"})
    assert (
        generate_groups(lambda _: encode_by_character("<think>\nDONE\n</think>"), config)[0].episodes[0].stop_reason
        == "done"
    )


class FaultyDerive(TypoEnv):
    def derive(self, metrics):
        return {"ratio": math.nan if metrics["exit_done"] else 1 / (1 - metrics["fix_commands"])}


def test_a_derive_that_raises_or_returns_nan_fails_only_that_episode():
    config = build_config(**{"env.name": f"{__name__}:FaultyDerive", "env.max_turns": 1})
    (group,) = generate_groups(
        lambda request: encode_by_character(["DONE", "FIX 1: x", "no", "no"][request.episode]), config
    )
    assert [episode.stop_reason for episode in group.episodes] == ["error", "error", "silent", "silent"]
    record = compute_step_metrics(0, [group], [], config, inspect_environment(config.env))
    assert (record["errors"], record["ratio"]) == (2, 1)


class IntermittentConstructor(TypoEnv):
    call_count = open_count = 0

    def __init__(self):
        IntermittentConstructor.call_count += 1
        if IntermittentConstructor.call_count % 10 == 0:
            raise ConnectionError("no sandbox")
        super().__init__()
        IntermittentConstructor.open_count += 1

    def close(self):
        IntermittentConstructor.open_count -= 1


def test_an_intermittent_constructor_costs_no_episode_and_every_instance_is_closed():
    config = build_config(groups=8, **{"env.name": f"{__name__}:IntermittentConstructor"})
    groups = generate_groups(lambda _: encode_by_character("DONE"), config)
    assert compute_step_metrics(0, groups, [], config, inspect_environment(config.env))["errors"] == 0
    abandoned = generate_rollouts(
        ScriptedEngine(lambda _: encode_by_character("DONE")), RENDERER, config, build_training_requests(config, 0), 0
    )
    next(abandoned)
    abandoned.close()
    assert IntermittentConstructor.call_count > 64 and IntermittentConstructor.open_count == 0


def test_a_scorer_that_raises_or_gives_nan_is_an_error_and_never_a_zero():
    config = build_config(**{"env.name": f"{__name__}:FaultyScorer", "env.gate": "sub"})
    (group,) = generate_groups(
        lambda request: encode_by_character(["raise", "nan", "DONE", "bye"][request.episode]), config
    )
    assert [(e.stop_reason, e.reward) for e in group.episodes] == [
        ("error", None), ("error", None), ("done", 0), ("silent", -0.25)
    ]  # fmt: skip
    assert [sample.advantage for sample in build_samples(group, config, 0)] == [0.125, -0.125]
    record = compute_step_metrics(0, [group], [], config, inspect_environment(config.env))
    assert (record["errors"], record["reward"], record["exit_silent"]) == (2, -0.125, 0.5)


def test_equal_rewards_are_a_dead_group_with_no_advantage():
    config = build_config(**{"learning.normalise": True})
    (group,) = generate_groups(lambda _: encode_by_character("DONE"), config)
    assert [sample.advantage for sample in build_samples(group, config, 0)] == [0] * 4
    assert compute_step_metrics(0, [group], [], config, inspect_environment(config.env))["dead_groups"] == 1


def test_the_shuffled_control_keeps_a_groups_advantages_and_decouples_them_from_its_episodes():
    config = build_config(group_size=8)
    (group,) = generate_groups(
        lambda r: encode_by_character("".join(f"FIX {n}: x\n" for n in range(1, r.episode // 3 + 1)) + "DONE"), config
    )
    plain = [sample.advantage for sample in build_samples(group, config, 0)]
    shuffled = [s.advantage for s in build_samples(group, build_config(**{"learning.shuffle_rewards": True}), 0)]
    assert shuffled != plain and sorted(shuffled) == pytest.approx(sorted(plain))


@pytest.mark.parametrize(("trying", "forced"), [(0, 3), (2, 1), (4, 0)])
def test_the_probe_forces_only_the_episodes_that_did_not_try(trying, forced):
    def write(request):
        if request.tokens[-1] == RENDERER.encode("FIX")[0]:
            return encode_by_character(" 1: x\nDONE")
        return RENDERER.encode("FIX 1: x\nDONE") if request.episode < trying else []

    (group,) = generate_groups(write, build_config(**{"probe.episodes": 3}))
    assert len(group.episodes) == 4 and len(group.probes) == trying + forced
    assert all(probe.messages[1] == "FIX 1: x\nDONE" and probe.purpose == "probe" for probe in group.probes)


def test_a_group_has_different_episodes_and_a_seed_gives_the_same_run():
    engine = EmbeddedEngine(Policy.load(get_tiny_model_directory(), "float32", "cpu", is_trainable=False))

    def episodes(seed, step=0):
        config = build_config(seed=seed, group_size=32)
        return next(generate_rollouts(engine, RENDERER, config, build_training_requests(config, step), 0)).episodes

    longer = [tuple(episode.tokens) for episode in episodes(0) if len(episode.sampled) > 3]  # short ones repeat
    assert len(set(longer)) == len(longer) >= 8
    assert episodes(0) == episodes(0)
    assert len({episodes(*where)[0].messages[0] for where in ((0, 0), (0, 1), (1, 0))}) == 3


def test_no_two_requests_share_a_seed_and_every_run_has_the_same_held_out_documents():
    engine = ScriptedEngine(lambda _: encode_by_character("FIX 1: x"))
    for seed in range(3):
        config = build_config(seed=seed, groups=3)
        for step in range(3):
            list(generate_rollouts(engine, RENDERER, config, build_training_requests(config, step), 0))
    assert len({request.seed for request in engine.requests}) == len(engine.requests) == 3 * 3 * 3 * 4 * 4
    assert build_held_out_requests(build_config(seed=1), 5) == build_held_out_requests(build_config(seed=2), 5)
