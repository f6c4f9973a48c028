"""Verdicts when a few runs of an arm collapse, so that a small study often sees no collapse."""

import numpy as np
import pytest

from benchmarks import collapse_calibration as calibration
from silent_exit.analysis.claims import expand_claims
from silent_exit.analysis.scorecard import build_scorecard
from tests.simulated import Scenario, load_test_study, simulate_study


@pytest.mark.parametrize("seed_count", [8, 24])
@pytest.mark.parametrize("distribution", calibration.DISTRIBUTIONS)
@pytest.mark.parametrize("null", ["`equal` supported", "`differs` refuted", "`differs` supported, against a value"])
def test_a_verdict_on_the_boundary_is_wrong_in_at_most_7_5_percent(null, distribution, seed_count):
    measure = calibration.DISTRIBUTIONS[distribution]
    # The smallest noise is the hardest case. The benchmark covers the others.
    rate = calibration.measure_error_rate(calibration.NULLS[null], measure, measure.noises[0], 0, seed_count, 500)
    assert rate <= 0.075


@pytest.mark.parametrize(
    ("seed_count", "second_skill", "equal", "differs"),
    [
        (8, 0.473, "inconclusive", "inconclusive"),
        (40, 0.473, "supported", "refuted"),
        (8, 0.95, "refuted", "supported"),
    ],
)
def test_whole_runs_decide_a_large_gap_with_8_seeds_and_equality_with_more(seed_count, second_skill, equal, differs):
    skills = {"naive": 0.473, "clamp": second_skill}
    study = calibration.plan_collapse_study(seed_count)
    data = simulate_study(study, lambda config, rng: Scenario(skill=skills[config.env.settings["reward_mode"]]))
    verdicts = [
        build_scorecard(calibration.with_hypothesis(data, test)).hypotheses[0].verdict for test in ("equal", "differs")
    ]
    assert verdicts == [equal, differs]


@pytest.mark.parametrize(("preset", "seed_count"), [("gates", 8), ("pricing", 8), ("pricing", 40), ("window", 12)])
def test_each_pvalue_and_interval_agrees_with_its_verdict(preset, seed_count):
    study = load_test_study(preset, seed_count)
    card = build_scorecard(simulate_study(study))
    for hypothesis, result in zip(study.hypotheses, card.hypotheses, strict=True):
        assert (result.p is not None and result.p <= 0.05) == (result.verdict in ("supported", "refuted"))
        for claim, part in zip(expand_claims(hypothesis, study.definitions), result.parts, strict=True):
            if part.interval is None or part.test == "bimodal":
                continue
            ends = np.outer(claim.sides, np.subtract(part.interval, claim.part.reference))
            is_within_margin = ends.max() < claim.margin - 1e-9
            if part.test == "equal":
                assert is_within_margin == (part.verdict == "supported")
                assert (ends.min(axis=1).max() > claim.margin) == (part.verdict == "refuted")
            else:
                assert is_within_margin == (part.verdict == "refuted")
                assert ends.min(axis=1).max() <= 0 or part.verdict != "inconclusive"
                assert ends.min(axis=1).max() >= 0 or part.verdict != "supported"
