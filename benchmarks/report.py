"""Time and size of `silent-exit report` on simulated studies of 32 and 320 runs: python -m benchmarks.report"""

import dataclasses
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from silent_exit.records.episode_files import write_episodes
from silent_exit.records.storage import Location
from silent_exit.records.study import read_study
from tests.recorded import generate_group
from tests.simulated import write_study


def add_episodes(study_directory: Location) -> None:
    """Every step of every run gets a link to one file of 16 groups of 8, with as many tokens as real episodes have."""
    runs = [entry.run for entry in read_study(study_directory).runs if entry.run]
    groups = [generate_group(runs[0].config, 0, group) for group in range(runs[0].config.groups)]
    rng = random.Random(0)
    episodes = [
        dataclasses.replace(
            episode, tokens=rng.choices(range(50_000), k=200), logprobs=[-rng.random() for _ in range(60)]
        )
        for group in groups
        for episode in group.episodes + group.probes
    ]
    write_episodes(study_directory / "step.parquet", 0, episodes)
    for run in runs:
        os.mkdir(run.get_episodes_file(0).parent.path)
        for step in range(len(run.metrics_history)):
            os.link((study_directory / "step.parquet").path, run.get_episodes_file(step).path)


def measure_report(seed_count: int) -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        add_episodes(write_study(temporary_directory, "pricing", seed_count, 60))
        start = time.perf_counter()
        child = subprocess.Popen(
            [sys.executable, "-m", "silent_exit", "report", temporary_directory], stdout=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(child.pid, 0)
        wall_seconds = time.perf_counter() - start
        if status:
            sys.exit("The report failed.")
        written = [
            path
            for name in ("report.html", "scorecard.json", "figures/*", "tables/*")
            for path in Path(temporary_directory).glob(name)
        ]
        print(
            f"{4 * seed_count} runs of 60 steps: {wall_seconds:.1f} s, {usage.ru_utime + usage.ru_stime:.1f} s of CPU, "
            f"{usage.ru_maxrss / 1e3:.0f} MB of memory; the page is {written[0].stat().st_size / 1e6:.1f} MB, "
            f"and all files {sum(path.stat().st_size for path in written) / 1e6:.1f} MB"
        )


if __name__ == "__main__":
    for seed_count in (8, 80):
        measure_report(seed_count)
