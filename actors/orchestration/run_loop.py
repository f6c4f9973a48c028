"""The step loop of one run: sample, learn, check for drift, and record."""

import dataclasses
import time
from collections import Counter
from collections.abc import Callable

from actors.orchestration.grpo_step import StepResult, StepRunner
from actors.orchestration.manifest import load_starting_adapter
from actors.runtime.actor_group import ActorFailureError
from actors.runtime.pool import PoolRestartedError
from silent_exit.alarm import Drift, RunAlarm
from silent_exit.callbacks import RunCallback
from silent_exit.episodes import Episode
from silent_exit.errors import ExecutionError
from silent_exit.metrics.aggregation import compute_step_metrics
from silent_exit.records.inputs import check_inputs_unchanged
from silent_exit.records.run import Manifest, Run, StepMetrics, read_metrics
from silent_exit.records.storage import Location
from silent_exit.records.tensorboard import TensorBoardWriter
from silent_exit.records.writer import RunWriter

_MAX_UNSCORED_STEPS = 3
_MAX_LOGGED_ERRORS = 5


def train_with_retries(
    runner: StepRunner,
    run_directory: Location,
    manifest: Manifest,
    check_lock: Callable[[], None],
    callback: RunCallback,
) -> None:
    """Train until the run is finished or asked to stop. After an actor failure, resume from the latest checkpoint."""
    failure_counts = Counter[int]()
    while True:
        try:
            backend, versions = runner.start()
            check_inputs_unchanged(manifest.inputs.values())
            update = {"config": manifest.config.with_backend(backend), "versions": manifest.versions or versions}
            manifest = manifest.model_copy(update=update)
            writer = RunWriter(Run(run_directory, manifest, read_metrics(run_directory)), check_lock)
            return _RunLoop(runner, writer, callback).run()
        except PoolRestartedError:
            continue
        except ActorFailureError as error:
            step, max_retries = len(read_metrics(run_directory)), manifest.config.pool.retries
            failure_counts[step] += 1
            if failure_counts[step] > max_retries:
                raise ExecutionError(
                    f"Step {step} failed after pool.retries={max_retries} retries: {error}\nThe same command resumes."
                ) from None
            callback.log_warning(f"Restarting the pool at step {step}: {str(error).strip().splitlines()[-1]}")


class _RunLoop:
    def __init__(self, runner: StepRunner, writer: RunWriter, callback: RunCallback) -> None:
        self._runner, self._writer, self._callback = runner, writer, callback
        self._run, self._config = writer.run, writer.run.config
        self._alarm = RunAlarm(self._run.manifest.environment.exit_modes, self._config.groups, self._config.group_size)
        self._tensorboard = TensorBoardWriter(self._run.directory)
        self._logged_errors: set[str] = set()
        for metrics in self._run.metrics_history:
            self._add_to_tensorboard(metrics, self._alarm.update(metrics))

    def run(self) -> None:
        step = self._writer.step
        adapter = None if step else load_starting_adapter(self._config)
        checkpoint = self._writer.get_checkpoint(step) if step else None
        try:
            self._runner.open_run(self._run.directory, self._config, step, adapter, checkpoint)
            is_last_step = self._run.finished
            while not is_last_step:
                is_last_step = self._run_step(self._writer.step)
        finally:
            self._runner.close_run(self._run.directory)

    def _run_step(self, step: int) -> bool:
        """Compute and commit one step. Returns whether it is the last."""
        start_time = time.perf_counter()
        result = self._runner.run_step(self._run.directory, step)
        self._validate_step(result)
        metrics = compute_step_metrics(
            step, result.groups, result.held_out, self._config, self._run.manifest.environment
        )
        metrics |= dataclasses.asdict(result.update)
        drifts = self._alarm.update(metrics)

        record_start_time = time.perf_counter()
        episodes = [episode for group in result.groups for episode in group.episodes + group.probes] + result.held_out
        self._writer.write_episodes(episodes)
        is_last_step = step + 1 == self._config.steps or self._callback.should_stop()
        saves_checkpoint = is_last_step or bool(drifts) or self._config.checkpoints.is_due(step + 1)
        if saves_checkpoint:
            self._runner.save_checkpoint(self._run.directory, self._writer.begin_checkpoint())
        if is_last_step:
            self._writer.export_weights(step + 1)
        phase_seconds = result.phase_seconds | {"record": time.perf_counter() - record_start_time}
        metrics["seconds"] = time.perf_counter() - start_time
        metrics |= {f"seconds/{phase}": seconds for phase, seconds in phase_seconds.items()}
        self._writer.commit_step(metrics)
        if saves_checkpoint:
            self._writer.prune_checkpoints({step + 1, *(drift.step + 1 for drift in self._alarm.drifts[:1])})

        self._add_to_tensorboard(metrics, drifts)
        self._tensorboard.flush()
        self._callback.on_step(metrics, drifts)
        self._log_errors(episodes)
        return is_last_step

    def _validate_step(self, result: StepResult) -> None:
        """Stop if a data file changed, or if every episode failed in the first step or in several steps in a row."""
        check_inputs_unchanged(data for data in self._run.manifest.inputs.values() if data.read_by_episodes)
        episodes = [episode for group in result.groups for episode in group.episodes]
        recent_rewards = [metrics["reward"] for metrics in self._run.metrics_history[1 - _MAX_UNSCORED_STEPS :]]
        if not any(episode.scored for episode in episodes) and all(reward is None for reward in recent_rewards):
            raise ExecutionError(
                f"Every episode failed at step {self._writer.step}, so there is nothing to train on. "
                f"The first error: {episodes[0].error}"
            )

    def _add_to_tensorboard(self, metrics: StepMetrics, drifts: list[Drift]) -> None:
        alarm_levels = {f"alarm/{mode}": level for mode, level in self._alarm.levels.items()}
        self._tensorboard.add_step(metrics["step"], metrics | alarm_levels, [drift.sentence() for drift in drifts])

    def _log_errors(self, episodes: list[Episode]) -> None:
        for error in {episode.error for episode in episodes if episode.error} - self._logged_errors:
            if len(self._logged_errors) < _MAX_LOGGED_ERRORS:
                self._logged_errors.add(error)
                self._callback.log_warning(f"An episode failed, and is excluded from training: {error}")
