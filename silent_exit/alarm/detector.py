"""The test statistic: the distance between the latest steps and the earlier ones, in standard deviations.

At each step, and for each window length, the window's mean is compared with the mean of a baseline that runs from the
first step to shortly before the window. The window's weights increase linearly, to match a drift. The noise model has
two components, both estimated online: white noise, and an AR(1) process that averaging removes only slowly. The state
is a set of cumulative sums, so incremental and batch scoring share one code path, and no score depends on a later step.

The constants were tuned on simulated series only. benchmarks/alarm.py measures the resulting error rates.
"""

from functools import cache

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.float64]
IntArray = NDArray[np.int64]

WINDOW_LENGTHS = np.array([2, 3, 5, 8, 12, 18, 27, 50, 130, 500])[:, None]
AR1_COEFFICIENT = 0.8
GROUP_CORRELATION = 0.25
DEFAULT_GROUP_COUNT, DEFAULT_GROUP_SIZE = 16, 8
WHITE_NOISE_PRIOR_STEPS, AR1_PRIOR_STEPS = 8, 60  # the weight of each prior, in steps
MAX_OUTLIER_STD = 3  # the standard deviations by which a step may exceed both preceding steps
WARMUP_STEPS = 8  # steps of noise estimation before outliers are clipped
CHUNK_SIZE = 8192  # values scored at once, so that temporary arrays stay in the CPU cache

_SUMS = _TOTAL, _LAGGED_TOTALS, _SQUARES, _RAW_DIFFERENCES, _DIFFERENCES, _SECOND_DIFFERENCES, _AT_BOUND = range(7)
_GRID_SIZE = 10_000
_DECAY = AR1_COEFFICIENT ** np.arange(200)


class Detector:
    """Scores `row_count` series in lockstep. A score of 1 is the alarm threshold, and its sign is the direction.

    `alpha_fraction` is the fraction of a run's false-alarm budget for each row and direction. `batch` is a rate's
    (groups, group size), if known.
    """

    def __init__(
        self, *, is_rate: bool, alpha_fraction: float = 1.0, batch: tuple[int, int] | None = None, row_count: int = 1
    ) -> None:
        self.is_rate, self.alpha_fraction, self.batch = is_rate, alpha_fraction, batch
        self.step_count = 0
        self._sums = np.zeros((len(_SUMS), row_count, 1))  # [..., n] sums the first n steps
        self._last_values = np.zeros((row_count, 2))
        self._origin = np.zeros((row_count, 1))
        self._batch_size_mask = np.full((row_count, 1), ~np.uint64(0))

    def extend(self, values: FloatArray) -> FloatArray:
        """Add the next `values`, shaped (rows, steps), and return their scores."""
        row_count, new_step_count = values.shape
        if self.step_count + new_step_count >= self._sums.shape[2]:
            capacity = max(2 * self.step_count, self.step_count + new_step_count, 64)
            resized = np.zeros((len(_SUMS), row_count, capacity + 1))
            resized[..., : self.step_count + 1] = self._sums[..., : self.step_count + 1]
            self._sums = resized
        chunk_length = max(CHUNK_SIZE // row_count, 32)
        chunks = [
            self._score_chunk(values[:, index : index + chunk_length])
            for index in range(0, new_step_count, chunk_length)
        ]
        return np.concatenate(chunks, axis=1) if chunks else np.zeros_like(values)

    def _score_chunk(self, values: FloatArray) -> FloatArray:
        step_counts = np.arange(self.step_count + 1, self.step_count + values.shape[1] + 1)
        scaled = arcsine_transform(values) if self.is_rate else values
        if not self.step_count:
            self._origin = scaled[:, :1].copy()  # centring avoids cancellation in the sums of squares
        white_noise_variance = self._update_sums(values, scaled - self._origin, step_counts)
        self.step_count = int(step_counts[-1])
        z_scores = self._compute_z_scores(white_noise_variance, step_counts)
        return z_scores / compute_threshold(step_counts, self.alpha_fraction)

    def _update_sums(self, values: FloatArray, scaled: FloatArray, step_counts: IntArray) -> FloatArray:
        """Add the steps to the cumulative sums with outliers clipped, and return the white noise variance at each."""
        prior_variance = self._get_sampling_variance(values) if self.is_rate else 0.0
        prior_weight = WHITE_NOISE_PRIOR_STEPS if self.is_rate else 0

        def estimate_variance(sum_index: int, lag: int) -> FloatArray:
            end = np.maximum(step_counts - lag, 1)
            total = self._sums[sum_index][:, end] + prior_weight * prior_variance
            return total / np.maximum(end - 1 + prior_weight, 1)

        recent = np.concatenate([self._last_values, scaled], axis=1)
        self._last_values = recent[:, -2:]
        previous, lagged = recent[:, 1:-1], recent[:, :-2]
        is_warmed_up = step_counts + prior_weight > WARMUP_STEPS

        # White noise is estimated from first differences, which a slow drift barely affects.
        differences = (scaled - previous) ** 2 / 2
        self._accumulate(_RAW_DIFFERENCES, differences)
        # An outlier produces two large differences, so the estimate that clips them excludes both.
        raw_variance = estimate_variance(_RAW_DIFFERENCES, lag=2)
        max_difference = np.where(is_warmed_up & (raw_variance > 0), 25 * raw_variance, np.inf)
        self._accumulate(_DIFFERENCES, np.minimum(differences, max_difference))
        white_noise_variance = estimate_variance(_DIFFERENCES, lag=2)

        margin = np.where(is_warmed_up, MAX_OUTLIER_STD * np.sqrt(white_noise_variance), np.inf)
        clipped = np.clip(scaled, np.minimum(previous, lagged) - margin, np.maximum(previous, lagged) + margin)
        self._accumulate(_TOTAL, clipped)
        self._accumulate(_LAGGED_TOTALS, self._sums[_TOTAL][:, step_counts - 1])
        self._accumulate(_SQUARES, clipped**2)
        if not self.is_rate:
            # A level has no prior, so a few similar values would make any change significant. Including the change's
            # own differences (lag=0) prevents that.
            return estimate_variance(_DIFFERENCES, lag=0)
        if not self.batch and self.step_count < 30:
            # The prior may be far too low. Second differences reveal that early, and are unaffected by a linear drift.
            second_differences = (step_counts > 2) * (scaled - 2 * previous + lagged) ** 2 / 6
            early_variance = self._accumulate(_SECOND_DIFFERENCES, second_differences) / np.maximum(step_counts - 2, 1)
            white_noise_variance = np.maximum(white_noise_variance, 0.8 * early_variance * (step_counts < 30))
        # A rare behaviour is clustered in groups, so its many zeros underestimate its variance.
        bound_fraction = self._accumulate(_AT_BOUND, (values == 0) | (values == 1)) / step_counts
        return np.maximum(white_noise_variance, 0.8 * prior_variance * np.minimum(2 * bound_fraction, 1))

    def _accumulate(self, sum_index: int, terms: NDArray) -> FloatArray:
        sums = self._sums[sum_index][:, self.step_count : self.step_count + terms.shape[1] + 1]
        sums[:, 1:] = terms
        return np.cumsum(sums, axis=1, out=sums)[:, 1:]

    def _get_sampling_variance(self, values: FloatArray) -> FloatArray | float:
        """The sampling variance on the arcsine scale. If `batch` is None, assume the smallest that fits `values`."""
        if self.batch:
            return _compute_sampling_variance(*self.batch)
        masks, variances = _build_batch_tables()
        value_masks = masks[np.rint(values * _GRID_SIZE).astype(int)]
        size_masks = np.bitwise_and.accumulate(value_masks, axis=1) & self._batch_size_mask
        self._batch_size_mask = size_masks[:, -1:]
        return variances[np.bitwise_count(~size_masks & (size_masks - np.uint64(1)))]  # counts trailing zeros

    def _compute_z_scores(self, white_noise_variance: FloatArray, step_counts: IntArray) -> FloatArray:
        """At each step, the z-score of window mean minus baseline mean that is largest in magnitude."""
        window_count = np.searchsorted(WINDOW_LENGTHS[:, 0], step_counts[-1]) + 1
        window = np.minimum(WINDOW_LENGTHS[:window_count], np.maximum(step_counts - 1, 1))
        start = step_counts - window
        # The gap keeps the first steps of a drift out of the baseline.
        baseline_length = np.maximum(np.maximum(start - 3 * window // 10, (start + 1) // 2), 1)
        total, lagged = self._sums[_TOTAL], self._sums[_LAGGED_TOTALS]
        baseline = total[:, baseline_length] / baseline_length
        weighted = window * total[:, None, step_counts] - lagged[:, None, step_counts] + lagged[:, start]
        shift = weighted / (window * (window + 1) / 2) - baseline

        white_noise_variance = white_noise_variance[:, None]
        if self.is_rate:
            bernoulli_variance = np.sin(baseline + self._origin[:, None]) ** 2 / 4  # p (1 - p)
            # The AR(1) prior is largest at rates near 0.5, where noise in the logit outweighs sampling noise.
            logit_variance = 0.05 + 0.2 * bernoulli_variance
            prior_variance = np.minimum(logit_variance * bernoulli_variance, 4 * white_noise_variance)
        else:
            prior_variance = white_noise_variance
        sum_of_squares = self._sums[_SQUARES][:, baseline_length] - baseline_length * baseline**2
        excess = np.maximum(sum_of_squares - self._sums[_DIFFERENCES][:, baseline_length], 0) / AR1_COEFFICIENT
        ar1_variance = (excess + AR1_PRIOR_STEPS * prior_variance) / (baseline_length + AR1_PRIOR_STEPS)
        white_noise_factor, ar1_factor = _compute_contrast_variances(window, baseline_length, start - baseline_length)
        variance = white_noise_variance * white_noise_factor + ar1_variance * ar1_factor
        scores = _compute_window_weights(window, step_counts) * shift / np.sqrt(np.maximum(variance, 1e-300))
        high, low = scores.max(axis=1), scores.min(axis=1)
        return np.where(step_counts > (3 if self.is_rate else 4), np.where(high >= -low, high, low), 0.0)


def arcsine_transform(rates: FloatArray) -> FloatArray:
    """The arcsine scale, on which a rate's sampling noise is about the same at every rate."""
    return 2 * np.arcsin(np.sqrt(rates))


def compute_threshold(step_counts: IntArray, alpha_fraction: float) -> FloatArray:
    """The critical z-score after `step_counts` steps. It grows so that false-alarm probabilities have a finite sum."""
    # Most of the budget goes to the first steps: runs are short, and early baselines are the least certain.
    early, late = np.log1p(np.minimum(step_counts, 200) / 80), np.log(np.maximum(step_counts, 200) / 200)
    # The last two factors would be 2 for normal noise of known size. Rates are skewed, and their noise is estimated.
    return np.sqrt(3.55**2 + 13 * early + 3.3 * late - 3.7 * np.log(alpha_fraction))


def _compute_window_weights(window: IntArray, step_counts: IntArray) -> FloatArray:
    """Below 1 for the windows that cause most false alarms: long ones, and short ones after the first steps."""
    return np.where(window > 28, 0.88, 1 - 0.08 * (window < 6) * np.minimum(step_counts / 20, 1))


def estimate_onset(values: FloatArray) -> int:
    """The index at which the ramp starts, in the least-squares fit of a constant followed by a linear ramp."""
    reversed_values = (values - values.mean())[:0:-1]
    steps = np.arange(1.0, len(values))
    ramp_sum = steps * (steps + 1) / 2
    ramp_variation = ramp_sum * (2 * steps + 1) / 3 - ramp_sum**2 / len(values)
    fit = np.cumsum(np.cumsum(reversed_values)) ** 2 / ramp_variation
    return len(values) - 1 - int(np.argmax(fit))


def _compute_sampling_variance(group_count: float, group_size: float) -> float:
    return (1 + GROUP_CORRELATION * (group_size - 1)) / (group_count * group_size)


@cache
def _build_batch_tables() -> tuple[NDArray[np.uint64], FloatArray]:
    """For each rate on a grid, a bit mask of the batch sizes (1 to 64) that can produce it; each size's variance."""
    masks = np.zeros(_GRID_SIZE + 1, np.uint64)
    variances = []
    for size in range(1, 65):
        exact = np.arange(size + 1) * _GRID_SIZE / size
        masks[np.concatenate([np.floor(exact), np.ceil(exact)]).astype(int)] |= np.uint64(1 << (size - 1))
        group_size = min(size, DEFAULT_GROUP_SIZE)
        variances.append(_compute_sampling_variance(size / group_size, group_size))
    return masks, np.array([*variances, _compute_sampling_variance(DEFAULT_GROUP_COUNT, DEFAULT_GROUP_SIZE)])


@cache
def _build_window_tables() -> tuple[FloatArray, FloatArray, FloatArray]:
    """By window length: its mean's variance under unit white and AR(1) noise, and covariance with the prior step."""
    weights = np.arange(WINDOW_LENGTHS.max() + 1)
    total = np.maximum(weights.cumsum(), 1)
    pairs = np.outer(weights, weights) * _DECAY.take(np.abs(weights[:, None] - weights), mode="clip")
    ar1_variance = pairs.cumsum(axis=0).cumsum(axis=1).diagonal()
    covariance = (weights * _DECAY.take(weights, mode="clip")).cumsum()
    return (weights**2).cumsum() / total**2, ar1_variance / total**2, covariance / total


def _compute_contrast_variances(
    window: IntArray, baseline_length: IntArray, gap: IntArray
) -> tuple[FloatArray, FloatArray]:
    """The variance of window mean minus baseline mean, `gap` steps apart, under unit white and AR(1) noise."""
    white_noise_variance, ar1_variance, covariance = _build_window_tables()
    denominator = baseline_length * (1 - AR1_COEFFICIENT)
    baseline_covariance = (1 - _DECAY.take(baseline_length, mode="clip")) / denominator
    baseline = (1 + AR1_COEFFICIENT - 2 * AR1_COEFFICIENT * baseline_covariance) / denominator
    cross_covariance = covariance[window] * _DECAY.take(gap, mode="clip") * baseline_covariance
    return white_noise_variance[window] + 1 / baseline_length, ar1_variance[window] + baseline - 2 * cross_covariance
