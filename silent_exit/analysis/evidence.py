"""The tests of one claim on one sample: a p-value for support, a p-value for refutation, and the matching interval."""

from dataclasses import dataclass, replace

import numpy as np

from silent_exit.analysis import permutation_tests
from silent_exit.analysis.claims import Claim, ClaimData
from silent_exit.analysis.curves import FloatArray
from silent_exit.analysis.mean_tests import MeanTest
from silent_exit.analysis.ranges import Range
from silent_exit.analysis.results import Verdict

# With fewer seeds, all can fall on one side of the mean by chance more than 2.5% of the time.
MIN_SEEDS_TO_REFUTE = 6
# Refuting `bimodal` rules out a second mode that holds at least this fraction of runs.
MIN_MODE_FRACTION = 0.125
_BOOTSTRAP_RESAMPLES = 400


@dataclass(frozen=True)
class Evidence:
    claim: Claim
    seed_count: int
    excluded_count: int = 0
    effect: float | None = None
    p: float = 1.0
    """The uncorrected p-value for supporting the claim."""
    refutation_p: float = 1.0
    """The uncorrected p-value for refuting it."""
    sample: ClaimData | None = None
    censored: bool = False
    """Censored times could hide an effect, so none can be ruled out."""
    arm: str | None = None
    """For `bimodal`, the arm with the strongest evidence."""

    @property
    def applies(self) -> bool:
        return bool(self.seed_count or not self.excluded_count)


@dataclass(frozen=True)
class Estimate:
    """The effect and interval that are shown with a verdict."""

    effect: float | None
    interval: Range | None = None
    confidence: float | None = None
    is_median: bool = False


def evaluate_claim(claim: Claim, sample: ClaimData) -> Evidence:
    seed_count = len(sample.values)
    if not seed_count:
        return Evidence(claim, 0, sample.excluded_count)
    if claim.part.test == "bimodal":
        return _evaluate_bimodal(claim, sample)

    def compute_margin_pvalue(side: int, direction: int) -> float:
        """Test that the effect is beyond (direction=1) or within (direction=-1) the margin on `side`."""
        tested_side = side * direction
        if _censoring_hides(claim, sample, -tested_side):
            return 1.0
        boundary = claim.part.reference + side * claim.margin
        return build_mean_test(claim, sample, tested_side).compute_pvalue(tested_side * boundary)

    within_margin_p = max(compute_margin_pvalue(side, -1) for side in claim.sides)
    if claim.part.test == "equal":
        p = within_margin_p
        refutation_p = len(claim.sides) * min(compute_margin_pvalue(side, 1) for side in claim.sides)
    else:
        p = len(claim.sides) * min(_compute_support_pvalue(claim, sample, side) for side in claim.sides)
        refutation_p = within_margin_p
    if claim.scale != "event":
        p = max(p, claim.get_min_pvalue(seed_count))
        refutation_p = refutation_p if seed_count >= MIN_SEEDS_TO_REFUTE else 1.0
    effect = float((sample.values @ claim.weights).mean())
    censored = any(_censoring_hides(claim, sample, side) for side in claim.sides)
    return Evidence(
        claim, seed_count, sample.excluded_count, effect, min(p, 1.0), min(refutation_p, 1.0), sample, censored
    )


def build_mean_test(claim: Claim, sample: ClaimData, side: int) -> MeanTest:
    """Build the test that `side` * effect is high, with failed episodes at their least favourable values.

    The unseen seed is one in which a single column is at its limit and the others are at their means.
    """
    weights = side * claim.weights
    values = sample.get_worst_case(weights)
    effects, shifts = values @ weights, (sample.limits - values.mean(axis=0)) * weights
    if claim.scale == "event":
        return MeanTest(effects, float(weights.clip(max=0).sum()), is_event=True)
    return MeanTest(effects, float(effects.mean() + shifts.min()))


def _censoring_hides(claim: Claim, sample: ClaimData, side: int) -> bool:
    """Return whether censoring could make the true effect extend further on `side`."""
    if sample.may_be_higher is None or sample.may_be_lower is None:
        return False
    weights = side * claim.weights
    return bool(sample.may_be_higher[:, weights > 0].any() or sample.may_be_lower[:, weights < 0].any())


def _compute_support_pvalue(claim: Claim, sample: ClaimData, side: int) -> float:
    if claim.part.test == "trend":
        return permutation_tests.trend_pvalue_greater(*sample.get_signed_bounds(side))
    if claim.part.test == "count" and claim.against:
        events = sample.get_worst_case(side * claim.weights)
        return permutation_tests.count_pvalue_greater(events if side > 0 else 1 - events)
    return build_mean_test(claim, sample, side).compute_pvalue(side * claim.part.reference)


def _evaluate_bimodal(claim: Claim, sample: ClaimData) -> Evidence:
    """The claim is that some arm has two modes, so the smallest p-value is multiplied by the number of arms."""
    candidates, refutation_ps = [], []
    for index, arm in enumerate(claim.arms):
        is_measured = ~np.isnan(sample.values[:, index])
        values, low, high = (array[is_measured, index] for array in (sample.values, *sample.get_signed_bounds(1)))
        if len(values) < 2:
            refutation_ps.append(1.0)
            continue
        # Failed episodes are imputed toward the centre to test for two modes, and away from it to rule them out.
        centre = (values.min() + values.max()) / 2
        contracted, expanded = np.clip(centre, low, high), np.where(values < centre, low, high)
        # Tied values look like modes to the dip test, however close together they are.
        is_separated = permutation_tests.compute_cluster_gap(contracted) >= claim.margin
        p = len(claim.arms) * max(map(permutation_tests.dip_test_pvalue, (values, contracted))) if is_separated else 1.0
        candidates.append((min(p, 1.0), -float(permutation_tests.compute_cluster_gap(values)), arm, len(values)))
        missed_mode_p = (1 - MIN_MODE_FRACTION) ** len(values)
        refutation_ps.append(max(missed_mode_p, float(np.mean(_bootstrap_gaps(expanded) >= claim.margin))))
    if not candidates:
        return Evidence(claim, len(sample.values), sample.excluded_count)
    p, negated_gap, arm, run_count = min(candidates)
    return Evidence(claim, run_count, sample.excluded_count, -negated_gap, p, max(refutation_ps), sample, arm=arm)


def _bootstrap_gaps(values: FloatArray) -> FloatArray:
    return permutation_tests.compute_cluster_gap(
        np.random.default_rng(0).choice(values, (_BOOTSTRAP_RESAMPLES, len(values)))
    )


def estimate_effect(evidence: Evidence, verdict: Verdict, level: float, refutation_level: float) -> Estimate:
    """Invert the test behind `verdict` at its corrected level, so that the interval agrees with the verdict.

    An inconclusive claim gets the wider of its two tests' intervals.
    """
    claim, sample, part = evidence.claim, evidence.sample, evidence.claim.part
    is_decided = verdict in ("supported", "refuted")
    if sample is None or evidence.effect is None or not (is_decided or _has_open_interval(evidence, level)):
        return Estimate(evidence.effect)
    support_tail, refutation_tail = claim.get_tails(level, refutation_level)
    tails = {"supported": support_tail, "refuted": refutation_tail}
    tail = min(tails.get(verdict, min(tails.values())), 0.25)
    estimate = Estimate(evidence.effect, confidence=1 - 2 * tail)
    if part.test == "bimodal":
        values = sample.values[:, claim.arms.index(evidence.arm)]
        low, high = np.quantile(_bootstrap_gaps(values[~np.isnan(values)]), [tail, 1 - tail])
        return replace(estimate, interval=(float(low), float(high)))
    if part.test == "trend" and claim.scale != "event" and verdict == "supported":
        median, low, high = permutation_tests.estimate_trend(sample.values, tail)
        estimate = replace(estimate, effect=median, is_median=True)
    else:
        low, high = (side * build_mean_test(claim, sample, side).compute_lower_bound(tail) for side in (1, -1))
    if verdict == "supported" and part.test in ("trend", "count"):
        # These tests are exact at the reference, where they can be sharper than the interval.
        side = min(claim.sides, key=lambda side: _compute_support_pvalue(claim, sample, side))
        low, high = (side * max(side * end, side * part.reference) for end in (low, high))
    elif not is_decided:
        not_rejected = [part.reference] * (part.test != "equal")
        hidden_sides = [side for side in (1, -1) if _censoring_hides(claim, sample, side)]
        not_rejected += [part.reference + side * claim.margin for side in hidden_sides]
        low, high = min([low, *not_rejected]), max([high, *not_rejected])
    # Student's and Sen's bounds can exceed any effect that the measure allows.
    extremes = np.sort(sample.limits * claim.weights, axis=0).sum(axis=1)
    possible = [*extremes, *(part.reference + side * claim.margin for side in claim.sides)]
    low, high = max(low, min(possible)), min(high, max(possible))
    return replace(estimate, interval=(float(low), float(high)))


def _has_open_interval(evidence: Evidence, level: float) -> bool:
    """Return whether an inconclusive claim has enough seeds for an interval that describes what is undecided."""
    claim = evidence.claim
    if claim.part.test == "bimodal" or (
        claim.part.test == "equal" and claim.get_min_pvalue(evidence.seed_count) > level
    ):
        return False
    return claim.scale == "event" or evidence.seed_count >= MIN_SEEDS_TO_REFUTE
