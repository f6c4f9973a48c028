"""The scalars in TensorBoard's event files."""

import struct
from collections.abc import Iterable, Iterator
from typing import Any

import polars as pl
from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event

from silent_exit.errors import InvalidInputError
from silent_exit.importers.table import LogTable

_LENGTH = struct.Struct("<Q")
_HEADER_SIZE, _FOOTER_SIZE = 12, 4  # a record is its length and a checksum, the event, and another checksum
_FLOAT_FORMATS = {1: "<f", 2: "<d"}  # by TensorFlow's DataType enum


def read_events(name: str, files: Iterable[bytes]) -> LogTable:
    """Read one run from the contents of its event files, oldest first."""
    steps, tags, values = [], [], []
    event = Event()
    for data in files:
        for record in _iter_records(data):
            try:
                event.ParseFromString(record)
            except DecodeError:
                raise InvalidInputError(
                    f"An event file of {name} is corrupt. Remove it, or export the run as CSV."
                ) from None
            for entry in event.summary.value:
                value = entry.simple_value if entry.HasField("simple_value") else _read_scalar(entry.tensor)
                if value is not None:
                    steps.append(event.step)
                    tags.append(entry.tag)
                    values.append(value)
    columns = {"step": steps, "tag": tags, "value": values}
    return LogTable(name, pl.DataFrame(columns, schema={"step": pl.Int64, "tag": pl.String, "value": pl.Float64}))


def _iter_records(data: bytes) -> Iterator[bytes]:
    """The complete records. An active writer may have left a partial record at the end."""
    offset, size = _HEADER_SIZE, len(data)
    while (
        offset <= size and (end := offset + _LENGTH.unpack_from(data, offset - _HEADER_SIZE)[0]) + _FOOTER_SIZE <= size
    ):
        yield data[offset:end]
        offset = end + _FOOTER_SIZE + _HEADER_SIZE


def _read_scalar(tensor: Any) -> float | None:
    """TensorFlow 2, and torch with `new_style`, write a scalar as a tensor with no dimensions."""
    if tensor.tensor_shape.dim or tensor.dtype not in _FLOAT_FORMATS:
        return None
    if tensor.tensor_content:
        return float(struct.unpack(_FLOAT_FORMATS[tensor.dtype], tensor.tensor_content)[0])
    return next(iter(tensor.float_val or tensor.double_val), None)
