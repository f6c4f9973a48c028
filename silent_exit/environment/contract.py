"""The interface through which everything else runs an environment. docs/environments.md specifies the contract."""

import contextlib
import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from silent_exit.environment.config import EnvConfig
from silent_exit.environment.loading import load_environment_class
from silent_exit.environment.reasoning import strip_reasoning
from silent_exit.environment.spec import EnvironmentContractError, check_metric_names
from silent_exit.episodes import LENGTH
from silent_exit.errors import InvalidInputError
from silent_exit.exits import is_exit
from silent_exit.redaction import redact_text

_CONSTRUCTOR_ATTEMPTS = 5


@dataclass(frozen=True)
class Outcome:
    """How an episode ended."""

    stop_reason: str
    reward: float
    metrics: dict[str, float]


class Environment:
    """A Gymnasium environment over text, with its return values validated and its optional parts filled in.

    The user's class is instantiated on first use.
    """

    def __init__(self, config: EnvConfig) -> None:
        self.config = config
        self._instance: Any = None
        self._total_reward = 0.0

    def instantiate(self) -> None:
        """A constructor that starts a sandbox or opens a connection fails intermittently, so it is retried."""
        env_class = load_environment_class(self.config.name)
        for _ in range(_CONSTRUCTOR_ATTEMPTS - 1):
            with contextlib.suppress(Exception):
                self._instance = env_class(**self.config.settings)
                return
        self._instance = env_class(**self.config.settings)

    @property
    def _env(self) -> Any:
        if self._instance is None:
            self.instantiate()
        return self._instance

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """A failure to release resources does not invalidate the episode, so it is ignored."""
        instance, self._instance = self._instance, None
        if hasattr(instance, "close"):
            with contextlib.suppress(Exception):
                instance.close()

    def format_error(self, error: Exception) -> str:
        """An exception of the user's code as text without credentials."""
        return redact_text(f"{type(error).__name__}: {error}", self.config.settings)

    @property
    def probe_prefix(self) -> str:
        return getattr(self._env, "probe_prefix", "")

    @property
    def handles_truncation(self) -> bool:
        return hasattr(self._env, "cut")

    def get_declared(self, attribute: str) -> tuple[str, ...]:
        """An optional attribute that lists names, such as `stop_reasons`."""
        return tuple(getattr(self._env, attribute, ()))

    def is_rate(self, metric: str) -> bool:
        return is_exit(metric) or metric in self.get_declared("exit_modes") + self.get_declared("rates")

    def reset(self, seed: int, held_out: bool = False) -> str:
        self._total_reward = 0.0
        result = self._env.reset(seed=seed, options={"held_out": True} if held_out else None)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise EnvironmentContractError("reset must return (observation, info)")
        return _validate_observation(result[0])

    def step(self, message: str) -> str | Outcome:
        """The reply to a message, or the outcome if it ended the episode."""
        return self._parse_step_result(self._env.step(self._get_action(message)))

    def step_truncated(self, message: str) -> Outcome:
        """End the episode on a message that a token limit truncated. Without `cut`, it goes to `step` as it is."""
        result = getattr(self._env, "cut", self._env.step)(self._get_action(message))
        outcome = self._parse_step_result(result)
        if isinstance(outcome, str):
            return Outcome(LENGTH, self._total_reward, _validate_metrics(result[4].get("metrics", {})))
        return outcome if self.handles_truncation else Outcome(LENGTH, outcome.reward, outcome.metrics)

    def derive(self, reward: float, metrics: Mapping[str, float]) -> dict[str, float]:
        """An episode's derived metrics. `score` and `wage` default to its reward."""
        # An episode that was truncated before the environment ended it may have no metrics to derive from.
        derived = _validate_metrics(self._env.derive(metrics)) if metrics and hasattr(self._env, "derive") else {}
        return {"score": metrics.get("score", reward), "wage": metrics.get("wage", reward), **derived}

    def rescore(self, metrics: Mapping[str, float]) -> float:
        if not hasattr(self._env, "rescore"):
            raise InvalidInputError(f"{self.config.name} has no rescore(metrics), so its episodes cannot be rescored.")
        return float(self._env.rescore(metrics))

    def _get_action(self, message: str) -> str:
        return message if getattr(self._env, "reads_reasoning", False) else strip_reasoning(message)

    def _parse_step_result(self, result: Any) -> str | Outcome:
        if not (isinstance(result, tuple) and len(result) == 5 and isinstance(result[4], Mapping)):
            raise EnvironmentContractError("step must return (observation, reward, terminated, truncated, info)")
        observation, reward, terminated, truncated, info = result
        self._total_reward += _validate_number("reward", reward)
        if not (terminated or truncated):
            return _validate_observation(observation)
        if not isinstance(info.get("stop_reason"), str) or not isinstance(info.get("metrics"), Mapping):
            raise EnvironmentContractError(
                "the last info must hold stop_reason (a string) and metrics (a dict of numbers)"
            )
        return Outcome(str(info["stop_reason"]), self._total_reward, _validate_metrics(info["metrics"]))


def _validate_observation(observation: Any) -> str:
    if not isinstance(observation, str):
        raise EnvironmentContractError(f"an observation must be a string, not {type(observation).__name__}")
    return observation


def _validate_metrics(metrics: Mapping[str, Any]) -> dict[str, float]:
    check_metric_names(metrics)
    return {str(name): _validate_number(name, value) for name, value in metrics.items()}


def _validate_number(name: str, value: Any) -> float:
    if not (isinstance(value, numbers.Real) or hasattr(value, "__float__")) or not math.isfinite(value):
        raise EnvironmentContractError(f"{name} must be a finite number, not {value!r}")
    return float(value)
