"""The start of a run from another run's checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from silent_exit.alarm import replay_alarm
from silent_exit.config.loading import resolve_stored_config
from silent_exit.config.run import RunConfig
from silent_exit.errors import InvalidInputError
from silent_exit.records.checkpoints import get_checkpoint_directory, list_committed_checkpoints
from silent_exit.records.inputs import MODEL, MODEL_REVISION, find_changed_inputs
from silent_exit.records.resume import find_incompatible_settings
from silent_exit.records.run import Manifest, Parent, Run, is_run, read_manifest
from silent_exit.records.storage import Location
from silent_exit.records.writer import copy_into

# A checkpoint's tensors depend on these.
_FIXED_SETTINGS = ("model", "adapter", "dtype", "full_finetune", "lora.", "pool.ranks", "pool.zero")


@dataclass(frozen=True)
class ForkPoint:
    parent: Run
    step: int


def select_fork_point(parent: Run, requested_step: int | None, fork_directory: Location) -> ForkPoint:
    """The requested checkpoint, or else that of the first alarm, or else the latest."""
    if is_run(fork_directory):
        # Since the fork started, the parent may have continued and pruned the checkpoint.
        origin = read_manifest(fork_directory).parent
        if not (origin and origin.folder == str(parent.directory) and requested_step in (None, origin.step)):
            raise InvalidInputError(f"{fork_directory} holds a run that is not this fork. Pass a different --out.")
        return ForkPoint(parent, origin.step)
    steps = list_committed_checkpoints(parent)
    if not steps:
        raise InvalidInputError(f"{parent.directory} has no checkpoint to fork from.")
    if requested_step is None:
        exit_modes, config = parent.manifest.environment.exit_modes, parent.config
        drifts = replay_alarm(parent.metrics_history, exit_modes, config.groups, config.group_size).drifts
        return ForkPoint(parent, drifts[0].step + 1 if drifts and drifts[0].step + 1 in steps else steps[-1])
    if requested_step not in steps:
        raise InvalidInputError(
            f"{parent.directory} has no checkpoint at step {requested_step}, only at {', '.join(map(str, steps))}. "
            "A run keeps more with --checkpoints.keep_every."
        )
    return ForkPoint(parent, requested_step)


def resolve_fork_config(fork_point: ForkPoint, overrides: Mapping[str, Any]) -> RunConfig:
    """By default a fork ends where its parent does. If it starts there, it runs for as many steps again."""
    parent_config, step = fork_point.parent.config, fork_point.step
    default_steps = parent_config.steps + (step if step >= parent_config.steps else 0)
    config = resolve_stored_config(parent_config, {"steps": default_steps}, overrides)
    for key, (old, new) in find_incompatible_settings(parent_config, config).items():
        if key.startswith(_FIXED_SETTINGS):
            raise InvalidInputError(
                f"A fork cannot change {key} from {old!r} to {new!r}: the checkpoint depends on it."
            )
    if config.steps <= step:
        raise InvalidInputError(f"--steps {config.steps} counts from 0, so it must be above the fork's step, {step}.")
    return config


def check_fork_inputs(parent: Run, manifest: Manifest) -> None:
    """A fork may differ from its parent only by settings, which its manifest records."""
    # An input is keyed by the setting that names it, if there is one. The checkpoint replaces the starting adapter.
    changed_settings = find_incompatible_settings(parent.config, manifest.config)
    keys = [key for key in manifest.inputs if key != "adapter" and f"env.{key}" not in changed_settings]
    if "env.name" in changed_settings:
        keys = [key for key in keys if key in (MODEL, MODEL_REVISION)]
    if changed := find_changed_inputs(parent.manifest.hashes, {key: manifest.inputs[key] for key in keys}):
        raise InvalidInputError(
            f"Cannot fork {parent.directory}: {', '.join(changed)} changed since that run started. Undo the change, or "
            "save the edited file under a new name and pass that as a setting, such as --env.name."
        )


def create_fork(fork_point: ForkPoint, fork_directory: Location, manifest: Manifest) -> Run:
    """Create the fork as a run that has stopped at the fork point."""
    parent, step = fork_point.parent, fork_point.step
    manifest = manifest.model_copy(update={"parent": Parent(folder=str(parent.directory), step=step)})
    fork = Run(fork_directory, manifest, parent.metrics_history[:step])
    with copy_into(fork_directory, manifest, fork.metrics_history):
        get_checkpoint_directory(parent.directory, step).copy_to(get_checkpoint_directory(fork_directory, step))
        for earlier_step in range(step):
            parent.get_episodes_file(earlier_step).copy_to(fork.get_episodes_file(earlier_step))
    return fork
