"""A study on one pool against its runs one by one: time, and peak memory against that of one run."""

import argparse
import tempfile
from pathlib import Path

from benchmarks import runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--base", default="smoke")
    parser.add_argument("--seeds", type=int, default=8, help="of each of the 4 arms")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--alone", type=int, default=2, help="how many of the runs to time alone")
    parser.add_argument("--pools", type=int, default=1)
    args, settings = parser.parse_known_args()
    overrides = dict(setting.removeprefix("--").split("=") for setting in settings) | {"steps": args.steps}
    with tempfile.TemporaryDirectory() as temporary_directory:
        alone = [
            runs.measure_training(args.base, Path(temporary_directory, str(seed)), overrides | {"seed": seed})[0]
            for seed in range(args.alone)
        ]
        argv = ["pricing", "--base", args.base, "--seeds", args.seeds, "--out", Path(temporary_directory, "study")]
        study = runs.measure_command(
            ["-m", "silent_exit", "study", *argv, "--pools", args.pools, *runs.format_flags(overrides)]
        )
    # The first run may also compile the kernels, which the study then need not.
    count, single_run_seconds = 4 * args.seeds, min(run.seconds for run in alone)
    first_step_seconds = " and ".join(f"{run.first_step:.0f}" for run in alone)
    memory = max(run.peak_gb for run in alone)
    print(f"one run:  {single_run_seconds:.0f} s, first step after {first_step_seconds} s, {memory:.2f} GB")
    print(f"{count} runs: {study.seconds:.0f} s, {study.peak_gb:.2f} GB")
    print(f"{count * single_run_seconds / study.seconds:.2f} x the speed, {study.peak_gb / memory:.2f} x the memory")


if __name__ == "__main__":
    main()
