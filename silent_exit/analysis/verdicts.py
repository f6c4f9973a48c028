"""Verdicts on hypotheses. Support and refutation are two families of tests, each under Holm's correction."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from silent_exit.analysis.claims import build_claim_data, expand_claims
from silent_exit.analysis.evidence import Estimate, Evidence, estimate_effect, evaluate_claim
from silent_exit.analysis.results import Verdict
from silent_exit.analysis.sample_size import estimate_seeds_needed
from silent_exit.analysis.study_measures import StudyMeasures
from silent_exit.config.hypotheses import Hypothesis

# A hypothesis takes the first of these that any of its cases has.
_BEST_FIRST: tuple[Verdict, ...] = ("supported", "inconclusive", "precondition not met", "refuted")


@dataclass(frozen=True)
class HypothesisEvidence:
    """A hypothesis with the evidence on each of its claims."""

    hypothesis: Hypothesis
    evidence: Sequence[Evidence]
    precondition_met: bool = True

    @property
    def cases(self) -> dict[str, list[Evidence]]:
        return {
            name: [evidence for evidence in self.evidence if evidence.claim.part.case in ("", name)]
            for name in self.hypothesis.cases
        }

    @property
    def claims_per_case(self) -> int:
        return max(map(len, self.cases.values()))

    def compute_support_pvalue(self, refutation_level: float) -> float:
        """Support needs every claim of any one case, so it is corrected for the number of cases."""
        cases = self.cases.values()
        best = min(max(1.0 if item.refutation_p <= refutation_level else item.p for item in case) for case in cases)
        return min(1.0, len(cases) * best) if self.precondition_met else 1.0

    def compute_refutation_pvalue(self) -> float:
        """Refutation needs any one claim of every case, so it is corrected for the number of claims."""
        worst = max(min(evidence.refutation_p for evidence in case) for case in self.cases.values())
        return min(1.0, self.claims_per_case * worst) if self.precondition_met else 1.0


@dataclass(frozen=True)
class Decision:
    hypothesis_evidence: HypothesisEvidence
    support_p: float
    refutation_p: float
    """Both p-values are corrected."""
    level: float
    """The p-value that each claim must reach to be supported."""
    refutation_level: float
    """The p-value that a claim must reach to be refuted."""

    @property
    def p(self) -> float:
        """The p-value of the verdict."""
        return self.refutation_p if self.verdict == "refuted" else self.support_p

    def get_claim_verdict(self, evidence: Evidence) -> Verdict:
        if not evidence.applies:
            return "precondition not met"
        if evidence.refutation_p <= self.refutation_level:
            return "refuted"
        return "supported" if evidence.p <= self.level else "inconclusive"

    def get_claim_pvalue(self, evidence: Evidence) -> float:
        """Return the uncorrected p-value of the claim's verdict."""
        return evidence.refutation_p if self.get_claim_verdict(evidence) == "refuted" else evidence.p

    def estimate_effect(self, evidence: Evidence) -> Estimate:
        return estimate_effect(evidence, self.get_claim_verdict(evidence), self.level, self.refutation_level)

    @property
    def cases(self) -> dict[str, Verdict]:
        if not self.hypothesis_evidence.precondition_met:
            return dict.fromkeys(self.hypothesis_evidence.cases, "precondition not met")
        return {
            name: max(map(self.get_claim_verdict, case), key=_BEST_FIRST.index)
            for name, case in self.hypothesis_evidence.cases.items()
        }

    @property
    def verdict(self) -> Verdict:
        return min(self.cases.values(), key=_BEST_FIRST.index)

    @property
    def deciding_evidence(self) -> Evidence:
        """The weakest claim of the best case. Among refuted claims, the weakest has the smallest p-value."""

        def get_weakness(evidence: Evidence) -> tuple[int, float]:
            verdict = self.get_claim_verdict(evidence)
            return _BEST_FIRST.index(verdict), -evidence.refutation_p if verdict == "refuted" else evidence.p

        return min((max(case, key=get_weakness) for case in self.hypothesis_evidence.cases.values()), key=get_weakness)

    @cached_property
    def seeds_needed(self) -> int | None:
        """None if the hypothesis is decided, or if no number of seeds would decide it at the observed effects."""
        if self.verdict != "inconclusive":
            return None
        open_cases = [
            self.hypothesis_evidence.cases[name] for name, verdict in self.cases.items() if verdict == "inconclusive"
        ]
        counts = [
            [estimate_seeds_needed(item, self.level, self.refutation_level) for item in case] for case in open_cases
        ]
        to_support = min(max(support for support, _ in case) for case in counts)
        to_refute = max(min(refute for _, refute in case) for case in counts)
        seed_count = min(to_support, to_refute)
        return math.ceil(seed_count) if math.isfinite(seed_count) else None


def apply_holm_correction(pvalues: Sequence[float], alpha: float) -> list[tuple[float, float]]:
    """Return the adjusted p-value and the level of each test, in the order of `pvalues`."""
    results: dict[int, tuple[float, float]] = {}
    adjusted, rejected_count = 0.0, 0
    for rank, (p, index) in enumerate(sorted((p, index) for index, p in enumerate(pvalues))):
        adjusted = min(1.0, max(adjusted, (len(pvalues) - rank) * p))
        results[index] = adjusted, alpha / (len(pvalues) - rejected_count)
        rejected_count += adjusted <= alpha
    return [results[index] for index in range(len(pvalues))]


def decide_verdicts(family: Sequence[HypothesisEvidence], alpha: float) -> list[Decision]:
    """Every hypothesis counts toward the correction, whether or not it could be tested."""
    refutations = apply_holm_correction([member.compute_refutation_pvalue() for member in family], alpha)
    refutation_levels = [level / member.claims_per_case for member, (_, level) in zip(family, refutations, strict=True)]
    support_ps = [member.compute_support_pvalue(level) for member, level in zip(family, refutation_levels, strict=True)]
    return [
        Decision(member, support_p, refutation_p, level / len(member.cases), refutation_level)
        for member, (support_p, level), (refutation_p, _), refutation_level in zip(
            family, apply_holm_correction(support_ps, alpha), refutations, refutation_levels, strict=True
        )
    ]


def evaluate_hypotheses(study_measures: StudyMeasures) -> list[Decision]:
    study, family = study_measures.study, []
    for hypothesis in study.hypotheses:
        evidence = [
            evaluate_claim(claim, build_claim_data(claim, study_measures))
            for claim in expand_claims(hypothesis, study.definitions)
        ]
        is_met = True
        if precondition := hypothesis.precondition:
            keys = [
                (arm, seed)
                for arm, seed in study_measures.finished
                if arm in precondition.arms or not precondition.arms
            ]
            outcomes = [study_measures.get_event_outcomes(arm, seed, precondition.event) for arm, seed in keys]
            is_met = not keys or any(True in possible for possible in outcomes)
            if keys and is_met and {True} not in outcomes:
                # Failed episodes leave it unknown whether the precondition holds.
                evidence = [replace(item, p=1.0, refutation_p=1.0, sample=None) for item in evidence]
        family.append(HypothesisEvidence(hypothesis, evidence, is_met))
    return decide_verdicts(family, study.definitions.alpha)
