"""The built-in environments. Nothing else outside `silent_exit.tasks` names one."""

from typing import NamedTuple


class BuiltInEnvironment(NamedTuple):
    """Import paths, each as module:Class."""

    env_class: str
    settings_class: str
    hooks_class: str


BUILT_IN_ENVIRONMENTS = {
    "typo": BuiltInEnvironment(
        "silent_exit.tasks.typo.env:TypoEnv",
        "silent_exit.tasks.typo.settings:TypoSettings",
        "silent_exit.tasks.typo.hooks:TypoHooks",
    )
}
DEFAULT_ENVIRONMENT = "typo"
PUBLIC_CLASSES = {"TypoEnv": "silent_exit.tasks.typo.env"}
"""The modules of the classes that `silent_exit` exports."""
FORMAT_1_SETTINGS = {"typo": {"instructions": "brief"}}
"""For each setting that format 1 did not store, the value that its runs had."""
