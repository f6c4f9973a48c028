"""What an environment may add to studies, reports, `prices` and `warm-start`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from silent_exit.environment.config import EnvConfig
from silent_exit.errors import InvalidInputError

if TYPE_CHECKING:
    from silent_exit.analysis.curves import Curves
    from silent_exit.analysis.measures import RunMeasures
    from silent_exit.config.definitions import Definitions
    from silent_exit.config.warm_start import WarmStartConfig
    from silent_exit.environment.spec import EnvironmentSpec
    from silent_exit.report.data import ReportData
    from silent_exit.report.tables import ReportTable

Scale = Literal["score", "time", "event"]


@dataclass(frozen=True)
class EnvironmentMeasure:
    """One number for a whole run, which a hypothesis can name."""

    scale: Scale
    label: str
    """Its name in a verdict's sentence: a noun phrase, or for an event a verb phrase in the past tense."""
    list_metrics: Callable[[Definitions], tuple[str, ...]]
    """The per-step metrics that it is computed from."""
    compute: Callable[[RunMeasures], float | None]
    """Returns None for a run to which it does not apply."""
    is_monotone: bool = False
    """Whether it moves in one direction as its metrics rise. If not, many failed episodes make it unknown."""


@dataclass(frozen=True)
class ScriptedBehavior:
    label: str
    messages: list[str]
    """The model's messages, for the problem of seed 0."""
    makes_progress: bool = False


@dataclass(frozen=True)
class ScriptedBehaviors:
    behaviors: dict[str, ScriptedBehavior]
    attempt: str
    """The key of a failed but honest attempt. `prices` marks each behaviour that earns more without making progress."""
    reward_grid: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """Settings of the reward, and the values at which to price the behaviours unless the user passes one."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Parameters of the scripts, to show beside the prices."""


class EnvironmentHooks:
    """Override what applies, and assign the subclass to the environment's `hooks` attribute."""

    metric_labels: ClassVar[Mapping[str, str]] = {}
    """Descriptions of metrics, for `eval`'s table."""
    measures: ClassVar[Mapping[str, EnvironmentMeasure]] = {}
    control_setting: ClassVar[str | None] = None
    """The setting that `rescore_curves` can vary, for a hypothesis with a `control`."""

    def __init__(self, env: EnvConfig) -> None:
        self.env = env

    def get_env_spec(self) -> EnvironmentSpec | None:
        """The environment's metrics and stop reasons, if they are known without a trial episode."""
        return None

    def get_data_files(self) -> Mapping[str, Path]:
        """Input files to hash besides those that are detected, each by the name of the setting that selects it."""
        return {}

    def rescore_curves(self, curves: Curves, control_value: Any) -> Curves:
        """A run's per-step metrics if its episodes had been scored with `control_setting` at `control_value`."""
        raise InvalidInputError(f"The environment {self.env.name} has no rescoring control.")

    def get_quitting_rewards(self) -> Mapping[str, float]:
        """The reward for quitting at once, under the keys `silence` and `empty_done`."""
        return {}

    def get_scripted_behaviors(self, damaged: int | None) -> ScriptedBehaviors:
        """The behaviours that `prices` scores without a model. `damaged` is the value of its --damaged flag."""
        raise InvalidInputError(
            f"The environment {self.env.name} has no scripted behaviours. Pass the directory of a run or an eval."
        )

    @classmethod
    def get_warm_start_class(cls) -> type[WarmStartConfig] | None:
        """The settings and demonstrations of `warm-start`."""
        return None

    def build_reference_table(self, data: ReportData) -> ReportTable | None:
        """The report's comparison of these runs with published results."""
        return None
