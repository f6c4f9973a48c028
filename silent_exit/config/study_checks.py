"""Rejection of a hypothesis that its study could never test."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

from silent_exit.config.definitions import Definitions, build_measure_catalog
from silent_exit.config.hypotheses import Hypothesis, Part
from silent_exit.config.loading import diff_configs
from silent_exit.config.run import RunConfig
from silent_exit.environment.spec import list_metric_names
from silent_exit.environment.trial import inspect_environment
from silent_exit.errors import InvalidInputError, suggest_name

Arms = Mapping[str, RunConfig]


@contextlib.contextmanager
def _name_hypothesis_in_errors(hypothesis: Hypothesis) -> Iterator[None]:
    try:
        yield
    except InvalidInputError as error:
        raise InvalidInputError(f"In the hypothesis {hypothesis.id}: {error}") from None


def check_hypotheses(hypotheses: Sequence[Hypothesis], definitions: Definitions, arms: Arms) -> None:
    """Every check that needs no trial episode."""
    events = _list_event_names(definitions)
    for index, hypothesis in enumerate(hypotheses):
        if hypothesis.id in (earlier.id for earlier in hypotheses[:index]):
            raise InvalidInputError(f"Two hypotheses have the id {hypothesis.id}. Rename one.")
        with _name_hypothesis_in_errors(hypothesis):
            controls = [part.control for part in hypothesis.parts if part.control]
            for arm in [
                *controls,
                *(arm for _, _, arm_names in _list_used_names(hypothesis, definitions, arms) for arm in arm_names),
            ]:
                if arm not in arms:
                    raise InvalidInputError(f"There is no arm {arm!r}. {suggest_name(arm, arms)}")
            for event, _ in _list_used_events(hypothesis, arms):
                if event not in events:
                    raise InvalidInputError(f"There is no event {event}. {suggest_name(event, events)}")
            for part in hypothesis.parts:
                _check_part(part, definitions, arms)


def check_metrics(hypotheses: Sequence[Hypothesis], definitions: Definitions, arms: Arms) -> None:
    """Reject a hypothesis on a metric that its arms' runs will not record."""
    recorded = {}
    for arm, config in arms.items():
        try:
            recorded[arm] = list_recorded_metrics(config)
        except InvalidInputError as error:
            raise InvalidInputError(f"In the arm {arm!r}: {error}") from None
    for hypothesis in hypotheses:
        with _name_hypothesis_in_errors(hypothesis):
            for name, is_measure, arm_names in _list_used_names(hypothesis, definitions, arms):
                for arm in arm_names:
                    for metric in _list_source_metrics(name, is_measure, definitions, recorded[arm]):
                        _check_measured(name, metric, arm, arms[arm])


def list_recorded_metrics(config: RunConfig) -> list[str]:
    env_spec = config.load_hooks().get_env_spec() or inspect_environment(config.env, config.pool.trial_timeout)
    return list_metric_names(env_spec)


def _list_event_names(definitions: Definitions) -> list[str]:
    return [name for name, measure in build_measure_catalog(definitions).items() if measure.scale == "event"]


def _list_used_events(hypothesis: Hypothesis, arms: Arms) -> list[tuple[str, Sequence[str]]]:
    precondition = hypothesis.precondition
    filters = [(event, part.arms) for part in hypothesis.parts for event in (part.where, part.unless) if event]
    return [*filters, *([(precondition.event, precondition.arms or tuple(arms))] if precondition else [])]


def _list_used_names(
    hypothesis: Hypothesis, definitions: Definitions, arms: Arms
) -> list[tuple[str, bool, Sequence[str]]]:
    """Each name that a hypothesis reads, whether it is a measure, and the arms that it is read in."""
    return [
        *((part.metric, part.is_measure(definitions), (*part.arms, *part.against)) for part in hypothesis.parts),
        *((event, True, arm_names) for event, arm_names in _list_used_events(hypothesis, arms)),
    ]


def _check_part(part: Part, definitions: Definitions, arms: Arms) -> None:
    is_event = part.get_scale(definitions) == "event"
    if part.test == "count" and not is_event:
        raise InvalidInputError(
            f"A count needs an event, and {part.metric} is none. Say which runs count, as above = 0.5, or name an "
            f"event. {suggest_name(part.metric, _list_event_names(definitions))}"
        )
    if part.test in ("differs", "equal", "bimodal") and is_event:
        raise InvalidInputError(
            f'{part.metric} happens or does not, so `{part.test}` cannot judge it. Use test = "count".'
        )
    if part.control and is_event:
        raise InvalidInputError(
            f"A control is subtracted, so it needs a number, and {part.metric} is counted here. Drop it."
        )
    for arm in (*part.arms, *part.against) if part.control else ():
        setting = arms[arm].load_hooks().control_setting
        if setting is None or diff_configs(arms[part.control], arms[arm]).keys() - {f"env.{setting}"}:
            cause = f"The arms must differ in env.{setting} alone" if setting else "Its environment has no such hook"
            raise InvalidInputError(f"The control {part.control!r} cannot be rescored as {arm!r}. {cause}.")


def _list_source_metrics(name: str, is_measure: bool, definitions: Definitions, recorded: list[str]) -> Sequence[str]:
    """The recorded metrics that `name` is read from."""
    catalog = build_measure_catalog(definitions)
    if not is_measure:
        if name in recorded:
            return [name]
        if name in catalog:
            raise InvalidInputError(f"{name} is one number a run already. Leave out its summary.")
        raise InvalidInputError(f"There is no metric {name}. {suggest_name(name, [*recorded, *catalog])}")
    if name in recorded:
        raise InvalidInputError(
            f'{name} is a measure and also a metric of the environment. Add summary = "end" for the metric.'
        )
    if missing := [metric for metric in catalog[name].needs if metric not in recorded]:
        raise InvalidInputError(
            f"{name} is computed from the metric {missing[0]}, which the environment does not report. "
            "Name one of its own under [definitions], or test a metric directly."
        )
    return catalog[name].needs


def _check_measured(name: str, metric: str, arm: str, config: RunConfig) -> None:
    if metric.startswith("held_out") and not config.held_out.episodes:
        raise InvalidInputError(
            f"{name} needs held-out episodes, and the arm {arm!r} has none. Raise held_out.episodes."
        )
    if (metric == "wage" or metric.startswith("probe/")) and not config.probe.episodes:
        raise InvalidInputError(f"{name} needs the wage probe, which is off in the arm {arm!r}. Raise probe.episodes.")
