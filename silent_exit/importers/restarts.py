"""Finding the rows that a restart abandoned: those at or after the step to which a run went back."""

import itertools

import numpy as np
import polars as pl
from numpy.typing import NDArray

from silent_exit.alarm.detector import FloatArray, IntArray
from silent_exit.importers.table import LogTable


def drop_abandoned_rows(rows: pl.DataFrame, table: LogTable) -> pl.DataFrame:
    """Filter `rows`, which have `row`, `run`, `step` and `value` columns and are in the order of `table`."""
    is_rewind = (pl.col("step").diff() < 0).over("run")
    rewound_runs = rows.filter(is_rewind)["run"].unique().implode()
    is_abandoned = np.zeros(len(table.frame), bool)
    for run_rows in rows.filter(pl.col("run").is_in(rewound_runs)).partition_by("run"):
        logged = run_rows.drop_nulls("value")
        if logged.is_empty():
            continue
        indices, steps = logged["row"].to_numpy(), logged["step"].to_numpy()
        is_abandoned[indices] = _find_abandoned(steps, logged["value"].to_numpy())
        if (restart_step := _find_later_restart(run_rows, table, indices[-1], steps[-1])) is not None:
            is_abandoned[indices[steps >= restart_step]] = True
    return rows.filter(~is_abandoned[rows["row"].to_numpy()])


def _is_chronological(steps: IntArray) -> bool:
    """Whether `steps` mostly increase. Otherwise the rows were sorted or shuffled, and their order means nothing."""
    differences = np.diff(steps)
    return bool(3 * (differences < 0).sum() <= (differences > 0).sum() + 1)


def _find_abandoned(steps: IntArray, values: FloatArray) -> NDArray[np.bool_]:
    """A mask of the values of one run that a later restart discarded."""
    if not _is_chronological(steps):
        return np.zeros(len(steps), bool)
    _, first_indices, inverse = np.unique(steps, return_index=True, return_inverse=True)
    original = first_indices[inverse]
    is_repeat = original < np.arange(len(steps))
    is_changed = is_repeat & (values != values[original]) & np.isfinite(values)
    # For each row, the lowest step to which the run restarts directly after it.
    restart_steps = np.full(len(steps), np.iinfo(np.int64).max)
    for start, end in itertools.pairwise([*np.flatnonzero(np.diff(steps) < 0) + 1, len(steps)]):
        if end - start > 1 and steps[start + 1] > steps[start - 1]:
            continue  # one late row, after which the run continues from where it was
        if is_changed[start:end].any() or (end - start > 1 and is_repeat[start : start + 2].all()):
            restart_steps[start - 1] = steps[start]
    return steps >= np.minimum.accumulate(restart_steps[::-1])[::-1]


def _find_later_restart(run_rows: pl.DataFrame, table: LogTable, last_row: int, last_step: int) -> int | None:
    """The step of a restart after the metric's `last_row`. Only the rows of more frequent metrics show it."""
    is_later = (pl.col("row") > last_row) & (pl.col("step") <= last_step)
    if run_rows.filter(is_later).is_empty() or not _is_chronological(run_rows["step"].to_numpy()):
        return None
    # Several writers may share a log and lag one another, so steps are compared only between rows of the same schema.
    frame = table.frame[run_rows["row"]]
    schemas = frame[table.tag_columns[0]] if table.tag_columns else frame.select(pl.all().is_null()).hash_rows()
    previous = pl.col("step").shift().over("schema")
    is_repeat = ~pl.col("step").is_first_distinct().over("schema")
    restarts = run_rows.with_columns(schema=schemas).filter(
        is_later & is_repeat & (previous > pl.col("step")) & (previous >= last_step)
    )
    return min(restarts["step"], default=None)
