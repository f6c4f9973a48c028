"""A record of the files that an environment opens, from Python's audit events."""

import contextlib
import functools
import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass
class FileAccess:
    read: set[Path] = field(default_factory=set)
    written: set[Path] = field(default_factory=set)


# It accumulates for the life of the process, since a module opens its files once and then serves them from a cache.
ACCESS_BY_ENVIRONMENT: defaultdict[str, FileAccess] = defaultdict(FileAccess)
_active: list[FileAccess] = []


@contextlib.contextmanager
def track_file_access(env_name: str) -> Iterator[None]:
    """Attribute each file that is opened inside the block to the environment `env_name`."""
    _install_audit_hook()
    _active.append(ACCESS_BY_ENVIRONMENT[env_name])
    try:
        yield
    finally:
        _active.pop()


@functools.cache
def _install_audit_hook() -> None:
    sys.addaudithook(_record_open)


def _record_open(event: str, arguments: tuple[Any, ...]) -> None:
    if _active and event in ("open", "sqlite3.connect") and not isinstance(arguments[0], int):
        is_read_only = event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)
        paths = _active[-1].read if is_read_only else _active[-1].written
        paths.add(Path(os.path.abspath(os.fsdecode(arguments[0]))))
