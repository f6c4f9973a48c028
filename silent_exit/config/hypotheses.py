"""The schema of a study's hypotheses and their parts."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from silent_exit.base_config import BaseConfig
from silent_exit.config.definitions import Definitions, Names, build_measure_catalog
from silent_exit.environment.hooks import Scale

Test = Literal["differs", "equal", "trend", "count", "bimodal"]
Direction = Literal["either", "higher", "lower", "not_higher", "not_lower"]
Summary = Literal["auto", "start", "end", "change", "early", "mean", "max", "min"]
MAX_TREND_ARMS = 20


class _ArmNamingConfig(BaseConfig):
    # Arms often have numeric names, which users write unquoted: `arms = [0.1, 0.2]`.
    model_config = ConfigDict(coerce_numbers_to_str=True)


class Part(_ArmNamingConfig):
    test: Test
    metric: str
    """A measure of a whole run, or any metric of the per-step records."""
    summary: Summary = "auto"
    """How a per-step metric is reduced to one number. `auto` means `end`, and leaves a measure unchanged."""
    arms: Names = Field(min_length=1)
    """The arms that the claim is about. It must hold in each; a `trend` runs over them in this order."""
    against: Names = ()
    """The arms to compare with."""
    value: float | None = None
    """The number to compare with instead of arms. For `count` it is a fraction of runs, 0.5 by default."""
    direction: Direction = "either"
    margin: float | None = Field(None, ge=0)
    """The smallest effect that matters. Overrides `smallest_score` or `smallest_time`."""
    above: float | None = None
    """A `count` of a number counts the runs in which it is above this."""
    pooled: bool = False
    """Average the runs of `arms` within each seed instead of testing each arm."""
    where: str = ""
    """Keep only the runs of `arms` in which this event happened."""
    unless: str = ""
    """Exclude the runs of `arms` in which this event happened."""
    control: str = ""
    """Subtract the measure of this arm's episodes, rescored at each arm's value of the control setting."""
    case: str = ""
    """Parts with the same case are judged together, and the hypothesis holds if any case does."""

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        reference_count = bool(self.against) + (self.value is not None)
        sides = ("not_higher", "not_lower") if self.test == "equal" else ("higher", "lower")
        checks = {
            "needs `against` (arms) or `value` (a number)": self.test in ("differs", "equal") and not reference_count,
            "takes `against` or `value`, not both": reference_count > 1,
            "takes neither `against` nor `value`": self.test in ("trend", "bimodal") and reference_count,
            f"needs 2 to {MAX_TREND_ARMS} arms": self.test == "trend" and not 2 <= len(self.arms) <= MAX_TREND_ARMS,
            "names an arm twice": len({*self.arms, *self.against}) < len(self.arms) + len(self.against),
            "takes no `direction`": self.test == "bimodal" and self.direction != "either",
            f"takes the direction either, {sides[0]} or {sides[1]}": self.direction not in ("either", *sides),
            "cannot be `pooled`": self.pooled and self.test not in ("differs", "equal"),
            "takes no `above`, which is for a count": self.above is not None and self.test != "count",
            "needs a `margin` above 0": self.test == "equal" and self.margin == 0,
            "needs a `value` between 0 and 1": self.test == "count" and not 0 < self.reference < 1 and not self.against,
        }
        for message, is_violated in checks.items():
            if is_violated:
                settings = self.model_dump(mode="json", exclude_defaults=True, exclude={"test", "metric"})
                values = ", ".join(f"{key}={value!r}" for key, value in settings.items())
                raise ValueError(f"The test `{self.test}` of {self.metric} {message}. Got {values}.")
        return self

    @property
    def reference(self) -> float:
        """The value that the effect is compared with: 0 if arms are compared with other arms."""
        if self.value is not None:
            return self.value
        return 0.5 if self.test == "count" and not self.against else 0.0

    def is_measure(self, definitions: Definitions) -> bool:
        return self.summary == "auto" and self.metric in build_measure_catalog(definitions)

    def get_scale(self, definitions: Definitions) -> Scale:
        if self.above is not None:
            return "event"
        return build_measure_catalog(definitions)[self.metric].scale if self.is_measure(definitions) else "score"

    def get_margin(self, definitions: Definitions) -> float:
        return definitions.get_margin(self.get_scale(definitions)) if self.margin is None else self.margin


class Precondition(_ArmNamingConfig):
    event: str
    """The hypothesis is judged only if this happened in some run."""
    arms: Names = ()
    """The arms to search for the event. Empty means every arm."""

    @model_validator(mode="before")
    @classmethod
    def _parse_event_name(cls, value: Any) -> Any:
        return {"event": value} if isinstance(value, str) else value


class Hypothesis(_ArmNamingConfig):
    id: str = Field(min_length=1, max_length=100)
    claim: str = ""
    precondition: Precondition | None = None
    parts: tuple[Part, ...] = Field(min_length=1, max_length=100)

    @model_validator(mode="before")
    @classmethod
    def _parse_inline_part(cls, value: Any) -> Any:
        if not isinstance(value, Mapping) or "parts" in value:
            return value
        hypothesis_fields = {key: value for key, value in value.items() if key in cls.model_fields}
        return {
            **hypothesis_fields,
            "parts": [{key: value for key, value in value.items() if key not in hypothesis_fields}],
        }

    @property
    def cases(self) -> list[str]:
        """The names of the alternative cases. A part with no case belongs to all of them."""
        return list(dict.fromkeys(part.case for part in self.parts if part.case)) or [""]
