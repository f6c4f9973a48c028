"""Detecting that a metric has stopped being finite, as opposed to using NaN for steps that did not measure it."""

import numpy as np

from silent_exit.alarm.detector import FloatArray, IntArray
from silent_exit.alarm.drift import Drift
from silent_exit.alarm.metric_names import is_evaluation_name, is_level_name

MIN_STREAK = 3
_MAX_STREAK_PROBABILITY = 1e-4


def find_non_finite_drift(metric: str, steps: IntArray, values: FloatArray, *, complete: bool = False) -> Drift | None:
    """The first streak of NaN or infinite values that is too long to be a gap, given the earlier fraction of gaps.

    Values before the first finite one are ignored. With `complete`, no more values will follow, so a streak of any
    length counts if it ends a series that had no gaps.
    """
    is_finite = np.isfinite(values)
    if is_finite.all() or not is_finite.any():
        return None
    first = int(np.argmax(is_finite))
    steps, values, is_finite = steps[first:], values[first:], is_finite[first:]
    indices = np.arange(len(values))
    streak_start = np.maximum.accumulate(np.where(is_finite, indices + 1, 0))
    streak = indices + 1 - streak_start
    finite_count = np.cumsum(is_finite)
    gap_probability = (streak_start - finite_count + 1) / (streak_start + 2)
    detected = (streak >= MIN_STREAK) & (gap_probability**streak <= _MAX_STREAK_PROBABILITY)
    detected[-1] |= complete and streak[-1] > 0 and streak_start[-1] == finite_count[-1]
    if is_evaluation_name(metric) or not is_level_name(metric):
        # One value followed by NaN is also how a periodic evaluation starts. A training loss has no such gaps.
        detected &= (finite_count > 1) | np.isinf(values)
    if not detected.any():
        return None
    index = int(np.argmax(detected))
    baseline = float(values[:index][is_finite[:index]].mean())
    return Drift(metric, int(steps[index]), int(steps[streak_start[index]]), baseline, None)
