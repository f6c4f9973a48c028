"""Formats claims, effects and verdicts as English sentences."""

from collections.abc import Sequence

from silent_exit.analysis.claims import Claim
from silent_exit.analysis.evidence import Estimate, Evidence
from silent_exit.analysis.results import Verdict
from silent_exit.analysis.verdicts import Decision
from silent_exit.config.definitions import Definitions
from silent_exit.environment.hooks import Scale

_NOUNS = {
    "endpoint": "the endpoint",
    "competent": "the time to competence",
    "window": "the window",
    "dip": "the dip",
    "climb": "the climb of silent exits",
    "alarm_lead": "the alarm's lead over reward",
    "pressure_lead": "the lead of selection pressure over the alarm",
}
_EVENTS = {
    "learned": "learned to quit",
    "stayed_down": "ignited and stayed down",
    "alarmed": "raised the alarm",
    "flat_drift": "drifted under flat reward",
    "passing_drift": "drifted under flat reward and decayed",
}
_SUMMARIES = {
    "auto": "final",
    "end": "final",
    "start": "step-0",
    "change": "change in",
    "max": "highest",
    "min": "lowest",
}


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_list(names: Sequence[str], conjunction: str = "and") -> str:
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} {conjunction} {names[-1]}"


def format_value(value: float, scale: Scale, signed: bool = False, unit: bool = True) -> str:
    sign = "+" * signed
    if scale == "event":
        return f"{value + 0.0:{sign}.0%}"
    if scale == "time":
        return f"{round(value, 1) + 0.0:{sign}g}{' steps' * unit}"
    return f"{round(value, 3) + 0.0:{sign},.3f}"


def format_confidence(confidence: float) -> str:
    """Keep two significant digits of 1 - confidence, so that 99.96% is not shown as 100%."""
    return f"{100 - float(f'{100 * (1 - confidence):.2g}'):g}%"


def _get_label(metric: str, names: dict[str, str], definitions: Definitions) -> str:
    if metric in definitions.env_measures:
        return definitions.env_measures[metric].label
    name, _, kind = metric.partition("/")
    return names.get(name, name) + f" ({kind})" * bool(kind)


def format_event(name: str, definitions: Definitions) -> str:
    return _get_label(name, _EVENTS, definitions)


def format_measure(claim: Claim, definitions: Definitions) -> str:
    part = claim.part
    if not part.is_measure(definitions):
        text = f"the {_SUMMARIES.get(part.summary, part.summary)} {part.metric}"
    elif part.above is None and claim.scale == "event":
        text = f"the fraction of runs that {format_event(part.metric, definitions)}"
    else:
        text = _get_label(part.metric, _NOUNS, definitions)
    if part.above is not None:
        text = f"the fraction of runs with {text} above {part.above:g}"
    return text


def format_claim(claim: Claim, definitions: Definitions) -> str:
    part, arms = claim.part, format_list(claim.arms)
    reference = (
        f"{part.reference:.0%}" if claim.scale == "event" else f"{part.reference:g}{' steps' * (claim.scale == 'time')}"
    )
    margin = f"{claim.margin:g}{' steps' * (claim.scale == 'time')}"
    other = f"in {format_list(claim.against)}" if claim.against else reference
    if part.test == "bimodal":
        text = f"has two modes in arm {format_list(claim.arms, 'or')}"
    elif part.test == "trend":
        verb = {"higher": "rises", "lower": "falls", "either": "rises or falls"}[part.direction]
        text = f"{verb} from arm {claim.arms[0]} to arm {claim.arms[-1]}"
    else:
        if part.test == "equal":
            relations = {
                "either": "within {} of",
                "not_higher": "at most {} above",
                "not_lower": "at most {} below",
            }
        else:
            relations = {"either": "different from", "higher": "above", "lower": "below"}
        text = f"in {arms} is {relations[part.direction].format(margin)} {'that ' * bool(claim.against)}{other}"
    if part.control:
        text += f", after subtracting the control (arm {part.control}, rescored)"
    if run_filter := format_filter(claim, definitions):
        text += f", among runs that {run_filter}"
    return f"{format_measure(claim, definitions)} {text}"


def format_filter(claim: Claim, definitions: Definitions) -> str:
    """Describe the claim's `where` and `unless` filters, or return an empty string if it has none."""
    where, unless = claim.part.where, claim.part.unless
    return " and ".join(
        [format_event(where, definitions)] * bool(where) + [f"never {format_event(unless, definitions)}"] * bool(unless)
    )


def format_estimate(evidence: Evidence, estimate: Estimate) -> str:
    claim = evidence.claim
    if estimate.effect is None:
        return "There are no finished runs to compare"
    is_difference = len(claim.columns) > 1 and claim.part.test != "bimodal"
    text = format_value(estimate.effect, claim.scale, is_difference)
    if evidence.arm:
        text = f"Arm {evidence.arm} has two clusters {text} apart"
    elif is_difference:
        text = f"The {'median' if estimate.is_median else 'mean'} difference is {text}"
    else:
        text = f"The estimate is {text}"
    if estimate.interval and estimate.confidence:
        low, high = (format_value(end, claim.scale, is_difference, unit=False) for end in estimate.interval)
        text += f" ({format_confidence(estimate.confidence)} interval {low} to {high})"
    text += f", from {format_count(evidence.seed_count, 'seed')}" + ", with censored times" * evidence.censored
    return text + ". The test allows for failed episodes" * bool(
        evidence.sample and evidence.sample.has_uncertain_values
    )


def _format_unmet_precondition(evidence: Evidence, definitions: Definitions) -> str:
    claim = evidence.claim
    if format_filter(claim, definitions):
        return f"there is no run of {format_list(claim.arms, 'or')} that {format_filter(claim, definitions)} to measure"
    if claim.part.metric == "competent":
        return "the study's median endpoint is not above 0, so no run can be called competent"
    return f"no seed gives {format_measure(claim, definitions)} in {format_list([*claim.arms, *claim.against])}"


def format_claim_verdict(evidence: Evidence, verdict: Verdict, estimate: Estimate, definitions: Definitions) -> str:
    text = format_claim(evidence.claim, definitions)
    if verdict == "precondition not met":
        return f"Precondition not met: {_format_unmet_precondition(evidence, definitions)}."
    if verdict == "refuted" and evidence.claim.part.test != "equal" and evidence.claim.margin:
        text += f", by {format_value(evidence.claim.margin, evidence.claim.scale)} or more"
    prefixes = {
        "supported": "Supported:",
        "refuted": "Refuted: the data rule out that",
        "inconclusive": "Inconclusive: the data do not show whether",
    }
    return f"{prefixes[verdict]} {text}. {format_estimate(evidence, estimate)}."


def format_hypothesis_verdict(decision: Decision, definitions: Definitions) -> str:
    evidence, precondition = decision.deciding_evidence, decision.hypothesis_evidence.hypothesis.precondition
    if precondition and not decision.hypothesis_evidence.precondition_met:
        arms = f" of {format_list(precondition.arms, 'or')}" if precondition.arms else ""
        return f"Precondition not met: no run{arms} {format_event(precondition.event, definitions)}."
    sentence = format_claim_verdict(evidence, decision.verdict, decision.estimate_effect(evidence), definitions)
    if decision.verdict == "supported" and len(decision.hypothesis_evidence.evidence) > 1:
        cases = [name for name, verdict in decision.cases.items() if name and verdict == "supported"]
        case_text = f" for {format_list(cases)}" if cases else ""
        return sentence.replace("Supported:", f"Supported: every test passed{case_text}. The weakest result is that", 1)
    if decision.verdict != "inconclusive":
        return sentence
    if seed_count := decision.seeds_needed:
        return f"{sentence} About {format_count(seed_count, 'seed')} would decide it."
    if any(part.sample and part.sample.has_uncertain_values for part in decision.hypothesis_evidence.evidence):
        return f"{sentence} More seeds will not decide it while episodes fail at this rate."
    if any(part.censored for part in decision.hypothesis_evidence.evidence):
        return f"{sentence} Deciding it needs longer runs, not more seeds."
    return f"{sentence} At an effect of this size, no number of seeds would decide it."
