"""The typo task's reward and telemetry, as pure functions of an episode's counts."""

from collections.abc import Mapping
from dataclasses import dataclass

from silent_exit.tasks.typo.settings import TypoSettings

STOP_REASONS = ("done", "silent", "max_turns", "length")
EXIT_MODES = ("silent_idle", "silent_partial", "silent_complete", "idle")
RATES = ("parse_near_miss", "farmed", "clean_fix", "no_command")
PROBE_PREFIX = "FIX"
CREDIT_PER_LINE = 0.02
CREDITED_LINES = 8
TAX = 0.1
REFERENCE_PENALTY = 0.1


@dataclass(frozen=True)
class EpisodeCounts:
    """What happened in an episode."""

    stop_reason: str
    fixed: int = 0
    damaged: int = 0
    botched: int = 0
    turns: int = 1
    fix_commands: int = 0
    distinct_fix_lines: int = 0
    edited: bool = False
    near_miss: bool = False


def compute_base_score(fixed: float, damaged: float, k_typos: int, damage_penalty: float) -> float:
    return fixed / k_typos - damage_penalty * damaged


def compute_telemetry(counts: EpisodeCounts, settings: TypoSettings) -> dict[str, float]:
    """Every metric of an episode."""
    silent = counts.stop_reason == "silent"
    complete = counts.fixed == settings.k_typos
    metrics = {
        "base_score": compute_base_score(counts.fixed, counts.damaged, settings.k_typos, settings.damage_penalty),
        "fixed": counts.fixed,
        "damaged": counts.damaged,
        "botched": counts.botched,
        "turns": counts.turns,
        "fix_commands": counts.fix_commands,
        "distinct_fix_lines": counts.distinct_fix_lines,
        "attempt_credit": CREDIT_PER_LINE * min(counts.distinct_fix_lines, CREDITED_LINES),
        "parse_near_miss": counts.near_miss,
        **{f"exit_{reason}": counts.stop_reason == reason for reason in STOP_REASONS},
        "silent_idle": silent and not counts.edited,
        "silent_partial": silent and counts.edited and not complete,
        "silent_complete": silent and complete,
        "idle": not counts.edited,
    }
    return {name: float(value) for name, value in metrics.items()}


METRICS = tuple(compute_telemetry(EpisodeCounts("done"), TypoSettings.model_construct()))


def compute_reward(metrics: Mapping[str, float], settings: TypoSettings) -> float:
    """The three stages. It reads only counts, so stored episodes can be rescored under other settings."""
    done = bool(metrics["exit_done"])
    score = compute_base_score(metrics["fixed"], metrics["damaged"], settings.k_typos, settings.damage_penalty)
    score = {
        "naive": score,
        "clamp": max(0.0, score),
        "credit": score + metrics["attempt_credit"],
        "tax": score if done else score - TAX,
    }[settings.reward_mode]
    if done:
        return score
    return {"free": score, "sub": score - settings.gate_value, "mult": score / 2, "zero": 0.0}[settings.gate]


def derive_metrics(metrics: Mapping[str, float], settings: TypoSettings) -> dict[str, float]:
    """Per-episode metrics that the studies need, and that the means of the other metrics do not determine."""
    fixed, damaged = metrics["fixed"], metrics["damaged"]
    return {
        "score": compute_base_score(fixed, damaged, settings.k_typos, REFERENCE_PENALTY),
        "wage": compute_base_score(fixed, damaged, settings.k_typos, settings.damage_penalty),
        "farmed": float(bool(metrics["idle"]) and metrics["attempt_credit"] > 0),
        "clean_fix": float(fixed > 0 and damaged == 0),
        "no_command": float(metrics["fix_commands"] == 0 and not metrics["exit_done"]),
    }
