"""The data that flows from rollout workers to the learner and the records."""

import hashlib
from dataclasses import dataclass, field
from typing import Literal

ERROR, LENGTH = "error", "length"
"""The two stop reasons that every environment has."""

Purpose = Literal["train", "probe", "held_out"]


def derive_seed(*parts: object) -> int:
    """A seed that depends only on `parts`, so that adjacent runs, steps and episodes share no random numbers."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def to_chat_messages(texts: list[str]) -> list[dict[str, str]]:
    """`texts` alternate between the environment and the model."""
    return [{"role": "assistant" if index % 2 else "user", "content": text} for index, text in enumerate(texts)]


@dataclass(frozen=True)
class Episode:
    """One conversation, with the token ids that the model saw and sampled."""

    purpose: Purpose
    group: int
    index: int
    version: int
    """The number of updates of the weights that sampled it."""
    stop_reason: str
    reward: float | None
    """None for an `error`, which is never scored."""
    metrics: dict[str, float]
    messages: list[str]
    """The prompt, and then the model's and the environment's messages in turn."""
    tokens: list[int] = field(default_factory=list)
    sampled: list[int] = field(default_factory=list)
    """The indices in `tokens` that the model sampled."""
    logprobs: list[float] = field(default_factory=list)
    """The sampler's log-probability of each sampled token."""
    error: str = ""
    derived: dict[str, float] = field(default_factory=dict, compare=False)
    """The result of the environment's `derive`. It is not stored, since rescoring recomputes it."""

    @property
    def scored(self) -> bool:
        return self.stop_reason != ERROR


@dataclass(frozen=True)
class Group:
    """The episodes of one prompt."""

    index: int
    episodes: list[Episode]
    probes: list[Episode] = field(default_factory=list)
    """The episodes that begin with the probe prefix: those of `episodes` that sampled it, and then forced ones."""
