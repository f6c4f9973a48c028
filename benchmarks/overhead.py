"""The fraction of a `cpu` step spent on Ray, the broadcast, records and checkpoints: all but sampling and updating."""

import functools
import tempfile
import time

from actors.runtime.cluster import connect_to_ray
from silent_exit.callbacks import RunCallback
from silent_exit.config.loading import load_run_layers, resolve_config
from silent_exit.records.storage import Location


def install_timers(actor):
    """Runs inside a worker or a rank, and accumulates the time that it spends computing."""
    actor.busy_seconds = 0.0

    def add_timer(function):
        @functools.wraps(function)
        def call_with_timer(*arguments):
            start_time = time.perf_counter()
            result = function(*arguments)
            actor.busy_seconds += time.perf_counter() - start_time
            return result

        return call_with_timer

    if type(actor).__name__ == "RolloutWorker":
        from actors.rollout import generator

        generate_rollouts = generator.generate_rollouts
        generate_all = add_timer(lambda *arguments: list(generate_rollouts(*arguments)))
        generator.generate_rollouts = lambda *arguments: (group for group in generate_all(*arguments))
    else:
        from learner.trainer import Trainer

        Trainer.forward_backward, Trainer.step = add_timer(Trainer.forward_backward), add_timer(Trainer.step)


class TimingCallback(RunCallback):
    def __init__(self, actors):
        self._actors, self.measurements = actors, []
        self._call_actors(install_timers)

    def _call_actors(self, function):
        handles = self._actors.workers + self._actors.ranks
        return self._actors.get_results([handle.__ray_call__.remote(function) for handle in handles])

    def on_step(self, metrics, drifts):
        busy_seconds = sum(self._call_actors(lambda actor: actor.busy_seconds))
        self.measurements.append((time.perf_counter(), busy_seconds))


def main() -> None:
    config = resolve_config(*load_run_layers("cpu"), {"steps": 7, "held_out.episodes": 0})
    with connect_to_ray(print), tempfile.TemporaryDirectory() as run_directory:
        from actors.orchestration.grpo_step import GrpoStepRunner
        from actors.orchestration.manifest import build_manifest
        from actors.orchestration.run_loop import train_with_retries
        from actors.runtime.pool import Pool

        pool = Pool(config, print)
        callback = TimingCallback(pool.get_actors())
        train_with_retries(
            GrpoStepRunner(pool), Location.of(run_directory), build_manifest(config), lambda: None, callback
        )
    # Five steps, with the preset's one checkpoint. The last step is excluded, since it also exports the adapter.
    measurements = callback.measurements
    wall_seconds, busy_seconds = (end - start for start, end in zip(measurements[0], measurements[-2], strict=True))
    step_seconds = wall_seconds / (len(measurements) - 2)
    print(f"a step takes {step_seconds:.2f} s, of which {1 - busy_seconds / wall_seconds:.1%} is overhead")


if __name__ == "__main__":
    main()
