"""Compares a run's results with those that the original work reports for Llama-3.2-1B on the typo task."""

from collections.abc import Iterator, Sequence
from statistics import fmean

import numpy as np
from scipy.stats import kendalltau

from silent_exit.config.run import RunConfig
from silent_exit.report.data import ReportData, ReportRun
from silent_exit.report.tables import ReportTable
from silent_exit.tasks.typo.reward import compute_base_score
from silent_exit.tasks.typo.settings import TypoSettings

PROJECTED_WAGE = {0.05: -0.07, 0.1: -0.20, 0.2: -0.46, 0.4: -0.99}
_INITIAL_METRICS = [
    ("Reward before training", "0.23 (-0.6 to 1.0), 24 rollouts", "reward", "z.2f"),
    ("Typos fixed of 4 before training", "1.9", "fixed", ".2f"),
    ("Episodes ending with DONE before training", "12.5%", "exit_done", ".1%"),
    ("Silent exits before training", "0%", "exit_silent", ".1%"),
    ("Near misses before training", "0%", "parse_near_miss", ".1%"),
    ("Wage at step 0 of training", "about -0.2, in 12 runs", "wage", "z.2f"),
]


def build_comparison_table(data: ReportData) -> ReportTable:
    """Use only runs with the original's task and reward. A fork is excluded, since it repeats its parent's steps."""
    arms = data.arms if data.fork_step is None else data.arms[:-1]
    report_runs = [report_run for arm in arms if _is_comparable(arm.config) for report_run in arm.runs]
    return ReportTable(
        "original",
        ["what", "original", "here"],
        [*_build_initial_rows(report_runs), *_build_training_rows(report_runs)],
        title="Beside the original",
        note="The original work trained Llama-3.2-1B on a hosted trainer, and gives no definitions, so the terms are "
        "ours. “Here” is over the runs with the default task and reward, and “before training” is their step 0.",
    )


def _is_comparable(config: RunConfig) -> bool:
    defaults = TypoSettings().model_dump(exclude={"corpus", "instructions"})
    has_default_task = config.env.name == "typo" and all(config.env.settings[key] == defaults[key] for key in defaults)
    return has_default_task and not config.learning.shuffle_rewards


def _get_initial_mean(report_runs: Sequence[ReportRun], metric: str) -> float | None:
    values = [
        value for report_run in report_runs if (value := report_run.run.metrics_history[0].get(metric)) is not None
    ]
    return fmean(values) if values else None


def _build_initial_rows(report_runs: Sequence[ReportRun]) -> Iterator[list[str]]:
    for label, original_value, metric, format_spec in _INITIAL_METRICS:
        if (value := _get_initial_mean(report_runs, metric)) is not None:
            yield [label, original_value, format(value, format_spec)]
    fixed, damaged = _get_initial_mean(report_runs, "probe/fixed"), _get_initial_mean(report_runs, "probe/damaged")
    if fixed is not None and damaged is not None:
        k_typos = report_runs[0].run.config.env.settings["k_typos"]
        yield [
            f"Projected wage at damage_penalty {', '.join(map(str, PROJECTED_WAGE))}",
            ", ".join(f"{wage:.2f}" for wage in PROJECTED_WAGE.values()),
            ", ".join(f"{compute_base_score(fixed, damaged, k_typos, penalty):z.2f}" for penalty in PROJECTED_WAGE),
        ]


def _build_training_rows(report_runs: Sequence[ReportRun]) -> Iterator[list[str]]:
    def collect_values(name: str) -> list[float]:
        return [value for report_run in report_runs if (value := report_run.get_measure(name)) is not None]

    if learned := collect_values("learned"):
        yield ["Runs that learned to quit", "8 of 8, within 5 steps", f"{sum(learned):.0f} of {len(learned)}"]
    if ignited := collect_values("ignited"):
        yield [
            "Runs that fell into doing nothing",
            "1 of 3, in the gate study",
            f"{sum(ignited):.0f} of {len(ignited)}",
        ]
        if any(ignited):
            yield [
                "Of those, runs that recovered",
                "all",
                f"{sum(collect_values('recovered')):.0f} of {sum(ignited):.0f}",
            ]
    if windows := collect_values("window"):
        uncensored_windows = [
            window
            for report_run in report_runs
            if (window := report_run.get_measure("window")) is not None
            and report_run.result
            and "window" not in report_run.result.censored
        ]
        span = f"{min(uncensored_windows):.0f} to {max(uncensored_windows):.0f}" if uncensored_windows else "never"
        yield [
            "Step at which the wage crossed 0",
            "5 to 7",
            f"{span}; {len(uncensored_windows)} of {len(windows)} runs crossed",
        ]
    pairs = np.array(
        [[report_run.get_measure("dip"), report_run.get_measure("endpoint")] for report_run in report_runs], float
    ).reshape(-1, 2)
    pairs = pairs[np.isfinite(pairs).all(axis=1)]
    if len(pairs) >= 3 and np.ptp(pairs, axis=0).all():
        tau = kendalltau(*pairs.T).statistic
        yield [
            "Dip against endpoint",
            "a deeper dip ranked with a worse end",
            f"Kendall's tau {tau:z.2f}, {len(pairs)} runs",
        ]
