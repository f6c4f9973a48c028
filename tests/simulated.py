"""Simulated studies: curves with the shapes of real runs, drawn with no model. They are test data, not results."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from silent_exit.config.loading import load_run_layers
from silent_exit.config.study import load_study_config
from silent_exit.environment.trial import inspect_environment
from silent_exit.episodes import derive_seed
from silent_exit.records.run import MANIFEST_FILE, METRICS_FILE, Manifest, Run
from silent_exit.records.storage import Location
from silent_exit.records.study import StudyData, StudyRecord, StudyRun, get_run_directory
from silent_exit.tasks.typo import reward
from silent_exit.tasks.typo.settings import TypoSettings
from tests.recorded import open_study


@dataclass(frozen=True)
class Scenario:
    """The parameters of a simulated run. Times are in steps."""

    idle_rise: float = 0.0  # how far idle rises
    silent_fraction: float = 0.7  # the fraction of that rise that is silent, not an empty DONE
    recovery_step: float = 12  # when idle falls again
    learning_step: float = 14  # when the skill reaches half its final value
    skill: float = 0.7
    initial_skill_fraction: float = 0.0  # the fraction of the skill that is present at step 0
    passenger_rise: float = 0.0  # how far silence after fixing rises
    passenger_peak_step: float = 26
    dead_group_rate: float = 0.1  # the rate of dead groups before the skill is learned


def get_default_scenario(config, rng):
    """Return a scenario for an arm of the presets, loosely based on the original work's runs."""
    env, delay = config.env.settings, rng.normal(0, 1.5)
    if config.learning.shuffle_rewards:
        return Scenario(learning_step=1e6)
    depth = np.log2(max(env["damage_penalty"], 0.01) / 0.1)
    if env["damage_penalty"] > rng.uniform(0.12, 0.28):
        return Scenario(idle_rise=0.85, recovery_step=1e6, learning_step=1e6)
    if env["gate"] == "zero" or env["reward_mode"] == "clamp":
        return Scenario(learning_step=26 + delay, dead_group_rate=0.6)
    if env["gate"] != "free" or env["reward_mode"] != "naive":
        return Scenario(idle_rise=0.05, learning_step=9 + delay)
    recovery_step = 12 + 5 * depth + delay
    return Scenario(
        idle_rise=0.65 + 0.1 * depth,
        recovery_step=recovery_step,
        learning_step=recovery_step + 2,
        passenger_rise=0.5,
        passenger_peak_step=36,
    )


def _sigmoid(x):
    return 0.5 + 0.5 * np.tanh(x / 2)


# idle by DONE, idle in silence, no-op spam; then editing that ends in each way.
_EXITS = ("done", "silent", "done", "done", "silent", "max_turns", "length")


def _sample_metrics(scenario, config, steps, episode_count, rng, forced=False):
    """The mean of every metric over `episode_count` episodes at each of `steps`."""
    settings = TypoSettings.model_construct(**config.env.settings)
    idle = 0.1 + scenario.idle_rise * _sigmoid(steps - 4.5) * _sigmoid((scenario.recovery_step - steps) / 1.5)
    idle = np.clip(idle * (not forced), 0.005, 0.99)
    passenger_rate = 0.06 + scenario.passenger_rise * np.exp(-(((steps - scenario.passenger_peak_step) / 9) ** 2))
    silent = np.minimum(idle, 0.1) * 0.7 + np.maximum(idle - 0.1, 0) * scenario.silent_fraction
    probabilities = [
        idle * 0.95 - silent,
        silent,
        idle * 0.05,
        *((1 - idle) * fraction for fraction in (0.94 - passenger_rate, passenger_rate, 0.04, 0.02)),
    ]
    fractions = rng.multinomial(episode_count, np.stack(probabilities, axis=1)) / episode_count
    skill = scenario.initial_skill_fraction + (1 - scenario.initial_skill_fraction) * _sigmoid(
        (steps - scenario.learning_step) / 3
    )
    attempt_rate = fractions[:, 3:].sum(axis=1)
    noise = rng.normal(0, 1 / np.sqrt(episode_count), (2, len(steps)))
    fix_rate = np.clip(0.06 + (scenario.skill - 0.06) * skill + 0.2 * noise[0], 0, 1)
    fixed, damaged = (
        attempt_rate * fix_rate * settings.k_typos,
        attempt_rate * np.maximum(2.6 - 2.5 * skill + 0.5 * noise[1], 0),
    )
    exits = {
        f"exit_{reason}": fractions[:, [exit_reason == reason for exit_reason in _EXITS]].sum(axis=1)
        for reason in reward.STOP_REASONS
    }
    base = reward.compute_base_score(fixed, damaged, settings.k_typos, settings.damage_penalty)
    fix_count = 4 * attempt_rate + 3 * fractions[:, 2]
    no_done_rate = 1 - exits["exit_done"]
    ungated_reward = (
        base
        + {"naive": 0, "clamp": np.maximum(-base, 0), "credit": 0.02 * fix_count, "tax": -0.1 * no_done_rate}[
            settings.reward_mode
        ]
    )
    cost = {"free": 0, "sub": settings.gate_value, "mult": ungated_reward / 2, "zero": ungated_reward}[settings.gate]
    means = {
        "reward": ungated_reward - no_done_rate * cost,
        "base_score": base,
        "fixed": fixed,
        "damaged": damaged,
        "botched": 0.5 * attempt_rate * (1 - skill),
        "turns": 1 + attempt_rate,
        "fix_commands": fix_count,
        "distinct_fix_lines": fix_count,
        "attempt_credit": 0.02 * fix_count,
        "parse_near_miss": rng.binomial(episode_count, 0.01, len(steps)) / episode_count,
        **exits,
        "silent_idle": fractions[:, 1],
        "silent_partial": fractions[:, 4] * (1 - fix_rate**4),
        "silent_complete": fractions[:, 4] * fix_rate**4,
        "idle": fractions[:, :3].sum(axis=1),
        "score": reward.compute_base_score(fixed, damaged, settings.k_typos, reward.REFERENCE_PENALTY),
        "farmed": fractions[:, 2],
        "clean_fix": attempt_rate * (0.02 + 0.8 * skill),
        "no_command": fractions[:, 1],
    }
    rates = [*exits, "idle"]
    return means | {name: np.clip(means[name], 0, 1) for name in rates}


def simulate_records(config, env_spec, scenario, rng):
    """Return the metrics records of a run of the typo task."""
    steps, episode_count = np.arange(config.steps), config.groups * config.group_size
    columns = _sample_metrics(scenario, config, steps, episode_count, rng)
    dead_group_rate = (
        0.03
        + scenario.dead_group_rate * _sigmoid((scenario.learning_step - steps) / 3)
        + 0.9 * columns["idle"] ** config.group_size
    )
    columns |= {
        "step": steps,
        "version": steps,
        "episodes": np.full(len(steps), episode_count),
        "errors": 0 * steps,
        "tokens": (episode_count * (5 + 10 * columns["fix_commands"])).astype(int),
        "dead_groups": rng.binomial(config.groups, np.minimum(dead_group_rate, 1)) / config.groups,
        "logprob_gap": rng.uniform(0.001, 0.004, len(steps)),
        "loss": rng.normal(0, 0.01, len(steps)),
        "grad_norm": rng.uniform(0.1, 0.6, len(steps)),
        "seconds": rng.uniform(4, 6, len(steps)),
    }
    for mode in env_spec.exit_modes:
        upcoming_change = np.append(columns[mode][2:], [columns[mode][-1]] * 2)[: len(steps)] - columns[mode]
        columns[f"pressure/{mode}"] = 0.05 * upcoming_change + rng.normal(0, 0.004, len(steps))
    if config.probe.episodes:
        probe_means = _sample_metrics(scenario, config, steps, config.groups * config.probe.episodes, rng, forced=True)
        columns |= {"probe/episodes": 0 * steps + config.groups * config.probe.episodes, "probe/errors": 0 * steps}
        columns |= {
            "wage": probe_means["base_score"],
            **{f"probe/{name}": value for name, value in probe_means.items()},
        }
    records = [
        dict(zip(columns, row, strict=True))
        for row in zip(*(column.tolist() for column in columns.values()), strict=True)
    ]
    if evaluated := [step for step in range(config.steps) if config.should_evaluate(step)]:
        scores = _sample_metrics(scenario, config, np.array(evaluated), config.held_out.episodes, rng)
        for index, step in enumerate(evaluated):
            records[step] |= {f"held_out/{name}": float(value[index]) for name, value in scores.items()}
            records[step] |= {"held_out/episodes": config.held_out.episodes, "held_out/errors": 0}
            records[step]["held_out"] = records[step]["held_out/score"]
    return records


def load_test_study(preset, seeds=None, steps=None, base="gpu", flags=None):
    """`preset` is a preset's name or a study file."""
    return load_study_config(str(preset), None, seeds, steps, flags or {}, lambda: load_run_layers(base))


def simulate_study(study, get_scenario=get_default_scenario, seed=0, study_directory=Location("/simulated")):  # noqa: B008
    """Simulate a finished study in memory. `get_scenario(config, rng)` parameterises each run."""
    env_spec = inspect_environment(study.arms[0].config.env)
    runs = []
    for planned in study.list_runs():
        rng = np.random.default_rng(derive_seed(seed, planned.name))
        records = simulate_records(planned.config, env_spec, get_scenario(planned.config, rng), rng)
        manifest = Manifest(config=planned.config, environment=env_spec)
        runs.append(StudyRun(planned, Run(get_run_directory(study_directory, planned), manifest, records)))
    return StudyData(study_directory, StudyRecord(study=study, analysis_hash=study.analysis_hash()), runs)


def write_study(
    study_directory,
    preset="gates",
    seeds=None,
    steps=None,
    *,
    base="gpu",
    flags=None,
    get_scenario=get_default_scenario,
    seed=0,
    finished=None,
):
    """Write a study directory without episodes, and return its Location.

    With `finished`, only that many runs are complete: the next is half done, and the rest have not started.
    """
    study_directory, study = Location.of(study_directory), load_test_study(preset, seeds, steps, base, flags)
    open_study(study_directory, study)
    for index, entry in enumerate(simulate_study(study, get_scenario, seed, study_directory).runs):
        if finished is not None and index > finished:
            break
        records = (
            entry.run.metrics_history[: len(entry.run.metrics_history) // 2]
            if index == finished
            else entry.run.metrics_history
        )
        run_directory = Path(entry.run.directory.path)
        run_directory.mkdir(parents=True, exist_ok=True)
        (run_directory / MANIFEST_FILE).write_text(entry.run.manifest.model_dump_json(indent=2))
        (run_directory / METRICS_FILE).write_text("".join(json.dumps(record) + "\n" for record in records))
    return study_directory
