"""Bad input ends a command with 2, before Ray or torch is imported, and leaves directories as they were."""

import json
import shutil
import subprocess
import sys

import pytest

from learner.model.tiny import write_tiny_model
from tests import commands
from tests.conftest import STEPS

PRINT_IMPORTS_SCRIPT = """
import sys
from silent_exit.cli.main import main
code = main(sys.argv[1:])
print(code, *(name for name in ("ray", "torch") if name in sys.modules))
"""


def run_invalid_command(*argv):
    command = [sys.executable, "-c", PRINT_IMPORTS_SCRIPT, *map(str, argv)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=commands.TIMEOUT_SECONDS)
    assert done.stdout.split() == ["2"], done.stdout + done.stderr
    return done.stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--env.gat zero", "Did you mean env.gate"),
        ("--steps many", "steps cannot be 'many'"),
        ("--env.k_typos 11", "above env.n_lines"),
        ("--env.corpus nowhere.txt", "there is no file"),
        ("--env.corpus pyproject.toml --env.n_lines 100", "need 500"),
        ("--env.name no.such:Thing", "does not import"),
        ("--adapter nowhere", "holds no adapter"),
        ("--adapter warm-start", "--lora.alpha 32"),
        ("--model not/a/model", "There is no model"),
        ("--model docs", "no config.json"),
    ],
)
def test_an_invalid_setting_is_rejected_before_torch_is_imported(flags, cause, tmp_path):
    assert cause in run_invalid_command("train", "smoke", "--out", tmp_path / "run", *flags.split())
    assert not (tmp_path / "run").exists()


def test_a_document_that_cannot_fit_the_context_is_rejected(tmp_path):
    message = run_invalid_command("train", "smoke", "--out", tmp_path / "run", "--env.n_lines", 200)
    assert "do not fit the context" in message and "sampling.max_tokens=24" in message


def test_an_unsupported_architecture_is_rejected_before_torch_is_imported(tmp_path):
    write_tiny_model(tmp_path)
    model_config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(model_config | {"attn_logit_softcapping": 50.0}))
    assert "soft-capping" in run_invalid_command("train", "smoke", "--out", tmp_path / "run", "--model", tmp_path)


def test_a_model_with_no_chat_template_is_rejected(tmp_path):
    write_tiny_model(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    assert "no chat template" in run_invalid_command("train", "smoke", "--out", tmp_path / "run", "--model", tmp_path)


@pytest.mark.parametrize("command", ["train smoke", "study gates --base smoke", "eval smoke", "warm-start"])
def test_a_directory_that_holds_something_else_is_left_unchanged(command, tmp_path):
    (tmp_path / "metrics.jsonl").write_text("mine")
    assert "already holds metrics.jsonl" in run_invalid_command(*command.split(), "--out", tmp_path)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("metrics.jsonl", "mine")]


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        (f"train smoke --steps {STEPS} --seed 1", "seed = 0, not 1"),
        ("train smoke --steps 2", f"steps = {STEPS}, not 2"),
        ("study gates --base smoke", "already holds"),
    ],
)
def test_a_directory_that_holds_another_run_is_left_unchanged(argv, cause, smoke_run, tmp_path):
    shutil.copytree(smoke_run, tmp_path, dirs_exist_ok=True)
    assert cause in run_invalid_command(*argv.split(), "--out", tmp_path)
    assert (tmp_path / "run.json").read_bytes() == (smoke_run / "run.json").read_bytes()


@pytest.mark.parametrize(
    ("flags", "cause"), [("--at 3", "only at"), ("--lora.rank 8", "cannot change lora.rank"), ("--steps 2", "--steps")]
)
def test_a_fork_that_cannot_be_made_is_rejected(flags, cause, smoke_run, tmp_path):
    assert cause in run_invalid_command("fork", smoke_run, "--out", tmp_path / "fork", *flags.split())


def test_credentials_in_a_uri_are_rejected_and_not_repeated():
    message = run_invalid_command("train", "smoke", "--out", "s3://id:hunter2@bucket/run")
    assert "AWS_SECRET_ACCESS_KEY" in message and "hunter2" not in message
