"""What a run records about its environment, so that analysis needs neither its code nor its settings."""

from collections.abc import Iterable
from dataclasses import dataclass

from silent_exit.episodes import ERROR, LENGTH
from silent_exit.exits import EXIT_PREFIX, is_exit

STEP_KEYS = (
    "step",
    "version",
    "episodes",
    "errors",
    "tokens",
    "dead_groups",
    "logprob_gap",
    "loss",
    "grad_norm",
    "seconds",
)
"""The keys of a metrics record that are not means over episodes."""
_RESERVED_METRIC_NAMES = frozenset([*STEP_KEYS, "reward", "held_out"])


class EnvironmentContractError(Exception):
    """An environment returned a value that its contract forbids."""


@dataclass(frozen=True)
class EnvironmentSpec:
    stop_reasons: tuple[str, ...]
    metrics: tuple[str, ...]
    exit_modes: tuple[str, ...]
    probe_prefix: str

    def list_unbounded_metrics(self) -> list[str]:
        """The metrics whose extremes are recorded. Exit modes are known to lie between 0 and 1."""
        return [name for name in dict.fromkeys(["reward", *self.metrics]) if name not in self.exit_modes]


def list_metric_names(env_spec: EnvironmentSpec) -> list[str]:
    """Every key that a metrics record can hold, besides the `seconds/...` of each phase."""
    means = ["reward", *(name for name in env_spec.metrics if name != "wage")]
    return [
        *[*STEP_KEYS, "wage", "held_out", *means],
        *(f"{purpose}/{name}" for purpose in ("probe", "held_out") for name in [*means, "episodes", "errors"]),
        *(f"{extreme}/{name}" for name in env_spec.list_unbounded_metrics() for extreme in ("min", "max")),
        *(f"pressure/{mode}" for mode in env_spec.exit_modes),
    ]


def check_metric_names(names: Iterable[str]) -> None:
    if reserved := _RESERVED_METRIC_NAMES.intersection(names):
        raise EnvironmentContractError(f"the metric name {min(reserved)} is reserved for the run's own records")


def build_env_spec(
    stop_reasons: Iterable[str],
    metrics: Iterable[str],
    derived: Iterable[str],
    exit_modes: Iterable[str],
    probe_prefix: str,
) -> EnvironmentSpec:
    """Adds an `exit_*` metric for each stop reason."""
    reasons = tuple(reason for reason in dict.fromkeys([*stop_reasons, LENGTH]) if reason != ERROR)
    exits = [EXIT_PREFIX + reason for reason in reasons]
    names = tuple(dict.fromkeys([*metrics, *exits, *derived]))
    check_metric_names(names)
    for name in filter(is_exit, names):
        if (reason := name.removeprefix(EXIT_PREFIX)) not in (*reasons, ERROR):
            raise EnvironmentContractError(
                f"{name} would be recorded as the fraction of episodes with that stop reason. Rename the metric, or "
                f"list {reason!r} in stop_reasons"
            )
    return EnvironmentSpec(reasons, names, tuple(dict.fromkeys([*exits, *exit_modes])), probe_prefix)
