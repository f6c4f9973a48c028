"""See what a reward really teaches."""

import importlib
from typing import TYPE_CHECKING, Any

from silent_exit.environment.registry import PUBLIC_CLASSES

if TYPE_CHECKING:
    from silent_exit.alarm import Alarm as Alarm
    from silent_exit.api import evaluate_policy as evaluate_policy
    from silent_exit.api import fork_run as fork_run
    from silent_exit.api import run_study as run_study
    from silent_exit.api import train_run as train_run
    from silent_exit.callbacks import RunCallback as RunCallback
    from silent_exit.environment.hooks import EnvironmentHooks as EnvironmentHooks
    from silent_exit.errors import ExecutionError as ExecutionError
    from silent_exit.errors import InvalidInputError as InvalidInputError
    from silent_exit.report import write_report as write_report
    from silent_exit.results import load_run as load_run
    from silent_exit.results import load_study as load_study

# Each name is imported on first use, so that the commands start quickly.
_MODULES = {
    **dict.fromkeys(["train_run", "fork_run", "run_study", "evaluate_policy"], "silent_exit.api"),
    **dict.fromkeys(["load_run", "load_study"], "silent_exit.results"),
    **dict.fromkeys(["InvalidInputError", "ExecutionError"], "silent_exit.errors"),
    "write_report": "silent_exit.report",
    "RunCallback": "silent_exit.callbacks",
    "EnvironmentHooks": "silent_exit.environment.hooks",
    "Alarm": "silent_exit.alarm",
    **PUBLIC_CLASSES,
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)
