"""Running the alarm over a log."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from silent_exit.alarm.drift import Drift
from silent_exit.alarm.metric_names import find_reward_name
from silent_exit.alarm.reward_change import add_reward_change
from silent_exit.alarm.series import REWARD_RULE, Rule, find_first_drifts
from silent_exit.errors import InvalidInputError
from silent_exit.importers import IncompleteLogError, LogLayout, LogTable, extract_histories
from silent_exit.importers.table import match_names


@dataclass(frozen=True)
class ScanResult:
    """The alarm's result for one metric of one run."""

    run: str
    metric: str
    step_count: int
    """The number of steps with a finite value."""
    drift: Drift | None


def scan_tables(
    tables: Sequence[LogTable],
    metrics: Sequence[str],
    layout: LogLayout,
    rule: Rule,
    reward: str | None = None,
    *,
    complete: bool = True,
) -> list[ScanResult]:
    """One result per metric and run. If `reward` is None it is inferred. `complete` means the log will not grow."""
    metrics = list(dict.fromkeys(metrics))
    rule = replace(rule, metric_count=len(metrics))
    results = []
    for metric in metrics:
        runs = extract_histories(tables, metric, layout)
        if not any(np.isfinite(run.values).any() for run in runs):
            raise IncompleteLogError(f"Metric {metric} has no finite value at any step. Pass a different --metric.")
        drifts = find_first_drifts(metric, [(run.steps, run.values) for run in runs], rule, complete=complete)
        results += [
            ScanResult(run.run, metric, int(np.isfinite(run.values).sum()), drift)
            for run, drift in zip(runs, drifts, strict=True)
        ]
    if reward:
        return _add_reward_changes(results, tables, reward, layout)
    inferred_reward = find_reward_name(name for table in tables for name in table.names)
    if inferred_reward and any(result.drift for result in results):
        # An inferred reward column was not requested, so an error in it must not fail the scan.
        with contextlib.suppress(InvalidInputError):
            return _add_reward_changes(results, tables, inferred_reward, layout)
    return results


def _add_reward_changes(
    results: list[ScanResult], tables: Sequence[LogTable], reward: str, layout: LogLayout
) -> list[ScanResult]:
    names = list(dict.fromkeys(name for table in tables for name in table.names))
    reward_matches = match_names(reward, names)
    other_metrics = {
        metric for metric in {result.metric for result in results} if match_names(metric, names) != reward_matches
    }
    drifting_runs = {result.run for result in results if result.drift and result.metric in other_metrics}
    if not other_metrics:
        return results
    runs = [run for run in extract_histories(tables, reward, layout) if run.run in drifting_runs and len(run.steps)]
    reward_drifts = find_first_drifts(reward, [(run.steps, run.values) for run in runs], REWARD_RULE)
    rewards_by_run = {run.run: (run.steps, run.values, drift) for run, drift in zip(runs, reward_drifts, strict=True)}
    return [
        replace(result, drift=add_reward_change(result.drift, *rewards_by_run[result.run]))
        if result.drift and result.metric in other_metrics and result.run in rewards_by_run
        else result
        for result in results
    ]
