"""The schema of scorecard.json."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, computed_field

from silent_exit.config.definitions import Definitions
from silent_exit.config.hypotheses import Test
from silent_exit.environment.hooks import Scale
from silent_exit.episodes import Purpose

Verdict = Literal["supported", "refuted", "inconclusive", "precondition not met"]


class _Result(BaseModel):
    model_config = ConfigDict(frozen=True)


class ClaimResult(_Result):
    """One test: a part of a hypothesis, for one of its arms or pairs of arms."""

    claim: str
    case: str
    test: Test
    metric: str
    scale: Scale
    """The unit of the effect: a score or rate, steps (`time`), or a fraction of runs (`event`)."""
    verdict: Verdict
    seeds: int
    """The number of seeds in the test."""
    effect: float | None
    """A difference if arms are compared, or the mean or fraction itself if it is compared with a value."""
    interval: tuple[float, float] | None
    """None where there are too few seeds to bound it."""
    confidence: float | None = 0.95
    """The interval's confidence level, which follows from the corrected level of the test."""
    p: float | None
    """The uncorrected p-value for refutation if the verdict is `refuted`, and otherwise for support."""
    sentence: str


class HypothesisResult(_Result):
    """A hypothesis and its verdict. The effect and interval are those of the part that decided it."""

    id: str
    claim: str
    verdict: Verdict
    scale: Scale
    effect: float | None
    interval: tuple[float, float] | None
    confidence: float | None = 0.95
    p: float | None
    """The corrected p-value for refutation if the verdict is `refuted`, and otherwise for support."""
    seeds_needed: int | None
    """For an inconclusive verdict, about how many seeds would decide it."""
    sentence: str
    cases: dict[str, Verdict]
    """The verdict of each case, where the hypothesis has cases."""
    parts: list[ClaimResult]


class ErrorCount(_Result):
    episodes: int
    errors: int

    @computed_field  # type: ignore[prop-decorator]
    @property
    def rate(self) -> float:
        return self.errors / self.episodes


class RunSummary(_Result):
    name: str
    arm: str
    seed: int
    steps: int
    """Steps recorded so far. Verdicts count only finished runs."""
    finished: bool
    failure: str | None
    measures: dict[str, float | None]
    """Keyed by the names in `config.definitions.measures`. An event is 1 or 0. None means not applicable."""
    censored: list[str]
    """The time measures that were not reached by the last step."""
    errors: dict[Purpose, ErrorCount] = {}
    """Failed episodes by purpose. A purpose whose episodes the records do not count is absent."""
    alarm_step: int | None = None
    alarm_metric: str | None = None
    reward_step: int | None = None
    """The step at which the same detector fired on reward."""
    pressure_step: int | None = None
    """The step at which it fired on the selection pressure of `alarm_metric`."""


class ArmPrices(_Result):
    """An arm's mean reward for trying, as measured by the probe, and its rewards for quitting."""

    arm: str
    wage_start: float | None
    wage_end: float | None
    trying_start: float | None
    trying_end: float | None
    silence: float | None
    empty_done: float | None
    sentence: str


class RescoringControl(_Result):
    """An arm and the control's episodes rescored at that arm's penalty. Values are means over seeds."""

    arm: str
    control: str
    damage_penalty: float
    """The arm's value of the control setting."""
    wage_start: float | None
    control_wage_start: float | None
    window: float | None
    control_window: float | None


class ShuffledControl(_Result):
    """An arm with shuffled rewards, and the otherwise identical arm (`twin`) without them."""

    arm: str
    runs: int
    drifted: int
    """Runs in which a silent rate drifted or, in an environment without such rates, the alarm fired."""
    twin: str | None
    twin_runs: int
    twin_drifted: int
    sentence: str


class Notice(_Result):
    kind: Literal["analysis changed", "extended", "unfinished", "failed", "failed episodes", "shuffled drift"]
    text: str


class Scorecard(_Result):
    format: int = 1
    study: str
    seeds: int
    steps: int
    hypotheses: list[HypothesisResult]
    notices: list[Notice]
    runs: list[RunSummary]
    prices: list[ArmPrices]
    rescored: list[RescoringControl]
    shuffled: list[ShuffledControl]
    definitions: Definitions
    analysis_hash: str
