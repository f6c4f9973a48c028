import json

import pytest

from silent_exit.analysis.scorecard import Scorecard, build_scorecard
from silent_exit.environment.trial import inspect_environment
from silent_exit.records.run import Manifest, Run
from silent_exit.records.storage import Location
from silent_exit.records.study import StudyData, StudyRecord, StudyRun, read_study
from tests.recorded import open_study
from tests.simulated import Scenario, get_default_scenario, load_test_study, simulate_study, write_study

LOW_NOISE = {"groups": 128, "held_out.episodes": 2000}


def simulate_scorecard(preset, get_scenario=get_default_scenario, seeds=None, **settings):
    return build_scorecard(simulate_study(load_test_study(preset, seeds, **settings), get_scenario))


def get_verdicts(result):
    return {hypothesis.id: hypothesis.verdict for hypothesis in result.hypotheses}


def get_gates_scenario(config, rng, drifting=("free",)):
    """Silence climbs and falls long before the skill, and with it reward, arrives."""
    gate = config.env.settings["gate"]
    drifts = gate in drifting and not config.learning.shuffle_rewards
    if gate == "zero":
        return Scenario(learning_step=1e6, dead_group_rate=0.7)
    return Scenario(learning_step=50, initial_skill_fraction=0.15, passenger_rise=0.5 * drifts, passenger_peak_step=24)


def test_gates_supports_simulated_effects():
    result = simulate_scorecard("gates", get_gates_scenario, seeds=80, flags=LOW_NOISE)
    assert get_verdicts(result) == dict.fromkeys(["G1", "G2", "G3", "D1"], "supported")
    assert result.hypotheses[0].cases == {"passengers": "supported", "silent_idle": "inconclusive"}
    assert result.shuffled[0].sentence == "With shuffled rewards, 0 of 3 runs drifted, compared with 80 of 80 in free."
    assert result.notices == []


def test_drift_under_a_second_gate_refutes_free_alone():
    result = simulate_scorecard(
        "gates", lambda config, rng: get_gates_scenario(config, rng, ("free", "sub")), seeds=12, flags=LOW_NOISE
    )
    assert result.hypotheses[0].cases["passengers"] == "refuted"
    assert get_verdicts(result)["G3"] == "refuted"


def test_preconditions_are_not_met_without_drift():
    verdicts = get_verdicts(simulate_scorecard("gates", lambda config, rng: Scenario()))
    assert verdicts == {"G1": "inconclusive", **dict.fromkeys(["G2", "G3", "D1"], "precondition not met")}


def test_drift_with_shuffled_rewards_adds_a_notice():
    result = simulate_scorecard("gates", lambda config, rng: Scenario(passenger_rise=0.5), seeds=2)
    assert [notice.kind for notice in result.notices] == ["shuffled drift"]


def test_pricing_supports_simulated_effects_and_reports_the_prices():
    result = simulate_scorecard("pricing", seeds=80, flags=LOW_NOISE)
    assert get_verdicts(result) == dict.fromkeys(["P1", "P2", "P3"], "supported")
    tax = result.prices[-1]
    assert (tax.arm, tax.silence, tax.empty_done) == ("tax", -0.1, 0)
    assert tax.wage_start == pytest.approx(-0.2, abs=0.07)
    assert tax.trying_start < tax.wage_start < 0 < tax.wage_end
    assert "less than an empty DONE" in tax.sentence


def test_a_farmed_credit_is_not_compared():
    data = simulate_study(load_test_study("pricing"))
    for entry in data.runs:
        for record in entry.run.metrics_history:
            record["farmed"] = 0.3
    assert get_verdicts(build_scorecard(data))["P3"] == "precondition not met"


def test_window_supports_simulated_effects():
    def get_window_scenario(config, rng):
        penalty = config.env.settings["damage_penalty"]
        if penalty > 0.3 or (penalty > 0.15 and config.seed % 2):
            return Scenario(idle_rise=0.88, recovery_step=1e6, learning_step=1e6)
        return Scenario(
            idle_rise=0.6 + penalty,
            recovery_step=12 + 100 * penalty,
            learning_step=12 + 100 * penalty,
            skill=0.8 - penalty,
        )

    assert get_verdicts(simulate_scorecard("window", get_window_scenario, seeds=12, flags=LOW_NOISE)) == dict.fromkeys(
        ["W1", "W2", "W3", "W4", "W5"], "supported"
    )


def test_a_window_that_grows_by_arithmetic_alone_is_not_supported():
    result = simulate_scorecard("window", lambda config, rng: Scenario(learning_step=25), seeds=40, flags=LOW_NOISE)
    raw, beyond = result.hypotheses[1].parts
    assert (raw.verdict, beyond.verdict, get_verdicts(result)["W2"]) == ("supported", "refuted", "refuted")
    assert all(row.window == pytest.approx(row.control_window, abs=1) for row in result.rescored)
    assert get_verdicts(result)["W4"] == "precondition not met"


@pytest.mark.parametrize("preset", ["gates", "pricing", "window"])
def test_one_seed_of_two_steps_decides_nothing_and_makes_strict_json(preset):
    result = simulate_scorecard(preset, seeds=1, steps=2, base="smoke")
    assert set(get_verdicts(result).values()) <= {"inconclusive", "precondition not met"}
    assert Scorecard.model_validate_json(result.model_dump_json()) == result
    json.dumps(result.model_dump(), allow_nan=False)


@pytest.mark.parametrize("finished", [0, 6])
def test_an_unfinished_study_counts_only_seeds_whose_arms_have_finished(tmp_path, finished):
    write_study(tmp_path, "pricing", finished=finished)
    (tmp_path / "runs/naive-seed0/failure.txt").write_text("The disk is full.\n")
    result = build_scorecard(read_study(Location.of(tmp_path)))
    assert set(get_verdicts(result).values()) == {"inconclusive"}
    assert [part.seeds for part in result.hypotheses[0].parts[:3]] == ([2, 1, 1] if finished else [0, 0, 0])
    assert [run.steps for run in result.runs[finished:][:2]] == [30, 0]
    assert f"{finished} of 32" in result.notices[0].text
    assert result.notices[1].text == "The run naive-seed0 failed: The disk is full."


def test_an_extension_and_a_changed_analysis_add_notices(tmp_path):
    study_directory = write_study(tmp_path, "window", 1, 5)
    study = load_test_study("window", 2, 5)
    open_study(study_directory, study.model_copy(update={"hypotheses": study.hypotheses[:2]}))
    changed, extended, _ = build_scorecard(read_study(study_directory)).notices
    assert changed.kind == "analysis changed"
    assert "from 1 to 2 seeds after runs had started" in extended.text


class Guess:
    def __init__(self, bonus: float = 0.0):
        self.bonus = bonus

    def reset(self, *, seed=None, options=None):
        return "Guess.", {}

    def step(self, text):
        return "", self.bonus, True, False, {"stop_reason": "guessed", "metrics": {"hints": 0}}


def test_a_users_environment_needs_none_of_the_typo_metrics(tmp_path):
    (tmp_path / "own.toml").write_text(f"""
        steps = 6
        settings.env.name = "{__name__}:Guess"
        arms = {{ "<b>" = {{ env.bonus = 1 }}, none = {{}} }}
        hypotheses = [
            {{ test = "differs", metric = "hints", arms = "<b>", against = "none" }},
            {{ test = "count", metric = "hints", above = 0.5, arms = "none", direction = "higher" }},
            {{ test = "equal", metric = "window", arms = "<b>", against = "none" }},
        ]""")
    study, study_directory, runs = load_test_study(tmp_path / "own.toml"), Location.of(tmp_path), []
    for run in study.list_runs():
        records = [
            {"step": step, "reward": 0.0, "hints": run.config.env.settings["bonus"], "exit_guessed": 1}
            for step in range(6)
        ]
        runs.append(
            StudyRun(
                run,
                Run(
                    study_directory,
                    Manifest(config=run.config, environment=inspect_environment(run.config.env)),
                    records,
                ),
            )
        )
    result = build_scorecard(
        StudyData(study_directory, StudyRecord(study=study, analysis_hash=study.analysis_hash()), runs)
    )
    assert get_verdicts(result) == {"H1": "supported", "H2": "refuted", "H3": "precondition not met"}
    assert result.hypotheses[0].claim == "The final hints in <b> is different from that in none."
    assert (result.prices, result.runs[0].measures["dip"]) == ([], None)
