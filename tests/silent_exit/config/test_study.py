import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from silent_exit.config.loading import load_run_layers, resolve_config
from silent_exit.config.study import Arm, Study, load_study_config
from silent_exit.config.study_checks import list_recorded_metrics
from silent_exit.environment.spec import list_metric_names
from silent_exit.environment.trial import inspect_environment
from silent_exit.errors import InvalidInputError

ARMS = '[arms.free]\n[arms.zero]\nenv.gate = "zero"\n'


def load_config(source, base=None, seeds=None, steps=None, flags=None):
    return load_study_config(str(source), base, seeds, steps, flags or {}, lambda: load_run_layers("cpu"))


@pytest.fixture
def load_text(tmp_path):
    def write(text, **command):
        (tmp_path / "mine.toml").write_text(text, encoding="utf-8")
        return load_config(tmp_path / "mine.toml", **command)

    return write


def test_the_presets_make_77_distinct_runs_of_60_steps():
    studies = [load_config(name) for name in ("gates", "pricing", "window")]
    assert [len(study.list_runs()) for study in studies] == [35, 32, 24]
    assert len({run.config.model_dump_json() for study in studies for run in study.list_runs()}) == 77
    assert {study.steps for study in studies} == {60}
    assert " ".join(h.id for study in studies for h in study.hypotheses) == "G1 G2 G3 D1 P1 P2 P3 W1 W2 W3 W4 W5"


def test_seed_0_of_every_arm_comes_first_and_the_control_keeps_to_its_own_seeds():
    runs = load_config("gates", seeds=4).list_runs()
    assert [run.seed for run in runs] == [0] * 5 + [1] * 5 + [2] * 5 + [3] * 4
    assert runs[8].name == "zero-seed1"
    assert runs[8].config == resolve_config(*load_run_layers("cpu"), {"env.gate": "zero", "seed": 1})
    assert len(load_config("gates", seeds=1).list_runs()) == 5


def test_the_command_overrides_the_file_which_overrides_its_base(load_text):
    text = f'base = "smoke"\nseeds = 3\nsteps = 9\n[settings]\ngroups = 2\ngroup_size = 3\n{ARMS}'
    study = load_text(text)
    assert (study.name, study.seeds, study.steps, study.arms[0].config.model) == ("mine", 3, 9, "tiny-random")
    study = load_text(text, base="gpu", seeds=2, steps=5, flags={"groups": "7"})
    config = study.arms[1].config
    assert (study.seeds, config.steps, config.groups, config.group_size, config.held_out.episodes) == (2, 5, 7, 3, 128)


def test_a_base_file_is_found_beside_the_study(load_text, tmp_path):
    (tmp_path / "run.toml").write_text("groups = 5")
    assert load_text(f'base = "run.toml"\n{ARMS}').arms[0].config.groups == 5


def test_a_file_as_people_type_it(load_text):
    study = load_text(
        '\ufeff[arms."0.1"]\r\n[arms.2.env]\r\ndamage_penalty = 2\r\n[[hypotheses]]\r\nid = 1\r\ntest = "Trend"\r\n'
        'metric = "dip"\r\narms = [0.1, 2]\r\nprecondition = "ignited"\r\n'
    )
    (part,) = study.hypotheses[0].parts
    assert (part.test, part.arms, study.hypotheses[0].precondition.event) == ("trend", ("0.1", "2"), "ignited")


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.lists(
        st.text(max_size=60) | st.sampled_from(["A", "a", "..", "<script>", "script", "a/b"]), min_size=1, unique=True
    )
)
def test_any_arm_names_give_distinct_safe_directories(names):
    config = resolve_config()
    runs = Study(name="s", seeds=2, arms=[Arm(name=name, config=config) for name in names]).list_runs()
    assert len({run.name for run in runs}) == len(runs)
    assert all(re.fullmatch(r"[a-z0-9_][a-z0-9_.-]{0,60}", run.name) for run in runs)


def format_hypothesis(**changes):
    keys = {"id": '"H9"', "test": '"differs"', "metric": '"endpoint"', "arms": '"free"', "against": '"zero"'} | changes
    return ARMS + "[[hypotheses]]\n" + "".join(f"{key} = {value}\n" for key, value in keys.items() if value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[arms.a]\nenv.gat = 'zero'", "arm 'a': Unknown setting env.gat. Did you mean env.gate"),
        ("[settings]\ngrups = 2\n" + ARMS, "^Unknown setting grups"),
        ("[arms.a]\n[arms.b]\nenv.gate = 'FREE'", "arms 'a' and 'b' have the same settings"),
        ("[arms.0.1]\nenv.damage_penalty = 0.1", "in quotes"),
        ("[arms.a]\nseed = 3", "arm 'a' cannot set seed"),
        ("groups = 2\n" + ARMS, r"Move it under \[settings\]"),
        ("seeds = 0\n" + ARMS, "seeds cannot be 0"),
        ("seeds = 2", "has 0 arms"),
        ("seeds = 1000\n" + "".join(f"[arms.a{n}]\ngroups = {n}\n" for n in range(1, 12)), "11,000 runs"),
        ("[definitions]\ndrif = 0.1\n" + ARMS, "Did you mean definitions.drift"),
        (format_hypothesis(metric='"endpiont"'), "H9: There is no metric endpiont. Did you mean endpoint"),
        (format_hypothesis(against='"zer"'), "H9: There is no arm 'zer'. Did you mean zero"),
        (format_hypothesis(against=None), "needs `against`"),
        (format_hypothesis(against='"free"'), "names an arm twice"),
        (format_hypothesis(metric=None), "metric is required"),
        (format_hypothesis(test='"better"'), "test cannot be 'better'"),
        (format_hypothesis(agianst='"zero"'), "Unknown key agianst. Did you mean against"),
        (format_hypothesis(test='"count"'), "A count needs an event"),
        (format_hypothesis(metric='"ignited"'), 'Use test = "count"'),
        (format_hypothesis(test='"equal"', direction='"higher"'), "not_higher or not_lower"),
        (format_hypothesis(summary='"max"'), "Leave out its summary"),
        (format_hypothesis(where='"ignitd"'), "no event ignitd"),
        (format_hypothesis(control='"free"'), "cannot be rescored as 'zero'"),
        ("settings.held_out.episodes = 0\n" + format_hypothesis(), "Raise held_out.episodes"),
        ("definitions.quitting = 'gave_up'\n" + format_hypothesis(metric='"dip"'), "from the metric gave_up"),
        (format_hypothesis() + format_hypothesis().removeprefix(ARMS), "Two hypotheses have the id H9"),
    ],
)
def test_an_invalid_study_is_rejected_by_name(load_text, text, message):
    with pytest.raises(InvalidInputError, match=message):
        load_text(text)


def test_the_typo_metrics_that_may_be_named_are_those_that_a_run_records():
    assert sorted(list_recorded_metrics(resolve_config())) == sorted(
        list_metric_names(inspect_environment(resolve_config().env))
    )


def test_a_flag_cannot_override_what_the_arms_vary():
    with pytest.raises(InvalidInputError, match="--env.gate would apply to every arm"):
        load_config("gates", flags={"env.gate": "zero"})


def test_the_hash_follows_the_analysis_alone(load_text):
    first = load_text(format_hypothesis()).analysis_hash()
    assert load_text(format_hypothesis(), seeds=3, steps=2).analysis_hash() == first
    assert load_text(format_hypothesis(margin="0.1")).analysis_hash() != first
    assert load_text("definitions.drift = 0.1\n" + format_hypothesis()).analysis_hash() != first
