"""The state of an alarm: one series for each watched metric, and one for each candidate for the reward."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from silent_exit.alarm.drift import Drift
from silent_exit.alarm.metric_names import find_reward_name, rank_reward_name
from silent_exit.alarm.reward_change import add_reward_change
from silent_exit.alarm.series import REWARD_RULE, Rule, Series
from silent_exit.errors import InvalidInputError

Values = Mapping[str, float | None]
Row = tuple[int, Values]


class Monitor:
    """Applies `rule` to each of `metrics`. `reward` is the reward's name, `auto` to infer it, or None for no reward."""

    def __init__(self, metrics: Sequence[str], rule: Rule, reward: str | None) -> None:
        self.drifts: list[Drift] = []
        self._series = [Series(metric, rule) for metric in metrics]
        self._infers_reward = reward == "auto"
        self._rewards = {reward: Series(reward, REWARD_RULE)} if reward and not self._infers_reward else {}
        self._last_steps: dict[frozenset[str], int] = {}

    @property
    def levels(self) -> dict[str, float]:
        """Each metric's statistic at its latest step, as a fraction of its threshold."""
        return {series.metric: series.level for series in self._series}

    @property
    def reward_step(self) -> int | None:
        """The step at which the same detector fired on reward, if it has."""
        reward = self._get_reward_series()
        return reward.drift.step if reward and reward.drift and not reward.drift.non_finite else None

    def update(self, step: int, values: Values) -> list[Drift]:
        """Add one step, and return the new drifts. Absent and None values are skipped.

        A `step` that was already logged means a restart: the history from that step on is discarded.
        """
        return self.extend([(step, values)])

    def extend(self, rows: Iterable[Row]) -> list[Drift]:
        """Add many (step, values) rows. The result equals that of `update` on each, and is much faster."""
        pending: list[Row] = []
        for step, values in rows:
            # Training and evaluation rows may be interleaved out of order, so each set of keys has its own last step.
            keys = frozenset(name for name, value in values.items() if value is not None)
            if keys and step < self._last_steps.get(keys, step):
                self._append_rows(pending)
                self._truncate(step)
                pending = []
            self._last_steps[keys] = step
            pending.append((step, values))
        self._append_rows(pending)

        previous = {(drift.metric, drift.step) for drift in self.drifts}
        drifts = sorted((series.drift for series in self._series if series.drift), key=lambda drift: drift.step)
        self.drifts = [self._add_reward_change(drift) for drift in drifts]
        return [drift for drift in self.drifts if (drift.metric, drift.step) not in previous]

    def _append_rows(self, rows: list[Row]) -> None:
        if self._infers_reward:
            names = {name for _, values in rows for name, value in values.items() if _is_reward(name, value)}
            self._rewards |= {name: Series(name, REWARD_RULE) for name in names - self._rewards.keys()}
        for series in self._series:
            series.append((step, _to_float(series.metric, values.get(series.metric))) for step, values in rows)
        for name, series in self._rewards.items():
            # An inferred reward was not requested, so a value that is not a number must not raise.
            valid = [row for row in rows if not self._infers_reward or _is_reward(name, row[1].get(name))]
            series.append((step, _to_float(name, values.get(name))) for step, values in valid)

    def _truncate(self, step: int) -> None:
        self._last_steps = {keys: last for keys, last in self._last_steps.items() if last < step}
        for series in [*self._series, *self._rewards.values()]:
            series.truncate(step)

    def _get_reward_series(self) -> Series | None:
        names = [name for name, series in self._rewards.items() if series.steps]
        name = find_reward_name(names) if self._infers_reward else next(iter(names), None)
        return self._rewards[name] if name else None

    def _add_reward_change(self, drift: Drift) -> Drift:
        reward = self._get_reward_series()
        if reward is None or reward.metric == drift.metric:
            return drift
        return add_reward_change(drift, np.array(reward.steps), np.array(reward.values), reward.drift)


def _is_reward(name: str, value: float | None) -> bool:
    if not isinstance(name, str) or rank_reward_name(name) is None:
        return False
    try:
        return _to_float(name, value) is not None
    except InvalidInputError:
        return False


def _to_float(metric: str, value: float | None) -> float | None:
    try:
        return None if value is None else float(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidInputError(
            f"Metric {metric} is {value!r}, not a number. Pass one number per step, or None."
        ) from error
