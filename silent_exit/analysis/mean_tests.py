"""One-sided tests and confidence bounds for a mean that stay valid when a rare outcome is missing from the sample.

`unseen` is the lowest value that a seed could have produced. To test the other side, negate every argument.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy import optimize, special

from silent_exit.analysis.curves import TOLERANCE, FloatArray

# Gaffke's test costs seed_count ** 2, so power calculations rescale larger samples to this size.
_MAX_IDEAL_SEEDS = 64


def gaffke_pvalue(values: FloatArray, unseen: float, null_mean: float) -> float:
    """Return P(mean <= null_mean) for a Dirichlet(1, ..., 1)-weighted mean of `values` and `unseen`.

    This is Gaffke's test. On 0/1 data with unseen=0 it is the exact binomial test. The weighted mean has a B-spline
    density, so de Boor's recurrence gives its distribution function without sampling.
    """
    knots = np.sort(np.append(values, min(unseen, values.min()))) - null_mean - TOLERANCE
    probabilities = (knots <= 0).astype(float)
    for width in range(1, len(knots)):
        below, above = np.maximum(-knots[:-width], 0), np.maximum(knots[width:], 0)
        weights = below / np.maximum(below + above, np.finfo(float).tiny)
        probabilities = weights * probabilities[:-1] + (1 - weights) * probabilities[1:]
    return float(probabilities[0])


@dataclass(frozen=True)
class MeanTest:
    """Tests that the mean exceeds a value. Both Gaffke's test and Student's t-test must reject.

    Gaffke's test covers rare collapses. The t-test covers ordinary noise where `unseen` is no true bound because it
    was estimated from the sample. Events have true bounds and do not need it.
    """

    values: FloatArray
    unseen: float
    is_event: bool = False

    @property
    def _standard_error(self) -> float:
        return float(self.values.std(ddof=1)) / math.sqrt(len(self.values))

    def compute_pvalue(self, null_mean: float) -> float:
        pvalue = gaffke_pvalue(self.values, self.unseen, null_mean)
        if self.is_event:
            return pvalue
        if len(self.values) < 2:
            return 1.0
        statistic = (self.values.mean() - null_mean) / max(self._standard_error, TOLERANCE)
        return max(pvalue, float(special.stdtr(len(self.values) - 1, -statistic)))

    def compute_lower_bound(self, tail: float) -> float:
        """Return the highest null mean that is rejected at level `tail`. Needs two values."""
        low, high = min(self.unseen, float(self.values.min())), float(self.values.max())

        def compute_excess(null_mean: float) -> float:
            return gaffke_pvalue(self.values, self.unseen, null_mean) - tail

        bound = low if compute_excess(low) >= 0 else float(optimize.brentq(compute_excess, low, high))
        if self.is_event:
            return bound
        student_bound = self.values.mean() + special.stdtrit(len(self.values) - 1, tail) * self._standard_error
        return min(bound, float(student_bound))


def has_power(
    seed_count: int, distance: float, noise: float, unseen_distance: float, tail: float, power: float
) -> bool:
    """Return whether `MeanTest` rejects at level `tail` with about probability `power`.

    The true mean is `distance` above the null mean and `unseen_distance` above the unseen value, and the noise is
    normal with standard deviation `noise`. The test is run on normal quantiles whose mean is at its (1 - power)
    quantile.
    """
    if seed_count < 2 or distance <= TOLERANCE:
        return False
    standard_error, degrees = noise / math.sqrt(seed_count), seed_count - 1
    if distance < (special.stdtrit(degrees, power) - special.stdtrit(degrees, tail)) * standard_error:
        return False
    size = min(seed_count, _MAX_IDEAL_SEEDS)
    quantiles = special.ndtri((np.arange(size) + 0.5) / size)
    values = quantiles / quantiles.std(ddof=1) * standard_error * math.sqrt(size)
    shortfall = special.ndtri(power) * standard_error
    unseen = -unseen_distance * (size + 1) / (seed_count + 1)
    return gaffke_pvalue(values, unseen, shortfall - distance) <= tail
