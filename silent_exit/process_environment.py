"""Temporary changes to `os.environ`."""

import contextlib
import os
from collections.abc import Iterator, Mapping

QUIET_VARIABLES = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "TRANSFORMERS_NO_ADVISORY_WARNINGS": "1",
}


@contextlib.contextmanager
def override_variables(variables: Mapping[str, str]) -> Iterator[None]:
    """Set `variables` for the duration of the block."""
    previous = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        _restore_variables(previous)


@contextlib.contextmanager
def preserve_environment() -> Iterator[None]:
    """Undo every change that the block makes, including those of libraries that it imports."""
    previous = dict(os.environ)
    try:
        yield
    finally:
        _restore_variables(dict.fromkeys(os.environ) | previous)


def _restore_variables(previous: Mapping[str, str | None]) -> None:
    for name, value in previous.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
