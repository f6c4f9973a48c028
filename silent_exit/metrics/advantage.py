"""Advantages within a group, and the selection pressure that they exert."""

import random
import statistics
from collections.abc import Sequence

from silent_exit.config.run import OptimizationConfig
from silent_exit.episodes import Group, derive_seed

TOLERANCE = 1e-9
# Scorers often compute in float32, where 0.1 + 0.6 != 0.7. This is four times its machine epsilon.
_REWARD_ROUNDING = 2.0**-21


def is_dead(rewards: Sequence[float]) -> bool:
    """Whether a group's rewards are equal but for rounding, so that it has no gradient."""
    return not rewards or max(rewards) - min(rewards) <= _REWARD_ROUNDING * max(1.0, *map(abs, rewards))


def compute_advantages(rewards: Sequence[float], normalise: bool = False) -> list[float]:
    if is_dead(rewards):
        return [0.0] * len(rewards)
    mean = statistics.fmean(rewards)
    scale = statistics.pstdev(rewards) if normalise else 1.0
    return [(reward - mean) / scale for reward in rewards]


def compute_group_advantages(group: Group, config: OptimizationConfig, seed: int, step: int) -> list[float]:
    """The advantage that the learner uses for each scored episode of a group."""
    rewards = [episode.reward for episode in group.episodes if episode.reward is not None]
    if config.shuffle_rewards:
        random.Random(derive_seed("shuffle", seed, step, group.index)).shuffle(rewards)
    return compute_advantages(rewards, config.normalise)


def compute_selection_pressure(indicators: Sequence[Sequence[float]], advantages: Sequence[Sequence[float]]) -> float:
    """The within-group covariance of a behaviour with the advantage, over all episodes. Each row is a group."""
    # Advantages sum to zero in each group, so the indicators need no centring.
    products = [
        indicator * advantage
        for group in zip(indicators, advantages, strict=True)
        for indicator, advantage in zip(*group, strict=True)
    ]
    return statistics.fmean(products) if products else 0.0
