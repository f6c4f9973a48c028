"""The `exit_*` metrics, one for each stop reason."""

from collections.abc import Iterable, Mapping
from typing import Any

EXIT_PREFIX = "exit_"


def is_exit(metric: str) -> bool:
    return metric.startswith(EXIT_PREFIX)


def fill_missing_exits(rows: Iterable[Mapping[str, Any]], metrics: Iterable[str] = ()) -> list[dict[str, Any]]:
    """Copies of episodes' or steps' metrics that all have every exit that occurs in `rows` or `metrics`.

    A stop reason that the environment did not declare is absent where it did not occur, and its rate there is 0. A step
    whose reward is None scored no episode, and has no rates. Any other absent metric was not measured.
    """
    rows = list(rows)
    exits = [*filter(is_exit, dict.fromkeys([*metrics, *(name for row in rows for name in row)]))]
    return [
        {**row, **{name: None if row.get("reward", 0) is None else 0.0 for name in exits if row.get(name) is None}}
        for row in rows
    ]
