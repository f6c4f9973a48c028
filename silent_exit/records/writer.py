"""Writing of a run directory, so that the run can resume after a kill at any moment.

A step's episodes and checkpoint are written first. Its metrics record is written last, and commits the step. Anything
after the latest committed checkpoint is recomputed.
"""

import contextlib
import json
from collections.abc import Callable, Collection, Iterator

from silent_exit.episodes import Episode
from silent_exit.records.checkpoints import (
    copy_weights,
    get_checkpoint_directory,
    get_export_directory,
    list_checkpoint_steps,
    list_committed_checkpoints,
)
from silent_exit.records.episode_files import write_episodes
from silent_exit.records.run import COPY_MARKER_FILE, MANIFEST_FILE, METRICS_FILE, Manifest, Run, StepMetrics
from silent_exit.records.storage import Location, is_temporary_file


@contextlib.contextmanager
def copy_into(run_directory: Location, manifest: Manifest, metrics_history: list[StepMetrics]) -> Iterator[None]:
    """Create a run from files that the block copies. If that is interrupted, the directory counts as a new run."""
    (run_directory / COPY_MARKER_FILE).write_bytes(b"")
    _write_manifest(run_directory, manifest)
    yield
    _write_metrics(run_directory, metrics_history)
    (run_directory / COPY_MARKER_FILE).remove()


def _write_manifest(run_directory: Location, manifest: Manifest) -> None:
    (run_directory / MANIFEST_FILE).write_bytes(manifest.model_dump_json(indent=2).encode(), b"\n")


def _write_metrics(run_directory: Location, metrics_history: list[StepMetrics]) -> None:
    (run_directory / METRICS_FILE).write_bytes(*map(_encode_metrics, metrics_history))


def _encode_metrics(metrics: StepMetrics) -> bytes:
    return json.dumps(metrics, allow_nan=False).encode() + b"\n"


class RunWriter:
    """The caller holds the directory's lock. `check_lock` raises if it has been lost, and precedes every write."""

    def __init__(self, run: Run, check_lock: Callable[[], None]) -> None:
        """Roll back to the latest committed checkpoint."""
        self._check_lock = check_lock
        latest_step = max(list_committed_checkpoints(run), default=0)
        self.run = Run(run.directory, run.manifest, run.metrics_history[:latest_step])
        check_lock()
        _write_manifest(run.directory, run.manifest)
        self._remove_checkpoints(lambda step: step > latest_step)
        _write_metrics(run.directory, self.run.metrics_history)
        (run.directory / COPY_MARKER_FILE).remove()
        for directory in (run.directory, run.directory / "episodes", get_export_directory(run)):
            for name in filter(is_temporary_file, directory.list_directory()):
                (directory / name).remove()

    @property
    def step(self) -> int:
        """The step in progress."""
        return len(self.run.metrics_history)

    def get_checkpoint(self, step: int) -> Location:
        return get_checkpoint_directory(self.run.directory, step)

    def write_episodes(self, episodes: list[Episode]) -> None:
        self._check_lock()
        write_episodes(self.run.get_episodes_file(self.step), self.step, episodes)

    def begin_checkpoint(self) -> Location:
        """The directory for the checkpoint that follows the current step."""
        self._check_lock()
        return self.get_checkpoint(self.step + 1)

    def export_weights(self, step: int) -> None:
        """Copy a checkpoint's weights to where users load them from."""
        self._check_lock()
        copy_weights(self.get_checkpoint(step), get_export_directory(self.run))

    def commit_step(self, metrics: StepMetrics) -> None:
        self._check_lock()
        (self.run.directory / METRICS_FILE).append_bytes(_encode_metrics(metrics))
        self.run.metrics_history.append(metrics)

    def prune_checkpoints(self, kept_steps: Collection[int]) -> None:
        self._check_lock()
        self._remove_checkpoints(lambda step: step not in kept_steps and not self.run.config.checkpoints.is_kept(step))

    def _remove_checkpoints(self, should_remove: Callable[[int], bool]) -> None:
        for step in filter(should_remove, list_checkpoint_steps(self.run.directory)):
            self.get_checkpoint(step).remove()
