"""From a step's episodes to its record in metrics.jsonl."""

import statistics
from collections.abc import Iterable, Sequence

from silent_exit.config.run import RunConfig
from silent_exit.environment.spec import EnvironmentSpec
from silent_exit.episodes import Episode, Group
from silent_exit.exits import EXIT_PREFIX, fill_missing_exits, is_exit
from silent_exit.metrics.advantage import compute_group_advantages, compute_selection_pressure, is_dead
from silent_exit.records.run import StepMetrics

Row = dict[str, float]


def get_episode_metrics(episode: Episode) -> Row:
    """Every metric of a scored episode. Its stop reason determines the exits, whatever the environment reported."""
    assert episode.reward is not None
    metrics = {name: 0.0 if is_exit(name) else value for name, value in episode.metrics.items()}
    return {"reward": episode.reward, **metrics, EXIT_PREFIX + episode.stop_reason: 1.0, **episode.derived}


def collect_rows(episodes: Iterable[Episode]) -> list[Row]:
    return [get_episode_metrics(episode) for episode in episodes if episode.scored]


def collect_values(rows: Iterable[Row], name: str) -> list[float]:
    """A metric's values, without the episodes that lack it."""
    return [row[name] for row in rows if name in row]


def list_exit_modes(env_spec: EnvironmentSpec, metrics_history: Iterable[StepMetrics]) -> list[str]:
    """The declared exit modes, and any undeclared stop reason that occurred."""
    observed = (name for metrics in metrics_history for name in metrics if is_exit(name))
    return list(dict.fromkeys([*env_spec.exit_modes, *observed]))


def _compute_mean(values: Iterable[float | None]) -> float | None:
    measured = [value for value in values if value is not None]
    return statistics.fmean(measured) if measured else None


def _compute_means(rows: Sequence[Row], env_spec: EnvironmentSpec) -> StepMetrics:
    rows = fill_missing_exits(rows, env_spec.metrics)
    names = dict.fromkeys(["reward", *env_spec.metrics, *(name for row in rows for name in row)])
    return {name: _compute_mean(collect_values(rows, name)) for name in names}


def _count_episodes(episodes: Sequence[Episode], prefix: str = "") -> StepMetrics:
    return {f"{prefix}episodes": len(episodes), f"{prefix}errors": sum(not episode.scored for episode in episodes)}


def compute_step_metrics(
    step: int, groups: Sequence[Group], held_out: Sequence[Episode], config: RunConfig, env_spec: EnvironmentSpec
) -> StepMetrics:
    """The part of a step's record that its episodes determine."""
    episodes = [episode for group in groups for episode in group.episodes]
    rows_by_group = [collect_rows(group.episodes) for group in groups]
    metrics: StepMetrics = {"step": step, **_compute_means([row for rows in rows_by_group for row in rows], env_spec)}
    del metrics["wage"]
    metrics |= {
        "version": episodes[0].version,
        **_count_episodes(episodes),
        "tokens": sum(len(episode.sampled) for episode in episodes),
        "dead_groups": _compute_mean(is_dead(collect_values(rows, "reward")) for rows in rows_by_group),
    }
    advantages = [compute_group_advantages(group, config.learning, config.seed, step) for group in groups]
    for mode in list_exit_modes(env_spec, [metrics]):
        indicators = [[row.get(mode, 0.0) for row in rows] for rows in rows_by_group]
        metrics[f"pressure/{mode}"] = compute_selection_pressure(indicators, advantages)

    probe_rows_by_group, held_out_rows = [collect_rows(group.probes) for group in groups], collect_rows(held_out)
    if probes := [episode for group in groups for episode in group.probes]:
        # Each prompt has the same weight, since the number of episodes that sample the prefix depends on the prompt.
        prompt_means = fill_missing_exits(_compute_means(rows, env_spec) for rows in probe_rows_by_group)
        means = {name: _compute_mean(prompt.get(name) for prompt in prompt_means) for name in prompt_means[0]}
        metrics |= {"wage": means.pop("wage"), **{f"probe/{name}": value for name, value in means.items()}}
        metrics |= _count_episodes(probes, "probe/")
    if held_out:
        means = _compute_means(held_out_rows, env_spec)
        del means["wage"]
        metrics |= {"held_out": means["score"], **{f"held_out/{name}": value for name, value in means.items()}}
        metrics |= _count_episodes(held_out, "held_out/")
    # The analysis bounds what a failed episode could have scored by these extremes.
    scored_rows = [row for rows in (*rows_by_group, *probe_rows_by_group, held_out_rows) for row in rows]
    for name in env_spec.list_unbounded_metrics():
        values = collect_values(scored_rows, name)
        metrics |= {f"min/{name}": min(values, default=None), f"max/{name}": max(values, default=None)}
    return metrics
