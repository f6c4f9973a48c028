"""Finding the logs under a path, and detecting their formats."""

import gzip
import io
import json
import os
import re
import zlib
from dataclasses import replace
from pathlib import Path

import polars as pl

from silent_exit.errors import InvalidInputError
from silent_exit.exits import fill_missing_exits
from silent_exit.importers.delimited import read_delimited
from silent_exit.importers.json_logs import is_json, read_json
from silent_exit.importers.table import IncompleteLogError, LogTable
from silent_exit.records.storage import Location

MAX_BYTES = 2 * 1024**3
_MAX_DEPTH = 5
_METRICS_FILE, _STATE_FILE, _EVENTS_MARKER = "metrics.jsonl", "trainer_state.json", "tfevents"


def read_tables(path: Location, *, growing: bool = False) -> list[LogTable]:
    """A table for each log at `path`. In a `growing` text file, a last line with no line break is never read."""
    tables, incomplete_error = [], None
    for name, files in _find_log_files(path).items():
        try:
            tables.append(_read_table(name, files, growing))
        except IncompleteLogError as error:
            incomplete_error = error
    tables = [table for table in tables if not table.frame.is_empty()]
    if not tables:
        raise incomplete_error or IncompleteLogError(f"{path} has no rows yet.")
    return tables


def compute_fingerprint(path: Location) -> object:
    """A value that changes whenever a log at `path` does."""
    if path.remote:
        return object()
    stats = [os.stat(file.path) for files in _find_log_files(path).values() for file in files]
    return [(stat.st_size, stat.st_mtime_ns) for stat in stats]


def _find_log_files(path: Location) -> dict[str, list[Location]]:
    """The log files of each run, by run name."""
    if path.is_file() or not path.remote and os.path.exists(path.path) and not os.path.isdir(path.path):
        has_generic_name = path.name in (_METRICS_FILE, _STATE_FILE) or _EVENTS_MARKER in path.name
        return {path.parent.name if has_generic_name else re.sub(r"\.\w+(\.gz)?$", "", path.name): [path]}
    names = path.list_directory()
    if _METRICS_FILE in names:
        return {path.name: [path / _METRICS_FILE]}
    study_files = {name: [path / "runs" / name / _METRICS_FILE] for name in (path / "runs").list_directory()}
    started_runs = {name: files for name, files in study_files.items() if files[0].is_file()}
    if files_by_run := started_runs or _find_event_files(path, "", _MAX_DEPTH):
        return {name or path.name: files for name, files in files_by_run.items()}
    checkpoints = sorted(
        (name for name in names if re.fullmatch(r"checkpoint-\d+", name)), key=lambda name: -int(name[11:])
    )
    for directory in [path, *(path / name for name in checkpoints)]:
        if (directory / _STATE_FILE).is_file():
            return {path.name: [directory / _STATE_FILE]}
    if not names and (path.remote or not os.path.isdir(path.path)):
        raise InvalidInputError(f"{path} does not exist.")
    raise IncompleteLogError(
        f"{path} contains no {_METRICS_FILE}, {_STATE_FILE} or TensorBoard events. Pass the log file's path."
    )


def _find_event_files(directory: Location, name: str, depth: int) -> dict[str, list[Location]]:
    files_by_run: dict[str, list[Location]] = {}
    for entry in directory.list_directory():
        if _EVENTS_MARKER in entry and not entry.startswith("."):
            files_by_run.setdefault(name, []).append(directory / entry)
        elif depth and not entry.startswith("."):
            files_by_run.update(_find_event_files(directory / entry, f"{name}/{entry}".lstrip("/"), depth - 1))
    return files_by_run


def _read_table(name: str, files: list[Location], growing: bool) -> LogTable:
    file = files[0]
    if _EVENTS_MARKER in file.name:
        from silent_exit.importers.tensorboard_events import read_events  # protobuf is slow to import

        return read_events(name, map(_read_bytes, files))
    data = _read_bytes(file)
    if data.startswith(b"PAR1"):
        try:
            return LogTable(name, pl.read_parquet(data))
        except pl.exceptions.PolarsError as error:
            raise IncompleteLogError(f"{file.name} is not a complete Parquet file: {error}") from None
    # This goes by the first bytes. Statistical detectors misread valid UTF-8 that has a symbol in every row.
    text = data.decode(json.detect_encoding(data), "backslashreplace")
    if "\0" in text[:4096].rstrip("\0"):
        raise InvalidInputError(
            f"{file.name} is a workbook or another binary file. Save it as UTF-8 CSV or JSON lines."
        )
    if "\r" in text:
        text = re.sub("\r+\n?", "\n", text) if "\r\r" in text else text.replace("\r\n", "\n").replace("\r", "\n")
    if not text or text.isspace():
        raise IncompleteLogError(f"{file.name} is empty.")
    if is_json(text):
        table = read_json(file.name, text.rstrip().removesuffix("```"))
    elif growing and "\n" not in text:
        raise IncompleteLogError(f"{file.name} has no complete line.")
    else:
        table = read_delimited(file.name, text[: text.rfind("\n") + 1] if growing else text)
    frame = table.frame
    if file.name == _METRICS_FILE and (file.parent / "run.json").is_file():
        frame = pl.DataFrame(fill_missing_exits(frame.to_dicts()), infer_schema_length=None)  # one of our own runs
    return replace(table, name=name, frame=frame)


def _read_bytes(file: Location) -> bytes:
    size_error = InvalidInputError(
        f"{file.name} is larger than {MAX_BYTES // 1024**3} GiB. Export only the columns to watch."
    )
    if not file.remote and os.path.getsize(file.path) > MAX_BYTES:
        raise size_error
    data = file.read_bytes() if file.remote else Path(file.path).read_bytes()  # pyarrow cannot read a pipe
    if data.startswith(b"\x1f\x8b"):
        try:
            with gzip.open(io.BytesIO(data)) as decompressed:
                data = decompressed.read(MAX_BYTES + 1)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise IncompleteLogError(f"{file.name} is not a complete gzip file: {error}.") from None
    if len(data) > MAX_BYTES:
        raise size_error
    return data
