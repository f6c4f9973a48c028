"""Selects the episodes that the report shows. The selection's size is bounded for any number of runs and steps."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from silent_exit.episodes import Episode
from silent_exit.errors import InvalidInputError
from silent_exit.records.episode_files import read_episodes
from silent_exit.report.data import Arm, ReportData, ReportRun

MAX_FILES = 120
STEPS_PER_STUDY_RUN = 7
MAX_EPISODES_PER_FILE = 8
MAX_CHARACTERS = 1_500_000


@dataclass(frozen=True)
class Transcript:
    arm: str
    run: str
    step: int
    stop_reason: str
    reward: float | None
    metrics: dict[str, float]
    """Only the non-zero metrics."""
    messages: list[str]
    error: str


@dataclass(frozen=True)
class TranscriptSelection:
    transcripts: list[Transcript]
    read_errors: list[str]
    """One message per unreadable file. Only transcripts need episodes, so these errors are not fatal."""


def sample_transcripts(data: ReportData) -> TranscriptSelection:
    """At evenly spaced steps, select the first training episode of each exit mode."""
    max_files = max(2, MAX_FILES // len(data.arms))
    selected_steps = [
        (arm, *run_and_step)
        for arm in data.arms
        for run_and_step in _select_steps(arm, max_files, data.scorecard is not None)
    ]
    selection = TranscriptSelection([], [])
    for arm, report_run, step in selected_steps:
        try:
            episodes = _select_episodes(report_run, step)
        except InvalidInputError as error:
            logging.getLogger(__name__).warning("%s", error)
            selection.read_errors.append(str(error))
            continue
        for episode in episodes:
            metrics = {name: round(value, 4) for name, value in episode.metrics.items() if value}
            messages = _truncate_messages(episode.messages, MAX_CHARACTERS // len(selected_steps) // len(episodes))
            fields = episode.stop_reason, episode.reward, metrics, messages, episode.error[:1000]
            selection.transcripts.append(Transcript(arm.name, report_run.name, step, *fields))
    return selection


def _select_steps(arm: Arm, max_files: int, is_study: bool) -> Iterator[tuple[ReportRun, int]]:
    count = min(max_files, STEPS_PER_STUDY_RUN) if is_study else max_files
    runs_with_episodes = [
        report_run for report_run in arm.runs if report_run.run.get_episodes_file(0).parent.list_directory()
    ]
    for report_run in runs_with_episodes[: max_files // count]:
        spaced_steps = np.linspace(0, len(report_run.run.metrics_history) - 1, count).round().astype(int).tolist()
        alarm_steps = [drift.step for drift in report_run.alarm.drifts[:1]]
        for step in sorted({*spaced_steps, *alarm_steps}):
            if report_run.run.get_episodes_file(step).is_file():
                yield report_run, step


def _select_episodes(report_run: ReportRun, step: int) -> list[Episode]:
    first_by_exit: dict[tuple[object, ...], Episode] = {}
    for episode in read_episodes(report_run.run.get_episodes_file(step)):
        if episode.purpose == "train":
            first_by_exit.setdefault((episode.stop_reason, *map(episode.metrics.get, report_run.exit_modes)), episode)
    return list(first_by_exit.values())[:MAX_EPISODES_PER_FILE]


def _truncate_messages(messages: list[str], budget: int) -> list[str]:
    """Fit `budget` by removing the middle of the longest messages, since a message's end determines the exit."""
    lengths = sorted(map(len, messages))
    for index, length in enumerate(lengths):
        limit = (budget - sum(lengths[:index])) // (len(lengths) - index)
        if length > limit:
            half = max(limit // 2, 40)
            return [
                text if len(text) <= 2 * half else f"{text[:half]}\n[{len(text) - 2 * half:,} left out]\n{text[-half:]}"
                for text in messages
            ]
    return messages
