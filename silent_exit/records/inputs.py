"""The files that a run's results depend on, and the detection of changes to them."""

import functools
import hashlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from silent_exit.errors import ExecutionError

CODE, MODEL, MODEL_REVISION = "code", "model", "model_revision"


@dataclass(frozen=True)
class Input:
    description: str
    """How an error message names it."""
    digest: str
    files: tuple[Path, ...] = ()
    read_by_episodes: bool = False
    """True for data, which any episode may read again. Code and weights are read once, when a process starts."""

    @classmethod
    def from_files(cls, description: str, files: Iterable[Path], read_by_episodes: bool = False) -> Self:
        files = tuple(sorted(files))
        return cls(description, _hash_files(files), files, read_by_episodes)


def _hash_files(files: tuple[Path, ...]) -> str:
    if len(files) == 1:
        return _hash_file(files[0])
    return hashlib.sha256("".join(map(_hash_file, files)).encode()).hexdigest()


def _hash_file(file: Path) -> str:
    # The hub's cache links each large file to a blob that is named by its SHA-256.
    if file.is_symlink() and re.fullmatch("[0-9a-f]{64}", blob_name := file.resolve().name):
        return blob_name
    status = file.stat()
    return _hash_contents(file, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@functools.cache
def _hash_contents(file: Path, *_cache_key: int) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def find_changed_inputs(stored_hashes: Mapping[str, str], inputs: Mapping[str, Input]) -> list[str]:
    """The descriptions of the inputs whose hash is stored and differs."""
    keys = stored_hashes.keys() & inputs.keys()
    if MODEL in keys:  # a new revision may have changed only the model card
        keys.discard(MODEL_REVISION)
    return [inputs[key].description for key in sorted(keys) if inputs[key].digest != stored_hashes[key]]


def check_inputs_unchanged(inputs: Iterable[Input]) -> None:
    """Stop a run whose input files were edited after the command started."""
    for run_input in inputs:
        if run_input.files and not (
            all(map(Path.is_file, run_input.files)) and _hash_files(run_input.files) == run_input.digest
        ):
            raise ExecutionError(
                f"Training stopped because {run_input.description} changed while the command was running. Restore it, "
                "and the same command resumes. If the environment itself writes that file, list it in `output_files`."
            )
