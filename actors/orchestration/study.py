"""Training of a study: validation, locking, reuse of finished runs, retries and the report."""

import contextlib
import importlib.util
from dataclasses import dataclass

from actors.orchestration.preflight import check_models
from actors.orchestration.schedule import (
    RunSpec,
    add_model_hashes,
    build_run_specs,
    copy_run,
    find_reusable_runs,
    group_runs_by_pool,
)
from actors.runtime.cluster import connect_to_ray
from silent_exit.callbacks import RunCallback
from silent_exit.config.study import Study
from silent_exit.errors import InvalidInputError
from silent_exit.records.lock import lock_directory
from silent_exit.records.storage import Location
from silent_exit.records.study import FAILURE_FILE, build_record, write_record

_MAX_POOL_COUNT = 128


@dataclass(frozen=True)
class StudyOptions:
    """How a study is executed. None of these changes its results."""

    pool_count: int = 1
    dashboard: bool = False
    wandb_project: str | None = None
    mlflow_uri: str | None = None

    def __post_init__(self) -> None:
        if not 1 <= self.pool_count <= _MAX_POOL_COUNT:
            raise InvalidInputError(f"--pools must be from 1 to {_MAX_POOL_COUNT}, not {self.pool_count}.")
        for package, is_used in (("wandb", self.wandb_project), ("mlflow", self.mlflow_uri)):
            if is_used and importlib.util.find_spec(package) is None:
                raise InvalidInputError(f"--{package} needs a package that is not installed: pip install {package}")


def train_study(study: Study, study_directory: Location, options: StudyOptions, callback: RunCallback) -> list[str]:
    """Train every unfinished run, and write the report unless stopped early. Returns the runs that are unfinished."""
    specs = build_run_specs(build_record(study_directory, study).study, study_directory)
    if _find_unfinished(specs):
        check_models(study.configs.values())
        specs = add_model_hashes(specs)
    with lock_directory(study_directory) as check_lock:
        record = build_record(study_directory, study)  # another command may have written it meanwhile
        pending_specs, reusable_runs = _find_unfinished(specs), find_reusable_runs(specs, study_directory)
        training_count = len(pending_specs) - len(reusable_runs)
        with contextlib.ExitStack() as stack:
            if training_count:
                callback.log_message(
                    f"{study.name}: training {training_count} of {len(specs)} runs in {study_directory}."
                )
                stack.enter_context(connect_to_ray(callback.log_message, options.dashboard))
                _check_cluster_size(specs, options.pool_count)
            # Everything has been validated, and this is the first write.
            check_lock()
            write_record(study_directory, record)
            for spec in pending_specs:
                if run := reusable_runs.get(spec.name):
                    copy_run(run, spec.directory)
                    callback.log_message(f"{spec.name} is copied from {run.directory}, which has the same inputs.")
            if training_count:
                _train_pools(specs, study.name, options, callback)
        unfinished_names = [spec.name for spec in _find_unfinished(pending_specs)]
        if not (unfinished_names and callback.should_stop()):
            from silent_exit.report import write_report

            check_lock()
            write_report(study_directory)
    return unfinished_names


def _find_unfinished(specs: list[RunSpec]) -> list[RunSpec]:
    return [spec for spec in specs if not spec.is_finished()]


def _check_cluster_size(specs: list[RunSpec], pool_count: int) -> None:
    from actors.runtime.actor_group import plan_placement

    for config, _ in group_runs_by_pool(specs):
        plan_placement(config.pool, pool_count)


def _train_pools(specs: list[RunSpec], study_name: str, options: StudyOptions, callback: RunCallback) -> None:
    from actors.orchestration import tune

    callback.on_trials_start()
    for config, pool_specs in group_runs_by_pool(specs):
        for spec in pool_specs:
            (spec.directory / FAILURE_FILE).remove()
        # A run that has neither finished nor failed lost its trial's process or the coordinator.
        for _ in range(1 + config.pool.retries):
            pool_specs = [
                spec for spec in _find_unfinished(pool_specs) if not (spec.directory / FAILURE_FILE).is_file()
            ]
            if pool_specs and not callback.should_stop():
                trackers = tune.build_trackers(options.wandb_project, options.mlflow_uri, study_name)
                tune.run_trials(config, options.pool_count, pool_specs, trackers, callback)
