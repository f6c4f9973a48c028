"""False alarms and delays of the drift alarm on simulated series, as the Markdown tables of docs/alarm.md.

python -m benchmarks.alarm [--runs 2000]
"""

import argparse
import itertools
import time
from collections.abc import Iterable

import numpy as np

from silent_exit.alarm import Drift, RunAlarm, replay_alarm
from silent_exit.alarm.detector import FloatArray
from silent_exit.alarm.reward_change import add_reward_change
from silent_exit.alarm.series import REWARD_RULE, Rule, find_first_drifts
from tests.simulated_rates import NoiseModel, build_ramp, simulate_rates

SEED = 2024  # not a seed that the constants were tuned on
WORST_NOISE = NoiseModel(0.3, 0.8, 0.3)
BASE_RATES = (0.005, 0.02, 0.05, 0.1, 0.2, 0.5)
MODE_COUNT = 8


def find_alarm_steps(series: FloatArray, rule: Rule) -> FloatArray:
    """The step of each row's alarm, or infinity if it has none."""
    steps = np.arange(series.shape[1])
    drifts = find_first_drifts("rate", [(steps, row) for row in series], rule)
    return np.array([drift.step if drift else np.inf for drift in drifts])


def format_median_delay(steps: FloatArray, onset: int) -> str:
    """The median over the runs with no alarm before `onset`. A run with no alarm has an infinite delay."""
    delays = steps[steps > onset] - onset
    return f"{np.median(delays):g}".replace("inf", "missed") if len(delays) else "none left"


def format_false_alarm_rate(steps: FloatArray) -> str:
    return f"{np.isfinite(steps).mean():.1%}"


def print_table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> None:
    header = list(header)
    print()
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        print(f"| {' | '.join(row)} |", flush=True)


def measure_single_rate(run_count: int, rng: np.random.Generator) -> None:
    noises = [
        NoiseModel(),
        NoiseModel(0.3, 0, 0),
        NoiseModel(0.1, 0.8, 0.3),
        WORST_NOISE,
        NoiseModel(0.3, 0.8, 0.3, 4),
        NoiseModel(0.3, 0.8, 0.5),
    ]
    print_table(
        ["groups of 8; correlation, AR(1) coefficient, SD", *(f"{100 * rate:g}%" for rate in BASE_RATES)],
        (
            [f"{noise.group_count}; {noise.correlation}, {noise.ar1_coefficient}, {noise.ar1_std}"]
            + [
                format_false_alarm_rate(
                    find_alarm_steps(simulate_rates(np.full(600, rate), noise, run_count, rng), Rule())
                )
                for rate in BASE_RATES
            ]
            for noise in noises
        ),
    )
    drifts = [(0.05, 0.76, 50, flat) for flat in (0, 10, 20, 50, 300)] + [(0.12, 0.97, 6, 0), (0.05, 0.76, 6, 0)]
    rows = []
    for low, high, duration, flat in drifts:
        path = build_ramp(low, high, onset=flat, duration=duration, step_count=flat + 60)
        rows.append([f"{low:.0%} → {high:.0%} over {duration} steps, from step {flat + 1}"])
        for group_count in (16, 4):
            series = simulate_rates(path, NoiseModel(group_count=group_count), run_count, rng)
            rules = Rule(), Rule("rate", "up", MODE_COUNT, (group_count, 8))
            rows[-1] += [format_median_delay(find_alarm_steps(series, rule), flat) for rule in rules]
    print_table(["drift", "16 groups, alone", "16 groups, one of 8", "4 groups, alone", "4 groups, one of 8"], rows)


def measure_exit_modes(run_count: int, rng: np.random.Generator) -> None:
    rows = []
    for group_count, steps in itertools.product((16, 4), (60, 600)):
        rows.append([f"{group_count} groups, {steps} steps"])
        for noise in (NoiseModel(group_count=group_count), NoiseModel(0.3, 0.8, 0.3, group_count)):
            rule = Rule("rate", "up", MODE_COUNT, (group_count, 8))
            rates = (0.005, 0.02, 0.05, 0.05, 0.1, 0.1, 0.2, 0.5)
            alarm_steps_by_mode = [
                find_alarm_steps(simulate_rates(np.full(steps, rate), noise, run_count, rng), rule) for rate in rates
            ]
            rows[-1].append(format_false_alarm_rate(np.min(alarm_steps_by_mode, axis=0)))
    print_table(["8 flat modes", "usual noise", "worst noise"], rows)


def measure_levels(run_count: int, rng: np.random.Generator) -> None:
    shape = (run_count, 600)
    flat = {
        "normal": rng.normal(size=shape),
        "log-normal": rng.lognormal(size=shape),
        "2 on one step in 20, else 0": 2.0 * (rng.random(shape) < 0.05),
        "uniform from 0 to 1": rng.random(shape),
    }
    rules = Rule(), REWARD_RULE
    print_table(
        ["flat, 600 steps", "auto", "level"],
        (
            [name, *(format_false_alarm_rate(find_alarm_steps(series, rule)) for rule in rules)]
            for name, series in flat.items()
        ),
    )
    rows = []
    for flat_steps in (0, 20):
        series = simulate_rates(
            build_ramp(0.05, 0.76, onset=flat_steps, duration=50, step_count=80), NoiseModel(), run_count, rng
        )
        rows.append(
            [f"from step {flat_steps + 1}", format_median_delay(find_alarm_steps(series, REWARD_RULE), flat_steps)]
        )
    print_table(["5% → 76% over 50 steps, read as a level", "delay"], rows)


def measure_kind_inference(run_count: int, rng: np.random.Generator) -> None:
    rows = []
    for noise in (0.005, 0.01, 0.02):
        flat = rng.normal(0.4, noise, (run_count, 600))
        shifted = flat[:, :160] - 6 * noise * (np.arange(160) >= 100)
        delays = [format_median_delay(find_alarm_steps(shifted, rule), 99) for rule in (Rule(), Rule("rate"))]
        rows.append([f"{noise}", format_false_alarm_rate(find_alarm_steps(flat, Rule())), *delays])
    print_table(["SD around 0.4", "false alarms, auto", "delay, auto", "delay, rate"], rows)


def measure_reward_test(run_count: int, rng: np.random.Generator) -> None:
    steps, drift = np.arange(31), Drift("rate", step=30, since=21, baseline=0.05, value=0.2)
    rows = []
    for change in (0, 2, 4):
        rewards = rng.normal(np.interp(steps, [20, 30], [0, change]), 1, (run_count, len(steps)))
        reward_drifts = find_first_drifts("reward", [(steps, row) for row in rewards], REWARD_RULE)
        results = [add_reward_change(drift, steps, *pair) for pair in zip(rewards, reward_drifts, strict=True)]
        moved_fraction = sum(bool(result.reward_moved) for result in results) / run_count
        rows.append([f"{change}", f"{moved_fraction:.1%}", f"{sum(map(bool, reward_drifts)) / run_count:.1%}"])
    print_table(["change in reward, in SD", "reported as moved", "sequential detector alone"], rows)


def measure_cpu_time(rng: np.random.Generator) -> None:
    modes = [f"mode_{index}" for index in range(MODE_COUNT)]
    rates = simulate_rates(np.full(60, 0.1), NoiseModel(), MODE_COUNT, rng).T.tolist()
    records = [
        {"step": index, "reward": rng.normal(), **dict(zip(modes, row, strict=True))} for index, row in enumerate(rates)
    ]
    start_time = time.process_time()
    for _ in range(100):
        replay_alarm(records, modes, 16, 8)
    replay_end_time, alarm = time.process_time(), RunAlarm(modes, 16, 8)
    for record in records:
        alarm.update(record)
    update = (time.process_time() - replay_end_time) / len(records)
    replay_milliseconds = 10 * (replay_end_time - start_time)
    print(f"\nCPU time: {replay_milliseconds:.1f} ms to replay 60 steps, {1000 * update:.1f} ms per update")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=2000, help="simulated runs per table cell")
    run_count, generator = parser.parse_args().runs, np.random.default_rng(SEED)
    measure_single_rate(run_count, generator)
    measure_exit_modes(run_count // 2, generator)
    measure_levels(run_count, generator)
    measure_kind_inference(run_count // 2, generator)
    measure_reward_test(run_count, generator)
    measure_cpu_time(generator)
