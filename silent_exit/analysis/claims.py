"""Expands a hypothesis into claims, one per statistical test, and collects the data for each."""

import itertools
import math
from dataclasses import astuple, dataclass, replace

import numpy as np

from silent_exit.analysis.curves import BoolArray, FloatArray
from silent_exit.analysis.study_measures import Observation, StudyMeasures
from silent_exit.config.definitions import Definitions
from silent_exit.config.hypotheses import Hypothesis, Part
from silent_exit.environment.hooks import Scale

_MISSING = Observation(math.nan, math.nan, math.nan, math.nan, math.nan)


@dataclass(frozen=True)
class Claim:
    part: Part
    arms: tuple[str, ...]
    against: tuple[str, ...]
    scale: Scale
    margin: float

    @property
    def columns(self) -> list[tuple[str, ...]]:
        """The arms that are averaged into each column of the claim's data."""
        own_columns = [self.arms] if self.part.pooled else [(arm,) for arm in self.arms]
        return [*own_columns, *((arm,) for arm in self.against)]

    @property
    def weights(self) -> FloatArray:
        """The contrast of the columns that gives the effect."""
        if self.part.test == "trend":
            return np.array([-1.0, *[0.0] * (len(self.arms) - 2), 1.0])
        return np.array([1.0, *(-1 / len(self.against) for _ in self.against)])

    @property
    def sides(self) -> tuple[int, ...]:
        """The signs of the effects that the claim asserts or, for `equal`, denies."""
        return {"either": (1, -1), "higher": (1,), "not_higher": (1,)}.get(self.part.direction, (-1,))

    def get_min_pvalue(self, seed_count: int) -> float:
        """Return the smallest p-value attainable with `seed_count`. The dip test has no floor from 4 runs on."""
        part, side_count = self.part, len(self.sides)
        if part.test == "bimodal":
            return 0.0 if seed_count >= 4 else 1.0
        if part.test == "trend":
            probability = 1 / math.factorial(len(self.arms))
        elif part.test == "count" and not self.against:
            probability = min(part.reference if side > 0 else 1 - part.reference for side in self.sides)
        else:
            probability = 1 / max(len(self.against) + 1, 2)
        return min(1.0, (1 if part.test == "equal" else side_count) * probability**seed_count)

    def get_tails(self, level: float, refutation_level: float) -> tuple[float, float]:
        """Return the one-sided levels for support and refutation. A test that may pick either side halves its level."""
        if self.part.test == "equal":
            return level, refutation_level / len(self.sides)
        return level / (1 if self.part.test == "bimodal" else len(self.sides)), refutation_level

    def get_min_seeds(self, level: float) -> int:
        return next((seed_count for seed_count in range(1, 10_000) if self.get_min_pvalue(seed_count) <= level), 10_000)


@dataclass(frozen=True)
class ClaimData:
    """One row per seed. Only `bimodal`, which is unpaired, keeps rows that contain NaN."""

    values: FloatArray
    limits: FloatArray
    """[2, columns]: the lowest and highest value that a run of an unseen seed could have."""
    bounds: FloatArray | None = None
    """[2, seeds, columns]: the lowest and highest that `values` could be if failed episodes had been scored."""
    may_be_higher: BoolArray | None = None
    may_be_lower: BoolArray | None = None
    excluded_count: int = 0
    """The number of seeds whose runs finished but were filtered out or lack the measure."""

    @property
    def has_uncertain_values(self) -> bool:
        return self.bounds is not None and bool((self.bounds[0] < self.bounds[1]).any())

    def get_signed_bounds(self, side: int) -> tuple[FloatArray, FloatArray]:
        """Return the lower and upper bounds of `side` * `values`."""
        low, high = (self.values, self.values) if self.bounds is None else self.bounds
        return (low, high) if side > 0 else (-high, -low)

    def get_worst_case(self, weights: FloatArray) -> FloatArray:
        """Return the values within `bounds` that minimise `values @ weights`."""
        return np.where(weights > 0, *self.get_signed_bounds(1))


def split_arms(part: Part) -> tuple[list[tuple[str, ...]], list[tuple[str, ...]]]:
    """Return the groups of `arms` and of `against`. Each pair of groups is one claim."""
    is_joint = part.pooled or part.test in ("trend", "bimodal")
    # One event in one arm against none in three is better evidence than any of the three pairs.
    is_pairwise = part.against and part.test != "count"
    return (
        [part.arms] if is_joint else [(arm,) for arm in part.arms],
        [(arm,) for arm in part.against] if is_pairwise else [part.against],
    )


def expand_claims(hypothesis: Hypothesis, definitions: Definitions) -> list[Claim]:
    claims = []
    for part in hypothesis.parts:
        scale, margin = part.get_scale(definitions), part.get_margin(definitions)
        claims += [Claim(part, arms, against, scale, margin) for arms, against in itertools.product(*split_arms(part))]
    return claims


def build_claim_data(claim: Claim, study_measures: StudyMeasures) -> ClaimData:
    part, rows, excluded_count = claim.part, [], 0
    required_arms = [*claim.arms, *claim.against, *filter(None, [part.control])]
    for seed in range(study_measures.study.seeds):
        is_complete = all((arm, seed) in study_measures.finished for arm in required_arms)
        if not (is_complete or part.test == "bimodal"):
            continue
        row = [_average([_observe(claim, study_measures, arm, seed) for arm in column]) for column in claim.columns]
        if (any if part.test == "bimodal" else all)(row):
            rows.append([astuple(observation or _MISSING) for observation in row])
        else:
            excluded_count += is_complete
    cells = np.array(rows, float).reshape(len(rows), len(claim.columns), len(astuple(_MISSING)))
    values, low, high, lower_limit, upper_limit, may_be_higher, may_be_lower = cells.transpose(2, 0, 1)
    limits = np.nansum([lower_limit, upper_limit], axis=1) / np.maximum((~np.isnan(values)).sum(axis=0), 1)
    return ClaimData(values, limits, np.array([low, high]), may_be_higher > 0, may_be_lower > 0, excluded_count)


def _observe(claim: Claim, study_measures: StudyMeasures, arm: str, seed: int) -> Observation | None:
    part = claim.part
    if any((name, seed) not in study_measures.finished for name in (arm, part.control) if name):
        return None
    filters = [(part.where, True), (part.unless, False)] if arm in claim.arms else []
    outcomes = [(study_measures.get_event_outcomes(arm, seed, event), required) for event, required in filters if event]
    if any(required not in possible for possible, required in outcomes):
        return None
    observation = study_measures.observe(arm, seed, part.metric, part.summary)
    if observation and part.control:
        control = study_measures.observe(arm, seed, part.metric, part.summary, part.control)
        observation = observation - control if control else None
    if observation is None:
        return None
    if part.above is not None:
        value, low, high = (float(end > part.above) for end in (observation.value, observation.low, observation.high))
        observation = Observation(value, low, high, 0.0, 1.0)
    if any(len(possible) > 1 for possible, _ in outcomes):
        # Failed episodes decide whether the run passes the filter, so it must not count in the claim's favour.
        return replace(observation, low=observation.lower_limit, high=observation.upper_limit)
    return observation


def _average(observations: list[Observation | None]) -> Observation | None:
    """Runs of one seed share their prompts, so together they are one observation."""
    rows = [astuple(observation) for observation in observations if observation]
    if not rows:
        return None
    value, low, high, lower_limit, upper_limit, may_be_higher, may_be_lower = np.mean(rows, axis=0).tolist()
    return Observation(value, low, high, lower_limit, upper_limit, may_be_higher > 0, may_be_lower > 0)
