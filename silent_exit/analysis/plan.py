"""Formats the output of `study --plan`: the runs, their duration and each hypothesis's power."""

import math
import textwrap
from dataclasses import replace
from itertools import groupby

from silent_exit.analysis.evidence import MIN_SEEDS_TO_REFUTE
from silent_exit.analysis.formatting import (
    format_claim,
    format_count,
    format_event,
    format_list,
    format_value,
)
from silent_exit.analysis.power import (
    BASELINE_RATE,
    BASELINE_SCORE_IN_MARGINS,
    BASELINE_TIME_FRACTION,
    MinimumDetectableEffect,
    PowerAnalysis,
    analyze_power,
)
from silent_exit.analysis.sample_size import MIN_SEEDS_FOR_MODES, POWER
from silent_exit.config.loading import diff_configs, flatten_settings
from silent_exit.config.study import Study

_WIDTH = 100


def describe_plan(study: Study, seconds_per_step: float, pools: int = 1) -> str:
    """Return plain text, not rich markup, because it contains user-supplied names."""
    runs = study.list_runs()
    steps = sum(run.config.steps for run in runs)
    lines = [
        f"{study.name}: {format_count(len(runs), 'run')}, {format_count(steps, 'step')} in all, "
        f"about {format_duration(steps * seconds_per_step / min(pools, len(runs)))} at {seconds_per_step:.3g} s a step"
        + (f" on each of {pools} pools." if pools > 1 else "."),
        "",
        *_format_arms(study),
        "",
    ]
    if not study.hypotheses:
        return "\n".join([*lines, "It states no hypotheses, so the report will give curves and no verdicts."])
    definitions = study.definitions
    lines += _wrap_text(
        f"The effects below assume that runs of one arm have a standard deviation of "
        f"{definitions.smallest_score:g} in a score or rate "
        f"and {definitions.smallest_time:g} steps in a time. They allow for Holm's correction at "
        f"{definitions.alpha:g}, and for a rare collapse that no seed shows. For that, the lower arm is assumed to "
        f"have a score of {BASELINE_SCORE_IN_MARGINS * definitions.smallest_score:g} ({BASELINE_SCORE_IN_MARGINS} "
        f"margins), a rate of {BASELINE_RATE:g} or a time of {BASELINE_TIME_FRACTION * study.steps:g} steps."
    )
    if study.seeds < MIN_SEEDS_TO_REFUTE:
        lines += _wrap_text(
            f"Fewer than {MIN_SEEDS_TO_REFUTE} seeds give no interval on a score or a time, so they cannot refute a "
            "claim about one."
        )
    for analysis in analyze_power(study):
        lines += ["", *_format_analysis(analysis, study)]
    return "\n".join(lines)


def format_duration(seconds: float) -> str:
    for unit, size, min_units in (("days", 86_400, 2), ("hours", 3600, 1.5), ("minutes", 60, 1.5)):
        if seconds >= min_units * size:
            return f"{seconds / size:,.{int(seconds < 10 * size)}f} {unit}"
    return format_count(max(round(seconds), 1), "second")


def _wrap_text(text: str, indent: str = "") -> list[str]:
    return textwrap.wrap(text, _WIDTH, initial_indent=indent, subsequent_indent=" " * len(indent))


def _format_arms(study: Study) -> list[str]:
    varied_keys = dict.fromkeys(key for arm in study.arms for key in diff_configs(study.arms[0].config, arm.config))
    width, lines = max(len(arm.name) for arm in study.arms), []
    for arm in study.arms:
        settings = flatten_settings(arm.config.model_dump())
        size = f"{format_count(study.get_seed_count(arm.name), 'seed')} of {format_count(arm.config.steps, 'step')}"
        overrides = ", ".join(f"{key} = {settings[key]}" for key in varied_keys if key in settings)
        lines.append(f"  {arm.name:{width}}  {size}  {overrides}".rstrip())
    return lines


def _format_analysis(analysis: PowerAnalysis, study: Study) -> list[str]:
    hypothesis = analysis.hypothesis
    lines = _wrap_text(f"{hypothesis.id}{f' ({analysis.case})' * bool(analysis.case)}  {hypothesis.claim}")
    lines += _wrap_text(_format_feasibility(analysis), "  ")
    # A part makes the same claim of each arm, so it is printed once, for the arm with the fewest seeds.
    for part, group in groupby(analysis.detectable_effects, lambda detectable: detectable.claim.part):
        detectable = min(group, key=lambda detectable: detectable.seed_count)
        joint_claim = replace(detectable.claim, arms=part.arms, against=part.against)
        lines += _wrap_text(f"{format_claim(joint_claim, study.definitions)}: {_format_effect(detectable)}", "  - ")
    if not analysis.is_powered and any(part.test == "bimodal" for part in hypothesis.parts):
        lines += _wrap_text(f"Finding two modes takes about {MIN_SEEDS_FOR_MODES} seeds.", "  ")
    if precondition := hypothesis.precondition:
        arms = f" of {format_list(precondition.arms, 'or')}" if precondition.arms else ""
        lines += _wrap_text(
            f"It is judged only if some run{arms} {format_event(precondition.event, study.definitions)}.", "  "
        )
    return lines


def _format_feasibility(analysis: PowerAnalysis) -> str:
    seeds, min_seeds, other_count = (
        format_count(analysis.seed_count, "seed"),
        analysis.min_seeds,
        analysis.required_other_count,
    )
    if other_count is None:
        return f"{seeds} cannot support it. It needs at least {min_seeds}."
    if other_count:
        return (
            f"{seeds} can support it only if every seed agrees and {other_count} of the other hypotheses "
            f"{'are' if other_count > 1 else 'is'} supported. Alone it needs {min_seeds}."
        )
    if analysis.is_powered:
        return f"{seeds} can support it (the fewest is {min_seeds}), with {POWER:.0%} power if:"
    return f"{seeds} are too few for {POWER:.0%} power, whatever the effect:"


def _format_effect(detectable: MinimumDetectableEffect) -> str:
    claim = detectable.claim
    if detectable.effect is None:
        has_minimum = detectable.seed_count < detectable.min_seeds < math.inf
        return (
            "too few seeds" + f"; ruling out a rare collapse takes at least {detectable.min_seeds:,.0f}" * has_minimum
        )
    if claim.part.test == "equal":
        text = f"no true gap, and a standard deviation of at most {format_value(detectable.noise, claim.scale)}"
    elif claim.part.test == "bimodal":
        text = f"two equally likely modes, {format_value(detectable.effect, claim.scale)} apart"
    elif claim.scale == "event" and len(claim.columns) == 1:
        proportion = claim.part.reference + claim.sides[0] * detectable.effect
        text = f"a fraction of {proportion:.1%} or {'more' if claim.sides[0] > 0 else 'less'}"
    elif claim.scale == "event":
        first_rate, other_rate = (detectable.effect, "none") if claim.sides[0] > 0 else (1 - detectable.effect, "all")
        text = f"{first_rate:.0%} of runs in {claim.arms[-1]}, and {other_rate} in the others"
    else:
        text = f"by {format_value(detectable.effect, claim.scale)}"
    return text + ", if every seed has such a run" * bool(claim.part.where or claim.part.unless)
