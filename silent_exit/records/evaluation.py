"""The directory that `eval --out` writes.

eval.json           format version, resolved settings and the table (`EvalRecord`)
episodes.parquet    every episode
"""

from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel

from silent_exit.config.run import RunConfig
from silent_exit.environment.spec import EnvironmentSpec
from silent_exit.episodes import Episode
from silent_exit.records.episode_files import read_episodes, write_episodes
from silent_exit.records.run import FORMAT, read_versioned
from silent_exit.records.storage import Location

_EVAL_FILE, _EPISODES_FILE = "eval.json", "episodes.parquet"


class EvalRecord(BaseModel):
    format: int = FORMAT
    config: RunConfig
    environment: EnvironmentSpec
    episodes: int
    errors: int
    metrics: dict[str, dict[str, Any]]
    """The fields of each metric's `Estimate`."""


def is_eval(eval_directory: Location) -> bool:
    return (eval_directory / _EVAL_FILE).is_file()


def write_eval(eval_directory: Location, record: EvalRecord, episodes: Iterable[Episode]) -> None:
    write_episodes(eval_directory / _EPISODES_FILE, 0, episodes)
    (eval_directory / _EVAL_FILE).write_bytes(record.model_dump_json(indent=2).encode(), b"\n")


def read_eval(eval_directory: Location) -> tuple[EvalRecord, list[Episode]]:
    return read_versioned(eval_directory / _EVAL_FILE, EvalRecord), read_episodes(eval_directory / _EPISODES_FILE)
