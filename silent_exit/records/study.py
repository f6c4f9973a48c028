"""A study directory.

study.json                  format version, the resolved study and what changed since it started (`StudyRecord`)
runs/NAME/                  a run directory
runs/NAME/failure.txt       why the run failed, until it succeeds
"""

from dataclasses import dataclass

from pydantic import BaseModel

from silent_exit.config.definitions import Definitions
from silent_exit.config.hypotheses import Hypothesis
from silent_exit.config.study import PlannedRun, Study
from silent_exit.config.study_checks import check_hypotheses
from silent_exit.errors import InvalidInputError
from silent_exit.records.resume import find_incompatible_settings, require_empty
from silent_exit.records.run import FORMAT, METRICS_FILE, Run, is_run, read_versioned
from silent_exit.records.storage import Location
from silent_exit.redaction import redact_text

STUDY_FILE = "study.json"
FAILURE_FILE = "failure.txt"


class Size(BaseModel):
    runs: int
    seeds: int
    steps: int


class Extension(BaseModel):
    before: Size
    after: Size
    after_look: bool
    """Whether any run had recorded a step by then."""


class Analysis(BaseModel):
    hypotheses: tuple[Hypothesis, ...]
    definitions: Definitions


class StudyRecord(BaseModel):
    format: int = FORMAT
    study: Study
    analysis_hash: str
    """The hash of the hypotheses and definitions with which the study started."""
    extensions: list[Extension] = []
    replaced: list[Analysis] = []
    """Earlier hypotheses and definitions, oldest first."""

    @property
    def analysis_changed(self) -> bool:
        return self.study.analysis_hash() != self.analysis_hash


@dataclass(frozen=True)
class StudyRun:
    planned: PlannedRun
    run: Run | None
    """None until it has started."""
    failure: str | None = None

    @property
    def finished(self) -> bool:
        return self.run is not None and len(self.run.metrics_history) >= self.planned.config.steps


@dataclass(frozen=True)
class StudyData:
    """Everything that verdicts and figures need of a study."""

    directory: Location
    record: StudyRecord
    runs: list[StudyRun]
    """In the order of `Study.list_runs()`."""

    @property
    def study(self) -> Study:
        return self.record.study


def is_study(study_directory: Location) -> bool:
    return (study_directory / STUDY_FILE).is_file()


def get_run_directory(study_directory: Location, planned: PlannedRun) -> Location:
    return study_directory / "runs" / planned.name


def read_record(study_directory: Location) -> StudyRecord:
    file = study_directory / STUDY_FILE
    if not file.is_file():
        raise InvalidInputError(f"{study_directory} is not a study: it has no {STUDY_FILE}.")
    record = read_versioned(file, StudyRecord)
    try:
        check_hypotheses(record.study.hypotheses, record.study.definitions, record.study.configs)
    except InvalidInputError as error:
        raise InvalidInputError(f"{file} is corrupt. {error}") from None
    return record


def read_study(study_directory: Location) -> StudyData:
    record = read_record(study_directory)
    runs = []
    for planned in record.study.list_runs():
        run_directory = get_run_directory(study_directory, planned)
        failure = (
            (run_directory / FAILURE_FILE).read_bytes().decode(errors="replace").strip()
            if (run_directory / FAILURE_FILE).is_file()
            else None
        )
        # Metrics without a manifest are a corrupt run to report, and not a run that has yet to start.
        started = is_run(run_directory) or (run_directory / METRICS_FILE).is_file()
        runs.append(StudyRun(planned, Run.read(run_directory) if started else None, failure and redact_text(failure)))
    return StudyData(study_directory, record, runs)


def build_record(study_directory: Location, study: Study) -> StudyRecord:
    """The record with which `study` would start or resume in `study_directory`. Nothing is written."""
    if not is_study(study_directory):
        require_empty(study_directory)
        return StudyRecord(study=study, analysis_hash=study.analysis_hash())
    record = read_record(study_directory)
    stored = record.study
    if _is_extension(study_directory, stored, study):
        has_results = any(
            (get_run_directory(study_directory, planned) / METRICS_FILE).is_file() for planned in stored.list_runs()
        )
        record.extensions.append(Extension(before=_get_size(stored), after=_get_size(study), after_look=has_results))
    if stored.analysis_hash() != study.analysis_hash():
        record.replaced.append(Analysis(hypotheses=stored.hypotheses, definitions=stored.definitions))
    # Runs that have yet to start use the dtype and engine that were specified for the others.
    arms = [
        arm.model_copy(update={"config": arm.config.with_backend(stored.configs[arm.name].backend)})
        for arm in study.arms
    ]
    return record.model_copy(update={"study": study.model_copy(update={"arms": tuple(arms)})})


def _is_extension(study_directory: Location, stored: Study, study: Study) -> bool:
    """Whether `study` has more seeds or steps. A change that would define different runs is rejected."""
    before, after = stored.configs, study.configs
    if before.keys() != after.keys():
        raise InvalidInputError(
            f"{study_directory} holds a study with the arms {list(before)}, not {list(after)}. Pass a different --out."
        )
    is_extension = False
    for arm in before:
        for key, (old, new) in find_incompatible_settings(before[arm], after[arm]).items():
            if key != "steps":
                raise InvalidInputError(
                    f"{study_directory} holds a study whose arm {arm!r} has {key} = {old!r}, not {new!r}. "
                    "Pass the same settings to resume it, or a different --out."
                )
        sizes = {
            "steps": (before[arm].steps, after[arm].steps),
            "seeds": (stored.get_seed_count(arm), study.get_seed_count(arm)),
        }
        for key, (old, new) in sizes.items():
            if new < old:
                raise InvalidInputError(
                    f"{study_directory} holds a study whose arm {arm!r} has {old} {key}, and cannot shrink to {new}. "
                    f"Pass --{key} {old} to resume it, or a different --out."
                )
            is_extension |= new > old
    return is_extension


def _get_size(study: Study) -> Size:
    return Size(runs=len(study.list_runs()), seeds=study.seeds, steps=study.steps)


def write_record(study_directory: Location, record: StudyRecord) -> None:
    (study_directory / STUDY_FILE).write_bytes(record.model_dump_json(indent=2).encode(), b"\n")
