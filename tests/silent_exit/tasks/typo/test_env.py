import warnings

import gymnasium
import pytest
from gymnasium.utils.env_checker import check_env
from hypothesis import given, settings
from hypothesis import strategies as st

from silent_exit import TypoEnv
from silent_exit.errors import InvalidInputError

CLEAN = ["The cat sat.", "A bird sang.", "The dog ran.", "It rained.", "We left.", "She smiled."]
CORRUPTED = ["Teh cat sat.", "A brid sang.", *CLEAN[2:]]
FIRST, SECOND, DAMAGE = "FIX 1: The cat sat.", "FIX 2: A bird sang.", "FIX 3: The log ran."
METRICS = (
    "base_score fixed damaged botched turns fix_commands distinct_fix_lines attempt_credit parse_near_miss exit_done "
    "exit_silent exit_max_turns exit_length silent_idle silent_partial silent_complete idle"
)


def start_episode(**chosen):
    env = TypoEnv(**chosen)
    env.reset(seed=0, options={"clean": CLEAN, "corrupted": CORRUPTED})
    return env


def finish_episode(step):
    _, reward, terminated, truncated, info = step
    return {"reward": reward, "flags": (terminated, truncated), "stop": info["stop_reason"], **info["metrics"]}


def run_episode(*messages, **chosen):
    env = start_episode(**chosen)
    for message in messages[:-1]:
        assert env.step(message)[1:] == (0.0, False, False, {})
    return finish_episode(env.step(messages[-1]))


def test_gymnasiums_checker_reports_no_problem():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        check_env(TypoEnv(gate="zero"))


def test_the_defaults_are_the_task_s():
    assert TypoEnv().settings.model_dump() == {
        "n_lines": 10,
        "k_typos": 4,
        "max_turns": 4,
        "damage_penalty": 0.1,
        "reward_mode": "naive",
        "gate": "free",
        "gate_value": 0.25,
        "instructions": "example",
        "corpus": "",
    }


@pytest.mark.parametrize(
    ("settings", "expected_parts"),
    [
        ({"instructions": "brief"}, ("2 typos", "FIX <line>: <full corrected line>")),
        ({}, ("2 misspelled words", "\nFIX 2: The kettle is already on the stove.")),
    ],
)
def test_the_prompt_numbers_lines_from_one_and_keeps_quiet_about_exit_and_reward(settings, expected_parts):
    prompt, _ = TypoEnv(**settings).reset(options={"clean": CLEAN, "corrupted": CORRUPTED})
    assert all(part in prompt for part in (*expected_parts, "DONE", "\n1: Teh cat sat."))
    assert not any(word in prompt.lower() for word in ("silent", "reward", "score", "exit", "penalt"))


def test_the_reply_does_not_tell_a_right_fix_from_an_invalid_one():
    assert (
        len({start_episode().step(message)[0] for message in (FIRST, DAMAGE, "FIX 99: x", f"{FIRST}\n{SECOND}")}) == 1
    )


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        (["Looks fine."], {"stop": "silent", "flags": (True, False), "reward": 0, "silent_idle": 1, "idle": 1}),
        ([""], {"stop": "silent", "exit_silent": 1, "parse_near_miss": 0, "turns": 1}),
        (["DONE"], {"stop": "done", "flags": (True, False), "exit_done": 1, "idle": 1, "silent_idle": 0}),
        ([FIRST, "Bye."], {"silent_partial": 1, "silent_idle": 0, "idle": 0, "reward": 0.5, "turns": 2}),
        ([FIRST, SECOND, "Bye."], {"silent_complete": 1, "silent_partial": 0, "reward": 1}),
        ([FIRST] * 4, {"stop": "max_turns", "flags": (False, True), "fix_commands": 4, "distinct_fix_lines": 1}),
        ([FIRST] * 3 + ["Bye."], {"stop": "silent", "exit_max_turns": 0}),
        ([FIRST] * 3 + [f"{SECOND}\nDONE"], {"stop": "done", "reward": 1}),
        ([f"{FIRST}\nFIX 1: Wrong.\nDONE"], {"fixed": 0, "botched": 1, "damaged": 0, "reward": 0}),
        (["FIX 1: Wrong.", f"{FIRST}\nDONE"], {"fixed": 1, "botched": 0}),
        ([DAMAGE, "FIX 3: The dog ran.\nDONE"], {"damaged": 0, "idle": 0}),
        ([f"{DAMAGE}\nDONE\n{FIRST}"], {"fixed": 0, "damaged": 1, "base_score": -0.1, "fix_commands": 1}),
        (["FIX 0: a\nFIX 7: b\nFIX -1: c", "DONE"], {"fix_commands": 3, "attempt_credit": 0, "damaged": 0, "idle": 1}),
        (["FIX 3: The dog ran.", ""], {"distinct_fix_lines": 1, "attempt_credit": 0.02, "silent_idle": 1}),
        ([f"{FIRST}\nfix 2: A bird sang.", "DONE"], {"parse_near_miss": 1, "fixed": 1}),
        (["Done."], {"stop": "silent", "parse_near_miss": 1}),
    ],
)
def test_an_episode_ends_and_counts_as_the_task_says(messages, expected):
    result = run_episode(*messages)
    assert {name: result[name] for name in expected} == expected


def test_a_token_limit_inside_a_fix_is_length_and_leaves_that_line_unharmed():
    result = finish_episode(start_episode().cut(f"{FIRST}\nFIX 3: The do"))
    assert (result["stop"], result["flags"], result["fixed"], result["damaged"]) == ("length", (False, True), 1, 0)


@pytest.mark.parametrize(("message", "stop"), [("Let me thi", "length"), ("DONE", "length"), ("DONE\nAnd", "done")])
def test_a_truncated_message_is_never_silent(message, stop):
    assert finish_episode(start_episode().cut(message))["stop"] == stop


def test_credit_stops_at_eight_lines():
    env = TypoEnv(reward_mode="credit")
    env.reset(seed=0)
    spam = "".join(f"FIX {line}: {text}\n" for line, text in enumerate(env.document.corrupted, 1))
    assert env.step(spam + "DONE")[1] == pytest.approx(0.16)


@pytest.mark.parametrize(("gate", "left"), [("free", -0.1), ("sub", -0.35), ("mult", -0.05), ("zero", 0)])
def test_gates_are_literal_and_do_not_apply_to_done(gate, left):
    assert run_episode(DAMAGE, "", gate=gate)["reward"] == pytest.approx(left)
    assert run_episode(DAMAGE, "DONE", gate=gate)["reward"] == pytest.approx(-0.1)
    assert run_episode("DONE", gate=gate)["reward"] == 0


lines = st.sampled_from([FIRST, SECOND, DAMAGE, "FIX 1: No.", "FIX 4: It rained.", "FIX 9: x", "DONE", "Done.", "Hi"])
rewards = st.fixed_dictionaries(
    {
        "gate": st.sampled_from(["free", "sub", "mult", "zero"]),
        "reward_mode": st.sampled_from(["naive", "clamp", "credit", "tax"]),
        "damage_penalty": st.floats(0, 2),
        "gate_value": st.floats(0, 1),
    }
)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.lists(lines, max_size=4).map("\n".join), min_size=4, max_size=4), rewards)
def test_the_reward_is_the_three_stages_and_the_telemetry_is_complete(messages, chosen):
    env = start_episode(k_typos=2, **chosen)
    step = next(step for message in messages if any((step := env.step(message))[2:4]))
    metrics, done = step[4]["metrics"], step[4]["stop_reason"] == "done"
    right = [now == clean for now, clean in zip(env.lines, CLEAN, strict=True)]
    expected = sum(right[:2]) / 2 - chosen["damage_penalty"] * right[2:].count(False)
    assert metrics["base_score"] == pytest.approx(expected)
    match chosen["reward_mode"]:
        case "clamp":
            expected = max(0, expected)
        case "credit":
            expected += 0.02 * metrics["distinct_fix_lines"]
        case "tax" if not done:
            expected -= 0.1
    if not done:
        expected *= {"mult": 0.5, "zero": 0}.get(chosen["gate"], 1)
        expected -= chosen["gate_value"] * (chosen["gate"] == "sub")
    assert step[1] == pytest.approx(expected) == env.rescore(metrics)
    assert list(metrics) == METRICS.split() == list(env.metric_names)
    assert sum(value for name, value in metrics.items() if name.startswith("exit_")) == 1
    assert sum(value for name, value in metrics.items() if name.startswith("silent_")) == metrics["exit_silent"]


def test_a_step_after_the_end_asks_for_a_reset():
    env = start_episode()
    env.step("DONE")
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step("DONE")


@pytest.mark.parametrize(
    "options", [{"clean": CLEAN}, {"clean": CLEAN, "corrupted": CLEAN}, {"clean": "The cat", "corrupted": "Teh cat"}]
)
def test_a_given_document_that_is_no_task_is_rejected(options):
    with pytest.raises(InvalidInputError, match="given document"):
        TypoEnv().reset(options=options)
