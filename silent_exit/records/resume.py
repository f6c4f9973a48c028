"""Whether a command may start or resume a run in a directory. Nothing here writes."""

from collections.abc import Collection

from silent_exit.config.loading import diff_configs
from silent_exit.config.run import RunConfig
from silent_exit.errors import InvalidInputError
from silent_exit.records.checkpoints import get_export_directory, list_checkpoint_steps, list_committed_checkpoints
from silent_exit.records.inputs import find_changed_inputs
from silent_exit.records.run import COPY_MARKER_FILE, METRICS_FILE, Manifest, Run, is_run, read_metrics
from silent_exit.records.storage import Location, is_temporary_file

# These control where and how safely a run is computed or how it is analysed, so they may change when it resumes.
_MUTABLE_POOL_SETTINGS = [
    "timeout",
    "trial_timeout",
    "retries",
    "gpu_memory",
    "threads",
    "placement",
    "batch_tokens",
    "device",
    "workers",
]
_MUTABLE_SETTINGS = ("hooks", "checkpoints.", *(f"pool.{name}" for name in _MUTABLE_POOL_SETTINGS))


def require_empty(directory: Location, allowed_names: Collection[str] = ()) -> None:
    if directory.is_file():
        raise InvalidInputError(f"{directory} is a file. Pass a directory as --out.")
    for name in directory.list_directory():
        if not (name.startswith(".") or is_temporary_file(name) or name in (*allowed_names, "lost+found")):
            raise InvalidInputError(f"{directory} already holds {name}. Pass a new or empty directory as --out.")


def find_incompatible_settings(stored: RunConfig, requested: RunConfig) -> dict[str, tuple[object, object]]:
    """The settings that make `requested` a different run from `stored`, with both values."""
    differences = diff_configs(stored, requested.with_backend(stored.backend))
    return {key: values for key, values in differences.items() if not key.startswith(_MUTABLE_SETTINGS)}


def load_resumable_run(run_directory: Location, requested: Manifest, allowed_names: Collection[str] = ()) -> Run | None:
    """The stored run with the settings under which it will resume, or None if the run is new."""
    if not is_run(run_directory):
        require_empty(run_directory, allowed_names)
        return None
    run = Run.read(run_directory)
    has_weights = bool(list_checkpoint_steps(run_directory) or get_export_directory(run).list_directory())
    if not run.metrics_history and (not has_weights or (run_directory / COPY_MARKER_FILE).is_file()):
        return None  # it has nothing to lose, and may have failed on a setting that is now corrected
    # A checkpoint precedes its metrics record by one step at most. The records are read again, as the run may be live.
    if (latest_step := max(list_checkpoint_steps(run_directory), default=0)) > len(read_metrics(run_directory)) + 1:
        raise InvalidInputError(
            f"{run_directory / METRICS_FILE} lacks steps that checkpoint {latest_step} had. Restore it, or pass a "
            "different --out."
        )
    for key, (old, new) in find_incompatible_settings(run.config, requested.config).items():
        if key != "steps" or requested.config.steps < len(run.metrics_history):
            raise InvalidInputError(
                f"{run_directory} holds a run with {key} = {old!r}, not {new!r}. "
                "Pass the same settings to resume it, or a different --out."
            )
    if len(run.metrics_history) < requested.config.steps:
        _check_checkpoint(run)
    if changed := find_changed_inputs(run.manifest.hashes, requested.inputs):
        raise InvalidInputError(
            f"Cannot resume {run_directory}: {', '.join(changed)} changed since the run started. "
            "Undo the change, or pass a different --out."
        )
    update = {"config": requested.config.with_backend(run.config.backend), "inputs": requested.inputs}
    return Run(run_directory, run.manifest.model_copy(update=update), run.metrics_history)


def _check_checkpoint(run: Run) -> None:
    """Only steps that a kill left between two checkpoints may be recomputed. Any others would be lost."""
    unsaved_steps = len(run.metrics_history) - max(list_committed_checkpoints(run), default=0)
    has_only_export = not list_checkpoint_steps(run.directory) and get_export_directory(run).list_directory()
    if has_only_export or unsaved_steps >= (1 if run.finished else run.config.checkpoints.every):
        raise InvalidInputError(
            f"Cannot resume {run.directory}: {METRICS_FILE} has {len(run.metrics_history)} steps, and there is no "
            "checkpoint of the last. Restore the run's files, or pass a different --out."
        )
