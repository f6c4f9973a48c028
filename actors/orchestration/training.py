"""Training of a single run or a fork: validation, locking and resume."""

from actors.orchestration.fork import ForkPoint, check_fork_inputs, create_fork
from actors.orchestration.manifest import add_model_hash, build_manifest
from actors.orchestration.preflight import check_models
from actors.runtime.cluster import connect_to_ray
from silent_exit.callbacks import RunCallback
from silent_exit.config.run import RunConfig
from silent_exit.records.lock import lock_directory
from silent_exit.records.resume import load_resumable_run
from silent_exit.records.storage import Location


def train_or_resume(
    config: RunConfig, run_directory: Location, callback: RunCallback, fork_point: ForkPoint | None = None
) -> None:
    """Train the run in `run_directory` up to `config.steps`. A new run starts from `fork_point` if there is one."""
    manifest = build_manifest(config)
    stored_run = load_resumable_run(run_directory, manifest)
    if stored_run and stored_run.finished:
        callback.log_message(f"{run_directory} is finished: {config.steps} steps. Raise --steps to continue.")
        return
    check_models([config])
    manifest = add_model_hash(manifest)
    if not load_resumable_run(run_directory, manifest) and fork_point:
        check_fork_inputs(fork_point.parent, manifest)

    with lock_directory(run_directory) as check_lock:
        stored_run = load_resumable_run(run_directory, manifest)  # another command may have written it meanwhile
        callback.log_message(f"{'Resuming' if stored_run else 'Starting'} {config.model} in {run_directory}.")
        with connect_to_ray(callback.log_message):
            from actors.orchestration.grpo_step import GrpoStepRunner
            from actors.orchestration.run_loop import train_with_retries
            from actors.runtime.pool import Pool

            pool = Pool(stored_run.config if stored_run else config, callback.log_warning)
            # Everything has been validated, and this is the first write.
            if fork_point and not stored_run:
                stored_run = create_fork(fork_point, run_directory, manifest)
            callback.on_run_start(config.steps, stored_run.metrics_history if stored_run else [])
            try:
                manifest = stored_run.manifest if stored_run else manifest
                train_with_retries(GrpoStepRunner(pool), run_directory, manifest, check_lock, callback)
            finally:
                pool.shutdown()
