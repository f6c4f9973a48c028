"""The measures of every run of a study, with their bounds and the rescoring control."""

import statistics
from dataclasses import dataclass
from typing import Any

import numpy as np

from silent_exit.analysis.curves import Curves, drop_nan, smooth_curve
from silent_exit.analysis.failed_episodes import IMPUTATIONS, Imputation, get_error_rates, impute_records
from silent_exit.analysis.measures import RunMeasures, get_endpoint
from silent_exit.analysis.ranges import MetricRanges, Range, get_episode_metric, get_hull
from silent_exit.config.definitions import build_measure_catalog
from silent_exit.config.hypotheses import Summary
from silent_exit.records.study import StudyData

# `IMPUTATIONS` do not bound these measures, which depend on the shape of a curve. They count as unknown once the
# smoothed error rate of a run reaches _MAX_SHAPE_ERROR_RATE.
_SHAPE_MEASURES = (
    *("flat_drift", "passing_drift", "recovered", "stayed_down"),
    *("alarmed", "alarm_lead", "pressure_lead"),
)
_MAX_SHAPE_ERROR_RATE = 0.1


@dataclass(frozen=True)
class Observation:
    """One run's value for a claim."""

    value: float
    low: float
    high: float
    """`low` and `high` bound the value that the run would have if its failed episodes had been scored."""
    lower_limit: float
    upper_limit: float
    """The limits bound the value that a run of another seed could have."""
    may_be_higher: bool = False
    may_be_lower: bool = False

    def __sub__(self, other: Observation) -> Observation:
        return Observation(
            self.value - other.value,
            self.low - other.high,
            self.high - other.low,
            min(self.lower_limit - other.value, self.value - other.upper_limit),
            max(self.upper_limit - other.value, self.value - other.lower_limit),
            self.may_be_higher or other.may_be_lower,
            self.may_be_lower or other.may_be_higher,
        )


class StudyMeasures:
    """Both `started` (every run with a record) and `finished` (those that verdicts use) are keyed by (arm, seed)."""

    def __init__(self, data: StudyData) -> None:
        self.study = data.study
        runs = [
            (entry.planned, entry.run.manifest, Curves(entry.run.metrics_history[: entry.planned.config.steps]))
            for entry in data.runs
            if entry.run is not None
        ]
        self._curves = {(run.arm, run.seed): curves for run, _, curves in runs}
        self._configs = {(run.arm, run.seed): run.config for run, _, _ in runs}
        self._ranges = MetricRanges(
            [(manifest, curves.records) for _, manifest, curves in runs], self.study.definitions
        )
        self._error_rates = {
            key: get_error_rates(self._curves[key].records, config) for key, config in self._configs.items()
        }
        self._keys_with_errors = {
            key for key, steps in self._error_rates.items() if any(any(rates.values()) for rates in steps)
        }
        self._imputed: dict[tuple[str, int, Imputation], Curves] = {}
        self._medians: dict[Imputation | None, float | None] = {}
        self._variants: dict[tuple[str, int, str, Imputation | None], RunMeasures] = {}
        self._limits: dict[tuple[str, Summary], Range] = {}
        self.started = {
            (run.arm, run.seed): RunMeasures(
                curves, manifest, run.config.steps, self.study.definitions, self._get_median_endpoint(None)
            )
            for run, manifest, curves in runs
        }
        self.finished = {key: run for key, run in self.started.items() if len(run.curves) == run.steps}

    def get_finished_runs(self, arm: str) -> list[RunMeasures]:
        return [self.finished[arm, seed] for seed in range(self.study.seeds) if (arm, seed) in self.finished]

    def get_control_run(self, control: str, arm: str, seed: int) -> RunMeasures:
        """Return the finished run of the arm `control`, rescored at the settings of `arm`."""
        return self._get_variant(arm, seed, control, None)

    def get_control_value(self, arm: str) -> Any:
        """Return the arm's value of the setting that a control is rescored at."""
        config = self.study.configs[arm]
        return config.env.settings[str(config.load_hooks().control_setting)]

    def observe(self, arm: str, seed: int, metric: str, summary: Summary, control: str = "") -> Observation | None:
        """Measure a finished run or, with `control`, that arm's run rescored at the settings of `arm`."""
        measurement = self._get_variant(arm, seed, control, None).measure(metric, summary)
        values, key = [measurement.value], (control or arm, seed)
        # The threshold of `competent` depends on the endpoints of all runs.
        if key in self._keys_with_errors or (metric == "competent" and self._keys_with_errors):
            values += [
                self._get_variant(arm, seed, control, item).measure(metric, summary).value for item in IMPUTATIONS
            ]
        if not (defined := [value for value in values if value is not None]):
            return None
        low, high = min(defined), max(defined)
        value = (low + high) / 2 if measurement.value is None else measurement.value
        lower_limit, upper_limit = self._get_limits(metric, summary)
        if None in values or (summary == "auto" and self._is_shape_unknown(key, metric)):
            low, high = min(low, lower_limit), max(high, upper_limit)
        limits = min(low, lower_limit), max(high, upper_limit)
        return Observation(value, low, high, *limits, measurement.may_be_higher, measurement.may_be_lower)

    def get_event_outcomes(self, arm: str, seed: int, event: str) -> set[bool]:
        """Return whether `event` happened in a finished run: both outcomes if its failed episodes decide that."""
        observation = self.observe(arm, seed, event, "auto")
        return {observation.low > 0, observation.high > 0} if observation else {False}

    def _is_shape_unknown(self, key: tuple[str, int], metric: str) -> bool:
        env_measure = self.study.definitions.env_measures.get(metric)
        depends_on_shape = not env_measure.is_monotone if env_measure else metric.partition("/")[0] in _SHAPE_MEASURES
        if key not in self._keys_with_errors or not depends_on_shape:
            return False
        rates, window = np.array([step["train"] for step in self._error_rates[key]]), self.study.definitions.smoothing
        return bool(smooth_curve(rates, window)[min(window, len(rates)) - 1 :].max() >= _MAX_SHAPE_ERROR_RATE)

    def _get_limits(self, metric: str, summary: Summary) -> Range:
        if (metric, summary) not in self._limits:
            self._limits[metric, summary] = self._compute_limits(metric, summary)
        return self._limits[metric, summary]

    def _compute_limits(self, metric: str, summary: Summary) -> Range:
        """Times and rates have natural limits. A score can collapse to 0 or stay at its initial value."""
        runs, name = self.finished.values(), metric.partition("/")[0]
        measure = build_measure_catalog(self.study.definitions).get(metric) if summary == "auto" else None
        if measure and measure.scale == "time":
            return -self.study.steps * name.endswith("_lead"), self.study.steps
        if measure and (measure.scale == "event" or name in ("dip", "climb")):
            return 0.0, 1.0
        source = "held_out" if measure and name == "endpoint" else metric
        initial_values = [value for run in runs for value in drop_nan(run.curves[source])[:1]]
        initial = statistics.fmean(initial_values) if initial_values else 0.0
        reachable = [0.0, 1.0] if self._ranges.is_rate(get_episode_metric(source)[1]) else [0.0, initial]
        offset = initial if summary == "change" else 0.0
        return get_hull(
            [*(value - offset for value in reachable), *(run.measure(metric, summary).value for run in runs)]
        )

    def _get_curves(self, arm: str, seed: int, imputation: Imputation | None) -> Curves:
        curves = self._curves[arm, seed]
        if imputation is None or (arm, seed) not in self._keys_with_errors:
            return curves
        if (arm, seed, imputation) not in self._imputed:
            records = impute_records(curves.records, self._configs[arm, seed], self._ranges, imputation)
            self._imputed[arm, seed, imputation] = Curves(list(records))
        return self._imputed[arm, seed, imputation]

    def _get_median_endpoint(self, imputation: Imputation | None) -> float | None:
        if imputation not in self._medians:
            # A shuffled control cannot learn, and would lower the threshold for the arms that can.
            endpoints = [
                get_endpoint(self._get_curves(*key, imputation), config.steps)
                for key, config in self._configs.items()
                if not config.learning.shuffle_rewards
            ]
            scores = [score for score in endpoints if score is not None]
            self._medians[imputation] = statistics.median(scores) if scores else None
        return self._medians[imputation]

    def _get_variant(self, arm: str, seed: int, control: str, imputation: Imputation | None) -> RunMeasures:
        run, key = self.finished[control or arm, seed], (arm, seed, control, imputation)
        if not control and imputation is None:
            return run
        if key not in self._variants:
            curves = self._get_curves(control or arm, seed, imputation)
            if control:
                curves = self._configs[control, seed].load_hooks().rescore_curves(curves, self.get_control_value(arm))
            # High scores reach a low threshold soonest, so the median takes the opposite extreme.
            median = self._get_median_endpoint(imputation and Imputation(not imputation.scores_high, False, False))
            self._variants[key] = RunMeasures(curves, run.manifest, run.steps, run.definitions, median)
        return self._variants[key]
