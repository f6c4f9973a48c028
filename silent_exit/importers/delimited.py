"""Delimited text, as spreadsheets and training scripts save it.

The delimiter and header are detected here, because DuckDB's sniffer and Polars fail on title rows, on columns aligned
with spaces and on a truncated last line.
"""

import csv
import re
from collections import Counter
from dataclasses import dataclass

import polars as pl

from silent_exit.errors import InvalidInputError
from silent_exit.importers.cells import MISSING_VALUES, is_numeric_cell
from silent_exit.importers.table import STEP_NAMES, IncompleteLogError, LogTable, find_first_name

_SEPARATORS = ",;\t| "
_MAX_HEADER_LINES = 100
_OVERFLOW = "\0overflow"


@dataclass(frozen=True)
class _Header:
    separator: str
    line: int
    names: list[str]
    score: tuple[bool, bool, int]


def read_delimited(name: str, text: str) -> LogTable:
    head = text[: 1 << 20].split("\n", _MAX_HEADER_LINES)[:_MAX_HEADER_LINES]
    headers = [header for separator in _SEPARATORS if (header := _find_header(head, separator))]
    if not headers:
        raise InvalidInputError(
            f"{name} has no header row in its first {_MAX_HEADER_LINES} lines. Add one that names the columns."
        )
    header = max(headers, key=lambda header: header.score)
    body = "".join(text.split("\n", header.line + 1)[header.line + 1 :])
    if header.separator == " ":
        body = re.sub(r"(?m)^ +| +(?= |$)", "", body)
    elif f'{header.separator} "' in body:
        body = body.replace(f'{header.separator} "', f'{header.separator}"')
    last_line = body[body.rfind("\n") + 1 :]
    if last_line and _is_truncated(last_line, header):
        body, last_line = body[: -len(last_line)], ""
    if not body or body.isspace():
        raise IncompleteLogError(f"{name} has a header and no rows.")
    return LogTable(name, _parse_rows(name, body, header), may_be_truncated=bool(last_line))


def _split_cells(line: str, separator: str) -> list[str]:
    try:
        cells = next(csv.reader([line.strip(" ")], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return []
    return [cell.strip() for cell in cells]


def _find_header(lines: list[str], separator: str) -> _Header | None:
    """The row above the data that names a step column, or else the closest row with the most non-numeric cells."""
    rows = [_split_cells(line, separator) for line in lines]
    number_counts = [sum(map(is_numeric_cell, row)) for row in rows]
    word_counts = [
        sum(cell.lower() not in MISSING_VALUES for cell in row) - count
        for row, count in zip(rows, number_counts, strict=True)
    ]
    widths = Counter(len(row) for row, count in zip(rows, number_counts, strict=True) if count)
    width = widths.most_common(1)[0][0] if widths else 0
    min_word_count = min(
        (word_counts[index] for index, row in enumerate(rows) if number_counts[index] and len(row) == width), default=0
    )
    candidates = [index for index in range(len(rows)) if word_counts[index] > max(min_word_count, number_counts[index])]
    if not candidates:
        return None

    def has_step(index: int) -> bool:
        return find_first_name(STEP_NAMES, rows[index]) is not None

    def score(index: int) -> tuple[bool, bool, int, int, int]:
        return (
            len(rows[index]) >= width - 1,
            has_step(index),
            min(word_counts[index], width or word_counts[index]),
            -sum(number_counts[:index]),
            index,
        )

    # A restart may repeat the header, so use its first occurrence.
    line = rows.index(rows[max(candidates, key=score)])
    names = [rows[line][0].lstrip("# "), *rows[line][1:]]
    if separator == " " and not names[0] and len(names) > width:  # numpy writes its header as a comment
        del names[0]
    return _Header(separator, line, names, (has_step(line), len(names) >= width, sum(number_counts[line:])))


def _is_truncated(line: str, header: _Header) -> bool:
    cells = _split_cells(line, header.separator)
    return (
        len(cells) < len(header.names)
        or line.count('"') % 2 == 1
        or bool(re.fullmatch(r"-?[\d.]*(\.|\de-?)", cells[-1]))
    )


def _parse_rows(name: str, body: str, header: _Header) -> pl.DataFrame:
    names: list[str] = []
    for index, column in enumerate(header.names):
        column = column or f"column {index + 1}"
        names.append(f"{column} (column {index + 1})" if column in names else column)
    # A first row of full width prevents a short row from determining the column count.
    padded = header.separator.join(["_"] * (len(names) + 1)) + "\n" + body
    try:
        frame = pl.read_csv(
            padded.encode(),
            separator=header.separator,
            new_columns=[*names, _OVERFLOW],
            infer_schema=False,
            truncate_ragged_lines=True,
        )
    except pl.exceptions.PolarsError as error:
        raise InvalidInputError(
            f"{name} is not valid CSV, probably because of an unmatched quote: {str(error).splitlines()[0]}"
        ) from None
    is_comment = (frame[:, 0].str.starts_with("#") & ~frame[:, 0].str.contains(r"^#(\d|N/A)")).fill_null(False)
    has_overflow = (frame[_OVERFLOW].str.strip_chars() != "").fill_null(False) & ~is_comment
    if has_overflow.any():
        line_number = header.line + 2 + has_overflow.arg_true()[0]
        raise InvalidInputError(
            f"Line {line_number} of {name} has more cells than the header's {len(names)}. "
            f"Quote cells that contain {header.separator!r}, or fix the line."
        )
    last_named_index = max(index for index, column in enumerate(header.names) if column)
    is_repeated_header = frame[:, last_named_index].str.strip_chars().eq_missing(header.names[last_named_index])
    return frame.drop(_OVERFLOW).filter(~is_comment & ~is_repeated_header)
