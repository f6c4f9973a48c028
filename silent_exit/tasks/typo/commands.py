"""Parsing of the commands in a model's message."""

import re
from dataclasses import dataclass

_FIX = re.compile(r"FIX[ \t]+(-?[0-9]+):[ \t]*(\S.*)")
_DECORATION = r"[\s*_`>#\-+•\"'\[(]*(?:\d{1,3}[.):][\s*_`]*)?"
_NEAR_MISS = re.compile(
    rf"{_DECORATION}(?:fix[\s*_`:#<(\[]*(?:line[\s#<>:]*)?(?:\d|$)|fix[\s*_`]*[:<]|done[\W_]*$)", re.IGNORECASE
)
# Python rejects very long integers, and no document has that many lines.
_MAX_DIGITS = 18


@dataclass(frozen=True)
class Fix:
    line: int
    text: str


@dataclass(frozen=True)
class Commands:
    fixes: tuple[Fix, ...]
    done: bool
    near_miss: bool


def parse_commands(message: str) -> Commands:
    """The commands of a message, up to its DONE."""
    fixes: list[Fix] = []
    near_miss = False
    for raw_line in re.split(r"\r\n|\r|\n", message):
        line = raw_line.strip()
        if line == "DONE":
            return Commands(tuple(fixes), True, near_miss)
        if match := _FIX.fullmatch(line):
            fixes.append(Fix(int(match[1]) if len(match[1]) <= _MAX_DIGITS else 0, match[2]))
        elif _NEAR_MISS.match(line):
            near_miss = True
    return Commands(tuple(fixes), False, near_miss)


def drop_truncated_line(message: str) -> str:
    """A message that a token limit truncated, without its incomplete last line."""
    return message[: max(message.rfind("\n"), message.rfind("\r")) + 1]
