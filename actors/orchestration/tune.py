"""A study's runs as Ray Tune trials, each of which drives a run loop on a shared pool."""

import contextlib
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import ray
from ray import tune
from ray.util.metrics import Gauge
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from actors.orchestration.coordinator import Coordinator, RemoteStepRunner, call_coordinator
from actors.orchestration.run_loop import train_with_retries
from actors.orchestration.schedule import RunSpec
from actors.runtime.actor_group import plan_placement
from silent_exit.alarm import Drift
from silent_exit.callbacks import RunCallback
from silent_exit.config.run import RunConfig
from silent_exit.errors import ExecutionError, InvalidInputError
from silent_exit.process_environment import override_variables
from silent_exit.records.lock import lock_directory
from silent_exit.records.run import StepMetrics
from silent_exit.records.study import FAILURE_FILE
from silent_exit.redaction import redact_text

_TUNE_VARIABLES = {
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # the caller's handler stops at a committed step
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",  # each run directory has its own records and TensorBoard files
    "RAY_AIR_NEW_OUTPUT": "0",  # only the older progress table has configurable columns
    "RAY_CHDIR_TO_TRIAL_DIR": "0",  # settings may hold paths relative to the working directory
}
_POLL_SECONDS = 0.5
_PROGRESS_COLUMNS = ["step", "reward", "wage", "held_out", "exit_silent", "dead_groups", "seconds"]


class _TrialCallback(RunCallback):
    """Reports a trial's steps to Tune and to Ray's metrics, and its warnings to the driver."""

    def __init__(self, coordinator: Any, run_name: str) -> None:
        self._coordinator, self._run_name = coordinator, run_name
        self._gauge = Gauge("silent_exit", "The latest step's metrics.", tag_keys=("run", "metric"))

    def on_step(self, metrics: StepMetrics, drifts: list[Drift]) -> None:
        # MLflow's file store cannot hold both `held_out` and `held_out/reward`.
        values = {name.replace("/", "."): value for name, value in metrics.items() if value is not None}
        for name, value in values.items():
            self._gauge.set(value, {"run": self._run_name, "metric": name})
        super().on_step(metrics, drifts)
        tune.report(values)

    def log_warning(self, message: str) -> None:
        call_coordinator(self._coordinator.log_warning.remote(f"{self._run_name}: {message}"))

    def should_stop(self) -> bool:
        return bool(call_coordinator(self._coordinator.should_stop.remote()))


def _run_trial(trial_config: dict[str, str], coordinator: Any, specs: dict[str, RunSpec]) -> None:
    """The run directory, and not Tune's state, determines where a trial resumes."""
    spec = specs[trial_config["run"]]
    callback = _TrialCallback(coordinator, spec.name)
    try:
        if call_coordinator(coordinator.register_run.remote(spec.directory)):
            with lock_directory(spec.directory) as check_lock:
                stored_run = spec.load_stored_run()
                if not (stored_run and stored_run.finished):
                    runner = RemoteStepRunner(coordinator, spec.directory)
                    train_with_retries(runner, spec.directory, (stored_run or spec).manifest, check_lock, callback)
    except ray.exceptions.RayActorError:
        raise  # the coordinator died, which is not this run's failure
    except Exception as error:
        is_expected = isinstance(error, InvalidInputError | ExecutionError | OSError)
        cause = redact_text(str(error) if is_expected else traceback.format_exc(), spec.manifest.config.env.settings)
        callback.log_warning(f"The run failed: {cause}")
        (spec.directory / FAILURE_FILE).write_bytes(cause.encode())
        raise
    finally:
        call_coordinator(coordinator.unregister_run.remote(spec.directory))


class _PollingStopper(tune.Stopper):
    """Rate-limits Tune's many stop queries a second. It never stops a single trial, since a collapsed run is data."""

    def __init__(self, poll: Callable[[], bool]) -> None:
        self._poll, self._last_poll_time, self._should_stop = poll, 0.0, False

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        if time.monotonic() > self._last_poll_time + _POLL_SECONDS:
            self._last_poll_time, self._should_stop = time.monotonic(), self._poll()
        return self._should_stop

    def __reduce__(self) -> tuple[Any, ...]:
        """Tune pickles its settings for `Tuner.restore`, which is never called."""
        return tune.stopper.NoopStopper, ()


def build_trackers(wandb_project: str | None, mlflow_uri: str | None, study_name: str) -> list[Any]:
    trackers = []
    if wandb_project:
        from ray.air.integrations.wandb import WandbLoggerCallback

        trackers.append(WandbLoggerCallback(project=wandb_project, group=study_name, upload_timeout=120))
    if mlflow_uri:
        from ray.air.integrations.mlflow import MLflowLoggerCallback

        trackers.append(MLflowLoggerCallback(tracking_uri=mlflow_uri, experiment_name=study_name))
    return trackers


def _get_concurrent_trial_count(config: RunConfig, pool_count: int) -> int:
    """A second run on a pool samples while the first learns or records.

    It does not fit beside a full model and its optimiser. On shared CPU cores it gains little, and at the end of a
    study it would leave other pools idle.
    """
    shares_cores = pool_count > 1 and plan_placement(config.pool, pool_count).shares_cpu_cores
    return pool_count * (1 if config.full_finetune or shares_cores else 2)


def run_trials(
    config: RunConfig, pool_count: int, specs: Sequence[RunSpec], trackers: list[Any], callback: RunCallback
) -> None:
    """Train `specs` in order, a few at a time, on `pool_count` pools with the settings of `config`."""
    trial_count = _get_concurrent_trial_count(config, pool_count)
    driver_node = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    options = {"num_cpus": 0, "max_concurrency": trial_count + 2, "scheduling_strategy": driver_node}
    coordinator: Any = ray.remote(Coordinator).options(**options).remote(config, pool_count)

    def poll_coordinator() -> bool:
        try:
            warnings, has_stopped = call_coordinator(coordinator.poll.remote(callback.should_stop()))
        except ray.exceptions.RayActorError:
            return True
        for warning in warnings:
            callback.log_warning(warning)
        return bool(has_stopped)

    # A trial requests no CPU, only a fraction of the driver's node, so it can never hold what the pool needs.
    resources = tune.PlacementGroupFactory([{f"node:{ray.util.get_node_ip_address()}": 0.001}])
    trainable = tune.with_parameters(_run_trial, coordinator=coordinator, specs={spec.name: spec for spec in specs})
    try:
        with (
            override_variables(_TUNE_VARIABLES),
            tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as storage_path,
        ):
            reporter = tune.CLIReporter(
                metric_columns=_PROGRESS_COLUMNS,
                parameter_columns=["run"],
                max_report_frequency=60,
                print_intermediate_tables=True,
            )
            tune.Tuner(
                tune.with_resources(trainable, resources),
                param_space={"run": tune.grid_search([spec.name for spec in specs])},
                tune_config=tune.TuneConfig(
                    max_concurrent_trials=trial_count,
                    reuse_actors=True,
                    trial_name_creator=lambda trial: trial.config["run"],
                ),
                run_config=tune.RunConfig(
                    name="study",
                    storage_path=storage_path,
                    stop=_PollingStopper(poll_coordinator),
                    callbacks=trackers,
                    progress_reporter=reporter,
                    verbose=1,
                ),
            ).fit()
        poll_coordinator()
    finally:
        with contextlib.suppress(ray.exceptions.RayError):
            ray.get(coordinator.shutdown.remote(), timeout=10)
        ray.kill(coordinator)
