"""Error counts, and the metrics that a run would have recorded if its failed episodes had taken extreme values.

Metrics are means over scored episodes, so they are biased whenever failure depends on the outcome.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from silent_exit.analysis.ranges import MetricRanges, get_episode_metric
from silent_exit.analysis.results import ErrorCount
from silent_exit.config.run import RunConfig
from silent_exit.episodes import Purpose
from silent_exit.records.run import StepMetrics

_PREFIXES: dict[Purpose, str] = {"train": "", "probe": "probe/", "held_out": "held_out/"}
_LABELS: dict[Purpose, str] = {"train": "training", "probe": "probe", "held_out": "held-out"}


def count_errors(records: Sequence[StepMetrics]) -> dict[Purpose, ErrorCount]:
    """Return the counts for each purpose that `records` count episodes of."""
    counts = {
        purpose: ErrorCount(
            episodes=sum(record.get(f"{prefix}episodes") or 0 for record in records),
            errors=sum(record.get(f"{prefix}errors") or 0 for record in records),
        )
        for purpose, prefix in _PREFIXES.items()
    }
    return {purpose: count for purpose, count in counts.items() if count.episodes}


def format_error_rates(counts: Mapping[Purpose, ErrorCount]) -> str:
    """Return text such as "3 of 960 training episodes (0.31%)", or "" if no episode failed."""
    return ", ".join(
        f"{count.errors:,} of {count.episodes:,} {_LABELS[purpose]} episodes ({100 * count.rate:.3g}%)"
        for purpose, count in counts.items()
        if count.errors
    )


def get_error_rates(records: Sequence[StepMetrics], config: RunConfig) -> list[dict[Purpose, float]]:
    """Return, for each step and purpose, the weight that failed episodes would have had in a mean.

    Older records count only training errors. Their probe and held-out episodes are assumed to have failed at the
    run's highest training error rate, or entirely where the held-out score is null.
    """
    train_rates = [(record.get("errors") or 0) / (record.get("episodes") or 1) for record in records]
    highest_rate, rates = max(train_rates, default=0.0), []
    for record, train_rate in zip(records, train_rates, strict=True):
        step_rates: dict[Purpose, float] = {"train": train_rate, "probe": 0.0, "held_out": 0.0}
        if record.get("probe/episodes"):
            # Probe metrics are averaged by prompt, and an episode weighs most in a prompt that has the fewest.
            min_episodes = min(record["probe/episodes"], config.groups * max(config.probe.episodes, 1))
            step_rates["probe"] = min(1.0, record["probe/errors"] / min_episodes)
        elif "wage" in record:
            step_rates["probe"] = highest_rate
        if record.get("held_out/episodes"):
            step_rates["held_out"] = record["held_out/errors"] / record["held_out/episodes"]
        elif "held_out" in record:
            step_rates["held_out"] = 1.0 if record["held_out"] is None else highest_rate
        rates.append(step_rates)
    return rates


@dataclass(frozen=True)
class Imputation:
    """Which extreme the failed episodes take. Together, `IMPUTATIONS` bound every measure that is monotone."""

    scores_high: bool
    others_high: bool
    flip_first_step: bool
    """Step 0 takes the opposite extreme, which bounds measures of a change from step 0."""


IMPUTATIONS = [Imputation(*flags) for flags in itertools.product((False, True), repeat=3)]


def impute_records(
    records: Sequence[StepMetrics], config: RunConfig, ranges: MetricRanges, imputation: Imputation
) -> Iterable[StepMetrics]:
    """Yield `records` as they would be if every failed episode had been scored as `imputation` specifies."""
    for step, (record, rates) in enumerate(zip(records, get_error_rates(records, config), strict=True)):
        imputed = dict(record)
        for key in ranges.keys if any(rates.values()) else ():
            purpose, metric = get_episode_metric(key)
            is_high = imputation.scores_high if ranges.is_score(metric) else imputation.others_high
            is_high ^= imputation.flip_first_step and step == 0
            if (
                rates[purpose]
                and (value := _impute_value(record, key, rates[purpose], is_high, config, ranges)) is not None
            ):
                imputed[key] = value
        yield imputed


def _impute_value(
    record: StepMetrics, key: str, error_rate: float, is_high: bool, config: RunConfig, ranges: MetricRanges
) -> float | None:
    value, (purpose, metric) = record.get(key), get_episode_metric(key)
    if key == "dead_groups" and value is not None:
        # One more reward can make a dead group live, but never a live group dead.
        return value if is_high else max(0.0, value - record["errors"] / config.groups)
    if key.startswith("pressure/"):
        low, high = ranges.get_episode_range("reward")
        return (value or 0.0) + (1 if is_high else -1) * error_rate * max(high - low, 1.0)
    if not ranges.is_episode_mean(metric):
        return None
    low, high = ranges.get_episode_range(metric)
    extreme = high if is_high else low
    if value is None:
        return extreme if error_rate == 1 else None
    if purpose == "probe":
        # The prompts whose episodes failed may have any mean, so the shift is the whole range.
        return min(high, max(low, value + (1 if is_high else -1) * error_rate * (high - low)))
    return float(value + error_rate * (extreme - value))
