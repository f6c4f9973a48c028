"""The values that a metric can take in a study, whether in one episode or in one run."""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property

from silent_exit.config.definitions import Definitions
from silent_exit.environment.spec import STEP_KEYS
from silent_exit.episodes import Purpose
from silent_exit.exits import is_exit
from silent_exit.records.run import Manifest, StepMetrics

Range = tuple[float, float]


def get_hull(values: Iterable[float | None]) -> Range:
    """Return the smallest range that contains 0 and every finite value."""
    finite = [0.0, *(value for value in values if value is not None and math.isfinite(value))]
    return min(finite), max(finite)


def get_episode_metric(key: str) -> tuple[Purpose, str]:
    """Return the episodes that a key of metrics.jsonl averages over, and the metric that it averages."""
    if key == "wage" or key.startswith("probe/"):
        return "probe", key.removeprefix("probe/")
    if key == "held_out":
        return "held_out", "score"
    return ("held_out", key.removeprefix("held_out/")) if key.startswith("held_out/") else ("train", key)


def is_known_rate(metric: str, definitions: Definitions) -> bool:
    """Return whether the name alone identifies `metric` as a fraction of episodes or groups."""
    silent_metrics = [name for names in definitions.silent.values() for name in names]
    return is_exit(metric) or metric in ("dead_groups", definitions.quitting, *silent_metrics)


class MetricRanges:
    """Classifies a study's metrics and bounds their per-episode values, from the records of all its runs."""

    def __init__(self, runs: Sequence[tuple[Manifest, Sequence[StepMetrics]]], definitions: Definitions) -> None:
        self._records = [record for _, records in runs for record in records]
        self._exit_modes = {mode for manifest, _ in runs for mode in manifest.environment.exit_modes}
        self._definitions = definitions
        self._episode_ranges: dict[str, Range] = {}

    @cached_property
    def keys(self) -> list[str]:
        return list(dict.fromkeys(key for record in self._records for key in record))

    def is_score(self, metric: str) -> bool:
        return metric in ("reward", "score", "wage", self._definitions.own_score)

    def is_episode_mean(self, metric: str) -> bool:
        return metric not in STEP_KEYS and not metric.startswith(("seconds/", "pressure/", "min/", "max/"))

    def is_rate(self, metric: str) -> bool:
        """An undeclared metric is a rate if, at every step, it is a whole number of the scored episodes."""
        if metric in self._exit_modes or is_known_rate(metric, self._definitions):
            return True
        if self.is_score(metric) or not self.is_episode_mean(metric):
            return False
        counts = [
            (record[metric], record[metric] * ((record.get("episodes") or 1) - (record.get("errors") or 0)))
            for record in self._records
            if record.get(metric) is not None
        ]
        return bool(counts) and all(0 <= mean <= 1 and abs(count - round(count)) < 1e-6 for mean, count in counts)

    def get_episode_range(self, metric: str) -> Range:
        """Return the values that a failed episode could have had: 0, or anything that a scored episode had."""
        if metric not in self._episode_ranges:
            self._episode_ranges[metric] = self._compute_episode_range(metric)
        return self._episode_ranges[metric]

    def _compute_episode_range(self, metric: str) -> Range:
        keys = [key for key in self.keys if get_episode_metric(key)[1] == metric] + [f"min/{metric}", f"max/{metric}"]
        low, high = get_hull(record.get(key) for record in self._records for key in keys)
        if self.is_rate(metric):
            return low, max(high, 1.0)
        if low < high and all(f"min/{metric}" in record for record in self._records):
            return low, high
        # Older records hold only means, which understate the range of single episodes.
        limit = max(1.0, -2 * low, 2 * high)
        return -limit, limit
