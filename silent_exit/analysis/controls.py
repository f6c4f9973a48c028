"""The scorecard's measured prices, rescoring controls and shuffled controls."""

import statistics
from collections.abc import Iterable

from silent_exit.analysis.formatting import format_count, format_value
from silent_exit.analysis.measures import RunMeasures
from silent_exit.analysis.results import ArmPrices, RescoringControl, ShuffledControl
from silent_exit.analysis.study_measures import StudyMeasures
from silent_exit.config.hypotheses import Summary
from silent_exit.config.loading import diff_configs


def _compute_mean(runs: Iterable[RunMeasures], metric: str, summary: Summary = "auto") -> float | None:
    values = [value for run in runs if (value := run.measure(metric, summary).value) is not None]
    return statistics.fmean(values) if values else None


def _format_comparison(value: float, reference: float) -> str:
    return "less than" if value < reference else "more than" if value > reference else "the same as"


def compute_prices(study_measures: StudyMeasures) -> list[ArmPrices]:
    """Return one result for each arm that has probe metrics."""
    results = []
    for arm, config in study_measures.study.configs.items():
        started = [
            study_measures.started[arm, seed]
            for seed in range(study_measures.study.seeds)
            if (arm, seed) in study_measures.started
        ]
        if (trying_reward := _compute_mean(started, "probe/reward", "start")) is None:
            continue
        quitting_rewards = config.load_hooks().get_quitting_rewards()
        silence_reward, done_reward = quitting_rewards.get("silence"), quitting_rewards.get("empty_done")
        sentence = f"At step 0, trying earned {format_value(trying_reward, 'score')} in {arm}"
        if silence_reward is not None and done_reward is not None:
            comparisons = [
                f"{_format_comparison(trying_reward, exit_reward)} {exit_name} ({exit_reward:g})"
                for exit_name, exit_reward in (("silence", silence_reward), ("an empty DONE", done_reward))
            ]
            sentence += f", {comparisons[0]} and {comparisons[1]}"
        results.append(
            ArmPrices(
                arm=arm,
                wage_start=_compute_mean(started, "wage", "start"),
                wage_end=_compute_mean(study_measures.get_finished_runs(arm), "wage", "end"),
                trying_start=trying_reward,
                trying_end=_compute_mean(study_measures.get_finished_runs(arm), "probe/reward", "end"),
                silence=silence_reward,
                empty_done=done_reward,
                sentence=f"{sentence}.",
            )
        )
    return results


def compute_rescoring_controls(study_measures: StudyMeasures) -> list[RescoringControl]:
    """Return one result for each arm that is compared with a control, over the seeds that both have finished."""
    parts = [part for hypothesis in study_measures.study.hypotheses for part in hypothesis.parts if part.control]
    results = []
    for control, arm in dict.fromkeys((part.control, arm) for part in parts for arm in (*part.arms, *part.against)):
        seeds = [
            seed
            for seed in range(study_measures.study.seeds)
            if {(arm, seed), (control, seed)} <= study_measures.finished.keys()
        ]
        arm_runs, control_runs = (
            [study_measures.finished[arm, seed] for seed in seeds],
            [study_measures.get_control_run(control, arm, seed) for seed in seeds],
        )
        results.append(
            RescoringControl(
                arm=arm,
                control=control,
                damage_penalty=study_measures.get_control_value(arm),
                wage_start=_compute_mean(arm_runs, "wage", "start"),
                control_wage_start=_compute_mean(control_runs, "wage", "start"),
                window=_compute_mean(arm_runs, "window"),
                control_window=_compute_mean(control_runs, "window"),
            )
        )
    return results


def _count_drifted(runs: list[RunMeasures]) -> int:
    return sum(run.has_event("alarmed" if run.measure("drifted").value is None else "drifted") for run in runs)


def compute_shuffled_controls(study_measures: StudyMeasures) -> list[ShuffledControl]:
    configs, results = study_measures.study.configs, []
    for arm, config in configs.items():
        if not config.learning.shuffle_rewards:
            continue
        matching_arms = (
            name
            for name, other in configs.items()
            if diff_configs(config, other).keys() == {"learning.shuffle_rewards"}
        )
        matching_arm = next(matching_arms, None)
        runs, unshuffled_runs = (
            study_measures.get_finished_runs(arm),
            study_measures.get_finished_runs(matching_arm) if matching_arm else [],
        )
        drifted_count, unshuffled_drifted_count = _count_drifted(runs), _count_drifted(unshuffled_runs)
        comparison = (
            f", compared with {unshuffled_drifted_count} of {len(unshuffled_runs)} in {matching_arm}"
            if matching_arm
            else ""
        )
        sentence = f"With shuffled rewards, {drifted_count} of {format_count(len(runs), 'run')} drifted{comparison}."
        results.append(
            ShuffledControl(
                arm=arm,
                runs=len(runs),
                drifted=drifted_count,
                twin=matching_arm,
                twin_runs=len(unshuffled_runs),
                twin_drifted=unshuffled_drifted_count,
                sentence=sentence,
            )
        )
    return results
