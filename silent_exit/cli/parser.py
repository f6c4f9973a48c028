"""The argument parser of a command."""

import argparse
from collections.abc import Sequence
from typing import Any


class CommandParser(argparse.ArgumentParser):
    """It records its flags, so that `parse_with_settings` can treat any other flag as a setting."""

    def __init__(self, **options: Any) -> None:
        self._declared_flags: set[str] = set()
        super().__init__(**options)

    def add_argument(self, *flags: str, **options: Any) -> argparse.Action:
        self._declared_flags.update(flags)
        return super().add_argument(*flags, **options)

    def parse_with_settings(self, argv: Sequence[str]) -> argparse.Namespace:
        """A setting is --key value, --key=value, or --key alone for true.

        argparse's `parse_known_args` would take a setting's value for a positional argument.
        """
        declared_arguments, settings, pending_key = list[str](), dict[str, str | bool](), None
        for argument in argv:
            flag, equals, value = argument.partition("=")
            if flag.startswith("--") and flag not in self._declared_flags:
                key = flag[2:].replace("-", "_")
                settings[key], pending_key = (value, None) if equals else (True, key)
            elif pending_key is not None and not flag.startswith("--"):
                settings[pending_key], pending_key = argument, None
            else:
                declared_arguments.append(argument)
                pending_key = None
        return self.parse_args(declared_arguments, argparse.Namespace(settings=settings))
