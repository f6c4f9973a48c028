"""Loads a report's data. A study, a single run and a fork with its parent are all represented as arms of runs."""

import contextlib
import functools
from dataclasses import dataclass, field

import numpy as np

from silent_exit.alarm import RunAlarm, replay_alarm
from silent_exit.analysis.curves import Curves
from silent_exit.analysis.failed_episodes import count_errors, format_error_rates
from silent_exit.analysis.results import RunSummary, Scorecard
from silent_exit.analysis.scorecard import build_scorecard
from silent_exit.config.definitions import Definitions
from silent_exit.config.run import RunConfig
from silent_exit.errors import InvalidInputError
from silent_exit.metrics.aggregation import list_exit_modes
from silent_exit.records.run import MANIFEST_FILE, Parent, Run, is_run
from silent_exit.records.storage import Location
from silent_exit.records.study import STUDY_FILE, is_study, read_study


@dataclass(frozen=True)
class ReportRun:
    """A run that has recorded at least one step."""

    name: str
    run: Run
    result: RunSummary | None = None

    @functools.cached_property
    def exit_modes(self) -> list[str]:
        return list_exit_modes(self.run.manifest.environment, self.run.metrics_history)

    @functools.cached_property
    def alarm(self) -> RunAlarm:
        return replay_alarm(
            self.run.metrics_history, self.exit_modes, self.run.config.groups, self.run.config.group_size
        )

    @functools.cached_property
    def curves(self) -> Curves:
        return Curves(self.run.metrics_history)

    def get_series(self, metric: str) -> np.ndarray:
        """Return one value per step, NaN where missing."""
        return self.curves[metric]

    def get_measure(self, name: str) -> float | None:
        """Return a measure from the scorecard, or None if the run is unfinished."""
        return self.result.measures.get(name) if self.result and self.result.finished else None


@dataclass(frozen=True)
class Arm:
    name: str
    config: RunConfig
    runs: list[ReportRun]

    def get_curves(self, metric: str) -> np.ndarray:
        """[runs, steps], padded with NaN where a run is shorter than the longest."""
        rows = [report_run.get_series(metric) for report_run in self.runs]
        table = np.full((len(rows), max(map(len, rows), default=0)), np.nan)
        for row, values in zip(table, rows, strict=True):
            row[: len(values)] = values
        return table


@dataclass(frozen=True)
class ReportData:
    name: str
    arms: list[Arm]
    scorecard: Scorecard | None = None
    notices: list[str] = field(default_factory=list)
    fork_step: int | None = None

    @property
    def runs(self) -> list[ReportRun]:
        return [report_run for arm in self.arms for report_run in arm.runs]

    @property
    def definitions(self) -> Definitions:
        return self.scorecard.definitions if self.scorecard else Definitions()

    def has_metric(self, metric: str) -> bool:
        return any(
            record.get(metric) is not None for report_run in self.runs for record in report_run.run.metrics_history
        )


def read_report_data(directory: Location) -> ReportData:
    if is_study(directory):
        return _read_study_data(directory)
    if is_run(directory):
        return _read_run_data(Run.read(directory))
    raise InvalidInputError(
        f"{directory} contains neither {MANIFEST_FILE} nor {STUDY_FILE}. Pass the --out directory of a run or study."
    )


def _read_study_data(directory: Location) -> ReportData:
    data = read_study(directory)
    study_scorecard = build_scorecard(data)
    results = {result.name: result for result in study_scorecard.runs}
    arms = {arm.name: Arm(arm.name, arm.config, []) for arm in data.study.arms}
    for entry in data.runs:
        if entry.run is not None and entry.run.metrics_history:
            arms[entry.planned.arm].runs.append(ReportRun(entry.planned.name, entry.run, results[entry.planned.name]))
    return ReportData(
        data.study.name, list(arms.values()), study_scorecard, [notice.text for notice in study_scorecard.notices]
    )


def _read_run_data(run: Run) -> ReportData:
    name, parent = run.directory.name, run.manifest.parent
    notices = (
        []
        if run.finished
        else [f"The run is unfinished: it has {len(run.metrics_history)} of {run.config.steps} steps."]
    )
    if rates := format_error_rates(count_errors(run.metrics_history)):
        notices.append(f"Episodes failed: {rates}. Means leave them out, and the run did not learn from them.")
    if parent is None:
        return ReportData(name, [_build_single_run_arm(name, run)], notices=notices)
    parent_run = _find_parent(run, parent)
    if parent_run is None:
        notices.append(
            f"This run was forked at step {parent.step} from {parent.folder}, which cannot be read. "
            "To plot both, put the parent's directory next to this one, under its original name."
        )
    arms = [_build_single_run_arm("parent", parent_run)] if parent_run else []
    return ReportData(name, [*arms, _build_single_run_arm("fork", run)], notices=notices, fork_step=parent.step)


def _build_single_run_arm(name: str, run: Run) -> Arm:
    return Arm(name, run.config, [ReportRun(run.directory.name, run)] if run.metrics_history else [])


def _find_parent(fork: Run, parent: Parent) -> Run | None:
    """Search the recorded location, then the fork's siblings. A candidate must match the steps before the fork."""
    try:
        recorded_location = Location.of(parent.folder)
    except InvalidInputError:
        return None
    # An untrusted run.json must not cause signed requests to an S3 endpoint that it names.
    is_trusted = not recorded_location.remote or (
        fork.directory.remote and recorded_location.query == fork.directory.query
    )
    for directory in [recorded_location] * is_trusted + [fork.directory.parent / recorded_location.name]:
        with contextlib.suppress(InvalidInputError):
            run = Run.read(directory)
            if (
                directory != fork.directory
                and run.metrics_history[: parent.step] == fork.metrics_history[: parent.step]
            ):
                return run
    return None
