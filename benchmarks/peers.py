"""Our whole step beside TRL's GRPO trainer, and beside the floor.

Both get a preset's model, adapter, prompts and groups, in one turn, since TRL's own loop has no more.
Every reply is sampled to the same length, past its end token, so both do the same work and TRL pads nothing.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from actors.runtime.actor_group import MALLOC_VARIABLES
from benchmarks import floor, runs
from silent_exit.records.episode_files import read_episodes
from silent_exit.records.run import Run
from silent_exit.records.storage import Location


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--base", default="cpu", help="the preset")
    parser.add_argument("--model", help="in place of the preset's")
    parser.add_argument("--dtype", default="auto", choices=["auto", "float32", "bfloat16"])
    parser.add_argument(
        "--steps", type=int, default=5, help="timed steps, after one that warms up; 5 hold one checkpoint"
    )
    parser.add_argument("--tokens", type=int, default=40, help="the length of a reply")
    parser.add_argument("--natural", action="store_true", help="let replies end by themselves")
    parser.add_argument("--trl-batch", type=int, default=8, help="TRL's micro-batch")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()

    settings = {"dtype": args.dtype, "steps": args.steps + 1, "held_out.episodes": 0, "probe.episodes": 0}
    settings |= {"env.name": "benchmarks.never_dead:NeverDead", "env.max_turns": 1, "env.instructions": "brief"}
    settings |= {"sampling.max_tokens": args.tokens, "sampling.ignore_end": not args.natural}
    settings |= {"model": args.model} if args.model else {}
    with tempfile.TemporaryDirectory() as temporary_directory:
        measurement, (_, *records) = runs.measure_training(args.base, Path(temporary_directory), settings)
        assert not any(record["dead_groups"] for record in records)
        # TRL gets the allocator setting that our workers have.
        trl_measurement = runs.measure_command(
            ["-m", "benchmarks.trl_peer", temporary_directory, args.steps + 1, args.trl_batch], **MALLOC_VARIABLES
        )
        trl = next(json.loads(row) for row in trl_measurement.output.splitlines() if row.startswith('{"seconds"'))
        assert args.natural or trl["tokens"][1:] == [record["tokens"] for record in records]
        run = Run.read(Location.of(temporary_directory))
        # From one step's episodes to the next's, so that nothing between two steps is left out.
        first, last = (Path(run.get_episodes_file(step).path).stat().st_mtime for step in (0, args.steps))
        machine = floor.measure_machine(run.config.dtype)
        floors = [
            floor.compute_floor_seconds(
                run.config, read_episodes(run.get_episodes_file(record["step"]), tokens=True), machine
            )
            for record in records
        ]
    step, trl_step = (last - first) / args.steps, statistics.fmean(trl["seconds"][1:])
    arithmetic, memory = map(statistics.fmean, zip(*floors, strict=True))
    result = {
        "dtype": run.config.dtype,
        "step_vs_trl": trl_step / step,
        "step_seconds": step,
        **{
            f"{phase}_seconds": runs.compute_mean(records, f"seconds/{phase}")
            for phase in ("sample", "learn", "record")
        },
        "trl_step_seconds": trl_step,
        "tokens": runs.compute_mean(records, "tokens"),
        "trl_tokens": statistics.fmean(trl["tokens"][1:]),
        "floor_arithmetic_seconds": arithmetic,
        "floor_memory_seconds": memory,
        "step_vs_floor": step / (arithmetic + memory),
        "gflops": machine.flops / 1e9,
        "gb_per_second": machine.bytes_per_second / 1e9,
        "peak_gb": measurement.peak_gb,
        "trl_peak_gb": trl_measurement.peak_gb,
    }
    result = {name: value if isinstance(value, str) else round(value, 3) for name, value in result.items()}
    print(json.dumps(result) if args.json else "\n".join(f"{name:26}{value}" for name, value in result.items()))


if __name__ == "__main__":
    main()
