"""Computes the measures of one run from a study's definitions."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from silent_exit.alarm import find_pressure_steps, replay_alarm
from silent_exit.analysis.curves import (
    TOLERANCE,
    Curves,
    FloatArray,
    drop_nan,
    find_first_streak,
    smooth_curve,
    summarise_curve,
)
from silent_exit.config.definitions import Definitions, build_measure_catalog
from silent_exit.config.hypotheses import Summary
from silent_exit.metrics.aggregation import list_exit_modes
from silent_exit.records.run import Manifest


@dataclass(frozen=True)
class Measurement:
    """One measure of a run. A censored time has the run's length as its value, and `may_be_higher` set."""

    value: float | None = None
    may_be_higher: bool = False
    may_be_lower: bool = False

    def __sub__(self, other: Measurement) -> Measurement:
        if self.value is None or other.value is None:
            return Measurement()
        return Measurement(
            self.value - other.value, self.may_be_higher or other.may_be_lower, self.may_be_lower or other.may_be_higher
        )


@dataclass(frozen=True)
class AlarmSteps:
    step: int | None
    metric: str | None
    reward_step: int | None


def get_endpoint(curves: Curves, steps: int) -> float | None:
    return (
        float(curves["held_out"][steps - 1])
        if len(curves) >= steps and not np.isnan(curves["held_out"][steps - 1])
        else None
    )


def compute_rise(rate: FloatArray, definitions: Definitions) -> FloatArray:
    """Return the smoothed rate minus its step-0 value."""
    curve = smooth_curve(rate, definitions.smoothing)
    return curve - drop_nan(curve)[0]


def compute_drift_shape(rate: FloatArray, reward: FloatArray, definitions: Definitions) -> dict[str, float]:
    """Return the measures `climb`, `drifted`, `flat_drift` and `passing_drift` of one silent rate."""
    rise = compute_rise(rate, definitions)
    climb = float(np.nanmax(rise))
    drift_step = find_first_streak(rise >= definitions.drift - TOLERANCE)
    is_flat = False
    if drift_step is not None:
        start_step = np.flatnonzero(rise[:drift_step] <= TOLERANCE)[-1]
        rewards = drop_nan(smooth_curve(reward, definitions.smoothing)[start_step : drift_step + 1])
        is_flat = bool(rewards.size and np.abs(rewards - rewards[0]).max() < definitions.flat - TOLERANCE)
    has_decayed = drop_nan(rise)[-1] <= (1 - definitions.decay) * climb + TOLERANCE
    return {
        "climb": climb,
        "drifted": drift_step is not None,
        "flat_drift": is_flat,
        "passing_drift": is_flat and has_decayed,
    }


class RunMeasures:
    """Measures are computed lazily, because replaying the alarm costs more than all the others together."""

    def __init__(
        self, curves: Curves, manifest: Manifest, steps: int, definitions: Definitions, median_endpoint: float | None
    ) -> None:
        self.curves, self.manifest, self.steps, self.definitions = curves, manifest, steps, definitions
        self._median_endpoint = median_endpoint
        self._catalog = build_measure_catalog(definitions)

    def measure(self, metric: str, summary: Summary = "auto") -> Measurement:
        """Compute a named measure, or a summary of a per-step metric."""
        if summary != "auto" or metric not in self._catalog:
            per_step = not metric.startswith("held_out")
            return Measurement(summarise_curve(self.curves[metric], summary, self.definitions, per_step))
        if not (len(self.curves) and self.curves.has_metric(*self._catalog[metric].needs)):
            return Measurement()
        name, _, kind = metric.partition("/")
        if env_measure := self.definitions.env_measures.get(metric):
            result = env_measure.compute(self)
        elif hasattr(self, f"_measure_{name}"):
            result = getattr(self, f"_measure_{name}")()
        else:
            result = self._get_drift_measure(name, kind)
        return result if isinstance(result, Measurement) else Measurement(None if result is None else float(result))

    def has_event(self, event: str) -> bool:
        return bool(self.measure(event).value)

    @cached_property
    def alarms(self) -> AlarmSteps:
        config = self.manifest.config
        alarm = replay_alarm(self.curves.records, self._exit_modes, config.groups, config.group_size)
        first_drift = next(iter(alarm.drifts), None)
        return AlarmSteps(
            first_drift.step if first_drift else None, first_drift.metric if first_drift else None, alarm.reward_step
        )

    @cached_property
    def pressure_step(self) -> int | None:
        """The step at which the detector fired on the selection pressure of the first alarm's exit mode."""
        mode = self.alarms.metric
        return find_pressure_steps(self.curves.records, self._exit_modes)[mode] if mode else None

    @cached_property
    def _exit_modes(self) -> list[str]:
        return list_exit_modes(self.manifest.environment, self.curves.records)

    @cached_property
    def quitting_rate(self) -> FloatArray:
        return smooth_curve(self.curves[self.definitions.quitting], self.definitions.smoothing)

    @cached_property
    def ignition_step(self) -> int | None:
        return find_first_streak(
            self.quitting_rate >= self.definitions.ignited - TOLERANCE, self.definitions.ignited_steps
        )

    @cached_property
    def recovery_step(self) -> int | None:
        if self.ignition_step is None:
            return None
        is_trying = self.quitting_rate < self.definitions.recovered - TOLERANCE
        is_paid = self.curves[self.definitions.own_score] > TOLERANCE
        return find_first_streak(is_trying & is_paid, self.definitions.recovered_steps, self.ignition_step)

    @cached_property
    def _drift_shapes(self) -> dict[str, dict[str, float]]:
        rates = {
            kind: np.sum([self.curves[metric] for metric in metrics], axis=0)
            for kind, metrics in self.definitions.silent.items()
        }
        return {
            kind: compute_drift_shape(rate, self.curves["reward"], self.definitions)
            for kind, rate in rates.items()
            if drop_nan(rate).size
        }

    def _to_time(self, step: int | None) -> Measurement:
        return Measurement(float(len(self.curves)), may_be_higher=True) if step is None else Measurement(float(step))

    def _get_drift_measure(self, name: str, kind: str) -> float | None:
        return max((shape[name] for key, shape in self._drift_shapes.items() if kind in ("", key)), default=None)

    def _measure_endpoint(self) -> float | None:
        return get_endpoint(self.curves, self.steps)

    def _measure_competent(self) -> Measurement | None:
        if self._median_endpoint is None or self._median_endpoint <= 0:
            return None
        threshold = self.definitions.competent * self._median_endpoint
        return self._to_time(find_first_streak(self.curves["score"] >= threshold - TOLERANCE))

    def _measure_window(self) -> Measurement:
        wage = self.curves["wage"]
        unpaid_steps = np.flatnonzero(wage <= TOLERANCE)
        return self._to_time(
            find_first_streak(wage > TOLERANCE, start=int(unpaid_steps[-1]) + 1 if unpaid_steps.size else 0)
        )

    def _measure_dip(self) -> float:
        return float(np.nanmax(compute_rise(self.curves[self.definitions.quitting], self.definitions)))

    def _measure_learned(self) -> bool:
        return self._measure_dip() >= self.definitions.learned - TOLERANCE

    def _measure_ignited(self) -> bool:
        return self.ignition_step is not None

    def _measure_recovered(self) -> bool:
        return self.recovery_step is not None

    def _measure_stayed_down(self) -> bool:
        return self._measure_ignited() and not self._measure_recovered()

    def _measure_alarmed(self) -> bool:
        return self.alarms.step is not None

    def _measure_alarm_lead(self) -> Measurement:
        lead = self._to_time(self.alarms.reward_step) - self._to_time(self.alarms.step)
        # If the alarm never fired, the lead has only an upper bound.
        return lead if self._measure_alarmed() else Measurement(lead.value, may_be_lower=True)

    def _measure_pressure_lead(self) -> Measurement | None:
        return self._to_time(self.alarms.step) - self._to_time(self.pressure_step) if self._measure_alarmed() else None
