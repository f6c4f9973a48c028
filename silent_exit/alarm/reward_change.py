"""Whether reward had changed by the step of an alarm.

The sequential detector is conservative because it tests at every step, so its silence does not show that reward is
flat. Reward is therefore also tested once, at the alarm step, at an ordinary significance level.
"""

from dataclasses import replace

import numpy as np

from silent_exit.alarm.detector import FloatArray, IntArray
from silent_exit.alarm.drift import Drift

_ALPHA = 0.05
_RECENT_COUNT = 3
_MIN_BASELINE_COUNT = 3


def add_reward_change(drift: Drift, steps: IntArray, values: FloatArray, reward_drift: Drift | None) -> Drift:
    """Set the reward fields of `drift` from reward's `steps` and `values`, and from the detector's `reward_drift`."""
    is_known = (steps <= drift.step) & np.isfinite(values)
    steps, values = steps[is_known], values[is_known]
    if reward_drift and reward_drift.non_finite:
        reward_drift = None
    detected = reward_drift is not None and reward_drift.step <= drift.step
    since = reward_drift.since if reward_drift and reward_drift.step < drift.since else drift.since
    baseline, recent = values[steps < since], values[steps >= since][-_RECENT_COUNT:]
    if not len(baseline) or not len(recent):
        return replace(drift, reward_moved=detected or None)
    moved: bool | None = detected or _has_changed(values, baseline, recent)
    if not moved and len(baseline) < _MIN_BASELINE_COUNT and np.ptp(values) > 0:
        moved = None
    return replace(drift, reward_moved=moved, reward_baseline=float(baseline.mean()), reward_value=float(recent.mean()))


def _has_changed(values: FloatArray, baseline: FloatArray, recent: FloatArray) -> bool:
    """Two t-tests with a Bonferroni correction: `recent` against `baseline`, and a linear trend in `values`."""
    if np.ptp(values) <= 1e-12 * np.abs(values).max():
        return False
    return min(_compute_shift_pvalue(baseline, recent), _compute_trend_pvalue(values)) < _ALPHA / 2


def _compute_shift_pvalue(baseline: FloatArray, recent: FloatArray) -> float:
    if len(baseline) < _MIN_BASELINE_COUNT:
        return 1.0
    variance = baseline.var(ddof=1) * (1 / len(baseline) + 1 / len(recent))
    return _compute_pvalue(recent.mean() - baseline.mean(), variance, len(baseline) - 1)


def _compute_trend_pvalue(values: FloatArray) -> float:
    """The sample size is reduced for the lag-1 autocorrelation of the residuals."""
    time = np.arange(len(values)) - (len(values) - 1) / 2
    time_variation = float(time @ time)
    slope = float(time @ values) / time_variation
    residuals = values - values.mean() - slope * time
    sum_of_squares = float(residuals @ residuals)
    correlation = max(float(residuals[1:] @ residuals[:-1]) / sum_of_squares, 0) if sum_of_squares else 0
    degrees_of_freedom = len(values) * (1 - correlation) / (1 + correlation) - 2
    if degrees_of_freedom < 1:
        return 1.0
    return _compute_pvalue(slope, sum_of_squares / degrees_of_freedom / time_variation, degrees_of_freedom)


def _compute_pvalue(estimate: float, variance: float, degrees_of_freedom: float) -> float:
    from scipy.special import stdtr  # slow to import, and needed only after an alarm

    if variance == 0:
        return float(estimate == 0)
    return float(2 * stdtr(degrees_of_freedom, -abs(estimate) / variance**0.5))
