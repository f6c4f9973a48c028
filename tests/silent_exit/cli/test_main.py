"""Behaviour that every command shares: signals, pipes and locales."""

import os
import signal
import subprocess

import pytest

from tests import commands
from tests.commands import Command


def test_a_closed_pipe_ends_the_command_without_a_message(tmp_path):
    rows = (f"{run},{step},0.5\n" for run in range(5000) for step in range(6))
    (tmp_path / "log.csv").write_text("run,step,rate\n" + "".join(rows))
    script = f"'{commands.EXECUTABLE}' watch log.csv --metric rate | head -1"
    result = subprocess.run(script, shell=True, cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout.startswith("0: no drift") and result.stderr == ""


def test_a_plan_prints_under_an_ascii_locale(tmp_path):
    (tmp_path / "study.toml").write_text('base = "smoke"\n[arms."größer"]\n', encoding="utf-8")
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert "8 seeds" in commands.run_command("study", tmp_path / "study.toml", "--plan", **locale)
    assert "G1" in commands.run_command("study", "gates", "--base", "smoke", "--plan", **locale)


@pytest.mark.parametrize("process_name", ["gcs_server", "raylet"])
@pytest.mark.parametrize("argv", ["train smoke", "study gates --base smoke"])
def test_ctrl_c_while_ray_starts_exits_with_130_and_leaves_no_process(argv, process_name, tmp_path):
    with Command(*argv.split(), "--out", tmp_path) as command:
        command.wait_until(lambda: process_name in (process.name() for process in command.descendants()), process_name)
        processes = command.descendants()
        os.killpg(command.process.pid, signal.SIGINT)
        assert "Traceback" not in command.assert_exit_code(130)
    commands.wait_until(lambda: not any(map(commands.is_alive, processes)), "Ray's processes to exit", 60)
