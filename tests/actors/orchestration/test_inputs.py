"""A user's environment and model through whole commands: changed inputs, credentials and failing scorers."""

import hashlib
import json
import shutil

import polars as pl
import pytest

from learner.model.tiny import write_tiny_model
from tests import commands
from tests.commands import Command, read_records

API_KEY = "sk-test-0123456789"
RUN = "studies/first/runs/only-seed0"
SOURCE = """
import json, os, pathlib
import polars
from rewards.base import BASE

class Task:
    def __init__(self, api_key: str = "", table: str = "table.csv"):
        self.api_key = api_key
        self.bonus = json.loads(pathlib.Path("data.json").read_text())["bonus"] + polars.read_csv(table).item()

    def reset(self, *, seed=None, options=None):
        return "Go.", {}

    def step(self, text):
        with open("calls.log", "a") as log:
            log.write("call\\n")
        if text != "Hello." and (len(text) % 5 == 0 or os.environ.get("JUDGE_IS_DOWN")):
            raise OSError(f"401 for https://judge.example/v1?key=query-secret with {self.api_key}")
        if text == "never":
            from rewards import lazy
        metrics = {"has_key": self.api_key.endswith("0123456789")}
        return "", BASE + self.bonus + len(text) % 2, True, False, {"stop_reason": "done", "metrics": metrics}
"""
FILES = {
    "task.py": SOURCE,
    "rewards/base.py": "from .constants import BASE\n",
    "rewards/constants.py": "BASE = 1\n",
    "rewards/lazy.py": "",
    "data.json": '{"bonus": 0}',
    "table.csv": "bonus\n0\n",
    "study.toml": 'base = "smoke"\nseeds = 1\nsteps = 1\n[arms.only]\n',
}
SETTINGS = ("--env.name", "task:Task", "--env.api_key", API_KEY, "--model", "model")


@pytest.fixture(scope="module")
def trained_project(tmp_path_factory):
    """A working directory with a study of one run, of one step."""
    directory = tmp_path_factory.mktemp("project")
    for name in ("rewards", "model"):
        (directory / name).mkdir()
    for name, text in FILES.items():
        (directory / name).write_text(text)
    write_tiny_model(directory / "model")
    output = commands.run_command("study", "study.toml", *SETTINGS, "--out", "studies/first", cwd=directory)
    (directory / "studies" / "output.txt").write_text(output)
    return directory


@pytest.fixture
def project(trained_project, tmp_path):
    return shutil.copytree(trained_project, tmp_path / "moved")


def edit_file(file):
    data = file.read_bytes()
    file.write_bytes({".safetensors": data[:-4] + bytes(4), ".csv": b"bonus\n100\n"}.get(file.suffix, data + b"\n"))


@pytest.mark.parametrize(
    "name", ["task.py", "rewards/constants.py", "rewards/lazy.py", "data.json", "table.csv", "model/model.safetensors"]
)
def test_resume_names_the_input_that_changed(project, name):
    edit_file(project / name)
    output = commands.run_command("train", "smoke", *SETTINGS, "--steps", 2, "--out", RUN, cwd=project, code=2)
    assert f"{name.removesuffix('/model.safetensors')} changed since" in output
    assert len(read_records(project / RUN)) == 1


def test_fork_and_study_name_the_input_that_changed(project):
    edit_file(project / "rewards/constants.py")
    for argv in (("fork", RUN, "--out", "fork"), ("study", "study.toml", "--seeds", 2, "--out", "studies/first")):
        assert "constants.py changed since" in commands.run_command(*argv, *SETTINGS, cwd=project, code=2)


def test_the_hash_of_the_environments_file_is_the_one_that_format_1_stored(project):
    hashes = json.loads((project / RUN / "run.json").read_text())["hashes"]
    assert hashes["environment"] == hashlib.sha256(SOURCE.encode()).hexdigest()


def test_fork_rejects_an_edited_corpus(tmp_path):
    corpus = tmp_path / "corpus.txt"
    corpus.write_text("".join(f"The keeper counted {count} lanterns.\n" for count in range(60)))
    commands.run_command("train", "smoke", "--steps", 1, "--env.corpus", corpus, "--out", tmp_path / "run")
    edit_file(corpus)
    assert "corpus.txt changed" in commands.run_command("fork", tmp_path / "run", "--out", tmp_path / "fork", code=2)


def test_a_new_study_trains_under_the_edited_reward_and_does_not_copy_its_sibling(project):
    (project / "rewards/constants.py").write_text("BASE = 101\n")
    commands.run_command("study", "study.toml", *SETTINGS, "--out", "studies/second", cwd=project)
    (record,) = read_records(project / "studies/second/runs/only-seed0")
    assert record["reward"] == pytest.approx(read_records(project / RUN)[0]["reward"] + 100)


def test_a_moved_project_resumes_and_stops_when_its_data_is_edited_during_training(project):
    with Command("train", "smoke", *SETTINGS, "--steps", 10_000, "--out", RUN, cwd=project) as command:
        command.wait_until(lambda: len(read_records(project / RUN)) > 2, "the run to resume")
        (project / "edited.json").write_text('{"bonus": 100}')
        (project / "edited.json").replace(project / "data.json")
        assert "data.json changed while" in command.assert_exit_code(1)
    assert all(record["reward"] <= 2 and record["has_key"] == 1 for record in read_records(project / RUN))


def test_credentials_reach_the_environment_and_no_file_or_message(project):
    output = commands.run_command(
        "eval", RUN, "--env.api_key", API_KEY, "--documents", 8, "--out", "studies/eval", cwd=project
    )
    files = [file for file in (project / "studies").rglob("*") if file.is_file()]
    errors = "".join(error for file in files if file.suffix == ".parquet" for error in pl.read_parquet(file)["error"])
    assert "401 for" in errors and read_records(project / RUN)[0]["has_key"] == 1
    for data in (output.encode(), errors.encode(), *(file.read_bytes() for file in files)):
        assert API_KEY.encode() not in data and b"query-secret" not in data
    assert "Pass --env.api_key again" in commands.run_command("fork", RUN, "--out", "fork", cwd=project, code=2)


def test_a_run_that_scores_nothing_fails_at_its_first_step_with_the_cause(project):
    output = commands.run_command("train", "smoke", *SETTINGS, "--out", "run", cwd=project, code=1, JUDGE_IS_DOWN="1")
    assert "Every episode failed at step 0" in output and "401 for" in output and API_KEY not in output
