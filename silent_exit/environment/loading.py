"""Import of an environment by name, and validation of its settings without running it."""

import annotationlib
import importlib
import inspect
import operator
import os
import sys
import tomllib
from collections.abc import Mapping
from typing import Any, get_args

from pydantic import ConfigDict, Field, create_model

from silent_exit.base_config import BaseConfig
from silent_exit.environment.config import EnvConfig
from silent_exit.environment.file_access import track_file_access
from silent_exit.environment.hooks import EnvironmentHooks
from silent_exit.environment.registry import BUILT_IN_ENVIRONMENTS
from silent_exit.errors import InvalidInputError
from silent_exit.namespace import load_user_module
from silent_exit.redaction import redact_text

_JSON_TYPES = (str, int, float, bool, list, dict, type(None))


def import_class(import_path: str, setting: str) -> Any:
    """The class at module:Class, which `setting` names. The working directory is searched after sys.path."""
    module_name, _, class_name = import_path.partition(":")
    if not (module_name and class_name):
        choices = " or ".join([*BUILT_IN_ENVIRONMENTS, "package.module:Class"][-2 if setting == "env.name" else -1 :])
        raise InvalidInputError(f"{setting}={import_path!r} is not valid. Use {choices}.")
    if module_name == "__main__":
        raise InvalidInputError(
            f"{setting}={import_path} is defined in a script or a notebook, which worker processes cannot import. "
            "Move the class to a module."
        )
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        if module_name not in sys.modules or not hasattr(sys.modules[module_name], class_name):
            load_user_module(module_name.partition(".")[0])
        value = operator.attrgetter(class_name)(importlib.import_module(module_name))
    except Exception as error:
        cause = redact_text(f"{type(error).__name__}: {error}")
        raise InvalidInputError(f"{setting}={import_path} does not import: {cause}") from None
    if not isinstance(value, type):
        raise InvalidInputError(f"{setting}={import_path} is a {type(value).__name__}, not a class.")
    return value


def load_environment_class(name: str) -> type:
    if name in BUILT_IN_ENVIRONMENTS:
        return import_class(BUILT_IN_ENVIRONMENTS[name].env_class, "env.name")
    with track_file_access(name):
        return import_class(name, "env.name")


def get_hooks_path(env: EnvConfig) -> str:
    """The import path of the `hooks` attribute of a user's environment, or an empty string."""
    hooks_class = None if env.is_built_in else getattr(load_environment_class(env.name), "hooks", None)
    has_hooks = isinstance(hooks_class, type) and issubclass(hooks_class, EnvironmentHooks)
    return f"{hooks_class.__module__}:{hooks_class.__qualname__}" if hooks_class and has_hooks else ""


def load_hooks(env: EnvConfig, hooks_path: str = "") -> EnvironmentHooks:
    """The environment's own module is not imported, so the report of a run without hooks needs no user code."""
    if not hooks_path and env.is_built_in:
        hooks_path = BUILT_IN_ENVIRONMENTS[env.name].hooks_class
    hooks_class = import_class(hooks_path, "hooks") if hooks_path else EnvironmentHooks
    if not issubclass(hooks_class, EnvironmentHooks):
        raise InvalidInputError(f"hooks={hooks_path} is not a subclass of silent_exit.EnvironmentHooks.")
    return hooks_class(env)


def load_settings_schema(name: str) -> type[BaseConfig]:
    if name in BUILT_IN_ENVIRONMENTS:
        return import_class(BUILT_IN_ENVIRONMENTS[name].settings_class, "env.name")
    return _build_settings_schema(load_environment_class(name))


def validate_env_config(section: Mapping[str, Any]) -> EnvConfig:
    """The `env` section with its types checked and its defaults filled in."""
    name, values = str(section["name"]), {key: value for key, value in section.items() if key != "name"}
    schema = load_settings_schema(name)
    if name in BUILT_IN_ENVIRONMENTS:
        values = {key.lower(): value for key, value in values.items()}
    else:
        is_typed = {key: field.annotation is not Any for key, field in schema.model_fields.items()}
        values = {key: value if is_typed.get(key) else _parse_literal(value) for key, value in values.items()}
    settings = dict(schema.validate_config(values, "env."))
    # A default that JSON cannot hold is left to the constructor.
    stored = {key: value for key, value in settings.items() if key in values or isinstance(value, _JSON_TYPES)}
    return EnvConfig(name=name, **stored)


def _build_settings_schema(env_class: Any) -> type[BaseConfig]:
    """A user's environment declares its settings as the parameters of its constructor."""
    parameters = inspect.signature(env_class, annotation_format=annotationlib.Format.FORWARDREF).parameters.values()
    fields: dict[str, Any] = {}
    for parameter in parameters:
        if parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            continue
        annotation = parameter.annotation
        if isinstance(annotation, str):
            reference = annotationlib.ForwardRef(annotation, owner=env_class.__init__)
            annotation = reference.evaluate(format=annotationlib.Format.FORWARDREF)
        if annotation is parameter.empty or _is_unresolved(annotation):
            annotation = str if isinstance(parameter.default, str) else Any
        fields[parameter.name] = (annotation, Field() if parameter.default is parameter.empty else parameter.default)
    accepts_any_key = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)

    class Base(BaseConfig):
        model_config = ConfigDict(extra="allow" if accepts_any_key else "forbid", arbitrary_types_allowed=True)

    return create_model("Settings", __base__=Base, **fields)


def _is_unresolved(annotation: Any) -> bool:
    """Whether it names a type that is imported only under TYPE_CHECKING."""
    arguments = annotation if isinstance(annotation, list) else get_args(annotation)
    return isinstance(annotation, annotationlib.ForwardRef) or any(map(_is_unresolved, arguments))


def _parse_literal(value: Any) -> Any:
    """A flag's value for a setting without a type: a number, boolean or list as TOML reads it, or else a string."""
    try:
        return tomllib.loads(f"value = {value}")["value"] if isinstance(value, str) else value
    except tomllib.TOMLDecodeError:
        return value
