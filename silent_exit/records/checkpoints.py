"""The location of a run's checkpoints and exported weights."""

from silent_exit.records.run import Run, format_step
from silent_exit.records.storage import Location

OPTIMIZER_FILE_PREFIX = "optimiser-"


def get_checkpoint_directory(run_directory: Location, step: int) -> Location:
    return run_directory / "checkpoints" / format_step(step)


def get_export_directory(run: Run) -> Location:
    return run.directory / ("model" if run.config.full_finetune else "adapter")


def list_checkpoint_steps(run_directory: Location) -> list[int]:
    return [int(name) for name in (run_directory / "checkpoints").list_directory() if name.isdigit()]


def list_committed_checkpoints(run: Run) -> list[int]:
    """Checkpoint n is committed once metrics.jsonl has n records."""
    return [step for step in list_checkpoint_steps(run.directory) if step <= len(run.metrics_history)]


def find_latest_weights(run_directory: Location) -> Location:
    """The latest committed checkpoint, which is newer than the exported weights if the run has since been killed."""
    run = Run.read(run_directory)
    steps = list_committed_checkpoints(run)
    return get_checkpoint_directory(run_directory, steps[-1]) if steps else get_export_directory(run)


def copy_weights(checkpoint: Location, target: Location) -> None:
    """Copy a checkpoint without its optimiser state."""
    for name in checkpoint.list_directory():
        if not name.startswith(OPTIMIZER_FILE_PREFIX):
            (checkpoint / name).copy_to(target / name)
