"""Each scenario gives the right result by default in `watch`, in the `Alarm` class and in the trainer callback."""

import csv
import json
import math
from types import SimpleNamespace

import numpy as np
import pytest

from silent_exit.alarm import Alarm
from silent_exit.cli.main import main
from tests.simulated_rates import NoiseModel, build_ramp, simulate_rates

FIELDS = ("since", "baseline", "value", "non_finite", "reward_moved", "reward_baseline", "reward_value")


def build_rows(columns, first_step=0):
    values = zip(*(np.asarray(column).tolist() for column in columns.values()), strict=True)
    return [{"step": step, **dict(zip(columns, row, strict=True))} for step, row in enumerate(values, first_step)]


def sample_shift(before, after, noise, *, onset, step_count, seed=0):
    return np.random.default_rng(seed).normal(np.where(np.arange(step_count) < onset, before, after), noise)


def run_watch(rows, metric, path, capsys):
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, list(dict.fromkeys(key for row in rows for key in row)))
            writer.writeheader()
            writer.writerows(rows)
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)
    exit_code = main(["watch", str(path), "--metric", metric, "--json"])
    result = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert exit_code == (0 if result["alarm_step"] is None else 3)
    return SimpleNamespace(step=result["alarm_step"], **{key: result.get(key) for key in FIELDS}) if exit_code else None


def run_callback(rows, metric, **options):
    from silent_exit.alarm.callback import AlarmCallback

    callback, control = (
        AlarmCallback([metric], **options),
        SimpleNamespace(should_training_stop=False, should_save=False),
    )
    for row in rows:
        callback.on_log(None, SimpleNamespace(global_step=row["step"], is_world_process_zero=True), control, row)
    return callback, control


@pytest.fixture(params=["csv", "jsonl", "update", "extend", "callback"])
def find_drift(request, tmp_path, capsys):
    def find(rows, metric):
        if request.param in ("csv", "jsonl"):
            return run_watch(rows, metric, tmp_path / f"log.{request.param}", capsys)
        alarm = Alarm([metric])
        if request.param == "callback":
            alarm = run_callback(rows, metric)[0].alarm
        elif request.param == "extend":
            alarm.extend((row["step"], row) for row in rows)
        else:
            for row in rows:
                alarm.update(row["step"], row)
        return next(iter(alarm.drifts), None)

    return find


LENGTH = sample_shift(400, 300, 4, onset=30, step_count=45)
TIMER = sample_shift(2, 2, 0.05, onset=0, step_count=45, seed=1)


@pytest.mark.parametrize("name", ["critic/rewards/mean", "env/all/reward/total", "train/agg/effective/x/reward/mean"])
def test_the_reward_is_found_beside_a_timer_named_reward(find_drift, name):
    reward = sample_shift(0.1, 0.7, 0.02, onset=28, step_count=45, seed=2)
    drift = find_drift(build_rows({"length": LENGTH, "timing_s/reward": TIMER, name: reward}), "length")
    assert drift.reward_moved is True
    assert drift.reward_value == pytest.approx(0.7, abs=0.05)


@pytest.mark.parametrize("name", ["timing_s/reward", "time/reward", "weights/reward", "timing/reward/mean"])
def test_another_quantity_named_reward_is_not_reported_as_the_reward(find_drift, name):
    assert find_drift(build_rows({"length": LENGTH, name: TIMER}), "length").reward_moved is None


def test_a_reward_change_below_the_sequential_threshold_is_reported(find_drift):
    reward = np.linspace(0.3, 0.8, 16) + np.resize([0.06, -0.07, 0.0], 16)
    length = sample_shift(400, 300, 4, onset=12, step_count=16)
    drift = find_drift(build_rows({"length": length, "reward": reward}), "length")
    assert drift.reward_moved is True
    assert drift.reward_baseline == pytest.approx(reward[: drift.since].mean())
    assert drift.reward_value == pytest.approx(reward[drift.since : drift.step + 1][-3:].mean())


def test_a_flat_reward_is_reported_with_its_values(find_drift):
    drift = find_drift(build_rows({"length": LENGTH, "reward": np.resize([0.4, 0.6, 0.5], 45)}), "length")
    assert (drift.reward_moved, drift.reward_baseline) == (False, pytest.approx(0.5))


def test_a_reward_that_was_not_logged_since_the_onset_is_not_called_flat(find_drift):
    rows = [row | {"reward": 0.5} if row["step"] < 10 else row for row in build_rows({"length": LENGTH})]
    assert find_drift(rows, "length").reward_moved is None


@pytest.mark.parametrize(
    ("metric", "before", "after", "noise", "decimals"),
    [
        ("actor/entropy", 0.6, 0.5, 0.015, 2),
        ("confidence", 0.55, 0.5, 0.004, 3),
        ("confidence", 0.55, 0.47, 0.012, 8),
        ("clip_ratio", 0.002, 0.004, 0.0001, 8),
    ],
)
def test_a_shift_in_a_low_noise_metric_between_0_and_1_is_detected(find_drift, metric, before, after, noise, decimals):
    values = sample_shift(before, after, noise, onset=60, step_count=80).round(decimals)
    assert 60 <= find_drift(build_rows({metric: values}), metric).step <= 66


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize(("metric", "onset", "max_delay"), [("kl", 40, 2), ("tokens", 12, 3), ("loss", 1, 8)])
def test_values_that_stop_being_finite_raise_an_alarm(find_drift, value, metric, onset, max_delay):
    values = sample_shift(3, 3, 0.1, onset=0, step_count=60)
    values[onset:] = value
    drift = find_drift(build_rows({metric: values}), metric)
    assert (drift.since, drift.non_finite, drift.value) == (onset, True, None)
    assert onset <= drift.step <= onset + max_delay


@pytest.mark.parametrize(
    "is_gap",
    [np.arange(95) % 20 > 0, np.arange(95) < 8, np.arange(95) == 50, np.random.default_rng(0).random(95) < 0.3],
    ids=["periodic", "leading", "isolated", "random"],
)
def test_nan_for_a_step_that_was_not_measured_raises_no_alarm(find_drift, is_gap):
    values = np.where(is_gap, np.nan, sample_shift(3, 3, 0.1, onset=0, step_count=95))
    assert find_drift(build_rows({"eval_loss": values}), "eval_loss") is None


def test_watch_raises_an_alarm_on_a_log_that_ends_at_its_first_nan(tmp_path, capsys):
    rows = build_rows({"loss": [*sample_shift(3, 3, 0.1, onset=0, step_count=20), math.nan]})
    assert run_watch(rows, "loss", tmp_path / "log.csv", capsys).step == 20


def test_the_callback_stops_without_saving_weights_that_diverged():
    _, control = run_callback(build_rows({"loss": [2.0] * 30 + [math.nan] * 3}), "loss", stop=True)
    assert (control.should_training_stop, control.should_save) == (True, False)


@pytest.mark.parametrize("resumed_step_count", [1, 5, 60])
@pytest.mark.parametrize("diverged", [False, True])
def test_steps_abandoned_by_a_restart_raise_no_alarm(find_drift, resumed_step_count, diverged):
    rng = np.random.default_rng(0)
    [abandoned] = simulate_rates(build_ramp(0.05, 0.9, onset=35, duration=10, step_count=60), NoiseModel(), 1, rng)
    [resumed] = simulate_rates(np.full(resumed_step_count, 0.05), NoiseModel(), 1, rng)
    if diverged:
        abandoned[36:] = np.nan
    assert find_drift(build_rows({"silent": abandoned}), "silent")
    assert find_drift(build_rows({"silent": abandoned}) + build_rows({"silent": resumed}, 30), "silent") is None


def interleave_evaluations(lag):
    """Training rows for steps 0 to 79, and an evaluation of every other step that is logged `lag` steps late."""
    scores = sample_shift(5, 9, 0.1, onset=60, step_count=80).tolist()
    rows = []
    for step in range(80):
        rows.append({"step": step, "loss": 1 + step % 3})
        if step % 2 == 0 and step >= lag:
            rows.append({"step": step - lag, "score": scores[step - lag]})
    return rows


def test_a_restart_discards_a_sparse_metric_that_was_not_logged_again(find_drift):
    assert find_drift(interleave_evaluations(0) + build_rows({"loss": [1.5, 2.5]}, 41), "score") is None


def test_a_writer_that_lags_another_is_not_a_restart(find_drift):
    assert 60 <= find_drift(interleave_evaluations(6), "score").step <= 70
