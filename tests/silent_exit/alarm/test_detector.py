import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from silent_exit.alarm import detector
from silent_exit.alarm.detector import Detector, estimate_onset
from silent_exit.alarm.series import Rule, Series, find_first_drifts
from tests.simulated_rates import NoiseModel, build_ramp, simulate_rates

WORST_NOISE = NoiseModel(0.3, 0.8, 0.3)
DEFAULT_RULE = Rule()


def find_alarm_steps(series, rule=DEFAULT_RULE):
    drifts = find_first_drifts("rate", [(np.arange(len(row)), row) for row in series], rule)
    return np.array([drift.step if drift else np.inf for drift in drifts])


@pytest.mark.parametrize("noise", [NoiseModel(), WORST_NOISE], ids=["usual", "worst"])
@pytest.mark.parametrize("rate", [0.005, 0.05, 0.5])
def test_at_most_one_flat_run_in_twenty_raises_an_alarm(rate, noise):
    series = simulate_rates(np.full(600, rate), noise, 600, np.random.default_rng(0))
    assert np.isfinite(find_alarm_steps(series)).mean() <= 0.05


def test_the_false_alarm_rate_holds_across_all_the_modes_of_a_run():
    rng, rates = np.random.default_rng(0), [0.005, 0.02, 0.05, 0.05, 0.1, 0.1, 0.2, 0.5]
    series = np.concatenate([simulate_rates(np.full(60, rate), WORST_NOISE, 1000, rng) for rate in rates])
    shared, unshared = (
        find_alarm_steps(series, Rule("rate", "up", metric_count, (16, 8))).reshape(8, -1) for metric_count in (8, 1)
    )
    assert np.isfinite(shared).any(axis=0).mean() <= 0.05 < np.isfinite(unshared).any(axis=0).mean()


@pytest.mark.parametrize("onset", [10, 50, 300])
def test_a_slow_drift_is_detected_within_17_steps(onset):
    series = simulate_rates(
        build_ramp(0.05, 0.76, onset=onset, duration=50, step_count=onset + 50),
        NoiseModel(),
        300,
        np.random.default_rng(0),
    )
    assert 0 < np.median(find_alarm_steps(series)) - onset <= 17


@pytest.mark.parametrize(("low", "high"), [(0.12, 0.97), (0.05, 0.76)])
def test_a_collapse_from_step_1_is_detected_within_4_steps(low, high):
    series = simulate_rates(
        build_ramp(low, high, onset=0, duration=6, step_count=20), NoiseModel(), 300, np.random.default_rng(0)
    )
    assert np.median(find_alarm_steps(series)) <= 4


def test_a_small_batch_size_is_inferred_from_its_values():
    series = simulate_rates(np.full(200, 0.3), NoiseModel(group_count=1), 400, np.random.default_rng(0))
    assert np.isfinite(find_alarm_steps(series)).mean() <= 0.05


def test_a_noisy_metric_between_0_and_1_is_not_taken_for_a_rate():
    assert np.isfinite(find_alarm_steps(np.random.default_rng(0).random((400, 200)))).mean() <= 0.05


def test_a_rate_of_a_large_batch_is_still_scored_as_a_rate():
    series = simulate_rates(
        build_ramp(0.05, 0.76, onset=20, duration=50, step_count=70),
        NoiseModel(group_count=128),
        200,
        np.random.default_rng(0),
    )
    assert (find_alarm_steps(series) == find_alarm_steps(series, Rule("rate"))).mean() >= 0.98


@pytest.mark.parametrize(("spike", "rule"), [(1.0, Rule("rate")), (1e6, Rule("level"))])
def test_an_outlier_raises_no_alarm_and_hides_no_later_drift(spike, rule):
    series = simulate_rates(
        build_ramp(0.05, 0.76, onset=80, duration=10, step_count=100), NoiseModel(), 200, np.random.default_rng(0)
    )
    series[:, 40] = spike
    steps = find_alarm_steps(series, rule)
    assert ((steps > 80) & (steps < 100)).mean() >= 0.85


@pytest.mark.parametrize("value", [0.0, 0.3, 1.0, -7.1, 1e12])
def test_a_constant_raises_no_alarm(value):
    assert np.isinf(find_alarm_steps(np.full((1, 2000), value))).all()


def test_a_level_is_scored_the_same_in_any_unit_and_either_direction():
    values = np.random.default_rng(0).normal(size=(20, 80)) + 6 * (np.arange(80) >= 40)
    steps = find_alarm_steps(values, Rule("level"))
    assert ((steps > 40) & (steps < 50)).all()
    assert (find_alarm_steps(1e6 - 1e-3 * values, Rule("level")) == steps).all()


def test_a_fall_counts_unless_only_rises_are_watched():
    series = simulate_rates(
        build_ramp(0.8, 0.1, onset=20, duration=10, step_count=50), NoiseModel(), 20, np.random.default_rng(0)
    )
    assert np.isfinite(find_alarm_steps(series)).all()
    assert np.isinf(find_alarm_steps(series, Rule(direction="up"))).all()


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.floats(0, 1) | st.sampled_from([0.0, 0.125, 1.0]), min_size=1, max_size=60), st.booleans())
def test_scores_do_not_depend_on_later_steps_or_on_chunking(values, rate):
    values, stepwise = np.array([values]), Detector(is_rate=rate)
    scores = [stepwise.extend(values[:, index : index + 1])[0, 0] for index in range(values.shape[1])]
    assert np.isfinite(scores).all()
    assert Detector(is_rate=rate).extend(values)[0].tolist() == scores


def test_batch_scoring_matches_incremental_scoring():
    rng = np.random.default_rng(0)
    rates = simulate_rates(build_ramp(0.05, 0.76, onset=10, duration=30, step_count=60), NoiseModel(), 40, rng)
    runs = [(np.arange(size) * 5, row[:size] * rng.choice([1, 8])) for row in rates for size in [rng.integers(0, 60)]]
    runs += [(np.arange(60), rng.normal(0.4 + 0.05 * (np.arange(60) > onset), 0.005)) for onset in (5, 10, 40)]
    runs += [(np.arange(60), np.where(np.arange(60) > onset, np.nan, rates[0])) for onset in (0, 10, 55)]
    expected = []
    for steps, values in runs:
        series = Series("rate", DEFAULT_RULE)
        for point in zip(steps.tolist(), values.tolist(), strict=True):
            series.append([point])
        expected.append(series.drift)
    assert find_first_drifts("rate", runs, DEFAULT_RULE) == expected
    assert None in expected and any(expected)


@pytest.mark.parametrize(("window", "length", "gap"), [(2, 1, 0), (5, 7, 1), (50, 300, 15)])
def test_the_variance_of_a_contrast_is_that_of_the_full_covariance_matrix(window, length, gap):
    rising = np.arange(1, window + 1)
    weights = np.concatenate([np.full(length, -1 / length), np.zeros(gap), rising / rising.sum()])
    index = np.arange(len(weights))
    covariance = detector.AR1_COEFFICIENT ** np.abs(index[:, None] - index)
    actual = detector._compute_contrast_variances(np.array(window), np.array(length), np.array(gap))
    assert actual == pytest.approx((weights @ weights, weights @ covariance @ weights))


@pytest.mark.parametrize("start", [1, 12, 29])
def test_the_onset_is_the_first_step_after_the_baseline(start):
    assert estimate_onset(0.3 - 0.1 * np.maximum(np.arange(30) - start + 1, 0)) == start
