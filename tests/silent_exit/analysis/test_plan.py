import pytest

from silent_exit.analysis.plan import describe_plan, format_duration
from silent_exit.analysis.power import analyze_power
from tests.simulated import load_test_study


def get_plan_text(*study):
    return " ".join(describe_plan(load_test_study(*study), 6.0).split())


def test_the_plan_lists_runs_duration_and_hypotheses():
    text = get_plan_text("gates")
    assert "35 runs, 2,100 steps in all, about 3.5 hours" in text
    assert "shuffled 3 seeds of 60 steps" in text
    assert all(f" {name} " in text for name in ("G1", "G2", "G3", "D1"))
    assert text.count("with 80% power") == 3
    assert "ruling out a rare collapse takes at least 33" in text


def test_three_seeds_have_no_power():
    text = get_plan_text("gates", 3)
    assert "80% power" not in text
    assert "3 seeds cannot support it. It needs at least 7." in text


def test_the_plan_reports_when_support_depends_on_other_hypotheses():
    text = get_plan_text("window")
    assert "only if every seed agrees and 2 of the other hypotheses are supported" in text
    assert "two modes takes about 24 seeds" in text


def test_more_seeds_find_smaller_effects():
    effects = [
        analyze_power(load_test_study("window", seeds))[1].detectable_effects[0].effect for seeds in (3, 6, 24, 1000)
    ]
    assert effects == sorted(set(effects), reverse=True)


@pytest.mark.parametrize(
    ("seconds", "text"), [(0.2, "1 second"), (600, "10 minutes"), (9000, "2.5 hours"), (4e6, "46 days")]
)
def test_durations_take_a_readable_unit(seconds, text):
    assert format_duration(seconds) == text
