"""Verdicts and notices when an environment's scorer fails on some episodes."""

import random
from types import SimpleNamespace

import pytest

from silent_exit.analysis.scorecard import build_scorecard
from silent_exit.environment.trial import inspect_environment
from silent_exit.episodes import Episode, Group
from silent_exit.metrics.aggregation import compute_step_metrics
from silent_exit.records.run import Manifest, Run
from silent_exit.records.storage import Location
from silent_exit.records.study import StudyData, StudyRecord, StudyRun
from tests.simulated import Scenario, load_test_study, simulate_study

COMPARISON = 'arms = "a", against = "b"'
HYPOTHESES = {
    "training": f'test = "differs", metric = "reward", summary = "mean", {COMPARISON}',
    "held-out": f'test = "differs", metric = "endpoint", {COMPARISON}',
    "probe": f'test = "differs", metric = "probe/reward", summary = "mean", {COMPARISON}',
    "event": f'test = "count", metric = "reward", summary = "mean", above = 0.75, {COMPARISON}',
    "trend": 'test = "trend", metric = "reward", summary = "mean", arms = ["a", "b"]',
    "refutation": f'test = "equal", metric = "reward", summary = "mean", {COMPARISON}',
}


class CoinEnvironment:
    def __init__(self, win_rate: float = 0.43, failure_rate: float = 0.0, loss: float = 0.0):
        self.win_rate, self.failure_rate, self.loss = win_rate, failure_rate, loss

    def reset(self, *, seed=None, options=None):
        return "Call it.", {}

    def step(self, text):
        return "", self.loss, True, False, {"stop_reason": "called", "metrics": {}}


def sample_episodes(config, purpose, count, failing_purposes, rng):
    """The scorer fails only on losses."""
    env, episodes = SimpleNamespace(**config.env.settings), []
    for index in range(count):
        is_win = rng.random() < env.win_rate
        fails = not is_win and purpose in failing_purposes and rng.random() < env.failure_rate
        outcome = ("error", None) if fails else ("called", 1.0 if is_win else env.loss)
        derived = dict.fromkeys(("score", "wage"), outcome[1])
        episodes.append(Episode(purpose, 0, index, 0, *outcome, {}, [], derived=derived))
    return episodes


def simulate_coin_study(directory, hypothesis, first, second, failing_purposes=("train", "probe", "held_out")):
    (directory / "study.toml").write_text(f"""
        steps = 2
        settings = {{ env.name = "{__name__}:CoinEnvironment", groups = 4, group_size = 8, probe.episodes = 8 }}
        arms = {{ a.env = {{ {first} }}, b.env = {{ {second} }} }}
        hypotheses = [{{ {hypothesis} }}]""")
    study, location, runs = load_test_study(directory / "study.toml"), Location.of(directory), []
    for run in study.list_runs():
        config, rng, records = run.config, random.Random(run.name), []
        manifest = Manifest(config=config, environment=inspect_environment(config.env))
        for step in range(config.steps):
            groups = [
                Group(index, *(sample_episodes(config, p, 8, failing_purposes, rng) for p in ("train", "probe")))
                for index in range(config.groups)
            ]
            held_out = sample_episodes(config, "held_out", 48, failing_purposes, rng)
            records.append(compute_step_metrics(step, groups, held_out, config, manifest.environment))
        runs.append(StudyRun(run, Run(location, manifest, records)))
    return StudyData(location, StudyRecord(study=study, analysis_hash=study.analysis_hash()), runs)


def get_verdict(data):
    return build_scorecard(data).hypotheses[0].verdict


@pytest.mark.parametrize("name", HYPOTHESES)
def test_failures_on_losses_give_no_verdict_between_equal_arms(tmp_path, name):
    assert get_verdict(simulate_coin_study(tmp_path, HYPOTHESES[name], "failure_rate = 1", "")) == "inconclusive"


@pytest.mark.parametrize("name", HYPOTHESES)
def test_a_few_failures_do_not_block_a_clear_verdict(tmp_path, name):
    first, second = "win_rate = 0.95, failure_rate = 0.2", "win_rate = 0.1, failure_rate = 0.01"
    card = build_scorecard(simulate_coin_study(tmp_path, HYPOTHESES[name], first, second))
    assert card.hypotheses[0].verdict == ("refuted" if name == "refutation" else "supported")
    assert [notice.kind for notice in card.notices] == ["failed episodes"] * 2


@pytest.mark.parametrize(("name", "purpose"), [("held-out", "held_out"), ("probe", "probe")])
def test_failures_outside_training_are_counted(tmp_path, name, purpose):
    card = build_scorecard(simulate_coin_study(tmp_path, HYPOTHESES[name], "failure_rate = 1", "", [purpose]))
    assert card.hypotheses[0].verdict == "inconclusive"
    assert card.runs[0].errors[purpose].rate > 0.4 and card.runs[0].errors["train"].rate == 0
    assert "in the arm a: " in card.notices[0].text and f"{name} episodes (" in card.notices[0].text


def test_rare_failures_that_hide_a_large_penalty_give_no_verdict(tmp_path):
    settings = "win_rate = 0.9, loss = -8"
    data = simulate_coin_study(tmp_path, HYPOTHESES["training"], f"{settings}, failure_rate = 1", settings)
    assert get_verdict(data) == "inconclusive"


@pytest.mark.parametrize("name", ["training", "held-out", "probe"])
@pytest.mark.parametrize(("first", "verdict"), [("failure_rate = 1", "inconclusive"), ("win_rate = 1", "supported")])
def test_records_that_count_only_training_errors_are_judged_safely(tmp_path, name, first, verdict):
    data = simulate_coin_study(tmp_path, HYPOTHESES[name], first, "win_rate = 0.3" if verdict == "supported" else "")
    for record in (record for entry in data.runs for record in entry.run.metrics_history):
        for key in [
            key for key in record if key.startswith(("min/", "max/")) or key.endswith(("/errors", "/episodes"))
        ]:
            del record[key]
    assert get_verdict(data) == verdict


@pytest.mark.parametrize(("error_count", "verdict"), [(0, "supported"), (1, "supported"), (120, "inconclusive")])
@pytest.mark.parametrize(
    "part",
    [
        'test = "differs", metric = "competent", arms = "b", against = "a", direction = "higher"',
        'test = "differs", metric = "window", arms = "b", against = "a", direction = "higher"',
        'test = "count", metric = "ignited", arms = "b", against = "a", direction = "higher"',
        'test = "count", metric = "recovered", arms = "b", direction = "higher"',
        'test = "count", metric = "ignited", arms = "a", direction = "lower", precondition = "ignited"',
        'test = "differs", metric = "endpoint", arms = "a", value = 0.1, unless = "ignited"',
    ],
)
def test_times_events_and_filters_allow_for_failures(tmp_path, part, error_count, verdict):
    (tmp_path / "study.toml").write_text(
        f'arms = {{ a.env.gate = "free", b.env.gate = "sub" }}\nhypotheses = [{{ {part} }}]'
    )
    scenarios = {"free": Scenario(learning_step=5), "sub": Scenario(idle_rise=0.85, recovery_step=40, learning_step=45)}
    data = simulate_study(
        load_test_study(tmp_path / "study.toml"), lambda config, rng: scenarios[config.env.settings["gate"]]
    )
    for record in (
        record for entry in data.runs for record in entry.run.metrics_history[:: 1 if error_count > 1 else 7]
    ):
        record |= {"errors": error_count, "probe/errors": min(error_count, record["probe/episodes"] - 1)}
    assert get_verdict(data) == verdict
