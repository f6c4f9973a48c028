"""The base class of every section of settings, and the messages for invalid ones."""

import difflib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator, model_validator
from pydantic.fields import FieldInfo
from pydantic_core import PydanticCustomError

from silent_exit.errors import InvalidInputError, suggest_name
from silent_exit.redaction import redact_settings


class BaseConfig(BaseModel):
    """Frozen settings that reject unknown keys."""

    model_config = ConfigDict(
        extra="forbid",
        validate_default=True,
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _ignore_case_of_choices(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        normalized = dict(values)
        for key, value in values.items():
            choices = getattr(getattr(cls.model_fields.get(key), "annotation", None), "__args__", ())
            if isinstance(value, str) and value.strip().lower() in choices:
                normalized[key] = value.strip().lower()
        return normalized

    @field_validator("*", mode="before")
    @classmethod
    def _reject_boolean_for_value(cls, value: Any, info: ValidationInfo) -> Any:
        """A flag with no value is true, which pydantic would read as the number 1."""
        if isinstance(value, bool) and cls.model_fields[str(info.field_name)].annotation in (int, float, str):
            raise PydanticCustomError("needs_value", "It needs a value")
        return value

    @classmethod
    def validate_config(cls, values: Mapping[str, Any], prefix: str = "", other_keys: Iterable[str] = ()) -> Self:
        """Validate `values`, or raise `InvalidInputError` with each invalid key as the user types it, after `prefix`.

        `other_keys` are settings that are validated elsewhere, and may be suggested for an unknown key.
        """
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise InvalidInputError(format_validation_error(error, cls, prefix, other_keys)) from None


def iterate_fields(model: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every leaf setting of `model`, by its dotted name."""
    for name, field in model.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from iterate_fields(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name, field


def format_validation_error(
    error: ValidationError, model: type[BaseModel], prefix: str = "", other_keys: Iterable[str] = ()
) -> str:
    """One line for each error."""
    valid_keys = [*(name for name, _ in iterate_fields(model, prefix)), *other_keys]
    lines = []
    for details in error.errors():
        key, value = prefix + ".".join(map(str, details["loc"])), details["input"]
        match details["type"]:
            case "extra_forbidden":
                key += f".{next(iter(value))}" if isinstance(value, Mapping) and value else ""
                lines.append(f"Unknown setting {key}. {_suggest_setting(key, valid_keys)}")
            case "needs_value":
                lines.append(f"{key} needs a value, and not true or false. Write --{key} VALUE.")
            case "model_type":
                section_keys = [name for name in valid_keys if name.startswith(f"{key}.")]
                lines.append(f"{key} is a section of settings, not a value. {suggest_name('', section_keys)}")
            case "value_error":
                lines.append(str(details["ctx"]["error"]))
            case "missing":
                lines.append(f"The setting {key} is required.")
            case _:
                lines.append(f"{key} cannot be {redact_settings(value, key)!r}. {details['msg']}.")
    return "\n".join(lines)


def _suggest_setting(key: str, valid_keys: list[str]) -> str:
    """People omit a section's name, or use the wrong section, more often than they misspell a setting."""
    leaves = {name: name.rpartition(".")[2] for name in valid_keys}
    similar_leaves = difflib.get_close_matches(key.rpartition(".")[2], leaves.values(), n=1, cutoff=0.8)
    candidates = [name for name in valid_keys if leaves[name] in similar_leaves]
    if candidates and "." not in key:
        return f"Did you mean {' or '.join(sorted(candidates))}?"
    return f"Did you mean {candidates[0]}?" if len(candidates) == 1 else suggest_name(key, candidates or valid_keys)
