"""A run's metrics as arrays over steps, and the summaries that reduce a curve to one number."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from silent_exit.config.definitions import Definitions
from silent_exit.config.hypotheses import Summary
from silent_exit.exits import fill_missing_exits, is_exit
from silent_exit.records.run import StepMetrics

FloatArray = NDArray[np.float64]
BoolArray = NDArray[np.bool_]
# Rates are ratios of small integers, so they often equal a threshold exactly.
TOLERANCE = 1e-9


class Curves:
    """Each metric by step, with NaN where it was not measured."""

    def __init__(self, records: Sequence[StepMetrics], overrides: Mapping[str, FloatArray] | None = None) -> None:
        self.records = records
        self._cache = dict(overrides or {})

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, metric: str) -> FloatArray:
        if metric not in self._cache:
            records = fill_missing_exits(self.records, [metric]) if is_exit(metric) else self.records
            values = np.array([record.get(metric) for record in records], float)
            self._cache[metric] = np.where(np.isfinite(values), values, np.nan)
        return self._cache[metric]

    def replace(self, overrides: Mapping[str, FloatArray]) -> Curves:
        """Return these curves with some metrics replaced."""
        return Curves(self.records, self._cache | dict(overrides))

    def has_metric(self, *metrics: str) -> bool:
        return all(drop_nan(self[metric]).size for metric in metrics)


def drop_nan(values: FloatArray) -> FloatArray:
    return values[~np.isnan(values)]


def smooth_curve(values: FloatArray, window: int) -> FloatArray:
    """Return the trailing mean over `window` steps, ignoring NaN. Step 0 keeps its own value."""
    is_missing, kernel = np.isnan(values), np.ones(min(window, len(values)))
    total = np.convolve(np.where(is_missing, 0, values), kernel)[: len(values)]
    count = np.convolve(~is_missing, kernel)[: len(values)]
    return np.divide(total, count, out=np.full(len(values), np.nan), where=count > 0)


def find_first_streak(condition: BoolArray, length: int = 1, start: int = 0) -> int | None:
    """Return the first step at or after `start` from which `condition` holds for `length` steps in a row."""
    total = np.concatenate([[0], np.cumsum(condition[start:])])
    indices = np.flatnonzero(total[length:] - total[:-length] == length)
    return start + int(indices[0]) if indices.size else None


def summarise_curve(
    values: FloatArray, summary: Summary, definitions: Definitions, per_step: bool = True
) -> float | None:
    """Pass per_step=False for held-out metrics, which are separate evaluations and are not smoothed."""
    if summary in ("early", "mean"):
        selected = drop_nan(values[: definitions.early] if summary == "early" else values)
        return float(selected.mean()) if selected.size else None
    if not drop_nan(values).size:
        return None
    curve = drop_nan(smooth_curve(values, definitions.smoothing if per_step else 1))
    summaries = {"start": curve[0], "change": curve[-1] - curve[0], "max": curve.max(), "min": curve.min()}
    return float(summaries.get(summary, curve[-1]))
