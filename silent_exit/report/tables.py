"""The report's tables, each shown on the page and written as CSV."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pydantic import BaseModel

from silent_exit.analysis.failed_episodes import count_errors
from silent_exit.analysis.results import ClaimResult, HypothesisResult, Scorecard
from silent_exit.config.loading import flatten_settings
from silent_exit.report.data import ReportData

Cell = str | float | None
_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@＝＋－＠]")


@dataclass(frozen=True)
class ReportTable:
    name: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    title: str = ""
    """With a title, the table gets a section of its own on the page."""
    note: str = ""

    def to_csv(self) -> bytes:
        text = io.StringIO()
        csv.writer(text).writerows(map(_escape_cell, row) for row in [self.columns, *self.rows])
        return text.getvalue().encode(errors="replace")


def _escape_cell(cell: Cell) -> Cell:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    if isinstance(cell, str):
        return f"'{cell}" if _FORMULA.match(cell) else cell
    return f"{cell:.6g}" if isinstance(cell, float) else cell


def build_tables(data: ReportData) -> Iterator[ReportTable]:
    yield _build_steps_table(data)
    yield _build_alarms_table(data)
    yield _build_errors_table(data)
    yield _build_settings_table(data)
    if card := data.scorecard:
        yield from _build_verdict_tables(card)
        yield _build_runs_table(card)
        yield _build_model_table("prices", card.prices)
        yield _build_model_table("rescored", card.rescored)
        yield _build_model_table("shuffled", card.shuffled)


def _build_model_table(name: str, records: Sequence[BaseModel]) -> ReportTable:
    rows = [record.model_dump() for record in records]
    return ReportTable(name, list(rows[0]) if rows else [], [list(row.values()) for row in rows])


def _build_steps_table(data: ReportData) -> ReportTable:
    names = list(
        dict.fromkeys(name for report_run in data.runs for record in report_run.run.metrics_history for name in record)
    )
    rows = [
        [arm.name, report_run.name, *map(record.get, names)]
        for arm in data.arms
        for report_run in arm.runs
        for record in report_run.run.metrics_history
    ]
    return ReportTable("steps", ["arm", "run", *names], rows)


def _build_alarms_table(data: ReportData) -> ReportTable:
    rows: list[list[Cell]] = [
        [
            arm.name,
            report_run.name,
            drift.metric,
            drift.step,
            drift.since,
            report_run.alarm.reward_step,
            drift.sentence(),
        ]
        for arm in data.arms
        for report_run in arm.runs
        for drift in report_run.alarm.drifts
    ]
    return ReportTable("alarms", ["arm", "run", "metric", "alarm_step", "since", "reward_step", "sentence"], rows)


def _build_errors_table(data: ReportData) -> ReportTable:
    rows: list[list[Cell]] = [
        [arm.name, report_run.name, purpose, count.episodes, count.errors, count.rate]
        for arm in data.arms
        for report_run in arm.runs
        for purpose, count in count_errors(report_run.run.metrics_history).items()
    ]
    return ReportTable("errors", ["arm", "run", "purpose", "episodes", "errors", "error_rate"], rows)


def _build_settings_table(data: ReportData) -> ReportTable:
    arms = [flatten_settings(arm.config.model_dump(exclude={"seed"} if data.scorecard else None)) for arm in data.arms]
    keys = dict.fromkeys(key for settings in arms for key in settings)
    rows = [[key, *(_format_setting(settings.get(key)) for settings in arms)] for key in keys]
    return ReportTable("settings", ["setting", *(arm.name for arm in data.arms)], rows)


def _format_setting(value: object) -> Cell:
    if isinstance(value, bool):
        return str(value).lower()
    return value if value is None or isinstance(value, int | float) else str(value)


def _build_verdict_tables(card: Scorecard) -> Iterator[ReportTable]:
    def get_cells(result: HypothesisResult | ClaimResult) -> list[Cell]:
        low, high = result.interval or (None, None)
        estimate = [result.effect, low, high, result.confidence]
        return [result.claim, result.verdict, result.scale, *estimate, result.p, result.sentence]

    shared_columns = ["claim", "verdict", "scale", "effect", "low", "high", "confidence", "p", "sentence"]
    hypothesis_rows: list[list[Cell]] = [
        [hypothesis.id, hypothesis.seeds_needed, *get_cells(hypothesis)] for hypothesis in card.hypotheses
    ]
    part_rows: list[list[Cell]] = [
        [hypothesis.id, part.case, part.test, part.metric, part.seeds, *get_cells(part)]
        for hypothesis in card.hypotheses
        for part in hypothesis.parts
    ]
    yield ReportTable("verdicts", ["id", "seeds_needed", *shared_columns], hypothesis_rows)
    yield ReportTable("parts", ["id", "case", "test", "metric", "seeds", *shared_columns], part_rows)


def _build_runs_table(card: Scorecard) -> ReportTable:
    names = list(dict.fromkeys(name for run in card.runs for name in run.measures))
    rows: list[list[Cell]] = []
    for run in card.runs:
        state: list[Cell] = [run.steps, int(run.finished), run.failure, " ".join(run.censored)]
        rows.append([run.name, run.arm, run.seed, *state, *map(run.measures.get, names)])
    return ReportTable("runs", ["run", "arm", "seed", "steps", "finished", "failure", "censored", *names], rows)
