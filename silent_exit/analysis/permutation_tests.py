"""Tests that permute arms within a seed, and the test for two modes. Rows are seeds and columns are arms."""

import math
from collections import Counter
from functools import lru_cache, reduce

import numpy as np

from silent_exit.analysis.curves import TOLERANCE, FloatArray


def count_pvalue_greater(events: FloatArray) -> float:
    """Return the p-value that column 0 has more events than the others, permuting arms within each seed."""
    probabilities = reduce(np.convolve, ([1 - fraction, fraction] for fraction in events.mean(axis=1)), np.ones(1))
    return min(1.0, float(probabilities[round(events[:, 0].sum()) :].sum()))


@lru_cache(maxsize=256)
def _get_interleaving_distribution(low_count: int, high_count: int) -> FloatArray:
    """Return the distribution of the inversion count in a shuffle of `low_count` low and `high_count` high values."""
    row = [np.ones(1)] * (high_count + 1)
    for low in range(1, low_count + 1):
        for high in range(1, high_count + 1):
            probabilities = np.zeros(low * high + 1)
            probabilities[high:] += row[high] * low / (low + high)
            probabilities[: len(row[high - 1])] += row[high - 1] * high / (low + high)
            row[high] = probabilities
    return row[high_count]


@lru_cache(maxsize=256)
def get_inversion_distribution(tie_sizes: tuple[int, ...]) -> FloatArray:
    """Return the distribution of the inversion count in a shuffle of values tied in groups of `tie_sizes`."""
    distributions = (
        _get_interleaving_distribution(sum(tie_sizes[:index]), size) for index, size in enumerate(tie_sizes)
    )
    return reduce(np.convolve, distributions, np.ones(1))


def trend_pvalue_greater(low: FloatArray, high: FloatArray) -> float:
    """Return the exact p-value of Kendall's statistic, summed over seeds, for values between `low` and `high`.

    Each pair takes its least favourable order. A seed with uncertain values is treated as having no ties, which
    gives the widest null distribution.
    """
    low, high = low.round(9), high.round(9)
    tie_sizes = [
        tuple(sorted(Counter(low_row).values())) if low_row == high_row else (1,) * len(low_row)
        for low_row, high_row in zip(low.tolist(), high.tolist(), strict=True)
    ]
    probabilities = reduce(np.convolve, map(get_inversion_distribution, tie_sizes))
    earlier, later = np.triu_indices(low.shape[-1], 1)
    falling_count = math.ceil((len(probabilities) - 1 - np.sign(low[:, later] - high[:, earlier]).sum()) / 2)
    return min(1.0, float(probabilities[: falling_count + 1].sum()))


def estimate_trend(values: FloatArray, tail: float) -> tuple[float, float, float]:
    """Return the Theil-Sen rise from the first arm to the last, and its bounds, from pairs of arms within a seed."""
    seed_count, arm_count = values.shape
    earlier, later = np.triu_indices(arm_count, 1)
    rises = np.sort((values[:, later] - values[:, earlier]) * (arm_count - 1) / (later - earlier), axis=None)
    probabilities = reduce(np.convolve, [get_inversion_distribution((1,) * arm_count)] * seed_count)
    rank = max(int(np.searchsorted(np.cumsum(probabilities), tail, "right")), 1)
    return float(np.median(rises)), float(rises[rank - 1]), float(rises[-rank])


def dip_test_pvalue(values: FloatArray) -> float:
    """Return the p-value of Hartigan's dip test, or 1 for fewer than four values."""
    from diptest import diptest

    return float(diptest(values)[1]) if len(values) >= 4 and np.ptp(values) > TOLERANCE else 1.0


def compute_cluster_gap(values: FloatArray) -> FloatArray:
    """Return the distance between the means of the best two-cluster split along the last axis."""
    run_count = values.shape[-1]
    cumulative_sums = np.cumsum(np.sort(values, axis=-1), axis=-1)
    sizes = np.arange(1, run_count)
    lower_sums, total = cumulative_sums[..., :-1], cumulative_sums[..., -1:]
    gaps = (total - lower_sums) / (run_count - sizes) - lower_sums / sizes
    best_split = np.argmax(sizes * (run_count - sizes) * gaps**2, axis=-1)
    return np.take_along_axis(gaps, best_split[..., None], axis=-1)[..., 0]
