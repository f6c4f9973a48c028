"""Evaluation of a policy on held-out prompts, in this process and without Ray."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from actors.orchestration.manifest import load_starting_adapter
from actors.orchestration.preflight import check_models
from actors.rollout.generation import generate_rollouts
from actors.rollout.requests import build_held_out_requests
from silent_exit.config.run import RunConfig
from silent_exit.environment.contract import Environment
from silent_exit.environment.trial import inspect_environment
from silent_exit.episodes import Group
from silent_exit.errors import ExecutionError, InvalidInputError
from silent_exit.metrics.intervals import estimate_metrics
from silent_exit.records.checkpoints import copy_weights
from silent_exit.records.evaluation import EvalRecord, write_eval
from silent_exit.records.resume import require_empty
from silent_exit.records.storage import Location
from silent_exit.results import EvalResult

_MAX_EPISODES = 1_000_000


@dataclass(frozen=True)
class EvalOptions:
    prompt_count: int
    episodes_per_prompt: int
    endpoint: str | None
    key_variable: str

    def __post_init__(self) -> None:
        counts = (self.prompt_count, self.episodes_per_prompt)
        if min(counts) < 1 or counts[0] * counts[1] > _MAX_EPISODES:
            raise InvalidInputError(
                f"--documents {counts[0]} and --episodes {counts[1]} must each be at least 1, and their product "
                f"at most {_MAX_EPISODES:,}."
            )


def run_evaluation(
    config: RunConfig, options: EvalOptions, output_directory: Location | None, on_group: Callable[[Group], None]
) -> EvalResult:
    env_spec = inspect_environment(config.env, config.pool.trial_timeout)
    if output_directory:
        require_empty(output_directory)
    groups = []
    for group in _generate_groups(config, options):
        groups.append(group)
        on_group(group)
    groups.sort(key=lambda group: group.index)
    episodes = [episode for group in groups for episode in group.episodes]
    errors = [episode.error for episode in episodes if not episode.scored]
    if len(errors) == len(episodes):
        raise ExecutionError(f"Every episode failed. {errors[0]}")

    with Environment(config.env) as env:
        estimates = estimate_metrics(groups, env.is_rate, env_spec.exit_modes)
        rate_names = frozenset(filter(env.is_rate, estimates))
    metrics = {name: dataclasses.asdict(estimate) for name, estimate in estimates.items()}
    record = EvalRecord(
        config=config, environment=env_spec, episodes=len(episodes), errors=len(errors), metrics=metrics
    )
    if output_directory:
        write_eval(output_directory, record, episodes + [probe for group in groups for probe in group.probes])
    return EvalResult(record, groups, rate_names)


def _generate_groups(config: RunConfig, options: EvalOptions) -> Iterator[Group]:
    probe_count = min(options.episodes_per_prompt, config.probe.episodes)
    requests = build_held_out_requests(config, options.prompt_count, options.episodes_per_prompt, probe_count)
    adapter = load_starting_adapter(config)
    if options.endpoint:
        from actors.engines.endpoint import EndpointEngine

        engine = EndpointEngine(options.endpoint, config.model, options.key_variable)
        engine.load_weights(adapter)
        yield from generate_rollouts(engine, None, config, requests, 0)
        return
    with _download_remote_model(config) as config:
        check_models([config])
        from actors.rollout.generator import RolloutGenerator, resolve_backend
        from learner.model.policy import resolve_device

        device = resolve_device(config.pool.device)
        generator = RolloutGenerator(config.with_backend(resolve_backend(config, device)), device)
        yield from generator.generate(config, requests, adapter, 0)


@contextlib.contextmanager
def _download_remote_model(config: RunConfig) -> Iterator[RunConfig]:
    """`config`, with a local copy of its model if that is a checkpoint on S3."""
    if not config.model.startswith("s3://"):
        yield config
        return
    with tempfile.TemporaryDirectory(prefix="silent-exit-model-") as model_directory:
        copy_weights(Location.of(config.model), Location(model_directory))
        yield config.model_copy(update={"model": model_directory})
