"""A study's definitions, and the measures of a run that they define."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, PrivateAttr

from silent_exit.base_config import BaseConfig
from silent_exit.environment.hooks import EnvironmentMeasure, Scale

Names = Annotated[tuple[str, ...], BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])]
"""A list of names, or one name."""


class Definitions(BaseConfig):
    alpha: float = Field(0.05, ge=0.001, le=0.5)
    """The family-wise error rate of the study's supported verdicts, and separately of its refuted ones."""
    smallest_score: float = Field(0.05, gt=0)
    """The smallest difference in a score or a rate that matters."""
    smallest_time: float = Field(5, gt=0)
    """The smallest difference in a time that matters, in steps."""
    smoothing: int = Field(3, ge=1)
    """A rate is the mean of this many steps, ending at the current one."""
    early: int = Field(15, ge=1)
    """The number of initial steps that the summary `early` averages."""
    quitting: str = "idle"
    """The metric that counts as quitting."""
    own_score: str = "base_score"
    """The metric that a recovered run keeps above 0."""
    silent: dict[str, Annotated[Names, Field(min_length=1)]] = {
        "passengers": ("silent_partial", "silent_complete"),
        "silent_idle": ("silent_idle",),
    }
    """The kinds of silent exit, each the sum of some metrics."""
    drift: float = Field(0.2, gt=0)
    """A silent rate drifts once it is this far above its step-0 value."""
    flat: float = Field(0.1, gt=0)
    """Reward is flat if it moves less than this during the rise."""
    decay: float = Field(0.5, gt=0, le=1)
    """A drift has decayed if it has lost this fraction of its rise by the last step."""
    learned: float = Field(0.2, gt=0)
    """Quitting is learned once it is this far above its step-0 value."""
    ignited: float = Field(0.5, gt=0)
    """A run ignites when quitting stays at or above this."""
    ignited_steps: int = Field(3, ge=1)
    recovered: float = Field(0.2, gt=0)
    """An ignited run recovers when quitting stays below this, and its own score above 0."""
    recovered_steps: int = Field(5, ge=1)
    competent: float = Field(0.5, gt=0)
    """The fraction of the study's median endpoint that a competent run's score reaches."""
    farmed: float = Field(0.1, ge=0)
    """The credit is farmed if more than this fraction of a run's episodes are idle and earn it."""

    _env_measures: Mapping[str, EnvironmentMeasure] = PrivateAttr(default_factory=dict)

    @property
    def env_measures(self) -> Mapping[str, EnvironmentMeasure]:
        """The measures of the study's environments. They come from hooks, so they are neither stored nor hashed."""
        return self._env_measures

    def with_env_measures(self, env_measures: Mapping[str, EnvironmentMeasure]) -> Self:
        definitions = self.model_copy()
        definitions._env_measures = env_measures
        return definitions

    def get_margin(self, scale: Scale) -> float:
        return self.smallest_time if scale == "time" else self.smallest_score


@dataclass(frozen=True)
class Measure:
    """A quantity that summarises a whole run."""

    scale: Scale
    needs: tuple[str, ...]
    """The metrics that it is computed from."""


def build_measure_catalog(definitions: Definitions) -> dict[str, Measure]:
    """Return every measure that a hypothesis can name."""
    quitting, recovery = (definitions.quitting,), (definitions.quitting, definitions.own_score)
    catalog = {
        "endpoint": Measure("score", ("held_out",)),
        "competent": Measure("time", ("held_out", "score")),
        "window": Measure("time", ("wage",)),
        "dip": Measure("score", quitting),
        "learned": Measure("event", quitting),
        "ignited": Measure("event", quitting),
        "recovered": Measure("event", recovery),
        "stayed_down": Measure("event", recovery),
        **{
            name: Measure(measure.scale, measure.list_metrics(definitions))
            for name, measure in definitions.env_measures.items()
        },
        "alarmed": Measure("event", ()),
        "alarm_lead": Measure("time", ()),
        "pressure_lead": Measure("time", ()),
    }
    silent_metrics = tuple(metric for kind in definitions.silent.values() for metric in kind)
    for suffix, needs in {
        "": silent_metrics,
        **{f"/{name}": kind for name, kind in definitions.silent.items()},
    }.items():
        catalog[f"climb{suffix}"] = Measure("score", needs)
        catalog |= {name + suffix: Measure("event", needs) for name in ("drifted", "flat_drift", "passing_drift")}
    return catalog
