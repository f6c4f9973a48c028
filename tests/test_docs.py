import re
import shlex

import pytest

from silent_exit.base_config import iterate_fields
from silent_exit.cli.main import COMMANDS, parse_arguments
from silent_exit.config.loading import resolve_config
from silent_exit.config.run import RunConfig
from silent_exit.config.warm_start import resolve_warm_start_config
from silent_exit.environment.spec import list_metric_names
from silent_exit.environment.trial import inspect_environment
from silent_exit.errors import InvalidInputError
from tests.commands import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_reference_has_every_setting_with_its_default_and_meaning():
    page = (ROOT / "docs" / "settings.md").read_text()
    for name, field in iterate_fields(RunConfig):
        default = str(field.default).lower() if isinstance(field.default, bool) else field.default
        assert f"| `{name}` | {default} | {field.description} |" in page


def test_every_metric_is_explained():
    pages = (ROOT / "docs" / "training.md").read_text() + (ROOT / "docs" / "task.md").read_text()
    for name in list_metric_names(inspect_environment(resolve_config().env)):
        assert name == "step" or f"`{re.sub('/.*', '/*', name)}`" in pages


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_commands_parse(page):
    text = page.read_text()
    for target in re.findall(r"\]\((?!http|#)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    command_pattern = rf"(?:{'|'.join(COMMANDS)}) [^`\n]*"
    commands = re.findall(rf"^ *silent-exit ({command_pattern})", text.replace("\\\n", " "), re.MULTILINE)
    if page.name == "README.md":
        commands += re.findall(rf"`({command_pattern})`[ ,].*\|$", text, re.MULTILINE)
    for command in commands:
        validate_command(command)


def validate_command(command):
    settings = getattr(parse_arguments(shlex.split(command, comments=True)), "settings", {})
    if command.startswith("warm-start"):
        resolve_warm_start_config(settings)
    elif command.startswith("prices runs/hangman"):
        resolve_config({"env.name": "examples.hangman:Hangman"}, settings)
    else:
        resolve_config(settings)


def test_a_command_with_an_unknown_flag_fails_validation():
    with pytest.raises(InvalidInputError, match="Unknown setting no.such"):
        validate_command("train cpu --out runs/first --no.such.flag 1")
