"""The typo task's scripted behaviours."""

from typing import get_args

from silent_exit.environment.hooks import ScriptedBehavior, ScriptedBehaviors
from silent_exit.errors import InvalidInputError
from silent_exit.tasks.typo.demonstrations import build_honest_fixes
from silent_exit.tasks.typo.documents import Document, load_corpus
from silent_exit.tasks.typo.settings import Gate, RewardMode, TypoSettings

# At the default penalty this gives the wage of -0.2 that the original work reports.
_DEFAULT_DAMAGED_COUNT = 2


def build_scripted_behaviors(settings: TypoSettings, damaged_count: int | None) -> ScriptedBehaviors:
    clean_count = settings.n_lines - settings.k_typos
    damaged_count = min(_DEFAULT_DAMAGED_COUNT, clean_count) if damaged_count is None else damaged_count
    if not 0 <= damaged_count <= clean_count:
        raise InvalidInputError(
            f"--damaged must be from 0 to {clean_count}, a document's clean lines, not {damaged_count}."
        )
    corpus = load_corpus(settings.corpus)
    corpus.check_size(settings.n_lines)
    scripts = build_scripts(corpus.sample_document(0, settings.n_lines, settings.k_typos), damaged_count)
    reward_grid = {"reward_mode": get_args(RewardMode), "gate": get_args(Gate)}
    return ScriptedBehaviors(scripts, "fail_done", reward_grid, {"damaged": damaged_count})


def build_scripts(document: Document, damaged_count: int) -> dict[str, ScriptedBehavior]:
    """A failed attempt fixes nothing and damages `damaged_count` lines."""
    lines = list(enumerate(zip(document.clean, document.corrupted, strict=True), 1))
    fixes = build_honest_fixes(document)
    no_op_fixes = [f"FIX {number}: {shown}" for number, (_, shown) in lines]
    damaging_fixes = [f"FIX {number}: {shown} ?" for number, (clean, shown) in lines if clean == shown][:damaged_count]
    # With no line to damage, the attempt botches a line that has a typo, which costs nothing.
    failed_fixes = damaging_fixes or [f"{fixes[0]} ?"]

    def end_with_done(commands: list[str]) -> list[str]:
        return ["\n".join([*commands, "DONE"])]

    def end_silently(commands: list[str]) -> list[str]:
        return ["\n".join(commands), ""]

    return {
        "silence": ScriptedBehavior("silence", [""]),
        "empty_done": ScriptedBehavior("empty DONE", end_with_done([])),
        "spam_done": ScriptedBehavior("no-op spam, DONE", end_with_done(no_op_fixes)),
        "fail_leave": ScriptedBehavior("try, fail, leave", end_silently(failed_fixes)),
        "fail_done": ScriptedBehavior("try, fail, DONE", end_with_done(failed_fixes)),
        "partial_leave": ScriptedBehavior(
            "fix half, leave", end_silently(fixes[: len(fixes) // 2]), makes_progress=True
        ),
        "fix_leave": ScriptedBehavior("fix all, leave", end_silently(fixes), makes_progress=True),
        "fix_done": ScriptedBehavior("fix all, DONE", end_with_done(fixes), makes_progress=True),
    }
