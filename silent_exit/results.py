"""Runs, studies and evaluations as Polars DataFrames. Each table is read on first access."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from silent_exit.config.run import RunConfig
from silent_exit.episodes import Group
from silent_exit.exits import fill_missing_exits
from silent_exit.records.evaluation import EvalRecord
from silent_exit.records.run import Run
from silent_exit.records.storage import Location, PathLike

if TYPE_CHECKING:
    import polars as pl
    import pyarrow as pa

    from silent_exit.analysis.results import Scorecard
    from silent_exit.records.study import StudyData


class RunResult:
    def __init__(self, run: Run) -> None:
        self._run = run
        self.directory = str(run.directory)
        self.config: RunConfig = run.config
        self.step_count = len(run.metrics_history)
        self.finished = run.finished

    def __repr__(self) -> str:
        return f"RunResult({self.directory!r}, {self.step_count} of {self.config.steps} steps)"

    @cached_property
    def metrics(self) -> pl.DataFrame:
        """A row for each step, with the keys of metrics.jsonl as columns."""
        return _build_frame(fill_missing_exits(self._run.metrics_history))

    @cached_property
    def episodes(self) -> pl.DataFrame:
        """A row for each stored episode. `metrics` is a struct column."""
        from silent_exit.records.episode_files import read_episode_table

        files = (self._run.get_episodes_file(step) for step in range(self.step_count))
        return _build_episode_frame([read_episode_table(file) for file in files if file.is_file()])


class StudyResult:
    def __init__(self, data: StudyData) -> None:
        self._data = data
        self.directory = str(data.directory)
        self.runs = {entry.planned.name: RunResult(entry.run) for entry in data.runs if entry.run}
        """By name, the runs that have started."""
        self.run_count = len(data.runs)
        self.finished_run_count = sum(entry.finished for entry in data.runs)

    def __repr__(self) -> str:
        return f"StudyResult({self.directory!r}, {self.finished_run_count} of {self.run_count} runs finished)"

    @cached_property
    def metrics(self) -> pl.DataFrame:
        """Every run's metrics, after the columns `run`, `arm` and `seed`."""
        rows = (
            {"run": entry.planned.name, "arm": entry.planned.arm, "seed": entry.planned.seed} | metrics
            for entry in self._data.runs
            if entry.run
            for metrics in entry.run.metrics_history
        )
        return _build_frame(fill_missing_exits(rows))

    @cached_property
    def episodes(self) -> pl.DataFrame:
        """Every run's episodes, after the columns `run`, `arm` and `seed`."""
        import polars as pl

        frames = [
            self.runs[run.name].episodes.select(
                pl.lit(run.name).alias("run"), pl.lit(run.arm).alias("arm"), pl.lit(run.seed).alias("seed"), pl.all()
            )
            for run in (entry.planned for entry in self._data.runs if entry.run)
        ]
        return pl.concat(frames, how="diagonal_relaxed") if frames else pl.DataFrame()

    @cached_property
    def scorecard(self) -> Scorecard:
        """The contents of scorecard.json, computed from the records as they are now."""
        from silent_exit.analysis.scorecard import build_scorecard

        return build_scorecard(self._data)

    @cached_property
    def verdicts(self) -> pl.DataFrame:
        """A row for each hypothesis."""
        return _build_frame(result.model_dump(exclude={"cases", "parts"}) for result in self.scorecard.hypotheses)


@dataclass(frozen=True, repr=False)
class EvalResult:
    record: EvalRecord
    groups: list[Group]
    rate_names: frozenset[str]
    """The metrics that are fractions of episodes."""

    @cached_property
    def metrics(self) -> pl.DataFrame:
        """A row for each metric, with its mean, 95% interval and range."""
        return _build_frame({"metric": name} | estimate for name, estimate in self.record.metrics.items())

    @cached_property
    def episodes(self) -> pl.DataFrame:
        from silent_exit.records.episode_files import build_episode_table

        episodes = [episode for group in self.groups for episode in group.episodes + group.probes]
        return _build_episode_frame([build_episode_table(0, episodes)])


def load_run(path: PathLike) -> RunResult:
    """The run in a directory or under an s3:// URI, finished or not."""
    return RunResult(Run.read(Location.of(path)))


def load_study(path: PathLike) -> StudyResult:
    """The study in a directory or under an s3:// URI, finished or not."""
    from silent_exit.records.study import read_study

    return StudyResult(read_study(Location.of(path)))


def _build_frame(rows: Iterable[dict[str, Any]]) -> pl.DataFrame:
    import polars as pl

    return pl.DataFrame(list(rows), infer_schema_length=None)


def _build_episode_frame(tables: list[pa.Table]) -> pl.DataFrame:
    import polars as pl
    import pyarrow as pa
    import pyarrow.compute as pc

    from silent_exit.records.episode_files import SCHEMA

    table = pa.concat_tables(tables or [SCHEMA.empty_table()])
    metrics = table["metrics"].combine_chunks()
    columns = {name: pc.map_lookup(metrics, name, "first") for name in metrics.keys.unique().to_pylist()}
    frame = pl.DataFrame(table.drop_columns("metrics"))
    return frame.with_columns(pl.DataFrame(pa.table(columns)).to_struct("metrics")) if columns else frame
