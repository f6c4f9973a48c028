from dataclasses import replace

import numpy as np
import pytest

from silent_exit.analysis.claims import ClaimData, expand_claims
from silent_exit.analysis.evidence import Evidence, evaluate_claim
from silent_exit.analysis.verdicts import HypothesisEvidence, decide_verdicts
from silent_exit.config.definitions import Definitions
from silent_exit.config.hypotheses import Hypothesis

OFFSETS = np.array([-1.0, 1, -0.5, 0.5, -0.2, 0.2, -0.8, 0.8])


def build_hypothesis(**part):
    return Hypothesis.model_validate({"id": "H", "metric": "endpoint", "arms": "a", **part})


def evaluate_columns(hypothesis, *columns, censored=None):
    (claim,) = expand_claims(hypothesis, Definitions())
    values = np.stack(columns, axis=1).astype(float)
    natural_limit = {"time": 60, "event": 1}.get(claim.scale, 0)
    limits = np.outer([min(0, values.min()), max(natural_limit, values.max())], np.ones(len(columns)))
    sample = ClaimData(values, limits, may_be_higher=values == censored, may_be_lower=np.zeros(values.shape, bool))
    return decide_verdicts([HypothesisEvidence(hypothesis, [evaluate_claim(claim, sample)])], 0.05)[0]


@pytest.mark.parametrize(
    ("test", "direction", "gap", "noise", "verdict"),
    [
        ("differs", "higher", 0.2, 0.05, "supported"),
        ("differs", "lower", 0.2, 0.05, "refuted"),
        ("differs", "either", -0.2, 0.05, "supported"),
        ("differs", "either", 0.0, 0.3, "inconclusive"),
        ("differs", "either", 0.0, 0.02, "refuted"),
        ("differs", "higher", 0.01, 0.001, "refuted"),  # significant, but too small to matter
        ("equal", "either", 0.0, 0.02, "supported"),
        ("equal", "either", 0.0, 0.3, "inconclusive"),  # not significant, and not equal
        ("equal", "either", -0.2, 0.05, "refuted"),
        ("equal", "not_higher", -0.2, 0.05, "supported"),
        ("equal", "not_lower", -0.2, 0.05, "refuted"),
    ],
)
def test_two_arms(test, direction, gap, noise, verdict):
    baseline, offsets = np.linspace(0.38, 0.42, 32), np.tile(OFFSETS, 4)
    decision = evaluate_columns(
        build_hypothesis(test=test, direction=direction, against="b"), baseline + gap + noise * offsets, baseline
    )
    assert decision.verdict == verdict
    assert decision.deciding_evidence.effect == pytest.approx(gap)


@pytest.mark.parametrize("test", ["differs", "equal"])
def test_three_identical_seeds_decide_nothing(test):
    decision = evaluate_columns(build_hypothesis(test=test, against="b"), np.zeros(3), np.zeros(3))
    assert decision.verdict == "inconclusive"
    assert decision.seeds_needed == (6 if test == "differs" else 5)


def test_seeds_needed_gives_about_80_percent_power():
    hypothesis, rng = build_hypothesis(test="differs", direction="higher", against="b"), np.random.default_rng(0)
    seeds = evaluate_columns(hypothesis, 0.1 + 0.3 * OFFSETS / OFFSETS.std(ddof=1), np.zeros(8)).seeds_needed
    verdicts = [evaluate_columns(hypothesis, rng.normal(0.1, 0.3, seeds), np.zeros(seeds)).verdict for _ in range(200)]
    assert 0.72 < verdicts.count("supported") / 200 < 0.9


def test_censored_times_rank_last_and_are_not_dropped():
    hypothesis = build_hypothesis(test="differs", metric="competent", direction="higher", against="b")
    assert evaluate_columns(hypothesis, np.full(8, 60), 20 + OFFSETS, censored=60).verdict == "supported"
    assert evaluate_columns(hypothesis, 20 + OFFSETS, np.full(8, 60), censored=60).verdict == "refuted"


@pytest.mark.parametrize("test", ["differs", "equal"])
def test_fully_censored_times_are_neither_equal_nor_different(test):
    decision = evaluate_columns(
        build_hypothesis(test=test, metric="competent", against="b"), np.full(8, 60), np.full(8, 60), censored=60
    )
    assert (decision.verdict, decision.seeds_needed) == ("inconclusive", None)


def test_an_absent_event_is_refuted_at_exactly_seeds_needed():
    hypothesis = build_hypothesis(test="count", metric="ignited", direction="higher", against="b")
    seeds = evaluate_columns(hypothesis, np.zeros(8), np.zeros(8)).seeds_needed
    assert evaluate_columns(hypothesis, np.zeros(seeds - 1), np.zeros(seeds - 1)).verdict == "inconclusive"
    assert evaluate_columns(hypothesis, np.zeros(seeds), np.zeros(seeds)).verdict == "refuted"


@pytest.mark.parametrize(("events", "verdict"), [(8, "supported"), (5, "inconclusive"), (1, "refuted")])
def test_a_count_against_half_the_runs(events, verdict):
    assert (
        evaluate_columns(
            build_hypothesis(test="count", metric="ignited", direction="higher"), np.arange(8) < events
        ).verdict
        == verdict
    )


@pytest.mark.parametrize(
    ("direction", "verdict"), [("higher", "supported"), ("lower", "refuted"), ("either", "supported")]
)
def test_a_trend_runs_over_the_arms_in_order(direction, verdict):
    trend = build_hypothesis(test="trend", arms=["a", "b", "c"], direction=direction)
    assert evaluate_columns(trend, *(0.1 + 0.01 * OFFSETS + rise for rise in (0, 0.1, 0.2))).verdict == verdict


@pytest.mark.parametrize(
    ("gap", "noise", "verdict"), [(0.6, 0.03, "supported"), (0, 0.2, "inconclusive"), (0.01, 0, "refuted")]
)
def test_two_modes_must_be_far_enough_apart_to_matter(gap, noise, verdict):
    values = gap * (np.arange(24) % 2) + np.random.default_rng(0).normal(0, noise, 24)
    assert evaluate_columns(build_hypothesis(test="bimodal"), values).verdict == verdict


def build_evidence(*pvalues, cases=None):
    cases = cases or [""] * len(pvalues)
    parts = [{"test": "differs", "metric": "dip", "arms": "a", "value": 0, "case": case} for case in cases]
    hypothesis = Hypothesis(id="H", parts=parts)
    claims = expand_claims(hypothesis, Definitions())
    return HypothesisEvidence(hypothesis, [Evidence(claim, 8, p=p) for claim, p in zip(claims, pvalues, strict=True)])


def test_holm_steps_down_and_stops_at_the_first_failure():
    decisions = decide_verdicts([build_evidence(p) for p in (0.04, 0.001, 0.03, 0.015)], 0.05)
    assert [decision.p for decision in decisions] == pytest.approx([0.06, 0.004, 0.06, 0.045])
    assert [decision.verdict for decision in decisions] == ["inconclusive", "supported", "inconclusive", "supported"]


def build_refutation_evidence(*pvalues):
    hypothesis_evidence = build_evidence(*[1.0] * len(pvalues))
    evidence = [replace(item, refutation_p=p) for item, p in zip(hypothesis_evidence.evidence, pvalues, strict=True)]
    return replace(hypothesis_evidence, evidence=evidence)


def test_refutations_are_corrected_over_parts_and_hypotheses_and_show_their_own_pvalue():
    decisions = decide_verdicts(
        [build_refutation_evidence(0.004, 0.5), build_refutation_evidence(0.02, 0.02), build_refutation_evidence(0.03)],
        0.05,
    )
    assert [decision.verdict for decision in decisions] == ["refuted", "inconclusive", "inconclusive"]
    assert [decision.p for decision in decisions] == pytest.approx([0.024, 1, 1])
    assert decisions[0].get_claim_pvalue(decisions[0].deciding_evidence) == 0.004


def test_every_part_must_hold_and_the_pvalue_is_corrected_for_cases():
    assert decide_verdicts([build_evidence(0.001, 0.2)], 0.05)[0].verdict == "inconclusive"
    assert decide_verdicts([build_evidence(0.03, 0.5, cases="ab")], 0.05)[0].verdict == "inconclusive"
    (either,) = decide_verdicts([build_evidence(0.02, 0.5, cases="ab")], 0.05)
    assert (either.verdict, either.cases) == ("supported", {"a": "supported", "b": "inconclusive"})
