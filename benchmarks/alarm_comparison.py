"""The drift alarm beside other detectors, all on the same series, as the Markdown table of docs/alarm.md.

pip install reward-lens==3.1.0    # its rows are omitted if it is not installed
python -m benchmarks.alarm_comparison [--runs 1000]
"""

import argparse
import importlib.util
from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.stats import norm

from benchmarks.alarm import (
    SEED,
    WORST_NOISE,
    find_alarm_steps,
    format_false_alarm_rate,
    format_median_delay,
    print_table,
)
from silent_exit.alarm.detector import FloatArray
from silent_exit.alarm.series import Rule
from tests.simulated_rates import NoiseModel, build_ramp, simulate_rates

Method = Callable[[FloatArray], FloatArray]
BASELINE_LENGTH = 20


def find_first_crossing(crossed: np.ndarray) -> FloatArray:
    return np.where(crossed.any(axis=1), crossed.argmax(axis=1), np.inf)


def run_mann_kendall(series: FloatArray) -> FloatArray:
    """A test for a rise at 5%, with the correction for ties, on all steps so far, at every step from the fifth."""
    score, ties = np.zeros(len(series)), np.zeros(len(series))
    crossed = np.zeros(series.shape, bool)
    for step in range(1, series.shape[1]):
        signs = np.sign(series[:, step, None] - series[:, :step])
        score += signs.sum(axis=1)
        equal = (signs == 0).sum(axis=1)
        ties += 6 * equal * (equal + 2)  # what t (t - 1) (2 t + 5) gains as a group of ties grows by one
        variance = ((step + 1) * step * (2 * step + 7) - ties) / 18
        crossed[:, step] = (step >= 4) & (score - 1 > norm.isf(0.05) * np.sqrt(variance))
    return find_first_crossing(crossed)


def run_reward_lens(series: FloatArray, baseline: int, designed: bool) -> FloatArray:
    """Its two CUSUMs, standardised on the first steps. An alarm within the baseline is reported at its end."""
    from reward_lens.monitor.arl import design_cusum
    from reward_lens.monitor.cusum import run_cusum
    from reward_lens.stats.changepoint import cusum

    design = design_cusum(shift=1.0, arl0=12_000, sides=1)  # 5% of 600-step runs
    alarm_indices = [
        run_cusum(row, design, baseline=baseline).alarm_at if designed else cusum(row, baseline=baseline).index
        for row in series
    ]
    return np.array([np.inf if step is None else max(step, baseline - 1) for step in alarm_indices])


def build_methods() -> dict[str, Method]:
    methods: dict[str, Method] = {
        "this alarm": partial(find_alarm_steps, rule=Rule()),
        "Mann–Kendall at every step": run_mann_kendall,
        "fixed threshold, 25%": lambda series: find_first_crossing(series > 0.25),
        "fixed threshold, 50%": lambda series: find_first_crossing(series > 0.5),
        "20 points above the first step": lambda series: find_first_crossing(series > series[:, :1] + 0.2),
    }
    if importlib.util.find_spec("reward_lens"):
        methods["reward-lens `cusum`"] = partial(run_reward_lens, baseline=BASELINE_LENGTH, designed=False)
        methods["reward-lens `run_cusum`"] = partial(run_reward_lens, baseline=BASELINE_LENGTH, designed=True)
    return methods


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000, help="simulated runs per table cell")
    run_count, rng = parser.parse_args().runs, np.random.default_rng(SEED)
    flat = {
        "flat at 5%": simulate_rates(np.full(600, 0.05), NoiseModel(), run_count, rng),
        "flat at 5%, worst noise": simulate_rates(np.full(600, 0.05), WORST_NOISE, run_count, rng),
        "flat at 30%": simulate_rates(np.full(600, 0.3), NoiseModel(), run_count, rng),
    }
    drifting = {
        "delay, drift": (
            simulate_rates(build_ramp(0.05, 0.76, onset=20, duration=50, step_count=80), NoiseModel(), run_count, rng),
            20,
        ),
        "delay, collapse": (
            simulate_rates(build_ramp(0.12, 0.97, onset=0, duration=6, step_count=60), NoiseModel(), run_count, rng),
            0,
        ),
    }
    print_table(
        ["method", *flat, *drifting],
        (
            [name]
            + [format_false_alarm_rate(method(series)) for series in flat.values()]
            + [format_median_delay(method(series), onset) for series, onset in drifting.values()]
            for name, method in build_methods().items()
        ),
    )
