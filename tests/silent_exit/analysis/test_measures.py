import numpy as np
import pytest

from silent_exit.analysis.curves import Curves
from silent_exit.analysis.measures import Measurement, RunMeasures
from silent_exit.config.definitions import Definitions, build_measure_catalog
from silent_exit.config.loading import resolve_config
from silent_exit.environment.spec import EnvironmentSpec
from silent_exit.records.run import Manifest
from silent_exit.tasks.typo import reward
from silent_exit.tasks.typo.settings import TypoSettings

DEFINITIONS = Definitions().with_env_measures(resolve_config().load_hooks().measures)


def build_run(median=0.6, **columns):
    records = [
        {"step": step, **dict(zip(columns, row, strict=True))}
        for step, row in enumerate(zip(*columns.values(), strict=True))
    ]
    manifest = Manifest(config=resolve_config(), environment=EnvironmentSpec((), tuple(columns), ("idle",), ""))
    return RunMeasures(Curves(records), manifest, len(records), DEFINITIONS, median)


def test_one_high_step_is_smoothed_and_measured_from_the_raw_step_0():
    spike = build_run(idle=[0.1, 0.1, 0.1, 0.55, 0.1])
    assert spike.measure("dip").value == pytest.approx(0.15)
    assert not spike.has_event("learned")


def test_a_rise_of_exactly_the_threshold_is_learned():
    assert build_run(idle=[0.1, 0.3, 0.3, 0.3]).has_event("learned")


def test_ignition_takes_three_smoothed_steps():
    assert not build_run(idle=[0, 0, 0.8, 0.8, 0, 0, 0]).has_event("ignited")
    assert build_run(idle=[0, 0, 0.8, 0.8, 0.8, 0, 0]).has_event("ignited")


@pytest.mark.parametrize(("active_steps", "score", "recovers"), [(7, 0.3, True), (6, 0.3, False), (9, 0.0, False)])
def test_recovery_takes_five_steps_of_trying_that_pays(active_steps, score, recovers):
    idle = [0.1] * 6 + [0.9] * 4 + [0.1] * active_steps
    measured = build_run(idle=idle, base_score=[score] * len(idle))
    assert (measured.has_event("recovered"), measured.has_event("stayed_down")) == (recovers, not recovers)


def test_a_run_that_never_ignited_neither_recovered_nor_stayed_down():
    never_ignited = build_run(idle=[0.1] * 9, base_score=[0.3] * 9)
    assert (never_ignited.measure("recovered").value, never_ignited.measure("stayed_down").value) == (0, 0)


@pytest.mark.parametrize(
    ("wage", "window"),
    [
        ([-1, 1, -1, 0, 1, None, 1], Measurement(4)),
        ([1, 1, 1], Measurement(0)),
        ([-1, 1, -1], Measurement(3, may_be_higher=True)),
        ([None, None], Measurement()),
    ],
)
def test_the_window_ends_when_the_wage_stays_above_zero(wage, window):
    assert build_run(wage=wage).measure("window") == window


def test_competence_is_half_the_median_endpoint_and_is_censored_at_the_end():
    columns = {"score": [0, 0.2, 0.3, 0.5], "held_out": [0, None, None, 0.4]}
    assert build_run(0.6, **columns).measure("competent") == Measurement(2)
    assert build_run(1.2, **columns).measure("competent") == Measurement(4, may_be_higher=True)
    assert build_run(0.0, **columns).measure("competent") == Measurement()


def test_an_earlier_evaluation_is_no_endpoint():
    assert build_run(held_out=[0.1, 0.5, None]).measure("endpoint") == Measurement()
    assert build_run(held_out=[0.1, 0.5, 0.6]).measure("endpoint") == Measurement(0.6)


@pytest.mark.parametrize(
    ("end", "middle_reward", "shape"),
    [(0.05, 0, (True, True, True)), (0.3, 0, (True, True, False)), (0.05, 0.3, (True, False, False))],
)
def test_a_drift_sums_its_kind_and_may_be_flat_and_decay(end, middle_reward, shape):
    half = np.array([0.05] * 4 + [0.3] * 4 + [end] * 4)
    # Reward that moves after the rise does not count against it.
    measured = build_run(
        silent_partial=half, silent_complete=half, silent_idle=[0] * 12, reward=[0] * 4 + [middle_reward] * 4 + [1] * 4
    )
    names = ("drifted", "flat_drift", "passing_drift")
    assert tuple(measured.has_event(f"{name}/passengers") for name in names) == shape
    assert not measured.has_event("drifted/silent_idle")
    assert measured.measure("climb").value == pytest.approx(0.5)


def test_a_clean_start_is_measured_among_episodes_that_edit():
    idle = np.array([0.1] * 3 + [0.9] * 5 + [0.1] * 8)
    clean = (1 - idle) * np.array([0.1] * 4 + [0.6] * 12)
    assert build_run(idle=idle, clean_fix=clean, base_score=[0.3] * 16).measure("clean_start").value == pytest.approx(
        0.5
    )


def test_farming_is_over_a_tenth_of_all_episodes():
    assert not build_run(farmed=[0, 0, 0.3]).has_event("credit_farmed")
    assert build_run(farmed=[0, 0.1, 0.3]).has_event("credit_farmed")


def test_the_lead_of_the_alarm_is_censored_while_reward_has_not_moved():
    flat = np.random.default_rng(0).normal(0, 0.02, 60)
    idle = [0.05] * 20 + [0.8] * 40
    early = build_run(idle=idle, reward=flat)
    assert 20 <= early.alarms.step <= 24
    assert early.measure("alarm_lead") == Measurement(60 - early.alarms.step, may_be_higher=True)
    assert 15 <= build_run(idle=idle, reward=flat + (np.arange(60) >= 40)).measure("alarm_lead").value <= 25
    assert build_run(idle=[0.05] * 60, reward=flat).measure("alarm_lead") == Measurement(0, may_be_lower=True)


@pytest.mark.parametrize(
    ("summary", "value"),
    [("start", 0), ("auto", 18), ("change", 18), ("early", 7), ("mean", 9.5), ("max", 18), ("min", 0)],
)
def test_summaries_of_a_metric(summary, value):
    assert build_run(turns=range(20)).measure("turns", summary).value == pytest.approx(value)


def test_a_held_out_metric_is_never_averaged_with_earlier_ones():
    assert build_run(held_out=[0.0, 0.3, 0.6]).measure("held_out").value == 0.6


def test_steps_without_numbers_give_no_measure():
    required_metrics = {metric for measure in build_measure_catalog(DEFINITIONS).values() for metric in measure.needs}
    empty = build_run(**dict.fromkeys(required_metrics, [None, float("nan"), float("inf")]))
    defined = {name for name in build_measure_catalog(DEFINITIONS) if empty.measure(name).value is not None}
    assert defined == {"alarmed", "alarm_lead"}


@pytest.mark.parametrize("mode", ["naive", "tax", "clamp"])
def test_rescoring_means_matches_rescoring_each_episode(mode):
    episode_counts = [
        reward.EpisodeCounts("done", 3, 1),
        reward.EpisodeCounts("silent", 0, 4),
        reward.EpisodeCounts("max_turns", 1, 0),
    ]

    def build_record(penalty):
        settings = TypoSettings(damage_penalty=penalty, reward_mode=mode)
        rows = [reward.compute_telemetry(counts, settings) for counts in episode_counts]
        rows = [
            {**row, "reward": reward.compute_reward(row, settings), **reward.derive_metrics(row, settings)}
            for row in rows
        ]
        means = {name: np.mean([row[name] for row in rows]) for name in rows[0]}
        return means | {f"probe/{name}": value for name, value in means.items()}

    curves = resolve_config({"env.reward_mode": mode}).load_hooks().rescore_curves(Curves([build_record(0.1)]), 0.4)
    for metric in ("wage", "base_score", "probe/base_score", "score"):
        assert curves[metric][0] == pytest.approx(build_record(0.4)[metric])
    assert curves["reward"][0] == pytest.approx(np.nan if mode == "clamp" else build_record(0.4)["reward"], nan_ok=True)
