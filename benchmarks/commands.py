"""How long the commands take that load no model: the median of five calls."""

import statistics
import subprocess
import sys
import time

CALLS = [
    "--help",
    "train --help",
    "study --help",
    "train cpu --out unused --env.gat zero",
    "study gates --out unused --env.k_typos 11",
    "prices",
    "study gates --base cpu --plan",
]

for argv in CALLS:
    times = []
    for _ in range(5):
        start_time = time.perf_counter()
        subprocess.run([sys.executable, "-m", "silent_exit", *argv.split()], capture_output=True, check=False)
        times.append(time.perf_counter() - start_time)
    print(f"{statistics.median(times):.2f} s  silent-exit {argv}")
