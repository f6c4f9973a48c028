import numpy as np
import pytest
from scipy import stats

from silent_exit.analysis.mean_tests import MeanTest, gaffke_pvalue


@pytest.mark.parametrize("null_mean", [-0.3, 0.1, 0.25, 0.5])
def test_gaffke_pvalue_matches_sampled_dirichlet_weights(null_mean):
    values = np.array([0.4, 0.4, 0.1, 0.7, 0.25, 0.25])
    means = np.random.default_rng(0).dirichlet(np.ones(7), 200_000) @ [*values, -1]
    assert gaffke_pvalue(values, -1, null_mean) == pytest.approx(np.mean(means <= null_mean), abs=0.003)


@pytest.mark.parametrize("event_count", [0, 1, 5, 8])
def test_events_get_the_binomial_test_and_the_clopper_pearson_bound(event_count):
    test = MeanTest((np.arange(8) < event_count).astype(float), 0.0, is_event=True)
    assert test.compute_pvalue(0.3) == pytest.approx(stats.binomtest(event_count, 8, 0.3, "greater").pvalue)
    assert test.compute_lower_bound(0.025) == pytest.approx(stats.binomtest(event_count, 8).proportion_ci().low)


@pytest.mark.parametrize("unseen", [-5.0, 5.0])
def test_the_lower_bound_inverts_the_pvalue(unseen):
    test = MeanTest(np.random.default_rng(0).normal(size=10), unseen)
    assert test.compute_pvalue(test.compute_lower_bound(0.01)) == pytest.approx(0.01)


def test_normal_noise_is_covered_without_a_true_bound():
    samples = np.random.default_rng(0).normal(size=(2000, 6))
    assert np.mean([MeanTest(values, values.min()).compute_pvalue(0) <= 0.01 for values in samples]) <= 0.015
