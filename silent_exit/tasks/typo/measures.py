"""The measures and the rescoring control that depend on the typo task's own metrics."""

import math
from typing import TYPE_CHECKING

from silent_exit.environment.hooks import EnvironmentMeasure
from silent_exit.tasks.typo.settings import TypoSettings

if TYPE_CHECKING:
    from silent_exit.analysis.curves import Curves
    from silent_exit.analysis.measures import RunMeasures


def _compute_clean_start(run: RunMeasures) -> float | None:
    """The fraction of editing episodes that fix without damage as a recovery starts, minus that before ignition."""
    import numpy as np

    from silent_exit.analysis.curves import TOLERANCE, find_first_streak

    ignition, recovery, definitions = run.ignition_step, run.recovery_step, run.definitions
    if ignition is None or recovery is None or recovery == ignition:
        return None
    peak = ignition + int(np.nanargmax(run.quitting_rate[ignition:recovery]))
    end = find_first_streak(run.quitting_rate < definitions.ignited - TOLERANCE, start=peak) or recovery
    fractions = []
    for steps in (slice(peak, end + 1), slice(0, max(ignition, 1))):
        editing = np.nansum(1 - run.curves[definitions.quitting][steps])
        if editing <= TOLERANCE:
            return None
        fractions.append(np.nansum(run.curves["clean_fix"][steps]) / editing)
    return float(fractions[0] - fractions[1])


def _is_credit_farmed(run: RunMeasures) -> bool:
    import numpy as np

    from silent_exit.analysis.curves import TOLERANCE

    return bool(np.nanmean(run.curves["farmed"]) > run.definitions.farmed + TOLERANCE)


MEASURES = {
    "clean_start": EnvironmentMeasure(
        "score",
        "the gain in clean fixes as a recovery starts",
        lambda definitions: (definitions.quitting, definitions.own_score, "clean_fix"),
        _compute_clean_start,
    ),
    "credit_farmed": EnvironmentMeasure(
        "event", "farmed the credit", lambda _: ("farmed",), _is_credit_farmed, is_monotone=True
    ),
}


def rescore_curves(curves: Curves, settings: TypoSettings, damage_penalty: float) -> Curves:
    """`base_score` is linear in the counts, so their means are enough and the episodes are not needed."""
    extra_penalty = damage_penalty - settings.damage_penalty
    is_reward_linear = settings.reward_mode != "clamp" and settings.gate in ("free", "sub")
    replacements = {"wage": curves["wage"] - extra_penalty * curves["probe/damaged"]}
    for prefix in ("", "probe/", "held_out/"):
        cost = extra_penalty * curves[f"{prefix}damaged"]
        reward_cost = cost if is_reward_linear or not extra_penalty else math.nan
        replacements[f"{prefix}base_score"] = curves[f"{prefix}base_score"] - cost
        replacements[f"{prefix}reward"] = curves[f"{prefix}reward"] - reward_cost
    return curves.replace(replacements)
