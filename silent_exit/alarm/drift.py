"""The result of an alarm, and the sentence that describes it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Drift:
    """A metric has left its baseline."""

    metric: str
    step: int
    """The step at which the alarm was raised."""
    since: int
    """The step at which the drift is estimated to have started."""
    baseline: float
    value: float | None
    """The mean of the last three steps, or of those from `since` if they are fewer. None if they are not finite."""
    reward_moved: bool | None = None
    """Whether reward had changed significantly by `step`. None if there is no reward, or too few values of it."""
    rate: bool = False
    """Whether the metric is known to be a fraction of episodes, and so is shown as a percentage."""
    reward_baseline: float | None = None
    """The mean reward before `since`, or before reward's own drift if that was detected earlier."""
    reward_value: float | None = None
    """The mean of the last three rewards, or of those after the baseline if they are fewer."""

    @property
    def non_finite(self) -> bool:
        """Whether the metric became NaN or infinite at `since`."""
        return self.value is None

    def sentence(self) -> str:
        """What drifted, since which step, and how reward has changed."""
        if self.value is None:
            return f"{self.metric} stopped being finite at step {self.since}{self._describe_reward()}."
        verb = "risen" if self.value > self.baseline else "fallen"
        before, after = _format_pair(self.baseline, self.value, self.rate)
        return f"{self.metric} has {verb} from {before} to {after} since step {self.since}{self._describe_reward()}."

    def _describe_reward(self) -> str:
        if self.reward_baseline is None or self.reward_value is None:
            return ", and reward has moved too" if self.reward_moved else ""
        if self.reward_moved:
            before, after = _format_pair(self.reward_baseline, self.reward_value, rate=False)
            return f", and reward has moved too, from {before} to {after}"
        change = f"from {self.reward_baseline:.3g} to {self.reward_value:.3g}"
        if self.reward_moved is None:
            return f", and reward has gone {change} (too few values to test)"
        return f", and reward has not moved beyond its noise ({change})"


def _format_pair(before: float, after: float, rate: bool) -> tuple[str, str]:
    """Both numbers, with enough significant digits to distinguish them."""
    for digits in range(3, 17):
        first, second = (f"{100 * x:.{digits}g}%" if rate else f"{x:.{digits}g}" for x in (before, after))
        if first != second or before == after:
            break
    return first, second
