"""The functions that the commands and notebooks call.

Paths are `str` or `Path`, and the directory of a run, study or eval may also be an s3:// URI. `overrides` are dotted
settings such as {"env.gate": "zero"}. Invalid input raises `InvalidInputError`, failed work `ExecutionError`, and a
storage failure `OSError`. `actors` is imported lazily, so that invalid settings are rejected at once.
"""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from silent_exit.callbacks import RunCallback
from silent_exit.config.loading import (
    list_presets,
    load_default_layers,
    load_run_layers,
    resolve_config,
    resolve_stored_config,
)
from silent_exit.config.run import PoolConfig, RunConfig
from silent_exit.errors import ExecutionError, InvalidInputError
from silent_exit.namespace import register_packages
from silent_exit.process_environment import QUIET_VARIABLES, preserve_environment
from silent_exit.records.checkpoints import find_latest_weights
from silent_exit.records.migration import get_stored_defaults
from silent_exit.records.run import Run, is_run, read_manifest
from silent_exit.records.storage import Location, PathLike
from silent_exit.results import EvalResult, RunResult, StudyResult, load_run, load_study

if TYPE_CHECKING:
    from silent_exit.config.study import Study
    from silent_exit.episodes import Group

Overrides = Mapping[str, Any] | None


@contextlib.contextmanager
def _prepare_process() -> Iterator[None]:
    register_packages()
    with preserve_environment():
        os.environ.update(QUIET_VARIABLES)
        yield


@_prepare_process()
def train_run(
    preset_or_file: PathLike | None = None,
    *,
    output_directory: PathLike,
    overrides: Overrides = None,
    callback: RunCallback | None = None,
) -> RunResult:
    """Train one run, or resume the one in `output_directory`. The default preset depends on the hardware."""
    run_directory = Location.of(output_directory)
    stored_configs = [read_manifest(run_directory).config] if is_run(run_directory) else []
    layers = load_run_layers(str(preset_or_file)) if preset_or_file else load_default_layers()
    config = resolve_config(get_stored_defaults(stored_configs), *layers, overrides or {})
    from actors.orchestration.preflight import resolve_output_directory
    from actors.orchestration.training import train_or_resume

    train_or_resume(config, resolve_output_directory(output_directory), callback or RunCallback())
    return load_run(run_directory)


@_prepare_process()
def fork_run(
    parent: PathLike,
    *,
    output_directory: PathLike,
    overrides: Overrides = None,
    step: int | None = None,
    callback: RunCallback | None = None,
) -> RunResult:
    """Continue from the checkpoint of `parent` at `step`: by default just after its first alarm, or else the latest."""
    from actors.orchestration.fork import resolve_fork_config, select_fork_point
    from actors.orchestration.preflight import resolve_output_directory
    from actors.orchestration.training import train_or_resume

    run_directory = resolve_output_directory(output_directory)
    fork_point = select_fork_point(Run.read(Location.of(parent)), step, run_directory)
    config = resolve_fork_config(fork_point, overrides or {})
    train_or_resume(config, run_directory, callback or RunCallback(), fork_point)
    return load_run(run_directory)


@_prepare_process()
def run_study(
    preset_or_file: PathLike,
    *,
    output_directory: PathLike,
    overrides: Overrides = None,
    base: PathLike | None = None,
    seeds: int | None = None,
    steps: int | None = None,
    pools: int = 1,
    dashboard: bool = False,
    wandb_project: str | None = None,
    mlflow_uri: str | None = None,
    callback: RunCallback | None = None,
) -> StudyResult:
    """Train a study's arms × seeds, or resume the study in `output_directory`, and write its report.

    If a run fails, the others continue, and `ExecutionError` is raised after the report is written.
    """
    study = _load_study_config(preset_or_file, output_directory, overrides, base, seeds, steps)
    from actors.orchestration.preflight import resolve_output_directory
    from actors.orchestration.study import StudyOptions, train_study

    study_directory, callback = resolve_output_directory(output_directory), callback or RunCallback()
    options = StudyOptions(pools, dashboard, wandb_project, mlflow_uri)
    unfinished_names = train_study(study, study_directory, options, callback)
    if unfinished_names and not callback.should_stop():
        raise ExecutionError(
            f"These runs did not finish: {', '.join(unfinished_names)}. The report in {study_directory} gives the "
            "causes, and the same command retries them."
        )
    return load_study(study_directory)


@_prepare_process()
def plan_study(
    preset_or_file: PathLike,
    *,
    output_directory: PathLike | None = None,
    overrides: Overrides = None,
    base: PathLike | None = None,
    seeds: int | None = None,
    steps: int | None = None,
    pools: int = 1,
    step_seconds: float | None = None,
) -> str:
    """A description of a study's runs, duration and statistical power. Nothing is trained."""
    study = _load_study_config(preset_or_file, output_directory, overrides, base, seeds, steps)
    from actors.orchestration.estimate import get_step_seconds
    from actors.orchestration.study import StudyOptions
    from silent_exit.analysis.plan import describe_plan

    pool_count = StudyOptions(pools).pool_count
    study_directory = Location.of(output_directory) if output_directory else None
    seconds, source = get_step_seconds(study, step_seconds, study_directory, pool_count)
    return f"{describe_plan(study, seconds, pool_count)}\n\n{source}"


def _load_study_config(
    source: PathLike,
    output_directory: PathLike | None,
    overrides: Overrides,
    base: PathLike | None,
    seeds: int | None,
    steps: int | None,
) -> Study:
    from silent_exit.config.study import load_study_config
    from silent_exit.records.study import is_study, read_record

    stored_configs: list[RunConfig] = []
    if output_directory and is_study(study_directory := Location.of(output_directory)):
        stored_configs += read_record(study_directory).study.configs.values()
    base_name, defaults = str(base) if base else None, get_stored_defaults(stored_configs)
    return load_study_config(str(source), base_name, seeds, steps, overrides or {}, load_default_layers, defaults)


@_prepare_process()
def evaluate_policy(
    source: PathLike | None = None,
    *,
    output_directory: PathLike | None = None,
    overrides: Overrides = None,
    documents: int = 24,
    episodes: int = 4,
    endpoint: str | None = None,
    key_variable: str = "",
    on_group: Callable[[Group], None] = lambda group: None,
) -> EvalResult:
    """Sample `episodes` episodes on each of `documents` held-out prompts, without training.

    `source` is a preset, a settings file, or a run whose latest weights to evaluate. With `endpoint`, the policy is the
    model of that OpenAI-compatible API that overrides["model"] names, and `key_variable` names the environment variable
    with its key. `on_group` is called as each prompt's episodes finish.
    """
    if endpoint and "model" not in (overrides or {}):
        raise InvalidInputError("--endpoint needs the name of the endpoint's model. Pass --model.")
    config = _resolve_eval_config(str(source or ""), bool(endpoint), overrides or {})
    from actors.orchestration.evaluation import EvalOptions, run_evaluation
    from actors.orchestration.preflight import resolve_output_directory

    options = EvalOptions(documents, episodes, endpoint, key_variable)
    eval_directory = resolve_output_directory(output_directory) if output_directory else None
    return run_evaluation(config, options, eval_directory, on_group)


def _resolve_eval_config(source: str, is_endpoint: bool, overrides: Mapping[str, Any]) -> RunConfig:
    layers = [{"adapter": ""} if is_endpoint else {}, overrides]  # an endpoint serves its own weights
    if not source:
        return resolve_config(*([] if is_endpoint else load_default_layers()), *layers)
    if source in list_presets("runs") or not is_run(run_directory := Location.of(source)):
        return resolve_config(*load_run_layers(source), *layers)
    stored = read_manifest(run_directory).config
    weights = (
        {"model": str(find_latest_weights(run_directory))} if stored.full_finetune else {"adapter": str(run_directory)}
    )
    # The backend that `auto` selected for training may be slow or missing on this machine.
    pool = PoolConfig.validate_config({"trial_timeout": stored.pool.trial_timeout})
    return resolve_stored_config(stored.model_copy(update={"pool": pool, "dtype": "auto"}), weights, *layers)


@_prepare_process()
def train_warm_start(
    *, output_directory: PathLike, overrides: Overrides = None, callback: RunCallback | None = None
) -> None:
    """Train a starting adapter on the environment's demonstrations, and write it to `output_directory`."""
    from actors.orchestration.preflight import check_models, resolve_output_directory
    from silent_exit.config.warm_start import resolve_warm_start_config
    from silent_exit.environment.trial import inspect_environment
    from silent_exit.records.resume import require_empty

    config, adapter_directory = resolve_warm_start_config(overrides or {}), resolve_output_directory(output_directory)
    require_empty(adapter_directory)
    inspect_environment(config.env)
    check_models([RunConfig.validate_config({"model": config.model, "env": config.env})])
    from actors.orchestration.warm_start import train_adapter
    from learner.weights import write_adapter

    callback = callback or RunCallback()
    write_adapter(adapter_directory, train_adapter(config, callback.log_message), config.model)
    (adapter_directory / "warm_start.json").write_bytes(config.model_dump_json(indent=2).encode(), b"\n")
    callback.log_message(
        f"Wrote {adapter_directory}. Evaluate it with: "
        f"silent-exit eval cpu --model {config.model} --adapter {output_directory}"
    )
