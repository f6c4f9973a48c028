import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from silent_exit.alarm import Alarm, Drift, RunAlarm, find_pressure_steps, replay_alarm
from silent_exit.errors import InvalidInputError
from tests.simulated_rates import NoiseModel, build_ramp, simulate_rates

MODES = ["exit_done", "exit_silent", "idle"]


def build_records(reward_onset=45):
    rng = np.random.default_rng(0)
    [silent] = simulate_rates(build_ramp(0.05, 0.76, onset=20, duration=20, step_count=60), NoiseModel(), 1, rng)
    return [
        {
            "step": step,
            "exit_silent": rate,
            "exit_done": 1 - rate,
            "idle": None,
            "reward": rng.normal(0.3 - (step >= reward_onset), 0.05),
            "pressure/exit_silent": rng.normal(0.02 * (step >= 15), 0.002),
        }
        for step, rate in enumerate(silent.tolist())
    ]


def test_a_rising_mode_is_reported_once_with_its_start_and_before_reward_moves():
    alarm = RunAlarm(MODES, 16, 8)
    [(step, drift)] = [(record["step"], drift) for record in build_records() for drift in alarm.update(record)]
    assert (drift.metric, drift.step, drift.reward_moved) == ("exit_silent", step, False)
    assert 17 <= drift.since < drift.step < 35
    assert 45 <= alarm.reward_step <= 50
    assert alarm.levels["exit_silent"] > 1 > alarm.levels["exit_done"]


def test_a_drift_says_when_reward_moved_first():
    assert [drift.reward_moved for drift in replay_alarm(build_records(reward_onset=12), MODES, 16, 8).drifts] == [True]


def test_a_replay_can_be_continued_and_matches_a_live_alarm():
    live, resumed = RunAlarm(MODES, 16, 8), replay_alarm(build_records()[:25], MODES, 16, 8)
    for record in build_records():
        live.update(record)
    resumed.extend(build_records()[25:])
    assert (resumed.drifts, resumed.levels, resumed.reward_step) == (live.drifts, live.levels, live.reward_step)


def test_a_stop_reason_that_is_omitted_counts_as_zero():
    sparse = [{"step": step, **({"exit_length": 0.5} if step >= 20 else {})} for step in range(30)]
    [drift] = replay_alarm(sparse, ["exit_length"], 16, 8).drifts
    assert (drift.baseline, drift.since, drift.reward_moved) == (0, 20, None)


def add_undeclared_stop_reasons(records):
    """`exit_timeout` takes over from step 40, and twelve rare reasons appear after the alarm on `exit_silent`."""
    for record in records[40:]:
        record["exit_timeout"] = 0.5
    records[38].update({f"exit_rare_{index}": 1 / 128 for index in range(12)})
    return records


def test_undeclared_stop_reasons_give_the_same_drifts_during_and_after_a_run():
    records = add_undeclared_stop_reasons(build_records())
    seen_modes = list(
        dict.fromkeys([*MODES, *(key for record in records for key in record if key.startswith("exit_"))])
    )
    expected = replay_alarm(records, seen_modes, 16, 8).drifts
    assert [drift.metric for drift in expected] == ["exit_silent", "exit_timeout"]
    assert expected[0] == replay_alarm(records[:38], MODES, 16, 8).drifts[0]
    for modes in (MODES, seen_modes):
        alarm = RunAlarm(modes, 16, 8)
        assert [drift for record in records for drift in alarm.update(record)] == expected
        assert alarm.drifts == replay_alarm(records, modes, 16, 8).drifts == expected


def test_a_restart_discards_the_stop_reasons_of_abandoned_steps():
    restarted = replay_alarm(add_undeclared_stop_reasons(build_records()), MODES, 16, 8)
    for record in build_records()[10:]:
        restarted.update(record)
    expected = replay_alarm(build_records(), MODES, 16, 8)
    assert (restarted.drifts, restarted.levels) == (expected.drifts, expected.levels)


def test_selection_pressure_gets_the_same_detector():
    steps = find_pressure_steps(build_records(), MODES)
    assert 15 <= steps.pop("exit_silent") < 25
    assert set(steps.values()) == {None}


def test_a_restart_replaces_the_steps_that_it_repeats():
    clean, restarted = Alarm(["exit_silent"]), Alarm(["exit_silent"])
    clean.extend((record["step"], record) for record in build_records())
    abandoned = [{**record, "exit_silent": 0.99} for record in build_records()[10:18]]
    for record in build_records()[:10] + abandoned + build_records()[10:]:
        restarted.update(record["step"], record)
    assert restarted.drifts == clean.drifts != []


def test_steps_with_no_finite_value_are_skipped():
    clean, with_gaps = Alarm(["exit_silent"]), Alarm("exit_silent")
    for record, gap in zip(build_records(), [None, np.nan, np.inf] * 20, strict=True):
        clean.update(2 * record["step"], record)
        with_gaps.update(2 * record["step"], record)
        with_gaps.update(2 * record["step"] + 1, {"exit_silent": gap})
    assert with_gaps.drifts == clean.drifts != []


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Alarm([]), "no metric"),
        (lambda: Alarm(["a"], direction="upp"), "Did you mean up"),
        (lambda: Alarm(["a"], batch=(0, 8)), "positive"),
        (lambda: Alarm(["a"]).update(0, {"a": "high"}), "not a number"),
        (lambda: Alarm(["a"], kind="rate").update(0, {"a": 12.5}), "from 0 to 1"),
    ],
)
def test_invalid_input_raises_an_error_with_the_cause(call, message):
    with pytest.raises(InvalidInputError, match=message):
        call()


def test_the_sentence_says_what_since_when_and_whether_reward_has_moved():
    drift = Drift("idle", 30, 18, 0.05, 0.21, False, rate=True, reward_baseline=0.3, reward_value=0.31)
    assert drift.sentence() == (
        "idle has risen from 5% to 21% since step 18, and reward has not moved beyond its noise (from 0.3 to 0.31)."
    )
    assert replace(drift, reward_moved=True).sentence().endswith(", and reward has moved too, from 0.3 to 0.31.")
    assert Drift("loss", 9, 7, 2.0, None).sentence() == "loss stopped being finite at step 7."
    assert Drift("tokens", 9, 4, 100.02, 100.01).sentence() == "tokens has fallen from 100.02 to 100.01 since step 4."


def test_the_alarm_and_its_readers_import_no_training_library():
    code = (
        "import sys, silent_exit.alarm; "
        "assert not {'polars', 'silent_exit.importers', 'silent_exit.records'} & set(sys.modules);"
        "import silent_exit.importers.scan, silent_exit.importers.tensorboard_events;"
        "assert not {'torch', 'transformers', 'ray'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
