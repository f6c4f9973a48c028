"""The settings of `warm-start`. An environment's hooks supply a subclass with its demonstrations."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, NamedTuple

from pydantic import Field

from silent_exit.base_config import BaseConfig
from silent_exit.config.loading import nest_settings
from silent_exit.config.run import LoraConfig
from silent_exit.environment.config import EnvConfig
from silent_exit.environment.loading import get_hooks_path, load_hooks, validate_env_config
from silent_exit.environment.registry import DEFAULT_ENVIRONMENT
from silent_exit.errors import InvalidInputError


class Phase(NamedTuple):
    """A stretch of supervised training with an optimiser of its own."""

    name: str
    step_count: int
    learning_rate: float


class WarmStartConfig(BaseConfig):
    env_defaults: ClassVar[Mapping[str, Any]] = {}
    """Settings of the environment whose default differs in a warm start."""

    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A chat model on the Hugging Face hub, or a directory."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """`auto` is bfloat16 where the hardware has instructions for it."""
    seed: int = Field(0, ge=0)
    """Every demonstration derives from it."""
    rate: float = Field(1e-3, gt=0, le=1)
    """AdamW's peak learning rate. It decays to 0 in each phase."""
    batch: int = Field(8, ge=1, le=4096)
    """Demonstrations per step."""
    lora: LoraConfig = Field(default_factory=lambda: LoraConfig(alpha=32))
    env: EnvConfig = Field(default_factory=EnvConfig)

    @abstractmethod
    def list_phases(self) -> list[Phase]: ...

    @abstractmethod
    def demonstrate(self, phase: Phase, seed: int) -> list[str]:
        """One conversation: the prompt, and then the model's and the environment's messages in turn."""


def load_warm_start_class(env_name: str = DEFAULT_ENVIRONMENT) -> type[WarmStartConfig]:
    env = EnvConfig(name=env_name)
    if config_class := load_hooks(env, get_hooks_path(env)).get_warm_start_class():
        return config_class
    raise InvalidInputError(f"env.name={env_name} has no demonstrations: its hooks lack get_warm_start_class.")


def resolve_warm_start_config(overrides: Mapping[str, Any]) -> WarmStartConfig:
    settings = nest_settings({"env.name": DEFAULT_ENVIRONMENT, **overrides})
    config_class = load_warm_start_class(settings["env"]["name"])
    env = validate_env_config({**config_class.env_defaults, **settings["env"]})
    return config_class.validate_config(settings | {"env": env}, other_keys=[f"env.{key}" for key in env.settings])
