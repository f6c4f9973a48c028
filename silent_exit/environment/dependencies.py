"""Discovery of the source and data files of a user's environment."""

import ast
import contextlib
import importlib.util
import inspect
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from silent_exit.environment.config import EnvConfig
from silent_exit.environment.contract import Environment
from silent_exit.environment.file_access import ACCESS_BY_ENVIRONMENT
from silent_exit.environment.loading import load_environment_class

_OWN_PACKAGES = [Path(__file__).resolve().parents[2] / name for name in ("silent_exit", "learner", "actors")]
_SYSTEM_DIRECTORIES = [Path(sysconfig.get_path("stdlib")), *map(Path, ("/proc", "/sys", "/dev", "/etc", "/run"))]
_MAX_PATH_LENGTH = 255


@dataclass(frozen=True)
class Dependencies:
    root: Path
    """The directory that holds the environment's top-level module or package."""
    class_file: Path
    modules: set[Path]
    data_files: set[Path]
    data_directories: dict[Path, list[Path]]
    """Each directory that a setting names and that the environment read from, with all its files."""


def find_dependencies(config: EnvConfig) -> Dependencies:
    """Call it after the trial episode, which shows the files that the environment opens."""
    module_name, env_class = config.name.partition(":")[0], load_environment_class(config.name)
    module_file = Path(inspect.getfile(sys.modules[module_name]))
    root = module_file.parents[module_name.count(".") + (module_file.name == "__init__.py")]
    package_directory = root / module_name.partition(".")[0]

    def is_local(path: Path) -> bool:
        """False for libraries, system files, caches and hidden files, which is where credentials are kept."""
        if any(map(path.resolve().is_relative_to, _OWN_PACKAGES)) or "__pycache__" in path.parts:
            return False
        if path == module_file or path.is_relative_to(package_directory):
            return not path.name.startswith(".")
        if {"site-packages", "dist-packages"}.intersection(path.parts):
            return False
        if path.is_relative_to(root):
            return not any(part.startswith(".") for part in path.relative_to(root).parts)
        return not (
            any(part.startswith(".") for part in path.parts) or any(map(path.is_relative_to, _SYSTEM_DIRECTORIES))
        )

    access = ACCESS_BY_ENVIRONMENT[config.name]
    with Environment(config) as env:
        outputs = access.written | {Path(path).expanduser().absolute() for path in env.get_declared("output_files")}
    named_paths = set(_find_paths(config.settings))
    read_files = {path for path in map(_get_source_file, access.read) if path.is_file() and is_local(path)}
    input_files = {
        path
        for path in read_files | set(filter(Path.is_file, named_paths))
        if not any(map(path.is_relative_to, outputs))
    }
    data_files = {path for path in input_files if path.suffix != ".py"}
    data_directories = {
        directory: [path for path in directory.rglob("*") if path.is_file() and is_local(path)]
        for directory in filter(Path.is_dir, named_paths)
        if any(path.is_relative_to(directory) for path in data_files)
        # The working directory also holds the runs.
        and not any(path.is_relative_to(directory) for path in (root, Path.cwd(), *outputs))
    }

    modules: dict[Path, str] = {}
    pending = [module_name, *(base.__module__ for base in env_class.__mro__)]
    for name in pending:
        for file, package in _find_module_files(name):
            if file not in modules and is_local(file):
                modules[file] = package
                pending += _parse_imports(file, package)
    class_file = Path(inspect.getfile(env_class))
    return Dependencies(root, class_file, {*modules, *input_files} - data_files, data_files, data_directories)


def _find_paths(value: Any) -> Iterator[Path]:
    """The existing paths among the values of settings."""
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _find_paths(item)
    elif isinstance(value, str | Path) and 0 < len(str(value)) <= _MAX_PATH_LENGTH:
        with contextlib.suppress(RuntimeError):  # text that begins with ~ and names no user
            if (path := Path(value).expanduser().absolute()).exists():
                yield path


def _get_source_file(path: Path) -> Path:
    with contextlib.suppress(ValueError):
        return Path(importlib.util.source_from_cache(str(path)))
    return path


def _find_module_files(name: str) -> Iterator[tuple[Path, str]]:
    """The file and the package of each module that `import name` would execute. Nothing is imported."""
    package, *submodules = name.split(".")
    try:
        spec = importlib.util.find_spec(package)
    except ImportError, ValueError:
        return
    if spec is None:
        return
    directories = [Path(directory) for directory in spec.submodule_search_locations or ()]
    if spec.has_location:
        yield Path(str(spec.origin)), package if directories else ""
    for submodule in submodules:
        directories = [directory / submodule for directory in directories]
        for directory in directories:
            candidates = {directory / "__init__.py": f"{package}.{submodule}", directory.with_suffix(".py"): package}
            yield from ((file, owner) for file, owner in candidates.items() if file.is_file())
        package += f".{submodule}"


def _parse_imports(file: Path, package: str) -> Iterable[str]:
    """Every module that `file` may import, inside functions too."""
    with contextlib.suppress(SyntaxError, ValueError):  # a compiled extension has no source to parse
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                with contextlib.suppress(ImportError):
                    parent = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                    yield from (f"{parent}.{alias.name}" for alias in node.names)
