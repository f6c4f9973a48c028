"""A run's TensorBoard file. It is a view of metrics.jsonl, and is rewritten whenever the run resumes."""

import html
import io
import re
import time
from collections.abc import Iterable, Mapping

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from silent_exit.records.storage import Location, is_temporary_file


class TensorBoardWriter:
    def __init__(self, run_directory: Location) -> None:
        for name in (run_directory / "tensorboard").list_directory():
            if re.fullmatch(r"events\.out\.tfevents\.\d+\.silent-exit", name) or is_temporary_file(name):
                (run_directory / "tensorboard" / name).remove()
        self._file = run_directory / "tensorboard" / f"events.out.tfevents.{int(time.time())}.silent-exit"
        self._pending = io.BytesIO()
        self._write_event(Event(file_version="brain.Event:2"))
        self._file.write_bytes(b"")

    def add_step(self, step: int, values: Mapping[str, float | None], alarms: Iterable[str] = ()) -> None:
        measured = {tag: value for tag, value in values.items() if value is not None and tag != "step"}
        scalars = Summary(value=[Summary.Value(tag=tag, simple_value=value) for tag, value in measured.items()])
        for summary in (scalars, *(text_pb("alarm", html.escape(sentence)) for sentence in alarms)):
            self._write_event(Event(step=step, summary=summary))

    def _write_event(self, event: Event) -> None:
        event.wall_time = time.time()
        RecordWriter(self._pending).write(event.SerializeToString())

    def flush(self) -> None:
        self._file.append_bytes(self._pending.getvalue())
        self._pending = io.BytesIO()
