"""`actors` and `learner` are common words, so a user's project may have modules with those names.

Our two packages have empty `__init__` modules, and are imported only as `learner.something`. So one module object can
serve both: its `__path__` finds our submodules and the user's, and its attributes are the user's.
"""

import functools
import importlib.machinery
import os
import pkgutil
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from silent_exit.errors import InvalidInputError

_ROOT = Path(__file__).resolve().parents[1]
_PACKAGE_NAMES = ("learner", "actors")


def register_packages() -> None:
    """Make our submodules importable, whatever is earlier on sys.path or has been imported under the same name."""
    for name in _PACKAGE_NAMES:
        own_directory = str(_ROOT / name)
        if name not in sys.modules:
            sys.modules[name] = ModuleType(name)
            sys.modules[name].__spec__ = importlib.machinery.PathFinder.find_spec(name, [str(_ROOT)])
        module = sys.modules[name]
        if not vars(module).get("__file__") or Path(str(module.__file__)).resolve().parent == _ROOT / name:
            # The user's module is executed only when it is used, since it may be a script.
            user_spec = _find_user_spec(name)
            module.__path__ = [own_directory, *(user_spec and user_spec.submodule_search_locations or ())]
            vars(module)["__getattr__"] = functools.partial(_get_user_attribute, module)
        elif own_directory not in vars(module).get("__path__", ()):
            _check_name_collisions(name, list(vars(module).get("__path__", ())))
            module.__path__ = [own_directory, *vars(module).get("__path__", ())]


def load_user_module(name: str) -> None:
    """If `name` is one of our packages and the user has a module of that name, execute it in the shared module."""
    if name not in _PACKAGE_NAMES:
        return
    register_packages()
    module, spec = sys.modules[name], _find_user_spec(name)
    if spec and vars(module).get("__file__") != (spec.origin or ""):
        _check_name_collisions(name, list(spec.submodule_search_locations or ()))
        if isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            previous = dict(vars(module))
            vars(module).pop("__getattr__", None)
            module.__spec__, module.__file__, module.__package__ = spec, spec.origin, name
            try:
                spec.loader.exec_module(module)
            except BaseException:
                vars(module).pop("__file__")
                vars(module).update(previous)
                raise


def _find_user_spec(name: str) -> importlib.machinery.ModuleSpec | None:
    # Besides our installation, the working directory may be a checkout of this project.
    directories = [path for path in [*sys.path, os.getcwd()] if not Path(path, __package__, "namespace.py").exists()]
    return importlib.machinery.PathFinder.find_spec(name, directories)


def _list_submodules(directories: list[str]) -> set[str]:
    return {module.name for module in pkgutil.iter_modules(directories)}


def _check_name_collisions(name: str, user_directories: list[str]) -> None:
    if collisions := _list_submodules(user_directories) & _list_submodules([str(_ROOT / name)]):
        raise InvalidInputError(
            f"Your module {name}.{min(collisions)} has the name of one of silent-exit's. Rename it or its package."
        )


def _get_user_attribute(module: ModuleType, attribute: str) -> Any:
    is_introspection = attribute.startswith("_") and attribute != "__all__"
    if not is_introspection and attribute not in _list_submodules([str(_ROOT / module.__name__)]):
        load_user_module(module.__name__)
    if attribute not in vars(module):
        raise AttributeError(f"module {module.__name__!r} has no attribute {attribute!r}")
    return vars(module)[attribute]
