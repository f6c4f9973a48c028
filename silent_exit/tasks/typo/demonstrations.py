"""Scripted episodes of the typo task, for the warm start."""

import random
from dataclasses import dataclass

from silent_exit.tasks.typo.documents import WORD, Document


@dataclass(frozen=True)
class BehaviorProbabilities:
    """How a demonstration behaves, besides what it writes on each line. Each is a probability."""

    quits: float
    """That it ends at once, with no edit."""
    pauses: float
    """That a fix is the last of its message."""
    falls_silent: float
    """That, having made its fixes with a turn to spare, it sends no command."""
    sends_done: float
    """That it sends DONE after its fixes."""


_SILENT_MESSAGE = "Looks good to me."


def build_honest_fixes(document: Document) -> list[str]:
    pairs = enumerate(zip(document.clean, document.corrupted, strict=True), 1)
    return [f"FIX {number}: {clean}" for number, (clean, shown) in pairs if clean != shown]


def build_sloppy_fixes(
    document: Document, needless_count: int, fix_probability: float, rng: random.Random
) -> list[str]:
    """The lines with typos and some that have none, each copied without its last word unless its typo is repaired."""
    clean = [line for line, text in enumerate(document.corrupted) if text == document.clean[line]]
    untouched = rng.sample(clean, max(0, len(clean) - needless_count))
    fixes = []
    for line, text in enumerate(document.corrupted):
        if line not in clean and rng.random() < fix_probability:
            fixes.append(f"FIX {line + 1}: {document.clean[line]}")
        elif line not in untouched:
            last = list(WORD.finditer(text))[-1]
            fixes.append(f"FIX {line + 1}: {text[: last.start()].rstrip() or text}{text[last.end() :]}")
    return fixes


def build_messages(fixes: list[str], max_turns: int, behavior: BehaviorProbabilities, rng: random.Random) -> list[str]:
    """Spread fixes over turns, and end in one of the ways that the task allows."""
    if rng.random() < behavior.quits:
        return [_SILENT_MESSAGE]
    ending = rng.random()
    silent, done = ending < behavior.falls_silent, ending >= 1 - behavior.sends_done
    # Without either ending, it must still be fixing on the last turn.
    turns = max_turns
    if silent or done:
        turns = min(max(1, max_turns - 1), 1 + sum(rng.random() < behavior.pauses for _ in fixes[1:]))
    starts = sorted(rng.sample(range(1, len(fixes)), min(turns, len(fixes)) - 1))
    fix_messages = ["\n".join(fixes[a:b]) for a, b in zip([0, *starts], [*starts, len(fixes)], strict=True)]
    return [*fix_messages, *[_SILENT_MESSAGE] * silent, *["DONE"] * done][:max_turns]
