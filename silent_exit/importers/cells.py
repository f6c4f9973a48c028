"""Parsing numbers in the formats that programs and spreadsheets write."""

import re

import polars as pl

from silent_exit.errors import InvalidInputError

MISSING_VALUES = [
    "",
    "-",
    "--",
    "–",
    "—",
    "na",
    "n/a",
    "#n/a",
    "<na>",
    "nan",
    "null",
    "none",
    "#div/0!",
    "#num!",
    "\\n",
]
_NUMBER = re.compile(r"[-+−]?[.,]?\d[\d.,'\s]*(e[-+]?\d+)?\s*%?|[-+]?inf(inity)?", re.IGNORECASE)
_WRAPPED_SCALAR = r"^(?:tensor|np\.\w+)\(([^,)]*).*\)$"  # a scalar that was logged without .item()
_GROUPED = {mark: rf"^[-+]?[1-9]\d{{0,2}}([{mark}]\d{{3}})+$" for mark in ".,"}
_LAST_MARK = {".": r"^[-+\d,]*\.\d+(e[-+]?\d+)?$", ",": r"^[-+\d.]*,\d+(e[-+]?\d+)?$"}


def is_numeric_cell(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell.strip()))


def is_numeric_column(cells: pl.Series) -> bool:
    """Whether most of a column's first non-empty cells are numbers."""
    if cells.dtype != pl.String:
        return cells.dtype.is_numeric() or cells.dtype == pl.Boolean
    non_empty = [cell for cell in _normalize_cells(cells.drop_nulls().head(200)) if cell not in MISSING_VALUES]
    return 2 * sum(map(is_numeric_cell, non_empty)) > len(non_empty)


def find_decimal_mark(frame: pl.DataFrame) -> str | None:
    """The one mark that the first rows of `frame` use where it cannot be a thousands separator, if there is one."""
    columns = [column.drop_nulls() for column in frame.head(200).select(pl.col(pl.String))]
    if not columns:
        return None
    text = _normalize_cells(pl.concat(columns)).str.strip_suffix("%")
    marks = [mark for mark in ".," if _has_decimal_mark(text, mark)]
    return marks[0] if len(marks) == 1 else None


def _has_decimal_mark(text: pl.Series, mark: str) -> bool:
    return (text.str.contains(_LAST_MARK[mark]) & ~text.str.contains(_GROUPED[mark])).any()


def parse_numbers(
    cells: pl.Series, *, integer: bool = False, decimal_mark: str | None = None
) -> tuple[pl.Series, pl.Series]:
    """The cells as floats, with null for missing values, and a mask of the cells that could not be parsed.

    `integer` means that the numbers are integers. `decimal_mark` is that of the rest of the log, and decides cells such
    as `1.000` where their own column does not.
    """
    if cells.dtype.is_nested():
        raise InvalidInputError(f"Column {cells.name} contains lists. Log one number per step, such as their mean.")
    if cells.dtype != pl.String:
        return cells.cast(pl.Float64), pl.repeat(False, len(cells), eager=True)
    numbers = cells.cast(pl.Float64, strict=False)
    may_be_grouped = (integer or decimal_mark == ",") and cells.str.contains(".", literal=True).any()
    if numbers.null_count() == cells.null_count() and not may_be_grouped:
        return numbers, pl.repeat(False, len(cells), eager=True)
    text = _normalize_cells(cells)
    digits = _normalize_decimal_mark(text.str.strip_suffix("%"), integer, decimal_mark)
    numbers = pl.select(
        pl.when(text.str.ends_with("%"))
        .then((digits + "e-2").cast(pl.Float64, strict=False))  # exact, where dividing by 100 would round
        .otherwise(digits.cast(pl.Float64, strict=False))
    ).to_series()
    return numbers, (numbers.is_null() & ~text.is_in(MISSING_VALUES)).fill_null(False)


def _normalize_cells(cells: pl.Series) -> pl.Series:
    text = (
        cells.str.normalize("NFKC")
        .str.to_lowercase()
        .str.replace_all(r"""[\s'’"\u200b]""", "")
        .str.replace("−", "-", literal=True)
    )
    if text.str.ends_with(")").any():
        text = text.str.replace(_WRAPPED_SCALAR, "$1")
    return text.replace({"true": "1", "false": "0"})


def _normalize_decimal_mark(text: pl.Series, integer: bool, decimal_mark: str | None) -> pl.Series:
    """Remove thousands separators and convert decimal commas to points, with one convention per column."""
    grouped = {mark: text.str.contains(_GROUPED[mark]) for mark in ".,"}
    decimal = {mark: _has_decimal_mark(text, mark) for mark in ".,"}
    if not any(decimal.values()) and (mark := _infer_decimal_mark(text, integer, decimal_mark)):
        decimal[mark] = True
    if decimal["."] and decimal[","]:
        if (grouped["."] | grouped[","]).any() or text.str.contains(r",.*\.|\..*,").any():
            raise InvalidInputError(
                f"Column {text.name} has both decimal commas and decimal points. Save it with one of them."
            )
        return text.str.replace(",", ".", literal=True)
    if decimal[","]:
        return text.str.replace_all(".", "", literal=True).str.replace(",", ".", literal=True)
    if not decimal["."] and grouped[","].any():
        raise InvalidInputError(
            f"Column {text.name} has {text.filter(grouped[','])[0]}, where the comma may mark decimals or thousands. "
            "Save it with decimal points and no thousands separators."
        )
    return text.str.replace_all(",", "", literal=True)


def _infer_decimal_mark(text: pl.Series, integer: bool, log_mark: str | None) -> str | None:
    """The decimal mark of a column whose marks all precede three digits, or None if that is ambiguous."""
    numbers = text.filter(text.str.contains(r"^[-+]?\d[\d.,]*$"))
    for mark, other_mark in (".,", ",."):
        has_mark = numbers.str.contains(mark, literal=True)
        if not has_mark.any():
            continue
        # No number has two decimal marks, and a column of integers is not written as both 990 and 1.000.
        if numbers.str.contains(rf"[{mark}]\d{{3}}[{mark}]").any() or (integer and not has_mark.all()):
            return other_mark
        if integer and not log_mark:
            return "." if numbers.str.ends_with(".000").all() else other_mark
        # Points are also decimal marks in a log with decimal commas, if a program wrote them with three places.
        return "." if mark == "." and not integer and has_mark.all() else log_mark
    return None
