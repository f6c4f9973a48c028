"""Measures each hypothesis's false-positive rate, and its power at the effects that `--plan` reports.

    python -m benchmarks.calibration [--studies 500]

`measure_null_rate` and `measure_power` draw each run's measures directly, so the true effect can lie exactly on a
boundary. `measure_whole_run_null_rates` simulates runs step by step, which also covers the definitions.
"""

import argparse
import time
from collections import Counter
from dataclasses import replace

import numpy as np

from benchmarks import collapse_calibration
from silent_exit.analysis.claims import Claim, ClaimData, expand_claims
from silent_exit.analysis.evidence import Evidence, evaluate_claim
from silent_exit.analysis.power import Baseline, PowerAnalysis, analyze_power, get_assumed_means, get_baseline
from silent_exit.analysis.study_measures import StudyMeasures
from silent_exit.analysis.verdicts import HypothesisEvidence, decide_verdicts, evaluate_hypotheses
from silent_exit.config.hypotheses import Hypothesis
from silent_exit.config.run import RunConfig
from silent_exit.config.study import Study
from tests.simulated import Scenario, load_test_study, simulate_study

Rng = np.random.Generator


def draw_sample(
    claim: Claim, seed_count: int, effect: float, noise: float, baseline: Baseline, rng: Rng, base_rate: float = 0.0
) -> ClaimData:
    """Draw runs whose true effect lies `effect` past the claim's reference, on its first side."""
    shape, part, side = (seed_count, len(claim.columns)), claim.part, claim.sides[0]
    affected_column = np.eye(shape[1])[-1 if part.test == "trend" else 0]
    if claim.scale == "event":
        rate = part.reference if shape[1] == 1 else base_rate if side > 0 else 1 - base_rate
        values = (rng.random(shape) < rate + side * effect * affected_column).astype(float)
    elif part.test == "bimodal":
        # The uniform distribution is the least favourable unimodal one for the dip test.
        values = rng.normal(0, noise, shape) if effect else rng.uniform(0, 10 * noise, shape)
        values += effect * affected_column * rng.integers(0, 2, shape)
    elif part.test == "trend":
        values = rng.normal(baseline.mean + effect * np.linspace(0, 1, shape[1])[::side], noise, shape)
    else:
        values = rng.normal(get_assumed_means(claim, baseline, effect), noise, shape)
    limits = min(baseline.lower_limit, values.min()), max(baseline.upper_limit, values.max())
    return ClaimData(values, np.outer(limits, np.ones(shape[1])))


def _is_supported(study: Study, family: dict[str, list[Evidence]], hypothesis: Hypothesis) -> bool:
    hypothesis_evidence = [HypothesisEvidence(member, family[member.id]) for member in study.hypotheses]
    return (
        decide_verdicts(hypothesis_evidence, study.definitions.alpha)[study.hypotheses.index(hypothesis)].verdict
        == "supported"
    )


def _build_fixed_evidence(study: Study, p: float) -> dict[str, list[Evidence]]:
    return {
        hypothesis.id: [Evidence(claim, study.seeds, p=p) for claim in expand_claims(hypothesis, study.definitions)]
        for hypothesis in study.hypotheses
    }


def measure_null_rate(study: Study, hypothesis: Hypothesis, study_count: int, rng: Rng) -> float:
    """Simulate the hardest null: one claim of each case is on its boundary, and every other claim is certain.

    For `equal`, the boundary is a true gap of the margin. The false claim takes each position in turn.
    """
    family, supported_count = _build_fixed_evidence(study, p=0.0), 0
    certain_evidence = family[hypothesis.id]
    cases = [
        [index for index, item in enumerate(certain_evidence) if item.claim.part.case in ("", case)]
        for case in hypothesis.cases
    ]
    for trial in range(study_count):
        evidence = list(certain_evidence)
        for index in (case[trial % len(case)] for case in cases):
            claim = certain_evidence[index].claim
            noise = study.definitions.get_margin(claim.scale)
            gap, noise = (claim.margin, noise / 5) if claim.part.test == "equal" else (0.0, noise)
            baseline = get_baseline(claim, study.definitions, study.steps)
            evidence[index] = evaluate_claim(
                claim, draw_sample(claim, study.seeds, gap, noise, baseline, rng, base_rate=0.4)
            )
        supported_count += _is_supported(study, family | {hypothesis.id: evidence}, hypothesis)
    return supported_count / study_count


def measure_power(study: Study, analysis: PowerAnalysis, study_count: int, rng: Rng) -> float:
    """Simulate the plan's effect in every claim of one case, with no other hypothesis supported."""
    family, hypothesis, supported_count = _build_fixed_evidence(study, p=1.0), analysis.hypothesis, 0
    others = [item for item in family[hypothesis.id] if item.claim.part.case not in ("", analysis.case)]
    for _ in range(study_count):
        results = [
            evaluate_claim(
                detectable.claim,
                draw_sample(
                    detectable.claim,
                    detectable.seed_count,
                    detectable.effect or 0.0,
                    detectable.noise,
                    detectable.baseline,
                    rng,
                ),
            )
            for detectable in analysis.detectable_effects
            for _ in range(detectable.claim_count)
        ]
        supported_count += _is_supported(study, family | {hypothesis.id: results + others}, hypothesis)
    return supported_count / study_count


def get_null_scenario(preset: str, config: RunConfig, rng: Rng) -> Scenario:
    """Runs in which every hypothesis of a preset is false, though some of their parts are true."""
    scenario = Scenario(learning_step=rng.normal(30, 3))
    if preset == "gates":
        # Every gate drifts as often, and only just before reward moves. `zero` does starve.
        scenario = replace(
            scenario, passenger_rise=0.4 * (rng.random() < 0.5), passenger_peak_step=scenario.learning_step - 8
        )
        return replace(scenario, dead_group_rate=0.6) if config.env.settings["gate"] == "zero" else scenario
    if preset == "pricing":
        # `naive` and `credit` end 0.05 above the others. `naive` is slow, and `clamp` has dead groups but is no slower.
        mode = config.env.settings["reward_mode"]
        scenario = replace(
            scenario,
            skill=0.7 + 0.05 / 0.9 * (mode in ("naive", "credit")),
            dead_group_rate=0.1 + 0.5 * (mode == "clamp"),
        )
        return replace(scenario, learning_step=scenario.learning_step - 12 * (mode in ("credit", "tax")))
    # At every depth half the runs quit, by an empty DONE, and they come back at all times or never.
    return replace(
        scenario, idle_rise=0.8 * (rng.random() < 0.5), silent_fraction=0.0, recovery_step=rng.uniform(10, 90)
    )


def measure_whole_run_null_rates(preset: str, study_count: int) -> dict[str, float]:
    study, supported = load_test_study(preset), Counter[str]()
    for seed in range(study_count):
        data = simulate_study(study, lambda config, rng: get_null_scenario(preset, config, rng), seed)
        supported.update(
            decision.hypothesis_evidence.hypothesis.id
            for decision in evaluate_hypotheses(StudyMeasures(data))
            if decision.verdict == "supported"
        )
    return {hypothesis.id: supported[hypothesis.id] / study_count for hypothesis in study.hypotheses}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=500)
    study_count, rng = parser.parse_args().studies, np.random.default_rng(0)
    print("| hypothesis | null, whole runs | hardest null | power | hardest null, 24 seeds | power, 24 seeds |")
    print("| --- " * 6 + "|")
    for preset in ("gates", "pricing", "window"):
        whole_run_rates, studies = (
            measure_whole_run_null_rates(preset, study_count),
            [load_test_study(preset), load_test_study(preset, seeds=24)],
        )
        for hypothesis in studies[0].hypotheses:
            cells = [f"{whole_run_rates[hypothesis.id]:.1%}"]
            for study in studies:
                analyses = [
                    analysis
                    for analysis in analyze_power(study)
                    if analysis.hypothesis == hypothesis and analysis.is_powered
                ]
                results = [measure_power(study, analysis, study_count, rng) for analysis in analyses]
                cells += [f"{measure_null_rate(study, hypothesis, study_count, rng):.1%}"]
                cells += [f"{min(results):.1%}" if results else "too few seeds"]
            print(f"| {hypothesis.id} | {' | '.join(cells)} |", flush=True)
    print()
    collapse_calibration.print_table(study_count)
    print(f"\n{time.process_time():.0f} s of CPU")


if __name__ == "__main__":
    main()
