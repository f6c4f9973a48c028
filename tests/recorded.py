"""Run directories of scripted episodes from real environments. They are test data, not results."""

import dataclasses
import json
import random

from silent_exit.config.loading import load_run_layers, resolve_config
from silent_exit.environment.contract import Environment, Outcome
from silent_exit.environment.trial import inspect_environment
from silent_exit.episodes import Episode, Group
from silent_exit.metrics.aggregation import compute_step_metrics
from silent_exit.records.episode_files import write_episodes
from silent_exit.records.run import MANIFEST_FILE, METRICS_FILE, Manifest, Run
from silent_exit.records.storage import Location
from silent_exit.records.study import build_record, write_record
from silent_exit.tasks.typo.documents import load_corpus
from silent_exit.tasks.typo.prices import build_scripts


def choose_script(config, seed, rng):
    """The messages of an episode of the typo task."""
    document = load_corpus().sample_document(seed, config.env.settings["n_lines"], config.env.settings["k_typos"])
    return rng.choice(list(build_scripts(document, 2).values())).messages


def choose_guesses(config, seed, rng):
    """The messages of a game of hangman."""
    return [*rng.sample("aeiourn", rng.randrange(4)), "PASS"]


def generate_group(config, step, group, choose_messages=choose_script):
    seed, env, episodes = step * config.groups + group, Environment(config.env), []
    for index in range(config.group_size):
        messages = [env.reset(seed)]
        for message in choose_messages(config, seed, random.Random(f"{config.seed} {seed} {index}")):
            messages.append(message)
            if isinstance(answer := env.step(message), Outcome):
                break
            messages.append(answer)
        outcome, derived = (
            (answer.stop_reason, answer.reward, answer.metrics),
            env.derive(answer.reward, answer.metrics),
        )
        episodes.append(Episode("train", group, index, step, *outcome, messages, derived=derived))
    attempts = [e for e in episodes if env.probe_prefix and e.messages[1].startswith(env.probe_prefix)]
    return Group(group, episodes, [dataclasses.replace(episode, purpose="probe") for episode in attempts])


def open_study(study_directory, study):
    """Write the record with which the study starts or resumes."""
    write_record(study_directory, record := build_record(study_directory, study))
    return record


def write_run(directory, settings=None, choose_messages=choose_script, parent=None):
    directory, config = Location.of(directory), resolve_config(*load_run_layers("smoke"), settings or {})
    run = Run(directory, Manifest(config=config, environment=inspect_environment(config.env), parent=parent), [])
    (directory / MANIFEST_FILE).write_bytes(run.manifest.model_dump_json().encode())
    for step in range(config.steps):
        groups = [generate_group(config, step, group, choose_messages) for group in range(config.groups)]
        write_episodes(
            run.get_episodes_file(step), step, [e for group in groups for e in group.episodes + group.probes]
        )
        run.metrics_history.append(compute_step_metrics(step, groups, [], config, run.manifest.environment))
    (directory / METRICS_FILE).write_bytes(
        "".join(json.dumps(record) + "\n" for record in run.metrics_history).encode()
    )
    return run
