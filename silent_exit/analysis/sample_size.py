"""How many seeds would decide an inconclusive claim if its effect and noise are as observed."""

import bisect
import math

import numpy as np

from silent_exit.analysis.curves import TOLERANCE
from silent_exit.analysis.evidence import MIN_SEEDS_TO_REFUTE, Evidence, build_mean_test
from silent_exit.analysis.mean_tests import has_power

POWER = 0.8
# The dip test rarely detects two modes in fewer runs.
MIN_SEEDS_FOR_MODES = 24
_MAX_SEEDS = 2**20


def find_min_seeds(distance: float, noise: float, unseen_distance: float, tail: float, power: float = POWER) -> float:
    """Return the smallest seed count for which `has_power` holds, or infinity."""
    seed_count = bisect.bisect_left(
        range(_MAX_SEEDS), True, key=lambda count: has_power(count, distance, noise, unseen_distance, tail, power)
    )
    return seed_count if seed_count < _MAX_SEEDS else math.inf


def estimate_seeds_needed(evidence: Evidence, level: float, refutation_level: float) -> tuple[float, float]:
    """Return the approximate seed counts that would support the claim and that would refute it."""
    claim, sample, part = evidence.claim, evidence.sample, evidence.claim.part
    is_supported = evidence.p <= level
    if part.test == "bimodal":
        return (0 if is_supported else max(MIN_SEEDS_FOR_MODES, 2 * evidence.seed_count)), math.inf
    if sample is None:
        return claim.get_min_seeds(level), math.inf

    def count_seeds(side: int, null_mean: float, tail: float, allow_unseen: bool = True) -> float:
        """Count the seeds that show `side` * effect to exceed `side` * `null_mean`."""
        test = build_mean_test(claim, sample, side)
        mean = float(test.values.mean())
        if len(test.values) > 1:
            noise = float(test.values.std(ddof=1))
        else:
            noise = 0.5 if test.is_event else math.sqrt(2) * claim.margin
        if not allow_unseen and test.is_event:
            # One more seed of each outcome: a few runs that all agree do not show that every run would.
            noise = float(np.std([*test.values, 0, 1]))
        distance, unseen_distance = mean - side * null_mean, (mean - test.unseen) * allow_unseen
        if noise <= TOLERANCE < distance < unseen_distance:
            return math.ceil(math.log(tail) / math.log1p(-distance / unseen_distance))
        return find_min_seeds(distance, noise, unseen_distance, tail)

    support_tail, refutation_tail = claim.get_tails(level, refutation_level)
    boundaries = {side: part.reference + side * claim.margin for side in claim.sides}
    within_tail = support_tail if part.test == "equal" else refutation_tail
    # Censored times can show that an effect exists, but never that it is small.
    within = math.inf if evidence.censored else max(count_seeds(-s, end, within_tail) for s, end in boundaries.items())
    if part.test == "equal":
        support, refute = within, min(count_seeds(side, end, refutation_tail) for side, end in boundaries.items())
    else:
        uses_ranks = part.test == "trend" or len(claim.against) > 1
        support = min(count_seeds(side, part.reference, support_tail, not uses_ranks) for side in claim.sides)
        refute = within
    seeds_per_usable_seed = 1 + evidence.excluded_count / evidence.seed_count
    support = max(support, claim.get_min_seeds(level), evidence.seed_count + 1) * seeds_per_usable_seed
    refute = max(refute, MIN_SEEDS_TO_REFUTE, evidence.seed_count + 1) * seeds_per_usable_seed
    return (0 if is_supported else support), refute
