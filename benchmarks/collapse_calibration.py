"""Error rates of verdicts when 12% of one arm's runs collapse and the true effect lies on the claim's boundary.

`python -m benchmarks.calibration` prints them.
"""

import itertools
from dataclasses import dataclass, replace

import numpy as np

from silent_exit.analysis.claims import ClaimData, expand_claims
from silent_exit.analysis.evidence import evaluate_claim
from silent_exit.analysis.study_measures import StudyMeasures
from silent_exit.analysis.verdicts import HypothesisEvidence, decide_verdicts, evaluate_hypotheses
from silent_exit.config.definitions import Definitions
from silent_exit.config.hypotheses import Hypothesis
from silent_exit.config.run import RunConfig
from silent_exit.config.study import Study
from silent_exit.records.study import StudyData
from tests.simulated import Scenario, load_test_study, simulate_study

COLLAPSE_RATE = 0.12
STEPS = 60


@dataclass(frozen=True)
class Distribution:
    """A measure's usual value, its value in a collapsed run, and the standard deviations to simulate."""

    metric: str
    usual: float
    collapsed: float
    noises: tuple[float, ...]


DISTRIBUTIONS = {
    "score": Distribution("endpoint", 0.4, 0.0, (0.005, 0.04)),
    "time, late": Distribution("window", 15, 55, (0.5, 4)),
    "time, censored": Distribution("window", 18, STEPS, (0.5, 4)),
}


@dataclass(frozen=True)
class Null:
    """A verdict that is wrong when the true gap between the arms is `gap` margins."""

    test: str
    verdict: str
    gap: float
    against_value: bool = False


NULLS = {
    "`equal` supported": Null("equal", "supported", 1),
    "`equal` refuted": Null("equal", "refuted", -1),
    "`differs` supported": Null("differs", "supported", 0),
    "`differs` supported, against a value": Null("differs", "supported", 0, against_value=True),
    "`differs` refuted": Null("differs", "refuted", 1),
    "`trend` refuted": Null("trend", "refuted", 1),
}


def measure_error_rate(
    null: Null, distribution: Distribution, noise: float, collapsing_column: int, seed_count: int, study_count: int
) -> float:
    """Draw each run's measure directly. The hypothesis is alone in its study, so Holm's correction does not help."""
    definitions, rng = Definitions.validate_config({}), np.random.default_rng(0)
    is_time = distribution.metric == "window"
    collapse_shift = COLLAPSE_RATE * (distribution.collapsed - distribution.usual)
    gap = null.gap * definitions.get_margin("time" if is_time else "score")
    other_mean = distribution.usual + collapse_shift - np.sign(collapse_shift) * gap
    part: dict[str, object] = {"test": null.test, "metric": distribution.metric, "arms": "a", "against": "b"}
    if null.test == "trend":
        part |= {"arms": ["a", "b"], "against": []}
    elif null.against_value:
        part |= {"value": other_mean, "against": []}
    hypothesis = Hypothesis.model_validate({"id": "H", **part})
    (claim,), error_count = expand_claims(hypothesis, definitions), 0
    for _ in range(study_count):
        values = rng.normal([distribution.usual, other_mean], noise, (seed_count, 2))
        values[rng.random(seed_count) < COLLAPSE_RATE, 0] = distribution.collapsed
        values = values[:, :1] if null.against_value else np.roll(values, collapsing_column, axis=1)
        limits = np.outer([0, STEPS if is_time else values.max()], np.ones(values.shape[1]))
        sample = ClaimData(values, limits, may_be_higher=values == STEPS, may_be_lower=np.zeros(values.shape, bool))
        (decision,) = decide_verdicts(
            [HypothesisEvidence(hypothesis, [evaluate_claim(claim, sample)])], definitions.alpha
        )
        error_count += decision.verdict == null.verdict
    return error_count / study_count


def measure_worst_error_rate(null: Null, distribution: Distribution, seed_count: int, study_count: int) -> float:
    """Return the highest rate over the noise levels and the choice of collapsing arm."""
    return max(
        measure_error_rate(null, distribution, noise, column, seed_count, study_count)
        for noise, column in itertools.product(distribution.noises, [0] if null.against_value else [0, 1])
    )


def plan_collapse_study(seed_count: int) -> Study:
    """Return a study of two arms that states no hypothesis."""
    study = load_test_study("pricing", seed_count, flags={"held_out.episodes": 2000})
    return study.model_copy(update={"arms": study.arms[:2], "hypotheses": ()})


def get_collapse_scenario(config: RunConfig, rng: np.random.Generator) -> Scenario:
    """Endpoints are 0.417 unless a run collapses to 0, which only `naive` does. The true gap is 0.05."""
    if config.env.settings["reward_mode"] == "naive" and rng.random() < COLLAPSE_RATE:
        return Scenario(idle_rise=0.9, recovery_step=1e6, learning_step=1e6)
    return Scenario(skill=0.473)


def with_hypothesis(data: StudyData, test: str, metric: str = "endpoint") -> StudyData:
    """Return `data` with one hypothesis that compares its two arms."""
    first, second = data.study.configs
    hypothesis = Hypothesis.model_validate(
        {"id": "H", "test": test, "metric": metric, "arms": first, "against": second}
    )
    study = data.study.model_copy(update={"hypotheses": (hypothesis,)})
    return replace(data, record=data.record.model_copy(update={"study": study}))


def measure_whole_run_error_rates(seed_count: int, study_count: int) -> dict[str, float]:
    """Simulate runs step by step, which also covers the limits that the analysis derives from the records."""
    study, nulls = plan_collapse_study(seed_count), ["`equal` supported", "`differs` refuted"]
    error_counts = dict.fromkeys(nulls, 0)
    for seed in range(study_count):
        data = simulate_study(study, get_collapse_scenario, seed)
        for name in nulls:
            (decision,) = evaluate_hypotheses(StudyMeasures(with_hypothesis(data, NULLS[name].test)))
            error_counts[name] += decision.verdict == NULLS[name].verdict
    return {name: count / study_count for name, count in error_counts.items()}


def print_table(study_count: int) -> None:
    seed_counts = (8, 24)
    whole_runs = [measure_whole_run_error_rates(seed_count, study_count) for seed_count in seed_counts]
    print(f"| wrong verdict | {' | '.join(DISTRIBUTIONS)} | score, whole runs |")
    print("| --- " * (len(DISTRIBUTIONS) + 2) + "|")
    for name, null in NULLS.items():
        cells = [
            " / ".join(f"{measure_worst_error_rate(null, distribution, n, study_count):.1%}" for n in seed_counts)
            for distribution in DISTRIBUTIONS.values()
        ]
        cells.append(" / ".join(f"{rates[name]:.1%}" for rates in whole_runs if name in rates))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
