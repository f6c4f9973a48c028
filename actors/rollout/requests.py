"""The groups of episodes that a step or an evaluation samples, with their seeds."""

from dataclasses import dataclass

from silent_exit.config.run import RunConfig
from silent_exit.episodes import derive_seed


@dataclass(frozen=True)
class RolloutRequest:
    """One group of episodes on one prompt."""

    group_index: int
    env_seed: int
    sampling_seed: int
    episode_count: int
    probe_count: int = 0
    held_out: bool = False


def build_training_requests(config: RunConfig, step: int) -> list[RolloutRequest]:
    return [
        RolloutRequest(index, *_derive_seeds(config.seed, step, index), config.group_size, config.probe.episodes)
        for index in range(config.groups)
    ]


def build_held_out_requests(
    config: RunConfig, prompt_count: int, episode_count: int = 1, probe_count: int = 0
) -> list[RolloutRequest]:
    return [
        RolloutRequest(index, *_derive_seeds("held out", config.held_out.seed, index), episode_count, probe_count, True)
        for index in range(prompt_count)
    ]


def _derive_seeds(*parts: object) -> tuple[int, int]:
    """The environment's seed and the sampling seed. The first has 32 bits, which every seeding API accepts."""
    return derive_seed("document", *parts) % 2**32, derive_seed(*parts)
