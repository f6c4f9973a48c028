"""JSON lines, Hugging Face's trainer_state.json, and JSON arrays of rows or of columns."""

import json
import re
from typing import Any

import polars as pl

from silent_exit.errors import InvalidInputError
from silent_exit.importers.table import IncompleteLogError, LogTable

# Python's json module writes these literals, which are not valid JSON. Polars accepts them as strings.
_NOT_FINITE = re.compile(r": ?(NaN|-?Infinity)(?= ?[,}])")
_PREAMBLE = re.compile(r"\A(?:[ \t]*(?:(?:#|//|```).*)?\n)*+")
_JSON_START = re.compile(_PREAMBLE.pattern + r"\s*(\{|\[\s*[{\[\]])")


def is_json(text: str) -> bool:
    return bool(_JSON_START.match(text))


def read_json(name: str, text: str) -> LogTable:
    text = _PREAMBLE.sub(lambda match: "\n" * match[0].count("\n"), text)  # keeps the line numbers
    first, _, rest = text.lstrip().partition("\n")
    row = _try_parse_json(first)
    if isinstance(row, dict) and "log_history" not in row and (rest.strip() or not _extract_rows(row)):
        return LogTable(name, _read_lines(name, text))
    try:
        rows = _extract_rows(json.loads(text))
    except json.JSONDecodeError as error:
        if not text.rstrip().endswith(("}", "]")) or error.pos >= len(text.rstrip()):
            raise IncompleteLogError(
                f"{name} ends in the middle of its JSON. Retry when the file is complete."
            ) from None
        raise InvalidInputError(f"{name} is not JSON at line {error.lineno}: {error.msg}. Fix that line.") from None
    if not rows:
        raise IncompleteLogError(f"{name} has no rows: no log_history, and no list of objects.")
    return LogTable(name, _read_lines(name, "\n".join(map(json.dumps, rows))))


def _try_parse_json(line: str) -> Any:
    try:
        return json.loads(line)
    except ValueError:
        return None


def _extract_rows(document: Any) -> list[dict[str, Any]]:
    if isinstance(document, list):
        return [row for row in document if isinstance(row, dict)]
    if "log_history" in document:
        return _extract_rows(list(document["log_history"] or []))
    lists = {key: value for key, value in document.items() if isinstance(value, list)}
    if rows := max(map(_extract_rows, lists.values()), key=len, default=[]):
        return rows
    if len(set(map(len, lists.values()))) == 1:
        return [dict(zip(lists, cells, strict=True)) for cells in zip(*lists.values(), strict=True)]
    return []


def _read_lines(name: str, text: str) -> pl.DataFrame:
    text = text.rstrip("\0 \t\n")
    complete_lines, _, last_line = text.rpartition("\n")
    if _try_parse_json(last_line) is None and last_line.count("{") > last_line.count("}"):  # truncated, not malformed
        text = complete_lines
    if "NaN" in text or "Infinity" in text:
        text = _NOT_FINITE.sub(r':"\1"', text)
    try:
        frame = pl.read_ndjson(text.encode(), infer_schema_length=None)
    except pl.exceptions.PolarsError:
        frame = _read_lines_as_strings(name, text)
    while nested := [column for column, dtype in frame.schema.items() if dtype == pl.Struct]:
        frame = frame.unnest(nested, separator=".")
    return frame


def _read_lines_as_strings(name: str, text: str) -> pl.DataFrame:
    """The slow path: report the malformed line or, if a key only changes its type, read every value as a string."""
    rows = []
    for line_number, line in enumerate(text.split("\n"), 1):
        if not line.strip() or line.lstrip().startswith(("#", "//")):
            continue
        if not isinstance(row := _try_parse_json(line), dict):
            raise InvalidInputError(
                f"Line {line_number} of {name} is not a JSON object: {line[:60]!r}. Fix or delete that line."
            )
        rows.append(_flatten_row(row))
    return pl.from_dicts(rows, schema={key: pl.String for row in rows for key in row})


def _flatten_row(row: dict[str, Any], prefix: str = "") -> dict[str, str]:
    cells = {}
    for key, value in row.items():
        if isinstance(value, dict):
            cells.update(_flatten_row(value, f"{prefix}{key}."))
        elif value is not None:
            cells[prefix + key] = str(value)
    return cells
