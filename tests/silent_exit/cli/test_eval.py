import json

import pyarrow.parquet
import pytest

from silent_exit.cli.main import main
from silent_exit.config.loading import load_run_layers, resolve_config
from silent_exit.environment.config import EnvConfig
from silent_exit.environment.contract import Environment
from silent_exit.episodes import Episode, Group
from silent_exit.metrics.intervals import estimate_mean, estimate_metrics
from tests.actors.engines.scripted_endpoint import build_completion, build_error, serve_endpoint


@pytest.fixture
def endpoint():
    def respond(request):
        if request.headers["Authorization"] != "Bearer sesame":
            return build_error(401, "Invalid key.")
        return build_completion("FIX 1: \x1b[31m[bold]x" if len(request.body["messages"]) == 1 else None)

    with serve_endpoint(respond) as server:
        yield server


def test_an_endpoint_completes_episodes_and_its_control_characters_are_escaped(endpoint, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("KEY", "sesame")
    argv = ["eval", "--endpoint", endpoint[0], "--model", "theirs", "--documents", "3", "--out", str(tmp_path)]
    assert main([*argv, "--key-variable", "KEY"]) == 0
    output, stored = capsys.readouterr().out, (tmp_path / "eval.json").read_text()
    assert "\\x1b[31m[bold]x" in output and "\x1b" not in output and "sesame" not in output + stored
    metrics = json.loads(stored)["metrics"]
    assert (metrics["turns"]["mean"], metrics["silent_partial"]["mean"], metrics["exit_done"]["mean"]) == (2, 1, 0)
    assert metrics["no_command"]["interval"] == metrics["exit_done"]["interval"] == [0, pytest.approx(0.56, abs=0.01)]
    assert len(endpoint[1]) == 3 * 4 * 2 and endpoint[1][-1].body["model"] == "theirs"


@pytest.mark.parametrize(("preset", "max_tokens"), [([], 256), (["cpu"], 80)])
def test_an_endpoint_gets_no_hardware_preset_and_no_adapter(
    endpoint, capsys, monkeypatch, tmp_path, preset, max_tokens
):
    monkeypatch.setenv("KEY", "sesame")
    argv = ["eval", *preset, "--endpoint", endpoint[0], "--key-variable", "KEY", "--documents", "1"]
    argv += ["--model", resolve_config(*load_run_layers("cpu")).model]
    assert main([*argv, "--out", str(tmp_path)]) == 0
    assert {request.body["max_tokens"] for request in endpoint[1]} == {max_tokens}
    assert json.loads((tmp_path / "eval.json").read_text())["config"]["adapter"] == ""
    assert "warm-started" not in capsys.readouterr().out
    assert main([*argv, "--adapter", "warm-start", "--lora.alpha", "32"]) == 2
    assert "cannot be given an adapter" in capsys.readouterr().err


def test_an_unauthorized_request_exits_with_2(endpoint, capsys):
    assert main(["eval", "--endpoint", endpoint[0], "--model", "theirs"]) == 2
    assert "401" in capsys.readouterr().err


def test_an_endpoint_that_filters_every_message_exits_with_1(capsys):
    with serve_endpoint(lambda _: build_completion(None, "content_filter")) as (url, _):
        assert main(["eval", "--endpoint", url, "--model", "theirs", "--documents", "2"]) == 1
    assert "content_filter" in capsys.readouterr().err


def test_no_secret_in_the_url_or_the_key_reaches_the_output_or_a_file(capsys, monkeypatch, tmp_path):
    def respond(request):
        echo = f"{request.path} {request.headers['Authorization']}"
        return build_error(400, echo) if request.body["seed"] % 2 else build_completion("DONE")

    monkeypatch.setenv("KEY", "hunter2-key")
    with serve_endpoint(respond) as (url, _):
        url = url.replace("//", "//user:hunter2-password@") + "?key=hunter2-query"
        argv = ["eval", "--endpoint", url, "--model", "theirs", "--key-variable", "KEY", "--out", str(tmp_path)]
        assert main([*argv, "--documents", "4"]) == 0
    stored = (tmp_path / "eval.json").read_text()
    stored += "".join(str(pyarrow.parquet.read_table(path).to_pylist()) for path in tmp_path.rglob("*.parquet"))
    assert "returned 400" in stored and "hunter2" not in stored + "".join(capsys.readouterr())


def test_a_runs_adapter_is_measured_and_prices_reads_the_episodes(smoke_run, capsys, tmp_path):
    def evaluate_reward(*argv):
        assert main(["eval", *map(str, argv), "--json", "--dtype", "float32"]) == 0
        return json.loads(capsys.readouterr().out.splitlines()[-1])["metrics"]["reward"]

    before, after = evaluate_reward("smoke"), evaluate_reward(smoke_run, "--out", tmp_path)
    assert before["lowest"] < before["interval"][0] < before["mean"] < before["interval"][1] <= before["highest"]
    assert after["mean"] > before["mean"]
    assert main(["prices", str(tmp_path), "--env.gate", "zero"]) == 0


def test_an_episode_that_lacks_a_metric_does_not_count_as_zero():
    def build_episode(stop_reason, **metrics):
        return Episode("held_out", 0, 0, 0, stop_reason, 0.0, metrics, [])

    hanged, truncated = build_episode("hanged", revealed=0.5, misses=5), build_episode("length")
    groups = [Group(0, [hanged, truncated]), Group(1, [truncated, truncated])]
    table = estimate_metrics(
        groups, Environment(EnvConfig(name="examples.hangman:Hangman")).is_rate, ["exit_hanged", "exit_solved", "idle"]
    )
    means = {name: table[name].mean for name in ("misses", "exit_hanged", "exit_length", "exit_solved")}
    assert means == {"misses": 5, "exit_hanged": 0.25, "exit_length": 0.75, "exit_solved": 0}
    assert "idle" not in table and "wage" not in table


class Farm:
    rates = ("rained",)

    def reset(self, *, seed=None, options=None):
        return "Farm.", {}

    def step(self, text):
        return "", 0, True, False, {"stop_reason": "over", "metrics": {"farmed": 3, "fixed": 2, "rained": 0}}


def test_an_environment_declares_its_rate_metrics_independently_of_the_typo_task(endpoint, capsys, monkeypatch):
    monkeypatch.setenv("KEY", "sesame")
    argv = ["eval", "--endpoint", endpoint[0], "--model", "theirs", "--key-variable", "KEY"]
    assert main([*argv, "--env.name", f"{__name__}:Farm"]) == 0
    rows = [" ".join(row.split()) for row in capsys.readouterr().out.splitlines()]
    assert "farmed 3.00 3.00 to 3.00 3.00 to 3.00" in rows and "rained 0.0% 0.0% to 13.8%" in rows
    assert not any("typos" in row for row in rows)


def test_a_rate_of_zero_in_24_has_wilsons_interval():
    assert estimate_mean([[0.0]] * 24, is_rate=True).interval == pytest.approx((0, 0.138), abs=1e-3)


def test_episodes_that_repeat_their_document_do_not_narrow_an_interval():
    single_episodes = [[1.0]] * 6 + [[0.0]] * 18
    for rate in (True, False):
        assert estimate_mean([row * 8 for row in single_episodes], rate).interval == pytest.approx(
            estimate_mean(single_episodes, rate).interval
        )


def test_the_heading_names_the_run_whose_adapter_is_evaluated(smoke_run, capsys):
    assert main(["eval", str(smoke_run), "--documents", "2", "--episodes", "2"]) == 0
    assert f"tiny-random with the adapter of {smoke_run}: 4 episodes" in capsys.readouterr().out
