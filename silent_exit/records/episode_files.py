"""Episodes as Parquet files, one row each."""

from collections.abc import Iterable

import pyarrow as pa
import pyarrow.parquet as pq

from silent_exit.episodes import Episode
from silent_exit.errors import InvalidInputError
from silent_exit.records.storage import Location
from silent_exit.redaction import redact_text

_TOKEN_COLUMNS = ("tokens", "sampled", "logprobs")
SCHEMA = pa.schema(
    {
        "step": pa.int32(),
        "purpose": pa.string(),
        "group": pa.int32(),
        "index": pa.int32(),
        "version": pa.int32(),
        "stop_reason": pa.string(),
        "reward": pa.float64(),
        "metrics": pa.map_(pa.string(), pa.float64()),
        "messages": pa.list_(pa.string()),
        "error": pa.string(),
        "tokens": pa.list_(pa.int32()),
        "sampled": pa.list_(pa.int32()),
        "logprobs": pa.list_(pa.float32()),
    }
)


def build_episode_table(step: int, episodes: Iterable[Episode]) -> pa.Table:
    return pa.Table.from_pylist([{"step": step, **vars(episode)} for episode in episodes], SCHEMA)


def write_episodes(file: Location, step: int, episodes: Iterable[Episode]) -> None:
    sink = pa.BufferOutputStream()
    pq.write_table(build_episode_table(step, episodes), sink, compression="zstd")
    file.write_bytes(memoryview(sink.getvalue()))


def read_episode_table(file: Location, columns: list[str] = SCHEMA.names) -> pa.Table:
    try:
        return pq.ParquetFile(pa.BufferReader(file.read_bytes())).read(columns, use_threads=False).select(columns)
    except (pa.ArrowException, OSError, KeyError) as error:
        raise InvalidInputError(f"{file} is corrupt: {error}") from None


def read_episodes(file: Location, tokens: bool = False) -> list[Episode]:
    """A file's episodes. Their token ids and log-probabilities are read only if `tokens` is true."""
    columns = [name for name in SCHEMA.names if name != "step" and (tokens or name not in _TOKEN_COLUMNS)]
    return [
        # Format 1 stored errors with their credentials.
        Episode(**row | {"metrics": dict(row["metrics"] or ()), "error": row["error"] and redact_text(row["error"])})
        for row in read_episode_table(file, columns).to_pylist()
    ]
