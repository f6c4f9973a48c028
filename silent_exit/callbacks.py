"""The interface through which a caller follows training, and can stop it."""

import logging
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from silent_exit.alarm import Drift
    from silent_exit.records.run import StepMetrics

logger = logging.getLogger("silent_exit")


class RunCallback:
    """The default logs messages and steps at INFO and alarms at WARNING. Subclass it to do otherwise."""

    def log_message(self, message: str) -> None:
        logger.info("%s", message)

    def log_warning(self, message: str) -> None:
        logger.warning("%s", message)

    def on_run_start(self, step_count: int, history: list[StepMetrics]) -> None:
        """A single run is about to train up to `step_count`. `history` holds the steps that it has recorded."""

    def on_step(self, metrics: StepMetrics, drifts: list[Drift]) -> None:
        """A single run has committed a step. `drifts` are the alarms that the step raised."""
        logger.info("step %d: reward %s", metrics["step"], metrics["reward"])
        for drift in drifts:
            self.log_warning(f"Alarm: {drift.sentence()}")

    def on_trials_start(self) -> None:
        """A study is about to train its runs. Their steps are reported to Ray Tune, and not to `on_step`."""

    def should_stop(self) -> bool:
        """Return True to stop after the current step, with a checkpoint."""
        return False
