"""One GRPO step on a pool: sample groups, learn from them as they arrive, and publish the new weights."""

import contextlib
import itertools
import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

from actors.rollout.requests import build_held_out_requests, build_training_requests
from actors.runtime.actor_group import ActorGroup
from actors.runtime.pool import Pool
from learner.batch import TrainingSample, UpdateMetrics, pack_micro_batches
from learner.weights import Weights
from silent_exit.config.run import ResolvedBackend, RunConfig
from silent_exit.episodes import Episode, Group
from silent_exit.metrics.advantage import compute_group_advantages
from silent_exit.records.storage import Location

# Both sizes take the same memory.
_MICRO_BATCH_TOKENS = {"bfloat16": 2048, "float32": 1024}


@dataclass(frozen=True)
class StepResult:
    groups: list[Group]
    held_out: list[Episode]
    update: UpdateMetrics
    phase_seconds: dict[str, float]
    """`sample` ends with the last group, `learn` with the update, and `held_out` with the evaluation."""


class StepRunner(Protocol):
    """What the run loop needs of a pool, in this process or in a study's coordinator.

    A run is identified by its directory. After an `ActorFailureError`, it must be opened again.
    """

    def start(self) -> tuple[ResolvedBackend, dict[str, str]]:
        """Start the actors if needed, and return their backend and library versions."""

    def open_run(
        self,
        run_directory: Location,
        config: RunConfig,
        step: int,
        adapter: Weights | None,
        checkpoint: Location | None,
    ) -> None:
        """Prepare a run for `step`, from `checkpoint` or else from its starting `adapter`."""

    def run_step(self, run_directory: Location, step: int) -> StepResult: ...

    def save_checkpoint(self, run_directory: Location, checkpoint: Location) -> None: ...

    def close_run(self, run_directory: Location) -> None: ...


@dataclass
class _RunState:
    directory: Location
    config: RunConfig
    actors: ActorGroup
    weights: dict[int, Any]
    """By version, object references to the weights that may still be sampled from."""
    prefetched: dict[int, Iterator[Group]] = field(default_factory=dict)


class GrpoStepRunner:
    """The `StepRunner` of a pool. Each live run calls it from a thread of its own."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self._runs: dict[Location, _RunState] = {}
        self._overlaps_phases = not pool.placement.shares_cpu_cores
        self._cpu_lock = contextlib.nullcontext() if self._overlaps_phases else threading.Lock()

    def start(self) -> tuple[ResolvedBackend, dict[str, str]]:
        actors = self.pool.get_actors()
        return actors.config.backend, actors.versions

    def open_run(
        self,
        run_directory: Location,
        config: RunConfig,
        step: int,
        adapter: Weights | None,
        checkpoint: Location | None,
    ) -> None:
        actors = self.pool.get_actors()
        with self.pool.shutdown_on_failure(actors), self._cpu_lock:
            actors.get_results(
                actors.call_all_ranks(lambda _, rank: rank.open_run.remote(run_directory, config, adapter, checkpoint))
            )
        versions = {step, _get_sampling_version(config, step)}
        weights = {version: actors.ranks[0].get_weights.remote(run_directory, version < step) for version in versions}
        self._runs[run_directory] = _RunState(run_directory, config, actors, weights)

    def run_step(self, run_directory: Location, step: int) -> StepResult:
        run, overlaps = self._runs[run_directory], self._overlaps_phases
        prefetches = overlaps and step + 1 < run.config.steps
        groups: list[Group] = []
        with self.pool.shutdown_on_failure(run.actors), self._cpu_lock:
            timestamps = [time.perf_counter()]
            stream = run.prefetched.pop(step, None) or _start_sampling(run, step)
            evaluation = _start_evaluation(run, step) if overlaps else None
            if prefetches and run.config.learning.max_staleness:
                run.prefetched[step + 1] = _start_sampling(run, step + 1)

            def receive_groups() -> Iterator[Group]:
                for group in stream:
                    groups.append(group)
                    yield group
                timestamps.append(time.perf_counter())

            update = _update_policy(run, step, receive_groups() if overlaps else list(receive_groups()))
            timestamps.append(time.perf_counter())
            held_out = [episode for group in evaluation or _start_evaluation(run, step) for episode in group.episodes]
            timestamps.append(time.perf_counter())
            run.weights = {step: run.weights[step], step + 1: run.actors.ranks[0].get_weights.remote(run_directory)}
            if prefetches and step + 1 not in run.prefetched:  # the workers need not wait for this step's records
                run.prefetched[step + 1] = _start_sampling(run, step + 1)
        phases = zip(("sample", "learn", "held_out"), itertools.pairwise(timestamps), strict=True)
        return StepResult(groups, held_out, update, {phase: end - start for phase, (start, end) in phases})

    def save_checkpoint(self, run_directory: Location, checkpoint: Location) -> None:
        actors = self._runs[run_directory].actors
        with self.pool.shutdown_on_failure(actors):
            actors.get_results(
                actors.call_all_ranks(lambda _, rank: rank.save_checkpoint.remote(run_directory, checkpoint))
            )

    def close_run(self, run_directory: Location) -> None:
        if (run := self._runs.pop(run_directory, None)) and self.pool.is_running(run.actors):
            run.actors.call_all_ranks(lambda _, rank: rank.close_run.remote(run_directory))


def _get_sampling_version(config: RunConfig, step: int) -> int:
    return max(0, step - config.learning.max_staleness)


def _start_sampling(run: _RunState, step: int) -> Iterator[Group]:
    version = _get_sampling_version(run.config, step)
    return run.actors.generate(run.config, build_training_requests(run.config, step), run.weights[version], version)


def _start_evaluation(run: _RunState, step: int) -> Iterator[Group]:
    prompt_count = run.config.held_out.episodes if run.config.should_evaluate(step) else 0
    return run.actors.generate(run.config, build_held_out_requests(run.config, prompt_count), run.weights[step], step)


def _update_policy(run: _RunState, step: int, groups: Iterable[Group]) -> UpdateMetrics:
    """Dispatch micro-batches to the ranks in rounds. Dead groups count toward the batch size, and are not computed."""
    actors, all_samples, calls = run.actors, list[TrainingSample](), list[Any]()

    def select_live_groups() -> Iterator[list[TrainingSample]]:
        for group in groups:
            samples = build_samples(group, run.config, step)
            all_samples.extend(samples)
            if any(sample.advantage for sample in samples):
                yield samples

    token_budget = run.config.pool.batch_tokens or _MICRO_BATCH_TOKENS[run.config.dtype]
    for micro_batches in itertools.batched(
        pack_micro_batches(select_live_groups(), token_budget), len(actors.ranks), strict=False
    ):
        calls += _dispatch_micro_batches(run, dict(enumerate(micro_batches)))
    if not calls:
        calls += actors.call_all_ranks(
            lambda index, rank: rank.compute_logprob_gap.remote(run.directory, [] if index else all_samples[:1])
        )
    token_count = sum(len(sample.sampled) for sample in all_samples)
    calls += actors.call_all_ranks(lambda _, rank: rank.step_optimizer.remote(run.directory, token_count))
    update: UpdateMetrics = actors.get_results(calls)[-1]
    return update


def _dispatch_micro_batches(run: _RunState, by_rank: dict[int, list[TrainingSample]]) -> list[Any]:
    return run.actors.call_all_ranks(
        lambda index, rank: rank.forward_backward.remote(run.directory, by_rank.get(index, []))
    )


def build_samples(group: Group, config: RunConfig, step: int) -> list[TrainingSample]:
    """The learner's input for a group, without its `error` episodes."""
    scored_episodes = [episode for episode in group.episodes if episode.scored]
    advantages = compute_group_advantages(group, config.learning, config.seed, step)
    return [
        TrainingSample(episode.tokens, episode.sampled, episode.logprobs, advantage)
        for episode, advantage in zip(scored_episodes, advantages, strict=True)
        if episode.sampled
    ]
