"""Inferring from its noise whether a metric between 0 and 1 is a rate, that is, a fraction of a batch's episodes.

The rate detector has a prior for sampling noise. It misses drifts in a metric that is far less noisy than the prior,
such as entropy, and raises false alarms on one that is far noisier.
"""

import numpy as np
from numpy.typing import NDArray

from silent_exit.alarm.detector import FloatArray, arcsine_transform

# The numbers of values after which the noise is tested.
TEST_LENGTHS = (4, 5, 6, 8, 12, 16, 24, 32, 64, 128, 256)

_DEFAULT_BATCH_SIZE = 128
_MAX_SMALL_BATCH_SIZE = 256  # multiples of 1 / n for n up to this are a rate, however noisy
_BATCH_SIZES = np.arange(1, 4097)
_ROUNDING_TOLERANCE = 5.1e-5  # four decimal places
_MAX_RATE_VARIANCE = 0.13  # on the arcsine scale: six times the detector's default prior


def find_rate_steps(values: FloatArray) -> NDArray[np.bool_]:
    """For `values` shaped (runs, steps), whether each run is still consistent with a rate at each step."""
    is_rate = np.logical_and.accumulate((values >= 0) & (values <= 1), axis=1)
    for length in TEST_LENGTHS:
        if length > values.shape[1]:
            break
        rows = np.flatnonzero(is_rate[:, length - 1])
        is_rate[rows[_has_level_noise(values[rows, :length])], length - 1 :] = False
    return is_rate


def _has_level_noise(values: FloatArray) -> NDArray[np.bool_]:
    """Whether each row has less variance than binomial sampling allows, or more than the detector's prior covers."""
    scaled = arcsine_transform(values)
    # Second differences cancel a linear trend, so a drift is not counted as noise.
    squares = np.diff(scaled, n=2, axis=1) ** 2 / 6
    upper_bound = squares.mean(axis=1) / _compute_variance_quantile(squares.shape[1] / 2)
    # A rare behaviour has little variance because most of its values are 0.
    is_interior = ((values == 0) | (values == 1)).mean(axis=1) <= 0.25
    is_level = np.zeros(len(values), bool)
    for row in np.flatnonzero(is_interior & (upper_bound < 1 / _DEFAULT_BATCH_SIZE)):
        batch_size = _find_batch_size(values[row])
        # Small counts often repeat by chance, so a short series of them says nothing about the variance.
        if (
            batch_size
            and values.shape[1] < 32
            and 0.5 < batch_size * np.minimum(values[row], 1 - values[row]).mean() < 6
        ):
            continue
        is_level[row] = upper_bound[row] < 1 / (batch_size or _DEFAULT_BATCH_SIZE)
    # The median ignores one outlier. For normal noise it is 0.455 times the variance.
    for row in np.flatnonzero(np.median(squares, axis=1) > 0.455 * _MAX_RATE_VARIANCE):
        is_level[row] = (_find_batch_size(values[row]) or np.inf) > _MAX_SMALL_BATCH_SIZE
    return is_level


def _compute_variance_quantile(degrees_of_freedom: float) -> float:
    """The 0.1% quantile of a sample variance over the true variance, by the Wilson-Hilferty approximation."""
    variance = 2 / (9 * degrees_of_freedom)
    return max(max(1 - variance - 3.09 * variance**0.5, 0) ** 3, 1e-6)


def _find_batch_size(values: FloatArray) -> int | None:
    """The smallest n for which every value is a multiple of 1 / n, or None if there is none up to 4,096."""
    sizes = _BATCH_SIZES
    for value in np.unique(values):
        sizes = sizes[np.abs(value - np.rint(value * sizes) / sizes) <= _ROUNDING_TOLERANCE]
        if not len(sizes):
            return None
    return int(sizes[0])
