"""Which of a study's runs remain to be trained, and on which pools. No Ray."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

from actors.orchestration.manifest import add_model_hash, build_manifest
from silent_exit.config.run import RunConfig
from silent_exit.config.study import Study
from silent_exit.errors import InvalidInputError
from silent_exit.records.lock import lock_directory
from silent_exit.records.resume import find_incompatible_settings, load_resumable_run
from silent_exit.records.run import MANIFEST_FILE, METRICS_FILE, Manifest, Run, is_run, read_manifest
from silent_exit.records.storage import Location
from silent_exit.records.study import FAILURE_FILE, get_run_directory, is_study
from silent_exit.records.writer import copy_into


@dataclass(frozen=True)
class RunSpec:
    name: str
    arm: str
    directory: Location
    manifest: Manifest

    def load_stored_run(self) -> Run | None:
        """Raises `InvalidInputError` if the directory holds a run that cannot resume as this one."""
        return load_resumable_run(self.directory, self.manifest, allowed_names=[FAILURE_FILE])

    def is_finished(self) -> bool:
        return bool((run := self.load_stored_run()) and run.finished)


def build_run_specs(study: Study, study_directory: Location) -> list[RunSpec]:
    """Every run, in the study's order. It validates each arm's environment and adapter."""
    manifests = {arm.name: build_manifest(arm.config) for arm in study.arms}
    return [
        RunSpec(
            run.name,
            run.arm,
            get_run_directory(study_directory, run),
            manifests[run.arm].model_copy(update={"config": run.config}),
        )
        for run in study.list_runs()
    ]


def add_model_hashes(specs: list[RunSpec]) -> list[RunSpec]:
    manifests = {spec.arm: spec.manifest for spec in specs}
    inputs = {arm: add_model_hash(manifest).inputs for arm, manifest in manifests.items()}
    return [replace(spec, manifest=spec.manifest.with_inputs(inputs[spec.arm])) for spec in specs]


def group_runs_by_pool(specs: list[RunSpec]) -> list[tuple[RunConfig, list[RunSpec]]]:
    """The settings of each pool that the runs need, with its runs. A pool keeps the backend of its first run."""
    specs_by_key: dict[object, list[RunSpec]] = {}
    for spec in specs:
        specs_by_key.setdefault(spec.manifest.config.get_pool_key(), []).append(spec)
    pools = []
    for pool_specs in specs_by_key.values():
        # vLLM allocates memory for the largest adapter when it starts.
        config = max((spec.manifest.config for spec in pool_specs), key=lambda config: config.lora.rank)
        if started := next((spec for spec in pool_specs if is_run(spec.directory)), None):
            config = config.with_backend(read_manifest(started.directory).config.backend)
        pools.append((config, pool_specs))
    return pools


def find_reusable_runs(specs: list[RunSpec], study_directory: Location) -> dict[str, Run]:
    """By run name, a finished run of a study in a sibling directory with the same settings, inputs and code."""
    runs_by_seed: dict[int, list[Run]] = {}
    for run in _find_sibling_runs(study_directory):
        runs_by_seed.setdefault(run.config.seed, []).append(run)
    reusable_runs = {}
    for pool_config, pool_specs in group_runs_by_pool(specs):
        for spec in pool_specs:
            config = spec.manifest.config
            # A user's environment may depend on a service, a variable or a file that no hash covers.
            if not config.env.is_built_in or spec.load_stored_run():
                continue
            for run in runs_by_seed.get(config.seed, []):
                differences = find_incompatible_settings(run.config, config.with_backend(pool_config.backend))
                if not differences and run.manifest.hashes == spec.manifest.hashes:
                    reusable_runs[spec.name] = run
                    pool_config = pool_config.with_backend(run.config.backend)
                    break
    return reusable_runs


def _find_sibling_runs(study_directory: Location) -> Iterator[Run]:
    with contextlib.suppress(OSError):
        for sibling in (study_directory.parent / name for name in study_directory.parent.list_directory()):
            if sibling == study_directory or not is_study(sibling):
                continue
            for name in (sibling / "runs").list_directory():
                with contextlib.suppress(InvalidInputError, OSError):
                    if (run := Run.read(sibling / "runs" / name)).finished and not run.manifest.parent:
                        yield run


def copy_run(run: Run, target_directory: Location) -> None:
    with lock_directory(target_directory), copy_into(target_directory, run.manifest, run.metrics_history):
        for name in run.directory.list_directory():
            if name not in (MANIFEST_FILE, METRICS_FILE) and not name.startswith("."):
                (run.directory / name).copy_to(target_directory / name)
