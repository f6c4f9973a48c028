"""Reading of a run directory.

run.json                       format version, resolved settings, versions and hashes (`Manifest`)
metrics.jsonl                  a record for each step from 0; writing it commits the step
episodes/000012.parquet        every episode of step 12
checkpoints/000013/            weights and optimiser state after 13 updates
adapter/ or model/             the latest exported weights, for PEFT or transformers
tensorboard/
"""

import json
from dataclasses import dataclass
from typing import Any, Self

from pydantic import BaseModel, Field, ValidationError

from silent_exit.config.run import RunConfig
from silent_exit.environment.spec import EnvironmentSpec
from silent_exit.errors import InvalidInputError
from silent_exit.records.inputs import Input
from silent_exit.records.migration import migrate_record
from silent_exit.records.storage import Location
from silent_exit.redaction import redact_text

FORMAT = 2
MANIFEST_FILE = "run.json"
METRICS_FILE = "metrics.jsonl"
COPY_MARKER_FILE = ".copying"

StepMetrics = dict[str, Any]
"""One record of metrics.jsonl: numbers, or None for a metric that could not be measured."""


class Parent(BaseModel):
    """Where a fork started. Its records before `step` are copies of the parent's."""

    folder: str
    step: int


class Manifest(BaseModel):
    format: int = FORMAT
    config: RunConfig
    """The settings, with each `auto` resolved."""
    environment: EnvironmentSpec
    versions: dict[str, str] = {}
    hashes: dict[str, str] = {}
    """The SHA-256 of each input, and of the training `code`."""
    parent: Parent | None = None
    inputs: dict[str, Input] = Field({}, exclude=True)
    """The inputs as the running command found them. Only their hashes are stored."""

    def with_inputs(self, inputs: dict[str, Input]) -> Self:
        hashes = {key: run_input.digest for key, run_input in inputs.items()}
        return self.model_copy(update={"hashes": self.hashes | hashes, "inputs": self.inputs | inputs})


def format_step(step: int) -> str:
    return f"{step:06d}"


def is_run(directory: Location) -> bool:
    return (directory / MANIFEST_FILE).is_file()


def read_manifest(run_directory: Location) -> Manifest:
    if not is_run(run_directory):
        raise InvalidInputError(f"{run_directory} is not a run: it has no {MANIFEST_FILE}.")
    return read_versioned(run_directory / MANIFEST_FILE, Manifest)


def read_versioned[Record: BaseModel](file: Location, record_class: type[Record]) -> Record:
    """A JSON record of the current format or an earlier one."""
    try:
        stored = json.loads(file.read_bytes())
        if stored["format"] > FORMAT:
            raise InvalidInputError(
                f"{file} has format {stored['format']}, from a newer silent-exit. Upgrade to read it."
            )
        return record_class.model_validate(migrate_record(stored))
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError, ValidationError) as error:
        raise InvalidInputError(f"{file} is corrupt: {redact_text(str(error))}") from None


def read_metrics(run_directory: Location) -> list[StepMetrics]:
    """The records of the committed steps. A last line that was truncated while it was written is ignored."""
    file = run_directory / METRICS_FILE
    *lines, last_line = file.read_bytes().split(b"\n") if file.is_file() else [b""]
    history: list[StepMetrics] = []
    for line_number, line in enumerate([*lines, last_line] if last_line.rstrip().endswith(b"}") else lines, 1):
        if not line.strip():
            continue
        try:
            metrics = json.loads(line)
        except ValueError:
            raise InvalidInputError(f"{file} is corrupt: line {line_number} is not JSON.") from None
        if not isinstance(metrics, dict) or metrics.get("step") != len(history):
            raise InvalidInputError(f"{file} is corrupt: line {line_number} should hold step {len(history)}.")
        if invalid_keys := [key for key, value in metrics.items() if not isinstance(value, int | float | None)]:
            raise InvalidInputError(f"{file} is corrupt: {invalid_keys[0]} on line {line_number} is not a number.")
        history.append(metrics)
    return history


@dataclass(frozen=True)
class Run:
    """Everything that verdicts and figures need of a run."""

    directory: Location
    manifest: Manifest
    metrics_history: list[StepMetrics]

    @classmethod
    def read(cls, directory: Location) -> Self:
        return cls(directory, read_manifest(directory), read_metrics(directory))

    @property
    def config(self) -> RunConfig:
        return self.manifest.config

    @property
    def finished(self) -> bool:
        return len(self.metrics_history) >= self.config.steps

    def get_episodes_file(self, step: int) -> Location:
        """The file is missing if the run was shared without its episodes."""
        return self.directory / "episodes" / f"{format_step(step)}.parquet"
