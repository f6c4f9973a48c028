"""Upgrade of run.json, study.json and eval.json from earlier formats, in memory."""

from collections.abc import Iterable
from typing import Any

from silent_exit.config.run import RunConfig
from silent_exit.environment.registry import DEFAULT_ENVIRONMENT, FORMAT_1_SETTINGS


def migrate_record(record: dict[str, Any]) -> dict[str, Any]:
    if record["format"] == 1:
        for owner in record["study"]["arms"] if "study" in record else [record]:
            env = owner["config"]["env"]
            owner["config"]["env"] = env | {
                key: env.get(key, value) for key, value in FORMAT_1_SETTINGS.get(env["name"], {}).items()
            }
        record["format"] = 2
    return record


def get_stored_defaults(stored_configs: Iterable[RunConfig]) -> dict[str, Any]:
    """The lowest layer of settings for a command that resumes these runs.

    Where a default has changed since format 1, the runs keep their stored value, so that the same command resumes them.
    """
    stored_settings = [config.env.settings for config in stored_configs if config.env.name == DEFAULT_ENVIRONMENT]
    values = {
        key: {settings.get(key) for settings in stored_settings} for key in FORMAT_1_SETTINGS[DEFAULT_ENVIRONMENT]
    }
    return {f"env.{key}": distinct.pop() for key, distinct in values.items() if len(distinct) == 1}
