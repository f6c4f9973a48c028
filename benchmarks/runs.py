"""Timing whole runs as users make them: the command, through Ray and DeepSpeed."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).parents[1]


@dataclass(frozen=True)
class Measurement:
    seconds: float
    first_step: float | None
    peak_gb: float
    """Proportional set size, summed over the command and all that it started."""
    output: str


def measure_command(argv: list[Any], metrics: Path | None = None, **environment: str) -> Measurement:
    with tempfile.TemporaryFile("w+") as log:
        start_time, peak, first, last_sample_time = time.perf_counter(), 0, None, 0.0
        process = subprocess.Popen(
            [sys.executable, *map(str, argv)], cwd=ROOT, env=os.environ | environment, stdout=log, stderr=log
        )
        while process.poll() is None:
            if first is None and metrics and metrics.exists() and metrics.stat().st_size:
                first = time.perf_counter() - start_time
            # Reading it walks every page, so it is done seldom.
            if time.perf_counter() > last_sample_time + 2:
                peak, last_sample_time = max(peak, _measure_memory(process.pid)), time.perf_counter()
            time.sleep(0.1)
        seconds = time.perf_counter() - start_time
        log.seek(0)
        output = log.read()
    if process.returncode:
        raise SystemExit(f"{argv} failed:\n{output}")
    return Measurement(seconds, first, peak / 1e9, output)


def _measure_memory(pid: int) -> int:
    total = 0
    with contextlib.suppress(psutil.Error):
        for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                total += process.memory_full_info().pss
    return total


def format_flags(settings: dict[str, Any]) -> list[str]:
    return [f"--{key}={value}" for key, value in settings.items()]


def measure_training(
    preset: str, directory: Path, settings: dict[str, Any]
) -> tuple[Measurement, list[dict[str, Any]]]:
    file = directory / "metrics.jsonl"
    measured = measure_command(
        ["-m", "silent_exit", "train", preset, "--out", directory, *format_flags(settings)], file
    )
    return measured, [json.loads(row) for row in file.read_text().splitlines()]


def compute_mean(records: list[dict[str, Any]], key: str) -> float:
    return statistics.fmean(record[key] for record in records)
