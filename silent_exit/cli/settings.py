"""Dotted flags. They cannot be declared in advance, because a user's environment has settings of its own."""

import argparse
import textwrap
from collections.abc import Mapping
from typing import Any

from silent_exit.base_config import BaseConfig, iterate_fields
from silent_exit.config.run import RunConfig
from silent_exit.environment.loading import load_settings_schema
from silent_exit.environment.registry import DEFAULT_ENVIRONMENT


def add_settings(
    parser: argparse.ArgumentParser, schema: type[BaseConfig] | None = RunConfig, env_defaults: Mapping[str, Any] = {}
) -> None:
    """Accept dotted flags as `args.settings`. The help lists those of `schema` and of the default environment."""
    parser.set_defaults(settings={})
    fields = [
        *(iterate_fields(schema) if schema else ()),
        *iterate_fields(load_settings_schema(DEFAULT_ENVIRONMENT), "env."),
    ]
    lines = ["settings, each passed as --name value (a preset may change these defaults):"]
    for name, field in fields:
        default = env_defaults.get(name.removeprefix("env."), field.default)
        lines.append(f"  --{name} {default if default != '' else repr('')}")
        lines += textwrap.wrap(field.description or "", 100, initial_indent=" " * 6, subsequent_indent=" " * 6)
    parser.epilog = "\n".join(lines)
