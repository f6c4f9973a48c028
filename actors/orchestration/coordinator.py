"""The actor that owns a study's pools, and relays messages and the stop request between the trials and the driver."""

import threading
from typing import Any

import ray

from actors.orchestration.grpo_step import GrpoStepRunner, StepResult
from actors.runtime.actor_group import unwrap_ray_error
from actors.runtime.pool import Pool
from learner.weights import Weights
from silent_exit.config.run import ResolvedBackend, RunConfig
from silent_exit.records.storage import Location


class Coordinator:
    def __init__(self, config: RunConfig, pool_count: int) -> None:
        self._config, self._pool_count = config, pool_count
        self._warnings: list[str] = []
        self._should_stop = False
        self._runners = {0: GrpoStepRunner(Pool(config, self.log_warning, pool_count))}
        self._pool_indices: dict[Location, int] = {}
        self._registration_lock = threading.Lock()

    def log_warning(self, message: str) -> None:
        self._warnings.append(message)

    def should_stop(self) -> bool:
        return self._should_stop

    def poll(self, should_stop: bool) -> tuple[list[str], bool]:
        """Returns the new warnings, and whether every run has stopped as requested."""
        self._should_stop = should_stop
        return [self._warnings.pop(0) for _ in range(len(self._warnings))], should_stop and not self._pool_indices

    def register_run(self, run_directory: Location) -> bool:
        """Assign a run to the pool with the fewest runs. Returns whether it may start."""
        with self._registration_lock:
            assigned = list(self._pool_indices.values())
            self._pool_indices[run_directory] = min(range(self._pool_count), key=assigned.count)
        return not self._should_stop

    def unregister_run(self, run_directory: Location) -> None:
        self._pool_indices.pop(run_directory, None)

    def shutdown(self) -> None:
        for runner in list(self._runners.values()):
            runner.pool.shutdown()

    def _get_runner(self, run_directory: Location) -> GrpoStepRunner:
        index = self._pool_indices[run_directory]
        if index not in self._runners:
            # Nodes may differ, and a study has one dtype and one engine: those of the first pool.
            config = self._config.with_backend(self._runners[0].start()[0])
            self._runners.setdefault(index, GrpoStepRunner(Pool(config, self.log_warning, self._pool_count)))
        return self._runners[index]

    def start_pool(self, run_directory: Location) -> tuple[ResolvedBackend, dict[str, str]]:
        return self._get_runner(run_directory).start()

    def open_run(
        self,
        run_directory: Location,
        config: RunConfig,
        step: int,
        adapter: Weights | None,
        checkpoint: Location | None,
    ) -> None:
        self._get_runner(run_directory).open_run(run_directory, config, step, adapter, checkpoint)

    def run_step(self, run_directory: Location, step: int) -> StepResult:
        return self._get_runner(run_directory).run_step(run_directory, step)

    def save_checkpoint(self, run_directory: Location, checkpoint: Location) -> None:
        self._get_runner(run_directory).save_checkpoint(run_directory, checkpoint)

    def close_run(self, run_directory: Location) -> None:
        self._get_runner(run_directory).close_run(run_directory)


def call_coordinator(reference: Any) -> Any:
    """The result of a call to the coordinator. Its exception is raised without Ray's wrapper."""
    try:
        return ray.get(reference)
    except ray.exceptions.RayTaskError as error:
        raise unwrap_ray_error(error) from None


class RemoteStepRunner:
    """The `StepRunner` of a trial: the pool that the coordinator assigned to its run."""

    def __init__(self, coordinator: Any, run_directory: Location) -> None:
        self._coordinator, self._run_directory = coordinator, run_directory

    def start(self) -> tuple[ResolvedBackend, dict[str, str]]:
        return call_coordinator(self._coordinator.start_pool.remote(self._run_directory))

    def open_run(
        self,
        run_directory: Location,
        config: RunConfig,
        step: int,
        adapter: Weights | None,
        checkpoint: Location | None,
    ) -> None:
        call_coordinator(self._coordinator.open_run.remote(run_directory, config, step, adapter, checkpoint))

    def run_step(self, run_directory: Location, step: int) -> StepResult:
        return call_coordinator(self._coordinator.run_step.remote(run_directory, step))

    def save_checkpoint(self, run_directory: Location, checkpoint: Location) -> None:
        call_coordinator(self._coordinator.save_checkpoint.remote(run_directory, checkpoint))

    def close_run(self, run_directory: Location) -> None:
        call_coordinator(self._coordinator.close_run.remote(run_directory))
