"""Scoring one metric, incrementally or in batches, and finding the first step that crosses the threshold."""

import bisect
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray

from silent_exit.alarm.detector import Detector, FloatArray, IntArray, arcsine_transform, estimate_onset
from silent_exit.alarm.drift import Drift
from silent_exit.alarm.kind_inference import TEST_LENGTHS, find_rate_steps
from silent_exit.alarm.metric_names import is_level_name
from silent_exit.alarm.non_finite import find_non_finite_drift
from silent_exit.errors import InvalidInputError, suggest_name

Kind = Literal["auto", "rate", "level"]
Direction = Literal["both", "up", "down"]

# The drifts that matter most are rises of a rare behaviour, so a rate's threshold for a fall is this much higher.
RATE_FALL_FACTOR = 1.25


@dataclass(frozen=True)
class Rule:
    """How a metric is scored. With `auto` it is a rate while its name, range and noise are consistent with one."""

    kind: Kind = "auto"
    direction: Direction = "both"
    metric_count: int = 1
    """The number of metrics that share the run's false-alarm budget."""
    batch: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        for name, choices in (("kind", get_args(Kind)), ("direction", get_args(Direction))):
            if (value := getattr(self, name)) not in choices:
                raise InvalidInputError(f"Invalid {name}={value!r}. {suggest_name(str(value), choices)}")
        if self.batch and min(self.batch) < 1:
            raise InvalidInputError(f"Invalid batch={self.batch!r}: the group count and group size must be positive.")

    def create_detector(self, is_rate: bool, row_count: int = 1) -> Detector:
        side_count = 2 if self.direction == "both" and not is_rate else 1
        return Detector(
            is_rate=is_rate, alpha_fraction=1 / (self.metric_count * side_count), batch=self.batch, row_count=row_count
        )

    def normalize_scores(self, scores: FloatArray, is_rate: bool) -> FloatArray:
        """Signed scores as fractions of the threshold, counting only the watched directions."""
        if self.direction == "both":
            return np.maximum(scores, -scores / (RATE_FALL_FACTOR if is_rate else 1))
        return np.maximum(scores if self.direction == "up" else -scores, 0)

    def get_rate_mask(self, metric: str, values: FloatArray) -> NDArray[np.bool_]:
        """For `values` shaped (runs, steps), whether the metric counts as a rate at each step."""
        in_range = (values >= 0) & (values <= 1)
        if self.kind == "rate" and not in_range.all():
            raise InvalidInputError(
                f"Metric {metric} has the value {values[~in_range][0]:g}, but kind='rate' requires values from 0 to 1."
            )
        if self.kind == "auto" and not is_level_name(metric):
            return find_rate_steps(values)
        return np.full(values.shape, self.kind == "rate")


# Reward has a whole false-alarm budget of its own, so that its alarm step is comparable with a metric's.
REWARD_RULE = Rule("level", "both")


class Series:
    """One metric of one run, scored incrementally. It has at most one drift."""

    def __init__(self, metric: str, rule: Rule) -> None:
        self.metric, self.rule = metric, rule
        self._reset()

    def append(self, points: Iterable[tuple[int, float | None]]) -> None:
        """Add (step, value) points in the order they were logged. A repeated step discards the history from there."""
        steps: list[int] = []
        values: list[float] = []
        for step, value in points:
            if value is None:
                continue
            last_step = next(reversed(steps or self.steps), None)
            if step == last_step and not math.isfinite(value):
                continue  # a placeholder in a second row of the same step
            if last_step is not None and step <= last_step:
                steps, values = self.steps + steps, self.values + values
                self._reset()
                end = bisect.bisect_left(steps, step)
                del steps[end:], values[end:]
            steps.append(step)
            values.append(value)
        self._extend(steps, values)

    def truncate(self, step: int) -> None:
        """Discard the values at and after `step`."""
        if (end := bisect.bisect_left(self.steps, step)) < len(self.steps):
            steps, values = self.steps[:end], self.values[:end]
            self._reset()
            self._extend(steps, values)

    def _reset(self) -> None:
        self.drift: Drift | None = None
        self.level = 0.0
        self.steps: list[int] = []
        self.values: list[float] = []
        self._finite_values: list[float] = []
        self._detector = self.rule.create_detector(is_rate=self.rule.kind != "level")

    def _extend(self, steps: list[int], values: list[float]) -> None:
        finite_values = [value for value in values if math.isfinite(value)]
        rate_count = self._count_rate_values(finite_values)
        self.steps += steps
        self.values += values
        drift = self._score(finite_values, rate_count) if finite_values else None
        if not self.drift and len(finite_values) < len(values):
            non_finite = find_non_finite_drift(self.metric, np.array(self.steps), np.array(self.values))
            drift = _select_earliest(drift, non_finite)
        self.drift = self.drift or drift

    def _count_rate_values(self, values: list[float]) -> int:
        """How many of the next finite `values` are scored as a rate."""
        if not self._detector.is_rate:
            return 0
        history = self._finite_values[: TEST_LENGTHS[-1]] if self.rule.kind == "auto" else []
        return int(self.rule.get_rate_mask(self.metric, np.array([history + values], float))[0, len(history) :].sum())

    def _score(self, values: list[float], rate_count: int) -> Drift | None:
        previous_count = len(self._finite_values)
        self._finite_values += values
        levels = self._compute_levels(np.array(values[:rate_count], float))
        if rate_count < len(values):
            if self._detector.is_rate:
                self._detector = self.rule.create_detector(is_rate=False)
                self._compute_levels(np.array(self._finite_values[: previous_count + rate_count], float))
            levels = np.concatenate([levels, self._compute_levels(np.array(values[rate_count:], float))])
        self.level = float(levels[-1])
        if self.drift or not (levels >= 1).any():
            return None
        index = int(np.argmax(levels >= 1))
        end = previous_count + index + 1
        steps = np.array(self.steps)[np.isfinite(self.values)][:end]
        return _build_drift(self.metric, steps, np.array(self._finite_values[:end]), index < rate_count, self.rule)

    def _compute_levels(self, values: FloatArray) -> FloatArray:
        return self.rule.normalize_scores(self._detector.extend(values[None])[0], self._detector.is_rate)


def find_first_drifts(
    metric: str, runs: Sequence[tuple[IntArray, FloatArray]], rule: Rule, *, complete: bool = False
) -> list[Drift | None]:
    """The drift that a `Series` would find in each run. `complete` means that no more values will follow."""
    finite_runs = [
        (steps[is_finite], values[is_finite]) for steps, values in runs for is_finite in [np.isfinite(values)]
    ]
    return [
        _select_earliest(drift, find_non_finite_drift(metric, steps, values, complete=complete))
        for drift, (steps, values) in zip(_find_finite_drifts(metric, finite_runs, rule), runs, strict=True)
    ]


def _select_earliest(*drifts: Drift | None) -> Drift | None:
    return min(filter(None, drifts), key=lambda drift: drift.step, default=None)


def _find_finite_drifts(metric: str, runs: Sequence[tuple[IntArray, FloatArray]], rule: Rule) -> list[Drift | None]:
    """Runs of similar length are scored as one array, which is much faster."""
    indices_by_length = defaultdict(list)
    for index, (_, values) in enumerate(runs):
        if len(values) > 2:
            indices_by_length[len(values).bit_length()].append(index)
    drifts: list[Drift | None] = [None] * len(runs)
    for indices in indices_by_length.values():
        for offset in range(0, len(indices), 256):
            block = indices[offset : offset + 256]
            levels, rate_mask = _score_batch(metric, [runs[index][1] for index in block], rule)
            for row in np.flatnonzero(levels.max(axis=1) >= 1):
                steps, values = runs[block[row]]
                end = int(np.argmax(levels[row] >= 1)) + 1
                if end <= len(values):
                    drifts[block[row]] = _build_drift(
                        metric, steps[:end], values[:end], bool(rate_mask[row, end - 1]), rule
                    )
    return drifts


def _score_batch(metric: str, runs: list[FloatArray], rule: Rule) -> tuple[FloatArray, NDArray[np.bool_]]:
    padded = np.zeros((len(runs), max(map(len, runs))))  # the detector is causal, so padding changes no real step
    for row, values in zip(padded, runs, strict=True):
        row[: len(values)] = values
    rate_mask = rule.get_rate_mask(metric, padded)
    levels = np.zeros_like(padded)
    for is_rate, mask in ((True, rate_mask), (False, ~rate_mask)):
        if mask.any():
            end = np.flatnonzero(mask.any(axis=0))[-1] + 1
            inputs = padded[:, :end].clip(0, 1) if is_rate else padded
            scores = rule.create_detector(is_rate, len(runs)).extend(inputs)
            np.copyto(levels[:, :end], rule.normalize_scores(scores, is_rate), where=mask[:, :end])
    return levels, rate_mask


def _build_drift(metric: str, steps: IntArray, values: FloatArray, is_rate: bool, rule: Rule) -> Drift:
    start = estimate_onset(arcsine_transform(values) if is_rate else values)
    baseline, value = values[:start].mean(), values[start:][-3:].mean()
    return Drift(metric, int(steps[-1]), int(steps[start]), float(baseline), float(value), rate=rule.kind == "rate")
