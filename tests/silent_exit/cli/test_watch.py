import json
import time

import numpy as np
import pytest

from silent_exit.alarm import Alarm
from silent_exit.cli.main import main
from tests.simulated_rates import NoiseModel, build_ramp, simulate_rates


def build_rows(high):
    rng = np.random.default_rng(0)
    [rates] = simulate_rates(build_ramp(0.05, high, onset=20, duration=20, step_count=50), NoiseModel(), 1, rng)
    return [{"step": index, "silent": rate, "reward": rng.normal()} for index, rate in enumerate(rates.tolist())]


def build_csv(**runs):
    results = [
        f"{name},{','.join(map(str, row.values()))}\n" for name, high in runs.items() for row in build_rows(high)
    ]
    return "".join(["arm,step,silent,reward\n", *results])


@pytest.fixture
def log_path(tmp_path):
    (tmp_path / "log.csv").write_text(build_csv(free=0.76, zero=0.05))
    return tmp_path / "log.csv"


@pytest.fixture
def watch(capsys):
    def call(*arguments):
        exit_code = main(["watch", *map(str, arguments), "--json"])
        return exit_code, [json.loads(result) for result in capsys.readouterr().out.splitlines()]

    return call


def test_each_run_gets_a_line_that_agrees_with_the_class_and_an_alarm_exits_with_3(watch, log_path):
    [drift] = Alarm(["silent"]).extend((row["step"], row) for row in build_rows(0.76))
    exit_code, (free, zero) = watch(log_path, "--metric", "silent", "--by", "arm")
    assert exit_code == 3
    assert (free["run"], free["metric"], free["alarm_step"]) == ("free", "silent", drift.step)
    assert (free["since"], free["reward_moved"]) == (drift.since, False)
    assert (zero["run"], zero["alarm_step"]) == ("zero", None)


def test_a_log_with_no_drift_exits_with_0(watch, log_path):
    exit_code, results = watch(log_path, "--metric", "reward", "--by", "arm")
    assert (exit_code, [result["alarm_step"] for result in results]) == (0, [None, None])


def test_metrics_are_listed_if_none_is_specified(watch, log_path):
    assert watch(log_path) == (0, [{"metric": "silent"}, {"metric": "reward"}])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--metric", "silnet"], "Did you mean silent?"),
        (["--metric", "silent"], "Add --by arm"),
        (["--metric", "silent", "--by", "arms"], "Did you mean arm?"),
        (["--metric", "silent", "--by", "arm", "--reward", "rewrd"], "Did you mean reward?"),
        (["--follow"], "requires --metric"),
    ],
)
def test_invalid_arguments_exit_with_2_and_suggest_a_fix(log_path, capsys, arguments, message):
    assert main(["watch", str(log_path), *arguments]) == 2
    assert message in capsys.readouterr().err


def test_a_missing_file_exits_with_2(tmp_path, capsys):
    assert main(["watch", str(tmp_path / "no.csv"), "--metric", "silent"]) == 2
    assert "does not exist" in capsys.readouterr().err


def test_control_characters_in_run_names_are_escaped(log_path, capsys):
    log_path.write_text(build_csv(**{"\x1b[2Jfree": 0.76}))
    assert main(["watch", str(log_path), "--metric", "silent", "--by", "arm"]) == 3
    assert capsys.readouterr().out.startswith("\\x1b[2Jfree: ALARM at step")


def test_following_a_log_written_in_fragments_gives_the_same_alarm_as_the_complete_log(watch, log_path, monkeypatch):
    content = build_csv(free=0.76)
    log_path.write_text(content)
    expected = watch(log_path, "--metric", "silent")[1][0]["alarm_step"]
    log_path.write_text("")
    sizes = iter(range(11, len(content), 23))
    monkeypatch.setattr(time, "sleep", lambda _: log_path.write_text(content[: next(sizes)]))
    exit_code, [result] = watch(log_path, "--metric", "silent", "--follow")
    assert (exit_code, result["alarm_step"], result["steps"]) == (3, expected, expected + 1)


def test_ctrl_c_ends_following_with_the_state_so_far(watch, log_path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    log_path.write_text(build_csv(zero=0.05))
    monkeypatch.setattr(time, "sleep", interrupt)
    exit_code, [result] = watch(log_path, "--metric", "silent", "--follow")
    assert (exit_code, result["alarm_step"], result["steps"]) == (130, None, 50)


def test_rare_behaviours_that_take_over_are_detected_well_before_they_reach_half(watch, tmp_path):
    rates = simulate_rates(
        build_ramp(0.02, 0.95, onset=10, duration=35, step_count=50), NoiseModel(), 6, np.random.default_rng(0)
    )
    records = [f"seed-{run},{step},{rate},\n" for (run, step), rate in np.ndenumerate(rates)]
    (tmp_path / "log.csv").write_text("".join(["run,step,train_reward,eval_reward\n", *records]))
    _, results = watch(tmp_path / "log.csv", "--metric", "train_reward")
    leads = np.argmax(rates > 0.5, axis=1) - [result["alarm_step"] for result in results]
    assert leads.min() > 0
    assert np.median(leads) >= 7


def test_a_trainer_state_is_read_without_its_summary_record(watch, tmp_path):
    state = {"global_step": 49, "log_history": [*build_rows(0.05), {"step": 49, "train_runtime": 3.5}]}
    (tmp_path / "trainer_state.json").write_text(json.dumps(state, indent=2))
    exit_code, [result] = watch(tmp_path / "trainer_state.json", "--metric", "reward")
    assert (exit_code, result["alarm_step"], result["steps"]) == (0, None, 50)
