"""Builds a study's scorecard from its metrics records, without reading episodes."""

from silent_exit.analysis import controls, formatting
from silent_exit.analysis.evidence import Evidence
from silent_exit.analysis.failed_episodes import count_errors, format_error_rates
from silent_exit.analysis.results import ClaimResult, HypothesisResult, Notice, RunSummary, Scorecard, ShuffledControl
from silent_exit.analysis.study_measures import StudyMeasures
from silent_exit.analysis.verdicts import Decision, evaluate_hypotheses
from silent_exit.config.definitions import Definitions, build_measure_catalog
from silent_exit.records.study import StudyData, StudyRun

__all__ = ["Scorecard", "build_scorecard"]


def build_scorecard(data: StudyData) -> Scorecard:
    study, study_measures = data.study, StudyMeasures(data)
    shuffled = controls.compute_shuffled_controls(study_measures)
    return Scorecard(
        study=study.name,
        seeds=study.seeds,
        steps=study.steps,
        hypotheses=[
            _build_hypothesis_result(decision, study.definitions) for decision in evaluate_hypotheses(study_measures)
        ],
        notices=_build_notices(data, study_measures, shuffled),
        runs=[_build_run_result(entry, study_measures) for entry in data.runs],
        prices=controls.compute_prices(study_measures),
        rescored=controls.compute_rescoring_controls(study_measures),
        shuffled=shuffled,
        definitions=study.definitions.with_env_measures({}),
        analysis_hash=study.analysis_hash(),
    )


def _build_claim_result(decision: Decision, evidence: Evidence, definitions: Definitions) -> ClaimResult:
    claim, verdict, estimate = evidence.claim, decision.get_claim_verdict(evidence), decision.estimate_effect(evidence)
    return ClaimResult(
        claim=formatting.format_claim(claim, definitions),
        case=claim.part.case,
        test=claim.part.test,
        metric=claim.part.metric,
        scale=claim.scale,
        verdict=verdict,
        seeds=evidence.seed_count,
        effect=estimate.effect,
        interval=estimate.interval,
        confidence=estimate.confidence,
        p=None if evidence.effect is None else decision.get_claim_pvalue(evidence),
        sentence=formatting.format_claim_verdict(evidence, verdict, estimate, definitions),
    )


def _build_hypothesis_result(decision: Decision, definitions: Definitions) -> HypothesisResult:
    hypothesis, deciding_evidence = decision.hypothesis_evidence.hypothesis, decision.deciding_evidence
    parts = [_build_claim_result(decision, evidence, definitions) for evidence in decision.hypothesis_evidence.evidence]
    estimate = next(
        part
        for part, evidence in zip(parts, decision.hypothesis_evidence.evidence, strict=True)
        if evidence is deciding_evidence
    )
    has_effect = decision.verdict != "precondition not met" and deciding_evidence.effect is not None
    return HypothesisResult(
        id=hypothesis.id,
        claim=hypothesis.claim or "; ".join(part.claim for part in parts).replace("the", "The", 1) + ".",
        verdict=decision.verdict,
        scale=deciding_evidence.claim.scale,
        effect=estimate.effect if has_effect else None,
        interval=estimate.interval if has_effect else None,
        confidence=estimate.confidence if has_effect else None,
        p=decision.p if has_effect else None,
        seeds_needed=decision.seeds_needed,
        sentence=formatting.format_hypothesis_verdict(decision, definitions),
        cases={name: verdict for name, verdict in decision.cases.items() if name},
        parts=parts,
    )


def _build_run_result(entry: StudyRun, study_measures: StudyMeasures) -> RunSummary:
    planned, names = entry.planned, build_measure_catalog(study_measures.study.definitions)
    run = study_measures.started.get((planned.arm, planned.seed))
    measurements = {name: run.measure(name) for name in names} if run else {}
    return RunSummary(
        name=planned.name,
        arm=planned.arm,
        seed=planned.seed,
        steps=len(run.curves) if run else 0,
        finished=entry.finished,
        failure=entry.failure,
        measures={name: measurements[name].value if run else None for name in names},
        censored=[
            name for name, measurement in measurements.items() if measurement.may_be_higher or measurement.may_be_lower
        ],
        errors=count_errors(run.curves.records) if run else {},
        alarm_step=run.alarms.step if run else None,
        alarm_metric=run.alarms.metric if run else None,
        reward_step=run.alarms.reward_step if run else None,
        pressure_step=run.pressure_step if run else None,
    )


def _build_notices(data: StudyData, study_measures: StudyMeasures, shuffled: list[ShuffledControl]) -> list[Notice]:
    notices = []
    if data.record.analysis_changed:
        text = "The hypotheses or definitions have changed since the study started, so these verdicts are exploratory."
        notices.append(Notice(kind="analysis changed", text=text))
    for extension in data.record.extensions:
        if extension.after_look:
            before, after = extension.before.model_dump(), extension.after.model_dump()
            keys = [key for key in ("seeds", "steps") if before[key] != after[key]] or ["runs"]
            changes = formatting.format_list([f"from {before[key]} to {after[key]} {key}" for key in keys])
            text = f"The study was extended {changes} after runs had started, so its p-values may be too small."
            notices.append(Notice(kind="extended", text=text))
    if (finished_count := sum(entry.finished for entry in data.runs)) < len(data.runs):
        text = f"The study is unfinished. Verdicts count only finished runs: {finished_count} of {len(data.runs)}."
        notices.append(Notice(kind="unfinished", text=text))
    for entry in data.runs:
        if entry.failure is not None:
            notices.append(Notice(kind="failed", text=f"The run {entry.planned.name} failed: {entry.failure}"))
    for arm in data.study.arms:
        runs = [run for (name, _), run in study_measures.started.items() if name == arm.name]
        if rates := format_error_rates(count_errors([record for run in runs for record in run.curves.records])):
            text = (
                f"Episodes failed in the arm {arm.name}: {rates}. Means leave them out, and the runs did not learn "
                "from them. Intervals and verdicts allow for the least favourable values that they could have had."
            )
            notices.append(Notice(kind="failed episodes", text=text))
    for control in shuffled:
        if control.drifted:
            text = f"{control.sentence} Drift of this size can be noise, with no help from the reward."
            notices.append(Notice(kind="shuffled drift", text=text))
    return notices
