"""A log's rows in a format-independent table, and column lookup by name."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import polars as pl

from silent_exit.alarm.metric_names import is_timer_name
from silent_exit.errors import InvalidInputError
from silent_exit.importers.cells import find_decimal_mark, is_numeric_column

# In order of preference: Weights & Biases counts its own calls in `_step`, beside the trainer's `global_step`.
STEP_NAMES = ("global_step", "step", "steps", "train_step", "training_step", "iteration", "iter", "training_iteration")
_TAG_NAMES = ("tag", "metric", "metric_name", "key", "name", "variable")
_PERCENT_MARK = re.compile(r"[ _]*[(\[]?(%|(?<![a-z])(pct|percent|percentage))[)\]]?$", re.IGNORECASE)


class IncompleteLogError(InvalidInputError):
    """The log has no rows yet, or is being rewritten. `watch --follow` retries after this error."""


@dataclass(frozen=True)
class LogTable:
    """The rows of one log in the order they were written: one column per metric, or one row per tag and value."""

    name: str
    frame: pl.DataFrame
    may_be_truncated: bool = False
    """Whether the last cell may be truncated, because no line break follows it."""

    @cached_property
    def tag_columns(self) -> tuple[str, str] | None:
        """The names of the tag and value columns, if the log has one row per tag and value."""
        tag, value = find_first_name(_TAG_NAMES, self.frame.columns), find_first_name(["value"], self.frame.columns)
        return (tag, value) if tag and value and not is_numeric_column(self.frame[tag]) else None

    @cached_property
    def names(self) -> list[str]:
        """Every name that a metric could have."""
        if self.tag_columns:
            return self.frame[self.tag_columns[0]].drop_nulls().unique(maintain_order=True).to_list()
        return self.frame.columns

    @cached_property
    def decimal_mark(self) -> str | None:
        """The decimal mark of the log's unambiguous numbers, or None if they use both marks or neither."""
        return find_decimal_mark(self.frame)

    def list_metrics(self) -> list[str]:
        """The names that have numeric values."""
        return self.names if self.tag_columns else [name for name in self.names if is_numeric_column(self.frame[name])]

    def get_cells(self, name: str) -> pl.Series:
        """A metric's cell in each row, or null if the row has none."""
        if not self.tag_columns:
            return self.frame[name]
        tag, value = (self.frame[column] for column in self.tag_columns)
        return pl.select(pl.when(tag == name).then(value).alias(name)).to_series()


def match_names(query: str, names: Sequence[str]) -> list[str]:
    """The names that match `query` exactly, or else ignoring case and spacing, or else ignoring a prefix like `train/`.

    A timer's prefix is never implied: `timing_s/reward` is not a reward, and `timing_s/step` is not a step.
    """
    if query in names:
        return [query]
    key = _normalize_name(query)
    normalized = {name: _normalize_name(name) for name in names}
    return [name for name in names if normalized[name] == key] or [
        name
        for name in names
        if normalized[name].endswith((f"/{key}", f".{key}")) and not is_timer_name(normalized[name][: -len(key)])
    ]


def find_first_name(candidates: Iterable[str], names: Sequence[str]) -> str | None:
    """The unique match of the first candidate that has one, preferring names that start with `train`."""
    for candidate in candidates:
        matched = match_names(candidate, names)
        matched = [name for name in matched if name.startswith("train")] or matched
        if len(matched) == 1:
            return matched[0]
    return None


def is_percent_name(name: str) -> bool:
    return bool(_PERCENT_MARK.search(name))


def _normalize_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", _PERCENT_MARK.sub("", name.strip())).strip("_#").casefold()
