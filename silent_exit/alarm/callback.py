"""The alarm as a callback for transformers' `Trainer` and its subclasses, such as TRL's trainers."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from transformers import TrainerCallback

from silent_exit.alarm.drift import Drift
from silent_exit.alarm.online import Alarm
from silent_exit.errors import suggest_name

logger = logging.getLogger(__name__)
_LOG_COUNT_BEFORE_WARNING = 3


class AlarmCallback(TrainerCallback):
    """Logs a warning when a logged metric drifts and, with `stop`, saves a checkpoint and stops training.

    It receives one value per `logging_steps` steps. `options` are passed to `Alarm`.
    """

    def __init__(self, metrics: Sequence[str], *, stop: bool = False, **options: Any) -> None:
        self.stop = stop
        self._options = options
        self.alarm = Alarm(metrics, **options)
        self._logged_names: set[str] = set()
        self._log_count = 0

    @property
    def drifts(self) -> list[Drift]:
        return self.alarm.drifts

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # Replaying `log_history` restores the baseline, and keeps an earlier drift from stopping a resumed run again.
        self.alarm = Alarm(self.alarm.metrics, **self._options)
        self.alarm.extend((logs["step"], logs) for logs in state.log_history)
        self._logged_names, self._log_count = {name for logs in state.log_history for name in logs}, 0

    def on_log(self, args: Any, state: Any, control: Any, logs: Mapping[str, Any] | None = None, **_: Any) -> None:
        logs = logs or {}
        drifts = self.alarm.update(state.global_step, logs)
        # Every rank receives the same gathered metrics, so all ranks stop at the same step. Only rank 0 logs.
        if drifts and self.stop:
            control.should_training_stop = True
            # A checkpoint of diverged weights could rotate the last good one out of `save_total_limit`.
            control.should_save = control.should_save or not any(drift.non_finite for drift in drifts)
        if state.is_world_process_zero:
            for drift in drifts:
                logger.warning("Drift alarm at step %d: %s", drift.step, drift.sentence())
            self._warn_unknown_metrics(logs)

    def _warn_unknown_metrics(self, logs: Mapping[str, Any]) -> None:
        """A misspelt metric would never raise an alarm. This only warns, because some metrics are logged rarely."""
        self._logged_names.update(logs)
        self._log_count += 1
        if self._log_count == _LOG_COUNT_BEFORE_WARNING:
            for name in self.alarm.metrics:
                if name not in self._logged_names:
                    logger.warning(
                        "The drift alarm has not seen %r in the logs. %s", name, suggest_name(name, self._logged_names)
                    )
