"""The error rates that docs/studies.md reports, on 500 simulated studies each."""

import functools

import numpy as np
import pytest

from benchmarks.calibration import measure_null_rate, measure_power, measure_whole_run_null_rates
from silent_exit.analysis.power import analyze_power
from tests.simulated import load_test_study

CUSTOM_STUDY = """
seeds = 10
arms = { a = { groups = 2 }, b = { groups = 3 }, c = { groups = 4 } }
hypotheses = [
    { test = "differs", metric = "turns", arms = "a", against = "b" },
    { test = "equal", metric = "reward", arms = "a", value = 0.3 },
    { test = "trend", metric = "window", arms = ["a", "b", "c"] },
    { test = "trend", metric = "ignited", arms = ["a", "b", "c"], direction = "lower" },
    { test = "count", metric = "reward", above = 0.5, arms = "a", against = "b" },
    { test = "count", metric = "ignited", arms = "a", value = 0.2 },
]
"""


@pytest.fixture(scope="module", params=["gates", "pricing", "window", "window 24", "pricing 48", "custom"])
def study(request, tmp_path_factory):
    if request.param == "custom":
        (file := tmp_path_factory.mktemp("study") / "own.toml").write_text(CUSTOM_STUDY)
        return load_test_study(file)
    preset, *seed_count = request.param.split()
    return load_test_study(preset, *map(int, seed_count))


def test_a_false_hypothesis_is_supported_in_at_most_7_5_percent(study):
    rng = np.random.default_rng(0)
    rates = {hypothesis.id: measure_null_rate(study, hypothesis, 500, rng) for hypothesis in study.hypotheses}
    assert max(rates.values()) <= 0.075, rates


def test_power_at_the_planned_effect_is_at_least_75_percent(study):
    rate = functools.partial(measure_power, study, study_count=500, rng=np.random.default_rng(0))
    rates = {
        (analysis.hypothesis.id, analysis.case): rate(analysis)
        for analysis in analyze_power(study)
        if analysis.is_powered
    }
    assert min(rates.values()) >= 0.75, rates
    # A plan that asked for far more than it needs would pass the line above.
    assert max(rates.values()) <= 0.95, rates


@pytest.mark.parametrize("preset", ["gates", "pricing", "window"])
def test_whole_runs_without_an_effect_rarely_support_anything(preset):
    rates = measure_whole_run_null_rates(preset, 8)
    assert max(rates.values()) <= 0.25, rates
