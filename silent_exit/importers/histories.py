"""One metric's values in each run of a log, sorted by step."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from silent_exit.alarm.detector import FloatArray, IntArray
from silent_exit.errors import InvalidInputError, suggest_name
from silent_exit.importers.cells import is_numeric_column, parse_numbers
from silent_exit.importers.restarts import drop_abandoned_rows
from silent_exit.importers.table import STEP_NAMES, LogTable, find_first_name, is_percent_name, match_names

_RUN_NAMES = ("run", "run_name", "run_id")
_SUMMARY_NAMES = ["total", "sum", "mean", "average"]  # labels of a spreadsheet's summary row


@dataclass(frozen=True)
class MetricHistory:
    run: str
    steps: IntArray
    values: FloatArray


@dataclass(frozen=True)
class LogLayout:
    """The columns that identify the run (`by`) and the step. Unspecified ones are found by their common names."""

    by: Sequence[str] = ()
    step: str | None = None

    def get_run_columns(self, table: LogTable) -> list[str]:
        default = find_first_name(_RUN_NAMES, table.frame.columns)
        return [resolve_name(name, table.frame.columns, "column") for name in self.by] or ([default] if default else [])

    def get_step_column(self, table: LogTable) -> str | None:
        columns = table.frame.columns
        return resolve_name(self.step, columns, "column") if self.step else find_first_name(STEP_NAMES, columns)


def resolve_name(query: str, names: Sequence[str], description: str) -> str:
    matched = match_names(query, names)
    if not matched:
        raise InvalidInputError(f"The log has no {description} {query!r}. {suggest_name(query, names)}")
    if len(matched) > 1:
        raise InvalidInputError(f"{query!r} may mean {' or '.join(matched)}. Pass the full name.")
    return matched[0]


def extract_histories(tables: Sequence[LogTable], metric: str, layout: LogLayout) -> list[MetricHistory]:
    """A history for every run, which is empty if the run never logged the metric."""
    name = resolve_name(metric, list(dict.fromkeys(name for table in tables for name in table.names)), "metric")
    histories = [history for table in tables for history in _split_runs(table, name, layout, qualify=len(tables) > 1)]
    return sorted(histories, key=lambda history: _build_natural_sort_key(history.run))


def _build_natural_sort_key(name: str) -> list[str]:
    """Sorts seed-2 before seed-10."""
    return [part.zfill(20) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]


def _split_runs(table: LogTable, metric: str, layout: LogLayout, qualify: bool) -> list[MetricHistory]:
    if metric not in table.names:
        return [MetricHistory(table.name, np.zeros(0, np.int64), np.zeros(0))]
    rows = _parse_rows(table, metric, layout, qualify)
    runs = rows["run"].drop_nulls().unique(maintain_order=True).to_list()
    finite_rows = rows.filter(pl.col("value").is_finite())
    if (step_count := finite_rows.n_unique(["run", "step"])) < len(finite_rows):
        _validate_repeated_steps(table, metric, finite_rows, step_count)
    rows = drop_abandoned_rows(rows, table).drop_nulls("value")
    run = rows["run"].cast(pl.Enum(runs)).to_physical().to_numpy()
    steps, values = rows["step"].to_numpy(), rows["value"].to_numpy()
    order = np.lexsort((np.isfinite(values), steps, run))  # stable, so a step's last finite value comes last
    superseded = (np.diff(run[order]) == 0) & (np.diff(steps[order]) == 0)
    latest = np.delete(order, np.flatnonzero(superseded))
    steps, values = steps[latest], values[latest]
    spans = itertools.pairwise(np.searchsorted(run[latest], np.arange(len(runs) + 1)))
    return [
        MetricHistory(name, steps[start:end], values[start:end]) for name, (start, end) in zip(runs, spans, strict=True)
    ]


def _parse_rows(table: LogTable, metric: str, layout: LogLayout, qualify: bool) -> pl.DataFrame:
    """The `row`, `run`, `step` and `value` of each row that has a step."""
    cells = table.get_cells(metric)
    values, unparsable = parse_numbers(cells, decimal_mark=table.decimal_mark)
    if is_percent_name(metric) and (values.filter(values.is_finite()) > 1).any() and not _has_percent_signs(cells):
        values /= 100
    rows = pl.DataFrame({"value": values, "unparsable": unparsable}).with_row_index("row")
    rows = rows.with_columns(run=_build_run_names(table, layout, qualify))
    last = rows["run"][-1]
    if last and last.lower() in _SUMMARY_NAMES and (rows["run"] == last).sum() == 1:
        rows = rows.head(-1)
    rows = _add_steps(rows, table, layout.get_step_column(table))
    if not (invalid := rows.filter("unparsable")).is_empty():
        raise InvalidInputError(
            f"Metric {metric} is {cells[invalid['row'][0]][:60]!r} at step {invalid['step'][0]}, "
            "which is not a number. Fix or clear that cell, or pass a different --metric."
        )
    if not (unnamed := rows.filter(pl.col("run").is_null() & pl.col("value").is_not_null())).is_empty():
        columns = " or ".join(layout.get_run_columns(table))
        raise InvalidInputError(f"Column {columns} is blank at step {unnamed['step'][0]}. Every row needs a run name.")
    return rows


def _has_percent_signs(cells: pl.Series) -> bool:
    return cells.dtype == pl.String and cells.str.contains("%", literal=True).any()


def _build_run_names(table: LogTable, layout: LogLayout, qualify: bool) -> pl.Expr:
    columns = [table.frame[name] for name in layout.get_run_columns(table)]
    if nested := [column.name for column in columns if column.dtype.is_nested()]:
        raise InvalidInputError(
            f"Column {nested[0]} contains lists, which cannot identify a run. Pass a different --by."
        )
    parts = [pl.lit(column.cast(pl.String).str.strip_chars().str.normalize().replace("", None)) for column in columns]
    return pl.concat_str([pl.lit(table.name)] * (qualify or not parts) + parts, separator="/")


def _add_steps(rows: pl.DataFrame, table: LogTable, column: str | None) -> pl.DataFrame:
    if column is None:
        has_value = pl.col("value").is_not_null() | pl.col("unparsable")
        return rows.filter(has_value).with_columns(step=pl.int_range(pl.len()).over("run"))
    cells = table.frame[column]
    steps, _ = parse_numbers(cells.head(len(rows)), integer=True, decimal_mark=table.decimal_mark)
    rows = rows.with_columns(step=steps.fill_nan(None))
    numbered = rows["step"].is_not_null().arg_true()
    if numbered.is_empty():
        raise InvalidInputError(f"Column {column} contains no step numbers. Specify the step column with --step.")
    # Rows before the first step hold units, and rows after the last step hold totals and notes.
    rows = rows[numbered[0] : numbered[-1] + 1]
    last = rows["step"].tail(3).to_list()
    if table.may_be_truncated and column == table.frame.columns[-1] and len(last) == 3 and None not in last:
        rows = rows.head(-1) if last[0] < last[1] > last[2] else rows  # the step number was truncated
    is_integer = (pl.col("step") % 1 == 0) & (pl.col("step").abs() < 2.0**63)
    if not (invalid := rows.filter(~is_integer.fill_null(False) & pl.col("value").is_finite())).is_empty():
        row = invalid["row"][0]
        raise InvalidInputError(
            f"Column {column} is {'blank' if cells[row] is None else repr(cells[row])} in data row {row + 1}, but a "
            "step must be an integer. Fix that cell, or specify the step column with --step."
        )
    return rows.filter(is_integer).with_columns(pl.col("step").cast(pl.Int64))


def _validate_repeated_steps(table: LogTable, metric: str, rows: pl.DataFrame, step_count: int) -> None:
    """Reject repeated steps that come from mixed runs or per-episode rows, not from a restart."""
    distinct = rows.unique(["run", "step", "value"], keep="last", maintain_order=True)
    if len(distinct) == step_count:
        return
    is_mostly_repeated = len(distinct) > 1.5 * step_count
    for column in table.frame.iter_columns():
        if column.name == metric or column.dtype.is_nested() or column.name in (table.tag_columns or ()):
            continue
        if is_mostly_repeated or "seed" in column.name.lower() or not is_numeric_column(column):
            keys = distinct.select("run", "step", key=column.gather(distinct["row"]))
            has_few_values = 1 < keys["key"].n_unique() <= len(keys) / 4 and not keys["key"].null_count()
            if has_few_values and keys.n_unique() == len(keys):
                raise InvalidInputError(
                    f"Metric {metric} has several values per step, distinguished by column {column.name}. "
                    f"Add --by {column.name} to watch each as a run."
                )
    consecutive_repeat_count = distinct.select((pl.col("step").diff() == 0).over("run").sum()).item()
    if consecutive_repeat_count > step_count / 2:
        raise InvalidInputError(
            f"Metric {metric} has several values at most steps. Specify the columns that identify a run with --by, "
            "or log each step's mean."
        )
