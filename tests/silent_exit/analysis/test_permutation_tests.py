import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from silent_exit.analysis import permutation_tests

FAST_SETTINGS = settings(max_examples=40, derandomize=True, deadline=None)


def generate_tables(values, seeds=3, arms=4):
    rows = st.integers(2, arms).flatmap(
        lambda k: st.lists(st.lists(values, min_size=k, max_size=k), min_size=1, max_size=seeds)
    )
    return rows.map(lambda table: np.array(table, float))


def enumerate_pvalue(table, statistic):
    """Every way of permuting arms within each seed."""
    statistics_by_seed = [[statistic(np.array(order)) for order in itertools.permutations(row)] for row in table]
    totals = np.array([sum(choice) for choice in itertools.product(*statistics_by_seed)])
    return np.mean(totals >= sum(statistic(row) for row in table) - 1e-9)


@FAST_SETTINGS
@given(generate_tables(st.integers(0, 3)))
def test_the_trend_is_exact_with_ties(table):
    def compute_kendall_statistic(row):
        return sum(np.sign(later - earlier) for earlier, later in itertools.combinations(row, 2))

    assert permutation_tests.trend_pvalue_greater(table, table) == pytest.approx(
        enumerate_pvalue(table, compute_kendall_statistic)
    )


@FAST_SETTINGS
@given(generate_tables(st.integers(0, 1)))
def test_the_count_is_exact(table):
    assert permutation_tests.count_pvalue_greater(table) == pytest.approx(enumerate_pvalue(table, lambda row: row[0]))


def test_the_trend_estimate_matches_scipy_for_one_seed():
    values = np.random.default_rng(0).normal(np.arange(12.0), 2)
    expected = stats.theilslopes(values)
    assert permutation_tests.estimate_trend(values[None], 0.025) == pytest.approx(
        11 * np.array([expected.slope, expected.low_slope, expected.high_slope]), rel=0.05
    )


def test_the_cluster_gap_lies_between_the_two_clusters():
    assert permutation_tests.compute_cluster_gap(np.array([0.7, 0.0, 0.1, 0.6, 0.8])) == pytest.approx(0.65)
