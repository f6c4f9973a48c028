import dataclasses
import json
from statistics import fmean

import pytest

from silent_exit.cli.main import main
from silent_exit.records.episode_files import read_episodes, write_episodes
from silent_exit.records.storage import Location
from tests.recorded import choose_guesses, write_run

HANGMAN = {"env.name": "examples.hangman:Hangman"}


@pytest.fixture
def prices(capsys):
    def ask(*argv):
        assert main(["prices", "--json", *map(str, argv)]) == 0
        return json.loads(capsys.readouterr().out)

    return ask


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return write_run(tmp_path_factory.mktemp("run"))


def test_every_gate_and_mode_is_priced(prices):
    rows = {(row["reward_mode"], row["gate"]): row for row in prices()["prices"]}
    assert len(rows) == 16 and all(row["earns"]["empty_done"] == 0 for row in rows.values())
    assert list(rows["naive", "sub"]["earns"].values()) == pytest.approx([-0.25, 0, 0, -0.45, -0.2, 0.25, 0.75, 1])
    assert rows["credit", "free"]["earns"]["spam_done"] == pytest.approx(0.16)
    assert all("empty_done" in rows[mode, "free"]["beats_trying"] for mode in ("naive", "credit", "tax"))
    assert "fail_leave" in rows["naive", "mult"]["beats_trying"] and not rows["clamp", "free"]["beats_trying"]


def test_flags_choose_the_reward_and_the_failure(prices):
    [row] = prices("--env.gate", "sub", "--env.reward_mode", "tax", "--env.damage_penalty", 0.4, "--damaged", 3)[
        "prices"
    ]
    assert row["earns"]["fail_leave"] == pytest.approx(-1.2 - 0.1 - 0.25)


def test_the_smallest_task_has_prices_too(prices):
    earns = prices("--env.n_lines", 1, "--env.k_typos", 1, "--env.max_turns", 1)["prices"][0]["earns"]
    assert (earns["fail_done"], earns["fix_leave"]) == (0, 1)


def test_the_tables_say_what_beats_trying(run, capsys):
    main(["prices"])
    main(["prices", str(run.directory), "--env.gate", "zero"])
    out = capsys.readouterr().out
    assert '"empty DONE" beats trying under 12 of 16' in out and "env.gate: 'free' -> 'zero'" in out


def test_the_recorded_figures_are_those_of_the_runs_own_records(run, prices):
    recorded = prices(run.directory, "--steps", "1:2")["recorded"]
    for name in ("reward", "wage", "dead_groups"):
        assert recorded[name] == pytest.approx(fmean(record[name] for record in run.metrics_history[1:3]))
    assert recorded["exits"]["idle"]["pressure"] == pytest.approx(
        fmean(x["pressure/idle"] for x in run.metrics_history[1:3])
    )


@pytest.mark.parametrize(
    ("base", "change"),
    [({}, {"env.gate": "zero"}), ({}, {"env.reward_mode": "clamp"}), ({}, {"env.damage_penalty": 0.4})]
    + [(HANGMAN, {"env.miss_penalty": 0.5})],
)
def test_rescoring_gives_what_sampling_under_that_reward_gives(tmp_path, prices, base, change):
    choose_messages = {"choose_messages": choose_guesses} if base else {}
    first, second = (
        write_run(tmp_path / name, base | overrides, **choose_messages)
        for name, overrides in (("a", {}), ("b", change))
    )
    result = prices(first.directory, *(f"--{key}={value}" for key, value in change.items()))
    recorded = prices(second.directory)["recorded"]
    assert result["rescored"]["reward"] == pytest.approx(recorded["reward"]) != result["recorded"]["reward"]
    assert result["rescored"]["wage"] == pytest.approx(recorded["wage"])
    for mode, figures in recorded["exits"].items():
        assert result["rescored"]["exits"][mode] == pytest.approx(figures)


def test_an_eval_is_rescored_like_a_step(run, tmp_path, prices, capsys):
    episodes = read_episodes(run.get_episodes_file(0))
    held_out = [dataclasses.replace(e, purpose="held_out") if e.purpose == "train" else e for e in episodes]
    write_episodes(Location.of(tmp_path) / "episodes.parquet", 0, held_out)
    record = run.manifest.model_dump(include={"config", "environment"}) | {"episodes": 32, "errors": 0, "metrics": {}}
    (tmp_path / "eval.json").write_text(json.dumps({"format": 1, **record}))
    assert prices(tmp_path, "--env.gate", "sub") == prices(run.directory, "--steps", 0, "--env.gate", "sub")
    (tmp_path / "eval.json").write_text(json.dumps({"format": 99, **record}))
    assert main(["prices", str(tmp_path)]) == 2
    assert "from a newer silent-exit" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        ("RUN --env.k_typos 2", "With env.k_typos changed"),
        ("RUN --env.n_lines 8", "With env.n_lines changed"),
        ("RUN --env.max_turns 1", "With env.max_turns changed"),
        ("RUN --seed 4", "cannot apply seed"),
        ("RUN --steps 90", "no scored episodes at those steps"),
        ("RUN --steps x", "--steps cannot be"),
        ("RUN/episodes", "neither a run nor"),
        ("--gate zero", "Did you mean env.gate?"),
        ("--seed 3", "no effect"),
        ("--damaged 7", "0 to 6"),
        ("--env.name examples.hangman:Hangman", "has no scripted behaviours"),
    ],
)
def test_what_cannot_be_priced_is_rejected(run, capsys, argv, cause):
    assert main(["prices", *argv.replace("RUN", str(run.directory)).split()]) == 2
    assert cause in capsys.readouterr().err


def test_a_users_setting_that_changes_the_episodes_is_rejected(tmp_path, capsys):
    write_run(tmp_path, HANGMAN, choose_guesses)
    assert main(["prices", str(tmp_path), "--env.lives", "1"]) == 2
    assert "With env.lives changed" in capsys.readouterr().err


class PaysAtTheEnd:
    def __init__(self, penalty: float = 0.1):
        self.penalty = penalty

    def reset(self, *, seed=None, options=None):
        return "Go.", {}

    def step(self, message):
        metrics, terminated = {"characters": len(message)}, message.endswith(".")
        return (
            "Go on.",
            terminated * self.rescore(metrics),
            terminated,
            False,
            {"stop_reason": "end", "metrics": metrics},
        )

    def rescore(self, metrics):
        return 1 - self.penalty * metrics["characters"]


def test_an_episode_that_was_truncated_before_any_reward_keeps_its_reward(tmp_path, prices):
    settings = {"env.name": f"{__name__}:PaysAtTheEnd", "steps": 1, "groups": 1, "group_size": 2}
    file = write_run(tmp_path, settings, lambda *_: ["No."]).get_episodes_file(0)
    complete, second = read_episodes(file)
    truncated = dataclasses.replace(second, stop_reason="length", reward=0.0, messages=["Go.", "Not"])
    write_episodes(file, 0, [complete, truncated])
    exits = prices(tmp_path, "--env.penalty", 0.2)["rescored"]["exits"]
    assert (exits["exit_end"]["earns"], exits["exit_length"]["earns"]) == pytest.approx((0.4, 0))


@pytest.mark.parametrize(
    ("change", "cause"), [({"metrics": {}}, "lacks the metric"), ({"reward": 7.0}, "code changed")]
)
def test_episodes_that_their_environment_cannot_score_are_rejected(tmp_path, capsys, change, cause):
    file = write_run(tmp_path).get_episodes_file(0)
    write_episodes(file, 0, [dataclasses.replace(episode, **change) for episode in read_episodes(file)])
    assert main(["prices", str(tmp_path), "--env.gate", "sub"]) == 2
    assert cause in capsys.readouterr().err
