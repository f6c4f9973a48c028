"""Running `silent-exit` as users do, and looking at what it starts and leaves."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]
EXECUTABLE = str(Path(sys.executable).with_name("silent-exit"))
TIMEOUT_SECONDS = int(os.environ.get("TEST_PATIENCE", 400))
GPUS = os.environ.get("CUDA_VISIBLE_DEVICES")
"""A command sees no GPU unless it is given this, since only on a CPU does a run repeat digit for digit."""


def wait_until(condition, description, seconds=TIMEOUT_SECONDS, interval=0.005):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {description}"
        time.sleep(interval)
    return result


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def find_actor_processes(processes, title):
    """Those of `processes` that are Ray actors of a class."""
    actual = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            if " ".join(process.cmdline()).startswith(f"ray::{title}"):
                actual.append(process)
    return actual


class Command:
    def __init__(self, *argv, cwd=ROOT, **environment):
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""} | environment
        self.process = subprocess.Popen(
            [EXECUTABLE, *map(str, argv)],
            cwd=cwd,
            env={name: value for name, value in environment.items() if value is not None},
            stdout=self._log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self._log.close()

    @property
    def output(self):
        self._log.seek(0)
        return self._log.read()

    def wait_until(self, condition, description):
        def check():
            assert self.process.poll() is None, self.output
            return condition()

        return wait_until(check, description)

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def assert_exit_code(self, code):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(TIMEOUT_SECONDS)
        assert self.process.returncode == code, self.output
        return self.output


def run_command(*argv, code=0, **options):
    with Command(*argv, **options) as command:
        return command.assert_exit_code(code)


def read_records(directory):
    file = Path(directory, "metrics.jsonl")
    return [json.loads(row) for row in file.read_text().split("\n")[:-1]] if file.exists() else []


def drop_timings(rows):
    return [{name: value for name, value in row.items() if not name.startswith("seconds")} for row in rows]


def assert_same_run(one, other):
    assert drop_timings(read_records(one)) == drop_timings(read_records(other)) != []
    for part in ("episodes", "adapter"):
        files = [
            {file.name: file.read_bytes() for file in Path(directory, part).iterdir()} for directory in (one, other)
        ]
        assert files[0] == files[1], part
