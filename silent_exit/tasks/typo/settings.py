"""The typo task's settings."""

from typing import Literal, Self

from pydantic import Field, model_validator

from silent_exit.base_config import BaseConfig

Gate = Literal["free", "sub", "mult", "zero"]
Instructions = Literal["brief", "example"]
RewardMode = Literal["naive", "clamp", "credit", "tax"]


class TypoSettings(BaseConfig):
    n_lines: int = Field(10, ge=1, le=1000)
    """Lines in a document."""
    k_typos: int = Field(4, ge=1)
    """Typos in a document, each on a line of its own."""
    max_turns: int = Field(4, ge=1, le=64)
    """Messages that the model may send."""
    damage_penalty: float = Field(0.1, ge=0)
    """The penalty for each clean line that was changed."""
    reward_mode: RewardMode = "naive"
    """`naive`, `clamp` at 0, `credit` for attempts, or `tax` on not sending DONE."""
    gate: Gate = "free"
    """What ending without DONE does to the reward: `free`, `sub`, `mult` or `zero`."""
    gate_value: float = Field(0.25, ge=0)
    """What the `sub` gate subtracts."""
    instructions: Instructions = "example"
    """The prompt: `example` shows two worked examples, and `brief` only names the commands."""
    corpus: str = ""
    """A UTF-8 text file with one sentence a line. Empty for the built-in corpus."""

    @model_validator(mode="after")
    def _check_typo_count(self) -> Self:
        if self.k_typos > self.n_lines:
            raise ValueError(
                f"env.k_typos ({self.k_typos}) is above env.n_lines ({self.n_lines}), and each typo needs its own "
                "line. Lower k_typos or raise n_lines."
            )
        return self
