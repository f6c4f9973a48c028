"""The Ray that we start, and `ray job submit` to one that we did not."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import psutil
import pytest

from actors.runtime import cluster
from silent_exit.records.storage import Location
from silent_exit.records.study import read_study
from tests import commands
from tests.cluster import RAY, S3_KEYS, Cluster
from tests.commands import Command, find_actor_processes, read_records


def test_a_local_head_gets_its_private_settings_from_us_and_listens_on_loopback_alone(tmp_path):
    # Only the inherited settings are taken away. The head must get each of them again.
    unset_variables = dict.fromkeys([*cluster.LOCAL_HEAD_VARIABLES, *cluster.DRIVER_VARIABLES, "RAY_AUTH_TOKEN"])
    (tmp_path / "home").mkdir()
    argv = ("train", "smoke", "--steps", 10_000, "--out", tmp_path / "run")
    with Command(*argv, **unset_variables, HOME=str(tmp_path / "home")) as command:
        command.wait_until(lambda: read_records(tmp_path / "run"), "a step")
        processes = command.descendants()
        for name in ("gcs_server", "dashboard.py", "raylet"):
            actual = next(process for process in processes if name in " ".join(process.cmdline()[:3])).environ()
            assert actual["RAY_USAGE_STATS_ENABLED"] == actual["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
            assert actual["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] == "0"
            assert actual["RAY_USAGE_STATS_REPORT_URL"].startswith("http://127.0.0.1")
            assert actual["RAY_AUTH_MODE"] == "token" and len(actual["RAY_AUTH_TOKEN"]) >= 32
            assert os.path.isfile(f"{actual['HOME']}/ray_bootstrap_config.yaml")
        assert find_actor_processes(processes, "LearnerRank")
        for process in [psutil.Process(command.process.pid), *processes]:
            for connection in process.net_connections():
                assert connection.laddr.ip.endswith(("127.0.0.1", "::1")), (process.cmdline(), connection)
        command.process.terminate()
        command.assert_exit_code(143)
    assert not [path for path in (tmp_path / "home").rglob("*") if "ray" in path.name]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from a copy whose .gitignore hides a package directory."""
    directory = tmp_path_factory.mktemp("wheel")
    shutil.copytree(commands.ROOT, directory / "source", ignore=shutil.ignore_patterns(".*", "tests", "*.parquet"))
    (directory / "source" / ".gitignore").write_text("actors/\nconfigs/\n*.safetensors\n")
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", directory],
        cwd=directory / "source",
        check=True,
    )
    return next(directory.glob("*.whl"))


def test_the_wheel_holds_the_packages_presets_corpus_and_adapter(wheel):
    assert {
        "actors/runtime/pool.py",
        "learner/warm_start_adapter/adapter_model.safetensors",
        "silent_exit/configs/runs/cpu.toml",
        "silent_exit/configs/studies/gates.toml",
        "silent_exit/tasks/typo/corpus.txt",
    } <= set(zipfile.ZipFile(wheel).namelist())


def test_a_submitted_study_trains_on_two_ranks_across_nodes_and_stores_to_s3(wheel, s3, user_directory, tmp_path):
    shutil.copytree(user_directory, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("run", "home"))
    (tmp_path / "two.toml").write_text(
        'base = "smoke"\nseeds = 1\nsteps = 3\n[arms.free]\n[arms.zero]\nenv.gate = "zero"\n'
    )
    out = s3("job")

    # Each node installs the wheel, and has its dependencies already.
    packages = [f"${{RAY_RUNTIME_ENV_CREATE_WORKING_DIR}}/{Path(shutil.copy(wheel, tmp_path)).name}"]
    pip = {"packages": packages, "pip_install_options": ["--no-index", "--no-deps", "--ignore-installed"]}

    with Cluster(workers=2, dashboard=True, installed=False, **S3_KEYS) as nodes:

        def submit(*argv, **environment):
            runtime = json.dumps({"working_dir": str(tmp_path), "pip": pip})
            address = f"http://127.0.0.1:{nodes.dashboard_port}"
            done = subprocess.run(
                [RAY, "job", "submit", "--address", address, "--runtime-env-json", runtime, "--", *argv],
                env=os.environ | nodes.environment | environment,
                capture_output=True,
                text=True,
                timeout=commands.TIMEOUT_SECONDS,
            )
            return done.returncode, done.stdout + done.stderr

        code, output = submit("true", RAY_AUTH_TOKEN="wrong")
        assert code and "token" in output
        code, output = submit("silent-exit", "train", "smoke", "--out", "relative")
        assert code and "would vanish" in output, output
        code, output = submit(
            "silent-exit", "study", "two.toml", "--pool.ranks=2", "--pool.workers=2", "--pool.zero=2", "--out", out
        )
        assert code == 0, output
        logs = [file.read_bytes() for file in nodes.directory.glob("**/logs/*") if file.is_file()]

    for entry in read_study(Location.of(out)).runs:
        assert entry.finished and all(record["logprob_gap"] < 1e-3 for record in entry.run.metrics_history)
        assert "optimiser-1.safetensors" in (entry.run.directory / "checkpoints" / "000003").list_directory()
    assert "Wrote s3://" in commands.run_command("report", out)
    assert commands.run_command("watch", out, "--metric", "exit_length", "--json").count("alarm_step") == 2
    Location.of(out).copy_to(Location.of(tmp_path / "copy"))
    stored = [file.read_bytes() for file in (tmp_path / "copy").rglob("*") if file.is_file()]
    assert logs and not any(
        S3_KEYS["AWS_SECRET_ACCESS_KEY"].encode() in data for data in [*stored, *logs, output.encode()]
    )


def test_a_driver_under_uv_run_keeps_its_own_environment(tmp_path):
    if not (uv := shutil.which("uv")):
        pytest.skip("needs uv")
    argv = [uv, "run", "--no-project", "--python", sys.executable, commands.EXECUTABLE, "train", "smoke", "--steps=1"]
    subprocess.run([*argv, "--out", tmp_path / "run"], cwd=tmp_path, check=True, timeout=commands.TIMEOUT_SECONDS)
    assert len(read_records(tmp_path / "run")) == 1
