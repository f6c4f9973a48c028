"""Power analysis: the smallest effects that the study's tests detect, assuming normal noise."""

import itertools
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, reduce
from statistics import fmean

import numpy as np
from scipy import special

from silent_exit.analysis import permutation_tests
from silent_exit.analysis.claims import Claim, split_arms
from silent_exit.analysis.curves import FloatArray
from silent_exit.analysis.mean_tests import has_power
from silent_exit.analysis.ranges import get_episode_metric, is_known_rate
from silent_exit.analysis.sample_size import POWER, find_min_seeds
from silent_exit.config.definitions import Definitions
from silent_exit.config.hypotheses import Hypothesis, Part
from silent_exit.config.study import MAX_SEEDS, Study

_SIMULATION_COUNT = 2000
_DIP_SIMULATION_COUNT = 300
# Above this seed count, the detectable effect is extrapolated as 1 / sqrt(seed_count).
_MAX_SIMULATED_SEEDS = 64
_MAX_SIMULATED_CELLS = 20_000_000
_EFFECT_SIZES = np.geomspace(0.05, 40, 200)
# Power depends on how far a run could collapse, so a plan must assume where the lower arm lies.
BASELINE_SCORE_IN_MARGINS = 8
BASELINE_RATE = 0.1
BASELINE_TIME_FRACTION = 0.25


@dataclass(frozen=True)
class Baseline:
    """The assumed mean of the lower arm, or the claim's `value`, and the natural limits of the measure."""

    mean: float
    lower_limit: float = 0.0
    upper_limit: float = 0.0
    is_bounded: bool = False
    """If False, the limits extend to whatever the runs show."""


@dataclass(frozen=True)
class MinimumDetectableEffect:
    """The effect at which one claim is supported with the power that its hypothesis requires of it."""

    claim: Claim
    seed_count: int
    effect: float | None
    """Relative to the claim's reference, and 0 for `equal`. None if no effect is detectable."""
    noise: float
    """The assumed standard deviation of runs or, for `equal`, the largest that gives the required power."""
    baseline: Baseline
    min_seeds: float = math.inf
    """For `equal`, the seeds that rule out a rare collapse even if runs do not vary at all."""
    claim_count: int = 1
    """How many claims of the same part and seed count `claim` represents."""


@dataclass(frozen=True)
class PowerAnalysis:
    """The power analysis of one case of a hypothesis."""

    hypothesis: Hypothesis
    case: str
    seed_count: int
    min_seeds: int
    """With fewer seeds, the case can be supported only if other hypotheses are."""
    required_other_count: int | None
    """How many other hypotheses must be supported for Holm's level to be attainable. None if it never is."""
    detectable_effects: list[MinimumDetectableEffect]

    @property
    def is_powered(self) -> bool:
        return self.required_other_count == 0 and all(entry.effect is not None for entry in self.detectable_effects)


def analyze_power(study: Study) -> list[PowerAnalysis]:
    analyses, hypothesis_count, definitions = [], len(study.hypotheses), study.definitions
    seed_counts, steps = {arm.name: study.get_seed_count(arm.name) for arm in study.arms}, study.steps
    for hypothesis in study.hypotheses:
        levels = [
            definitions.alpha / (hypothesis_count - other_count) / len(hypothesis.cases)
            for other_count in range(hypothesis_count)
        ]
        for case in hypothesis.cases:
            parts = [part for part in hypothesis.parts if part.case in ("", case)]
            groups = [group for part in parts for group in _group_claims(part, definitions, seed_counts)]
            min_pvalue = max(claim.get_min_pvalue(seed_count) for claim, seed_count, _ in groups)
            other_count = next((index for index, level in enumerate(levels) if min_pvalue <= level), None)
            # By the union bound, the claims' type II error rates may sum to 1 - POWER.
            power = 1 - (1 - POWER) / sum(claim_count for *_, claim_count in groups)
            detectable_effects = [
                replace(
                    _find_detectable_effect(claim, seed_count, levels[0], power, definitions, steps),
                    claim_count=claim_count,
                )
                for claim, seed_count, claim_count in groups
                if other_count == 0
            ]
            min_seeds = max(claim.get_min_seeds(levels[0]) for claim, *_ in groups)
            analyses.append(
                PowerAnalysis(
                    hypothesis,
                    case,
                    min(seed_count for _, seed_count, _ in groups),
                    min_seeds,
                    other_count,
                    detectable_effects,
                )
            )
    return analyses


def _group_claims(part: Part, definitions: Definitions, seed_counts: dict[str, int]) -> list[tuple[Claim, int, int]]:
    """Return an example claim, the seed count and the number of claims, for each seed count among a part's claims.

    Claims of one part that have the same seed count have the same power, and a part can have 10,000 claims.
    """
    examples: dict[int, Claim] = {}
    claim_counts = Counter[int]()
    own_groups, other_groups = (
        [(arms, min((seed_counts[arm] for arm in (*arms, part.control) if arm), default=MAX_SEEDS)) for arms in groups]
        for groups in split_arms(part)
    )
    for (arms, own_count), (against, other_count) in itertools.product(own_groups, other_groups):
        seed_count = min(own_count, other_count)
        claim_counts[seed_count] += 1
        if seed_count not in examples:
            examples[seed_count] = Claim(part, arms, against, part.get_scale(definitions), part.get_margin(definitions))
    return [(claim, seed_count, claim_counts[seed_count]) for seed_count, claim in examples.items()]


def get_baseline(claim: Claim, definitions: Definitions, steps: int) -> Baseline:
    part = claim.part
    name = part.metric.partition("/")[0] if part.is_measure(definitions) else ""
    if claim.scale == "time":
        baseline = Baseline(BASELINE_TIME_FRACTION * steps, -steps * name.endswith("_lead"), steps, True)
    elif name in ("dip", "climb") or is_known_rate(get_episode_metric(part.metric)[1], definitions):
        baseline = Baseline(BASELINE_RATE, 0.0, 1.0, True)
    else:
        baseline = Baseline(BASELINE_SCORE_IN_MARGINS * (claim.margin or definitions.smallest_score))
    return baseline if part.value is None else replace(baseline, mean=part.value)


def get_assumed_means(claim: Claim, baseline: Baseline, effect: float) -> FloatArray:
    """Return the mean of each column of a `differs` or `equal` claim with `effect` on its first side."""
    side = claim.sides[0]
    if not claim.against:
        return np.array([baseline.mean + side * effect])
    return baseline.mean + effect * np.array([side > 0, side < 0])


def get_unseen_distance(claim: Claim, baseline: Baseline, effect: float, noise: float, side: int) -> float:
    """Return how far one run at a limit of the measure would lower `side` * effect."""
    means = get_assumed_means(claim, baseline, effect)
    limits = [baseline.lower_limit, baseline.upper_limit]
    if not baseline.is_bounded:
        limits += [means.min() - 2 * noise, means.max() + 2 * noise]
    return float(-((np.array(limits)[:, None] - means) * side * claim.weights).min())


def _find_detectable_effect(
    claim: Claim, seed_count: int, level: float, power: float, definitions: Definitions, steps: int
) -> MinimumDetectableEffect:
    part, column_count = claim.part, len(claim.columns)
    noise, baseline = definitions.get_margin(claim.scale), get_baseline(claim, definitions, steps)
    tail = level / len(claim.sides)
    if part.test == "equal":
        max_noise = _find_max_noise(claim, baseline, seed_count, level, power)
        unseen_distance = max(get_unseen_distance(claim, baseline, 0.0, 0.0, -side) for side in claim.sides)
        min_seeds = find_min_seeds(claim.margin, 0.0, unseen_distance, level)
        return MinimumDetectableEffect(
            claim, seed_count, None if max_noise is None else 0.0, max_noise or 0.0, baseline, min_seeds
        )
    if claim.scale == "event":
        size = _find_min_proportion(claim, seed_count, tail, power)
    elif part.test == "differs":
        size = _find_min_difference(claim, baseline, seed_count, noise, tail, power)
    else:
        size = (
            _find_min_rise(seed_count, column_count, tail, power)
            if part.test == "trend"
            else _find_min_mode_gap(seed_count, level / column_count, power)
        )
        size = size and size * noise
    # An effect below the margin is refuted even if it is significant.
    return MinimumDetectableEffect(claim, seed_count, size and max(size, claim.margin), noise, baseline)


def _find_min_difference(
    claim: Claim, baseline: Baseline, seed_count: int, noise: float, tail: float, power: float
) -> float | None:
    unit, effect_noise = max(noise, claim.margin), noise * math.sqrt(len(claim.columns))

    def is_detectable(size: float) -> bool:
        unseen_distance = get_unseen_distance(claim, baseline, size * unit, noise, claim.sides[0])
        return has_power(seed_count, size * unit, effect_noise, unseen_distance, tail, power)

    if (size := _find_min_size(is_detectable)) is None:
        return None
    means = get_assumed_means(claim, baseline, size * unit)
    is_possible = not baseline.is_bounded or baseline.lower_limit <= means.min() <= means.max() <= baseline.upper_limit
    return size * unit if is_possible else None


def _find_max_noise(claim: Claim, baseline: Baseline, seed_count: int, tail: float, power: float) -> float | None:
    """Return the largest standard deviation of runs at which two arms with the same mean are found equal."""
    sides = claim.sides
    distances = [get_unseen_distance(claim, baseline, 0.0, 0.0, -side) for side in sides]
    # Failure is equally likely on both sides only if a run can move equally far on both.
    side_power = 1 - (1 - power) / (2 if len(sides) == 2 and min(distances) > max(distances) / 2 else 1)

    def is_detectable(precision: float) -> bool:
        noise = claim.margin / precision
        unseen_distance = max(get_unseen_distance(claim, baseline, 0.0, noise, -side) for side in sides)
        return has_power(
            seed_count, claim.margin, noise * math.sqrt(len(claim.columns)), unseen_distance, tail, side_power
        )

    precision = _find_min_size(is_detectable)
    return precision and claim.margin / precision


def _sample_noise(*shape: int) -> FloatArray:
    return np.random.default_rng(0).standard_normal(shape)


def _find_min_proportion(claim: Claim, seed_count: int, tail: float, power: float) -> float | None:
    """Assume that the event never occurs in the comparison arms or, for a trend, in any arm but the last."""
    is_one_sample = len(claim.columns) == 1
    probability = claim.part.reference if claim.sides[0] > 0 else 1 - claim.part.reference
    event_counts = np.arange(1, seed_count + 1)
    p = (
        special.bdtrc(event_counts - 1, seed_count, probability)
        if is_one_sample
        else (1 / len(claim.columns)) ** event_counts
    )
    if not (significant_counts := event_counts[p <= tail]).size:
        return None
    return (
        float(special.betaincinv(significant_counts[0], seed_count - significant_counts[0] + 1, power))
        - probability * is_one_sample
    )


def _find_min_size(is_detectable: Callable[[float], bool]) -> float | None:
    low, high = -1, len(_EFFECT_SIZES) - 1
    if not is_detectable(_EFFECT_SIZES[high]):
        return None
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if is_detectable(_EFFECT_SIZES[middle]) else (middle, high)
    return float(_EFFECT_SIZES[high])


@cache
def _find_min_rise(seed_count: int, arm_count: int, tail: float, power: float) -> float | None:
    """Return the smallest detectable linear rise from the first arm to the last, in standard deviations."""
    simulated_seed_count = min(seed_count, _MAX_SIMULATED_SEEDS)
    probabilities = reduce(
        np.convolve, [permutation_tests.get_inversion_distribution((1,) * arm_count)] * simulated_seed_count
    )
    max_inversions = int(np.searchsorted(np.cumsum(probabilities), tail, "right")) - 1
    if max_inversions < 0:
        return None
    noise = _sample_noise(
        max(50, min(_SIMULATION_COUNT, _MAX_SIMULATED_CELLS // (simulated_seed_count * arm_count**2))),
        simulated_seed_count,
        arm_count,
    )
    earlier, later = np.triu_indices(arm_count, 1)
    # A pair of arms stops falling at one size of the rise, so each draw has one size at which it becomes significant.
    crossings = ((noise[..., earlier] - noise[..., later]) * ((arm_count - 1) / (later - earlier))).reshape(
        len(noise), -1
    )
    thresholds = np.partition(crossings, -max_inversions - 1)[:, -max_inversions - 1]
    size = _find_min_size(lambda size: bool(np.mean(thresholds < size) >= power))
    return size and size * math.sqrt(simulated_seed_count / seed_count)


@cache
def _find_min_mode_gap(seed_count: int, tail: float, power: float) -> float | None:
    """Return the smallest detectable distance between two equally likely modes, in standard deviations."""
    noise = _sample_noise(_DIP_SIMULATION_COUNT, seed_count)
    is_upper_mode = np.random.default_rng(1).integers(0, 2, noise.shape)
    return _find_min_size(
        lambda size: (
            fmean(permutation_tests.dip_test_pvalue(row) <= tail for row in noise + size * is_upper_mode) >= power
        )
    )
