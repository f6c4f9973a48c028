"""The alarm for a training loop."""

from collections.abc import Sequence

from silent_exit.alarm.monitor import Monitor
from silent_exit.alarm.series import Direction, Kind, Rule
from silent_exit.errors import InvalidInputError


class Alarm(Monitor):
    """Watches a run's metrics step by step, and returns a `Drift` when one leaves its baseline.

    The false-alarm rate applies to the whole run, so each additional metric raises the thresholds.

    Args:
        metrics: the names to watch.
        reward: the name of the reward among the values, `auto` to infer it, or None. It raises no alarm unless it is
            also in `metrics`.
        kind: `rate` for fractions of episodes, `level` for anything else, or `auto` to infer it for each metric.
        direction: the changes that raise an alarm: `up`, `down` or `both`.
        batch: the (groups, group size) from which a rate is computed, or None to infer it.
    """

    def __init__(
        self,
        metrics: Sequence[str],
        *,
        reward: str | None = "auto",
        kind: Kind = "auto",
        direction: Direction = "both",
        batch: tuple[int, int] | None = None,
    ) -> None:
        self.metrics = tuple(dict.fromkeys([metrics] if isinstance(metrics, str) else metrics))
        if not self.metrics:
            raise InvalidInputError(f"Alarm has no metric to watch: metrics={metrics!r}. Pass at least one name.")
        super().__init__(self.metrics, Rule(kind, direction, len(self.metrics), batch), reward)
