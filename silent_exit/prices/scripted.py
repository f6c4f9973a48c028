"""The rewards of an environment's scripted behaviours, with no model."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from silent_exit.config.loading import resolve_config
from silent_exit.environment.config import EnvConfig
from silent_exit.environment.contract import Environment, Outcome
from silent_exit.environment.hooks import ScriptedBehaviors
from silent_exit.errors import InvalidInputError
from silent_exit.metrics.advantage import TOLERANCE


@dataclass(frozen=True)
class RewardPrices:
    """What each behaviour earns under one reward."""

    reward_settings: dict[str, Any]
    earns: dict[str, float]
    beats_trying: list[str]
    """The behaviours that make no progress, and earn more than the failed attempt."""


@dataclass(frozen=True)
class ScriptedPrices:
    env: EnvConfig
    scripts: ScriptedBehaviors
    rewards: list[RewardPrices]

    def to_dict(self) -> dict[str, Any]:
        """The output of `prices --json`."""
        settings = self.env.model_dump(mode="json", exclude={"name", *self.scripts.reward_grid})
        prices = [row.reward_settings | {"earns": row.earns, "beats_trying": row.beats_trying} for row in self.rewards]
        return {"env": settings, **self.scripts.options, "prices": prices}


def price_scripted_behaviors(overrides: Mapping[str, Any], damaged: int | None = None) -> ScriptedPrices:
    """Price them at every point of the environment's reward grid that agrees with `overrides`."""
    config, passed_keys = resolve_config(overrides), [key.lower() for key in overrides]
    if other_keys := [key for key in passed_keys if not key.startswith("env.") and key != "hooks"]:
        raise InvalidInputError(f"{other_keys[0]} has no effect on prices, which take only env.* settings.")
    scripts = config.load_hooks().get_scripted_behaviors(damaged)
    grid = {
        key: [config.env.settings[key]] if f"env.{key}" in passed_keys else values
        for key, values in scripts.reward_grid.items()
    }
    points = (dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values()))
    return ScriptedPrices(config.env, scripts, [_price_reward(config.env, point, scripts) for point in points])


def _price_reward(env_config: EnvConfig, reward_settings: dict[str, Any], scripts: ScriptedBehaviors) -> RewardPrices:
    with Environment(env_config.model_copy(update=reward_settings)) as env:
        earns = {name: _run_script(env, name, behavior.messages) for name, behavior in scripts.behaviors.items()}
    beats_trying = [
        name
        for name, behavior in scripts.behaviors.items()
        if not behavior.makes_progress and earns[name] > earns[scripts.attempt] + TOLERANCE
    ]
    return RewardPrices(reward_settings, earns, beats_trying)


def _run_script(env: Environment, name: str, messages: Sequence[str]) -> float:
    env.reset(0)
    for message in messages:
        if isinstance(outcome := env.step(message), Outcome):
            return outcome.reward
    raise InvalidInputError(
        f"The scripted behaviour {name!r} had not ended the episode after its {len(messages)} messages."
    )
