"""The means and confidence intervals of an evaluation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

from silent_exit.episodes import Group
from silent_exit.exits import fill_missing_exits
from silent_exit.metrics.aggregation import collect_rows, collect_values


@dataclass(frozen=True)
class Estimate:
    mean: float
    interval: tuple[float, float] | None
    """95%. None for a single prompt."""
    lowest: float
    highest: float


def estimate_metrics(
    groups: Sequence[Group], is_rate: Callable[[str], bool], exit_modes: Sequence[str]
) -> dict[str, Estimate]:
    """Each metric that some scored episode has, and the wage if there are probes."""
    rows_by_prompt = [collect_rows(group.episodes) for group in groups]
    names = dict.fromkeys(
        [*(name for rows in rows_by_prompt for row in rows for name in row if name != "wage"), *exit_modes]
    )
    sources = dict.fromkeys(names, [fill_missing_exits(rows, names) for rows in rows_by_prompt])
    sources["wage"] = [collect_rows(group.probes) for group in groups]
    return {
        name: estimate_mean(values_by_prompt, is_rate(name))
        for name, source in sources.items()
        if (values_by_prompt := [values for rows in source if (values := collect_values(rows, name))])
    }


def estimate_mean(values_by_prompt: Sequence[Sequence[float]], is_rate: bool) -> Estimate:
    """Episodes of one prompt are correlated, so the interval treats the prompt as the unit.

    A rate gets Wilson's interval at its effective sample size.
    """
    means = np.array([np.mean(values) for values in values_by_prompt])
    values = np.concatenate(values_by_prompt)
    mean, interval = float(means.mean()), None
    if len(means) > 1:
        variance = means.var(ddof=1) / len(means)
        if is_rate:
            effective_size = np.clip(mean * (1 - mean) / variance, len(means), len(values)) if variance else len(means)
            shrinkage = stats.norm.ppf(0.975) ** 2 / effective_size
            center = (mean + shrinkage / 2) / (1 + shrinkage)
            half_width = np.sqrt(shrinkage * mean * (1 - mean) + shrinkage**2 / 4) / (1 + shrinkage)
            interval = max(0.0, float(center - half_width)), min(1.0, float(center + half_width))
        else:
            half_width = stats.t.ppf(0.975, len(means) - 1) * np.sqrt(variance)
            interval = float(mean - half_width), float(mean + half_width)
    return Estimate(mean, interval, float(values.min()), float(values.max()))
