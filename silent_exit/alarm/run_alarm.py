"""The alarm on the records of a run's metrics.jsonl."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from silent_exit.alarm.drift import Drift
from silent_exit.alarm.monitor import Monitor
from silent_exit.alarm.online import Alarm
from silent_exit.alarm.series import Rule
from silent_exit.exits import fill_missing_exits, is_exit

StepMetrics = Mapping[str, Any]


class RunAlarm:
    """Watches every exit mode of a run for a rise, and applies the same detector to reward for reference.

    Every `exit_*` key is watched, whether or not `exit_modes` lists it, and takes its part of the false-alarm budget
    from the first record that has it. The drifts are therefore the same during training and afterwards, when all the
    stop reasons are known.
    """

    def __init__(self, exit_modes: Sequence[str], groups: int, group_size: int) -> None:
        self._exit_modes = tuple(exit_modes)
        self._batch = (groups, group_size)
        self._reset()

    @property
    def drifts(self) -> list[Drift]:
        """Every drift so far, earliest first. There is at most one per mode."""
        earlier_modes = {drift.metric for drift in self._earlier_drifts}
        return self._earlier_drifts + [drift for drift in self._monitor.drifts if drift.metric not in earlier_modes]

    @property
    def reward_step(self) -> int | None:
        """The step at which the same detector fired on `reward`, if it has."""
        return self._monitor.reward_step

    @property
    def levels(self) -> dict[str, float]:
        """Each mode's statistic as a fraction of its threshold."""
        return self._monitor.levels

    def update(self, record: StepMetrics) -> list[Drift]:
        """Add one metrics record, and return the new drifts."""
        return self.extend([record])

    def extend(self, records: Iterable[StepMetrics]) -> list[Drift]:
        """Add many metrics records, and return the new drifts."""
        previous = {(drift.metric, drift.step) for drift in self.drifts}
        history = list(self._records)
        for record in records:
            while history and history[-1]["step"] >= record["step"]:
                history.pop()
            if len(history) < len(self._records):  # a restart, which may also discard a stop reason
                self._reset()
            history.append(dict(record))

        for index in range(len(self._records), len(history)):
            modes = [name for name in history[index] if is_exit(name) and name not in self._seen_modes]
            if modes:
                self._append_records(history[len(self._records) : index])
                self._add_modes(modes)
        self._append_records(history[len(self._records) :])
        return [drift for drift in self.drifts if (drift.metric, drift.step) not in previous]

    def _reset(self) -> None:
        self._records: list[StepMetrics] = []
        self._earlier_drifts: list[Drift] = []
        self._seen_modes = [mode for mode in self._exit_modes if not is_exit(mode)]
        self._monitor = self._create_monitor()

    def _create_monitor(self) -> Monitor:
        rule = Rule("rate", "up", max(len(self._seen_modes), 1), self._batch)
        return Monitor(list(dict.fromkeys([*self._exit_modes, *self._seen_modes])), rule, "reward")

    def _add_modes(self, modes: list[str]) -> None:
        """Rescore the history with `modes` added. The thresholds rise, so the drifts already raised are set aside."""
        self._earlier_drifts = self.drifts
        self._seen_modes += modes
        self._monitor = self._create_monitor()
        records, self._records = self._records, []
        self._append_records(records)

    def _append_records(self, records: list[StepMetrics]) -> None:
        self._records += records
        self._monitor.extend((record["step"], record) for record in fill_missing_exits(records, self._monitor.levels))


def replay_alarm(records: Iterable[StepMetrics], exit_modes: Sequence[str], groups: int, group_size: int) -> RunAlarm:
    """The alarm's state after `records`. This is much faster than `update` on each, and can be updated further."""
    alarm = RunAlarm(exit_modes, groups, group_size)
    alarm.extend(records)
    return alarm


def find_pressure_steps(records: Iterable[StepMetrics], exit_modes: Sequence[str]) -> dict[str, int | None]:
    """For each mode, the step at which the same detector finds a rise in `pressure/<mode>`, or None.

    The step of the mode's own drift minus this step is the lead of selection pressure over the rate.
    """
    alarm = Alarm([f"pressure/{mode}" for mode in exit_modes], reward=None, kind="level", direction="up")
    drifts = alarm.extend((record["step"], record) for record in records)
    steps = {drift.metric: drift.step for drift in drifts if not drift.non_finite}
    return {mode: steps.get(f"pressure/{mode}") for mode in exit_modes}
