"""Kill a study's workers, ranks, nodes and driver at random, and compare its records with those of an undisturbed one.

It runs on a head and two worker nodes on loopback, with two learner ranks. S3 needs SeaweedFS's `weed` on the path.
"""

import argparse
import collections
import contextlib
import os
import random
import tempfile
import time
from pathlib import Path

from silent_exit.records.run import read_metrics
from silent_exit.records.storage import Location
from tests import commands
from tests.cluster import S3_KEYS, Cluster, kill_process_tree, run_s3_server

STUDY = 'base = "smoke"\nseeds = 2\n[arms.free]\n[arms.zero]\nenv.gate = "zero"\n'
RUNS = [f"{arm}-seed{seed}" for seed in range(2) for arm in ("free", "zero")]
KILL_TARGETS = ["RolloutWorker", "LearnerRank", "node", "driver"]


def start_study(nodes: Cluster, directory: Path, out: str, steps: int) -> commands.Command:
    argv = ("study", directory / "study.toml", "--out", out, "--steps", steps, "--pool.ranks", 2, "--pool.zero", 2)
    return commands.Command(*argv, **nodes.environment, RAY_ADDRESS=nodes.address)


def run_soak_test(nodes: Cluster, directory: Path, out: str, steps: int, kills: int, rng: random.Random) -> None:
    def count_steps() -> int:
        return sum(len(read_metrics(Location.of(out) / "runs" / name)) for name in RUNS)

    kill_targets = rng.sample(KILL_TARGETS * -(-kills // len(KILL_TARGETS)), kills)
    with contextlib.ExitStack() as drivers:
        driver = drivers.enter_context(start_study(nodes, directory, out, steps))
        for kill_index, kill_target in enumerate(kill_targets, 1):
            # Two live runs may each finish a step that was already sampled, so a third shows that the pool is back.
            target_step_count = count_steps() + 3
            driver.wait_until(
                lambda target_step_count=target_step_count: time.sleep(0.05) or count_steps() >= target_step_count,
                "the study to continue",
            )
            time.sleep(rng.uniform(0, 0.3))
            print(f"{kill_index}: killing a {kill_target} after {count_steps()} steps", flush=True)
            if kill_target == "driver":
                driver.process.kill()
                driver = drivers.enter_context(start_study(nodes, directory, out, steps))
            elif kill_target == "node":
                kill_process_tree(nodes.workers.pop(rng.randrange(len(nodes.workers))))
                nodes.add_worker()
            else:
                rng.choice(commands.find_actor_processes(nodes.processes(), kill_target)).kill()
        driver.assert_exit_code(0)
    print(f"Killed: {dict(collections.Counter(kill_targets))}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30, help="on each kind of storage")
    parser.add_argument("--storage", nargs="+", default=["local", "s3"], choices=["local", "s3"])
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    steps = 2 * args.kills + 5
    os.environ.update(S3_KEYS)
    with tempfile.TemporaryDirectory() as temporary_directory, Cluster(workers=2) as nodes:
        directory = Path(temporary_directory)
        (directory / "study.toml").write_text(STUDY)
        # Each study has a parent directory of its own, or it would copy its sibling's finished runs.
        with start_study(nodes, directory, str(directory / "alone" / "study"), steps) as driver:
            driver.assert_exit_code(0)
        for storage in args.storage:
            start_time, copy = time.perf_counter(), directory / storage / "study"
            with run_s3_server() if storage == "s3" else contextlib.nullcontext(lambda _, copy=copy: str(copy)) as uri:
                run_soak_test(
                    nodes, directory, uri("soak/study"), steps, args.kills, random.Random(f"{args.seed} {storage}")
                )
                if storage == "s3":
                    Location.of(uri("soak/study")).copy_to(Location.of(copy))
            for name in RUNS:
                commands.assert_same_run(copy / "runs" / name, directory / "alone" / "study" / "runs" / name)
            print(
                f"{storage}: metrics, episodes and adapters equal, in {time.perf_counter() - start_time:.0f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
