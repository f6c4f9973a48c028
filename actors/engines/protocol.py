"""The interface between the episode loop and an inference engine."""

from dataclasses import dataclass, field
from typing import Protocol

from learner.weights import Weights

VLLM_MISSING_MESSAGE = "vLLM is not installed. Install the package's extra `vllm`, or pass --pool.engine embedded."


@dataclass(frozen=True)
class Request:
    """One message to sample."""

    episode: int
    """The conversation's id. Its next request extends this one's tokens."""
    group: int
    tokens: list[int]
    messages: list[str]
    """The same conversation as text, for an engine that does not accept token ids."""
    seed: int
    max_tokens: int
    temperature: float
    stop_tokens: frozenset[int]


@dataclass(frozen=True)
class Completion:
    episode: int
    truncated: bool = False
    """Whether `max_tokens` truncated the message."""
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    text: str | None = None
    """Set by an engine that returns no token ids."""
    error: str = ""


class Engine(Protocol):
    capacity: int
    """The number of concurrent episodes that saturates the engine."""

    def load_weights(self, weights: Weights | None) -> None:
        """Load `weights`, or use the base model if None, and reset."""

    def reset(self) -> None:
        """Discard the state of every conversation, finished or not."""

    def add_request(self, request: Request) -> None: ...

    def step(self) -> list[Completion]:
        """Run one engine step, and return the messages that finished in it."""
