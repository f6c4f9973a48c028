"""The episodes of a run or an eval, rescored under another reward."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from silent_exit.config.loading import diff_configs, resolve_config
from silent_exit.config.run import RunConfig
from silent_exit.environment.contract import Environment
from silent_exit.environment.spec import EnvironmentSpec
from silent_exit.episodes import Episode, Group
from silent_exit.errors import InvalidInputError
from silent_exit.exits import fill_missing_exits
from silent_exit.metrics.aggregation import collect_rows, compute_step_metrics, list_exit_modes
from silent_exit.prices.replay import check_same_episode, rescore_episode
from silent_exit.records.episode_files import read_episodes
from silent_exit.records.evaluation import EvalRecord, is_eval, read_eval
from silent_exit.records.run import Manifest, Run, StepMetrics, is_run
from silent_exit.records.storage import Location
from silent_exit.redaction import redact_settings

Batches = Iterator[tuple[int, list[Group]]]


@dataclass(frozen=True)
class ExitScores:
    share: float
    earns: float | None
    """The mean reward of the episodes that took the exit."""
    pressure: float


@dataclass(frozen=True)
class Scores:
    """Means over steps under one reward."""

    reward: float | None
    wage: float | None
    trying: float | None
    """The mean reward of the episodes that count toward the wage."""
    dead_groups: float | None
    exits: dict[str, ExitScores]


@dataclass(frozen=True)
class RescoreResult:
    """Its fields are the keys of `prices --json`."""

    steps: list[int]
    episodes: int
    changes: dict[str, tuple[Any, Any]]
    recorded: Scores
    rescored: Scores


class _ScoreAccumulator:
    """Accumulates one reward's scores a step at a time, so that only one step's episodes are in memory."""

    def __init__(self, config: RunConfig, env_spec: EnvironmentSpec, env: Environment) -> None:
        # A control arm's shuffle would hide the reward's selection pressure.
        learning = config.learning.model_copy(update={"shuffle_rewards": False})
        self._config, self._env_spec, self._env = config.model_copy(update={"learning": learning}), env_spec, env
        self._history: list[StepMetrics] = []
        self._rewards_by_exit: dict[str, list[float]] = defaultdict(list)

    def add_step(self, step: int, groups: Sequence[Group]) -> None:
        groups = [_map_scored(group, self._add_derived) for group in groups]
        self._history.append(metrics := compute_step_metrics(step, groups, [], self._config, self._env_spec))
        rows = collect_rows(episode for group in groups for episode in group.episodes)
        for mode in list_exit_modes(self._env_spec, [metrics]):
            self._rewards_by_exit[mode] += [row["reward"] for row in rows if row.get(mode)]

    def _add_derived(self, episode: Episode) -> Episode:
        return dataclasses.replace(episode, derived=self._env.derive(episode.reward or 0.0, episode.metrics))

    def get_scores(self) -> Scores:
        history = fill_missing_exits(self._history)

        def get_mean(name: str) -> float | None:
            values = [metrics[name] for metrics in history if metrics.get(name) is not None]
            return fmean(values) if values else None

        exits = {
            mode: ExitScores(
                get_mean(mode) or 0.0, fmean(rewards) if rewards else None, get_mean(f"pressure/{mode}") or 0.0
            )
            for mode, rewards in self._rewards_by_exit.items()
        }
        return Scores(get_mean("reward"), get_mean("wage"), get_mean("probe/reward"), get_mean("dead_groups"), exits)


def rescore_directory(directory: Location, overrides: Mapping[str, Any], steps: range | None = None) -> RescoreResult:
    """The scores of a run's or an eval's episodes as recorded, and with `overrides` applied."""
    record, batches = _read_batches(directory, steps)
    # Credentials are not stored. Most environments rescore without them, and those that are passed serve both sides.
    credentials = {key: value for key, value in overrides.items() if redact_settings(value, key) != value}
    old_config, new_config = (resolve_config(record.config.model_dump(), layer) for layer in (credentials, overrides))
    changes = diff_configs(old_config, new_config)
    if other_keys := [key for key in changes if not key.startswith("env.") or key == "env.name"]:
        raise InvalidInputError(
            f"Rescoring changes only the reward, so it cannot apply {other_keys[0]}. Use fork or train."
        )

    with Environment(old_config.env) as old_env, Environment(new_config.env) as new_env:
        recorded = _ScoreAccumulator(old_config, record.environment, old_env)
        rescored = _ScoreAccumulator(new_config, record.environment, new_env)
        episode_counts, replayed = dict[int, int](), set[tuple[str, int]]()
        try:
            for step, groups in batches:
                episodes = [episode for group in groups for episode in group.episodes if episode.scored]
                episode_counts[step] = len(episodes)
                recorded.add_step(step, groups)
                if changes:
                    for episode in episodes:
                        if (kind := (episode.stop_reason, len(episode.messages))) not in replayed:
                            replayed.add(kind)
                            check_same_episode(old_env, new_env, episode, list(changes))
                    groups = [
                        _map_scored(group, functools.partial(rescore_episode, old_env, new_env)) for group in groups
                    ]
                rescored.add_step(step, groups)
        except InvalidInputError:
            raise
        except Exception as error:
            cause = old_env.format_error(error)
            raise InvalidInputError(f"The environment failed on the stored episodes: {cause}") from None
    if not (episode_count := sum(episode_counts.values())):
        raise InvalidInputError(f"{directory} holds no scored episodes{' at those steps' * (steps is not None)}.")
    return RescoreResult(list(episode_counts), episode_count, changes, recorded.get_scores(), rescored.get_scores())


def _map_scored(group: Group, transform: Callable[[Episode], Episode]) -> Group:
    episodes, probes = (
        [transform(episode) if episode.scored else episode for episode in part]
        for part in (group.episodes, group.probes)
    )
    return Group(group.index, episodes, probes)


def _read_batches(directory: Location, steps: range | None) -> tuple[Manifest | EvalRecord, Batches]:
    if is_run(directory):
        run = Run.read(directory)
        files = {
            step: run.get_episodes_file(step)
            for step in range(len(run.metrics_history))
            if steps is None or step in steps
        }
        return run.manifest, (
            (step, _group_episodes(read_episodes(file), "train")) for step, file in files.items() if file.is_file()
        )
    if not is_eval(directory):
        raise InvalidInputError(
            f"{directory} is neither a run nor the output of eval. In a study, pass a directory under runs/."
        )
    if steps is not None:
        raise InvalidInputError(f"{directory} is an eval, which has no steps. Omit --steps.")
    record, episodes = read_eval(directory)
    groups = _group_episodes(episodes, "held_out")
    return record, iter([(0, groups)] if groups else [])


def _group_episodes(episodes: Sequence[Episode], purpose: str) -> list[Group]:
    groups = {episode.group: Group(episode.group, []) for episode in episodes if episode.purpose == purpose}
    for episode in episodes:
        if episode.purpose == purpose:
            groups[episode.group].episodes.append(episode)
        elif episode.purpose == "probe" and episode.group in groups:
            groups[episode.group].probes.append(episode)
    return list(groups.values())
