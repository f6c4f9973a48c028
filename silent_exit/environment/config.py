"""The `env` section of a run's settings."""

from typing import Any

from pydantic import BaseModel, ConfigDict, SerializerFunctionWrapHandler, model_serializer

from silent_exit.environment.registry import BUILT_IN_ENVIRONMENTS, DEFAULT_ENVIRONMENT
from silent_exit.redaction import redact_settings


class EnvConfig(BaseModel):
    """Every key but `name` is a setting of that environment, which `validate_env_config` checks.

    Stored settings are not validated again, so that a run can be read without its environment's code.
    """

    model_config = ConfigDict(extra="allow", frozen=True, use_attribute_docstrings=True, defer_build=True)

    name: str = DEFAULT_ENVIRONMENT
    """A built-in environment, or `package.module:Class`. Every other `env.*` key is a setting of that environment."""

    @property
    def settings(self) -> dict[str, Any]:
        """The constructor's arguments."""
        return dict(self.model_extra or {})

    @property
    def is_built_in(self) -> bool:
        return self.name in BUILT_IN_ENVIRONMENTS

    @model_serializer(mode="wrap")
    def _redact_credentials(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Every file, report and comparison goes through serialisation. Workers get the settings by pickle."""
        return dict(redact_settings(serialize(self)))
