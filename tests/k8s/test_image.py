"""The image as far as it can be checked without building it."""

import re
import tomllib

from tests.commands import ROOT
from tests.k8s.manifests import DOCKERFILE

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def test_the_build_context_holds_what_the_wheel_needs_and_nothing_else():
    rules = [line for line in (ROOT / ".dockerignore").read_text().splitlines() if not line.startswith("#")]
    wheel = PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]
    needed = {"pyproject.toml", "LICENSE", PROJECT["project"]["readme"], *wheel["packages"], *wheel["force-include"]}
    assert rules[0] == "*"
    assert {rule[1:] for rule in rules if rule.startswith("!")} == needed


def test_the_extra_that_it_installs_exists():
    (extra,) = re.findall(r"--extra (\w+)", DOCKERFILE)
    assert extra in PROJECT["project"]["optional-dependencies"]


def test_its_python_is_the_projects():
    assert re.findall(r"--python (\S+)", DOCKERFILE) == (ROOT / ".python-version").read_text().split()


def test_a_head_finds_the_file_that_keeps_it_from_cloud_metadata_addresses():
    (home,) = re.findall(r"\bHOME=(\S+)", DOCKERFILE)
    assert f"> {home}/ray_bootstrap_config.yaml" in DOCKERFILE
