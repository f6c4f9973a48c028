"""How long `silent-exit watch` takes on a million rows, from the start of its process to the end.

python -m benchmarks.watch
"""

import os
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl
from tensorboardX.proto.event_pb2 import Event

ROW_COUNT = 1_000_000
COMMAND = [sys.executable, "-c", "import sys; from silent_exit.cli.main import main; sys.exit(main())", "watch"]


def build_log(run_count: int) -> pl.DataFrame:
    """Every run drifts at its end, so that reward is read and scored as well."""
    rng = np.random.default_rng(0)
    run, step = np.divmod(np.arange(ROW_COUNT), ROW_COUNT // run_count)
    rate = np.where(step >= ROW_COUNT // run_count - 20, 0.5, 0.05)
    columns = {
        "silent": rng.binomial(128, rate) / 128,
        "reward": rng.normal(size=ROW_COUNT),
        "loss": rng.random(ROW_COUNT),
    }
    return pl.DataFrame({"run": run, "step": step, **columns}).with_columns(pl.format("seed-{}", "run").alias("run"))


def write_events(frame: pl.DataFrame, path: Path) -> None:
    event = Event()
    value = event.summary.value.add(tag="silent")
    with path.open("wb") as file:
        for event.step, value.simple_value in frame.select("step", "silent").iter_rows():
            record = event.SerializeToString()
            file.write(struct.pack("<QI", len(record), 0) + record + bytes(4))  # watch reads no checksums


def time_watch(name: str, path: Path) -> None:
    start_time = time.perf_counter()
    process = subprocess.Popen([*COMMAND, path, "--metric", "silent", "--json"], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start_time
    if os.waitstatus_to_exitcode(status) != 3:
        sys.exit(f"{name}: watch did not find the drift")
    print(
        f"| {name} | {path.stat().st_size / 1e6:.0f} | {seconds:.1f} | {usage.ru_utime + usage.ru_stime:.1f} |",
        flush=True,
    )


if __name__ == "__main__":
    print("| a million rows | MB | seconds | CPU seconds |\n| --- | --- | --- | --- |")
    single_run = build_log(1)
    in_percent = single_run.with_columns(
        (100 * pl.col("silent")).cast(pl.String).str.replace(".", ",", literal=True) + "%"
    )
    writers = {
        "CSV, one run": ("log.csv", single_run.write_csv),
        "CSV, 10,000 runs": ("log.csv", build_log(10_000).write_csv),
        "CSV, shuffled": ("log.csv", build_log(100).sample(fraction=1, shuffle=True, seed=0).write_csv),
        "CSV, semicolons and `12,5%`": ("log.csv", lambda path: in_percent.write_csv(path, separator=";")),
        "JSON lines": ("log.jsonl", single_run.write_ndjson),
        "TensorBoard": ("events.out.tfevents.0", lambda path: write_events(single_run, path)),
    }
    with tempfile.TemporaryDirectory() as temporary_directory:
        for label, (file_name, write) in writers.items():
            write(Path(temporary_directory, file_name))
            time_watch(label, Path(temporary_directory, file_name))
