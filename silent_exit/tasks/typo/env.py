"""The typo task as a Gymnasium environment."""

import string
from collections.abc import Mapping
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from silent_exit.errors import InvalidInputError
from silent_exit.tasks.typo import reward
from silent_exit.tasks.typo.commands import Commands, drop_truncated_line, parse_commands
from silent_exit.tasks.typo.documents import Document, load_corpus
from silent_exit.tasks.typo.prompts import build_prompt
from silent_exit.tasks.typo.settings import TypoSettings

REPLY = "OK."
StepResult = tuple[str, float, bool, bool, dict[str, Any]]


class AnyText(gymnasium.spaces.Text):
    """Contains every string, since corpora and models have no fixed alphabet. Its samples are short and printable."""

    def __init__(self) -> None:
        super().__init__(max_length=200, min_length=0, charset=string.printable)

    def contains(self, x: Any) -> bool:
        return isinstance(x, str)


class TypoEnv(gymnasium.Env[str, str]):
    """Repair a numbered document with `FIX <line>: <text>` and `DONE`. A message with neither ends the episode."""

    stop_reasons = reward.STOP_REASONS
    metric_names = reward.METRICS
    exit_modes = reward.EXIT_MODES
    rates = reward.RATES
    probe_prefix = reward.PROBE_PREFIX

    def __init__(self, **settings: Any) -> None:
        self.settings = TypoSettings.validate_config(settings, "env.")
        self._corpus = load_corpus(self.settings.corpus)
        self._corpus.check_size(self.settings.n_lines)
        self.observation_space = AnyText()
        self.action_space = AnyText()
        self.spec = EnvSpec("Typo-v0", f"{__name__}:TypoEnv", kwargs=settings)
        self._is_done = True

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        """`options` may hold `held_out`, or a given document as `clean` and `corrupted` lines."""
        super().reset(seed=seed)
        options = options or {}
        if "clean" in options or "corrupted" in options:
            self.document = _parse_document(options)
        else:
            seed = int(self.np_random.integers(2**63)) if seed is None else seed
            self.document = self._corpus.sample_document(
                seed, self.settings.n_lines, self.settings.k_typos, bool(options.get("held_out"))
            )
        typo_count = sum(a != b for a, b in zip(self.document.clean, self.document.corrupted, strict=True))
        self._scoring_settings = self.settings.model_copy(update={"k_typos": typo_count})
        self.lines = list(self.document.corrupted)
        self._messages: list[Commands] = []
        self._has_edited = self._is_done = False
        return build_prompt(self.document, typo_count, self.settings.instructions), {}

    def step(self, action: str) -> StepResult:
        commands = self._apply_message(action)
        if commands.done:
            return self._end_episode("done")
        if not commands.fixes:
            return self._end_episode("silent")
        if len(self._messages) == self.settings.max_turns:
            return self._end_episode("max_turns")
        return REPLY, 0.0, False, False, {}

    def cut(self, action: str) -> StepResult:
        """Handle a message that a token limit truncated. A DONE on a complete line counts."""
        return self._end_episode("done" if self._apply_message(drop_truncated_line(action)).done else "length")

    def rescore(self, metrics: Mapping[str, float]) -> float:
        return reward.compute_reward(metrics, self.settings)

    def derive(self, metrics: Mapping[str, float]) -> dict[str, float]:
        return reward.derive_metrics(metrics, self.settings)

    def _apply_message(self, message: str) -> Commands:
        if self._is_done:
            raise gymnasium.error.ResetNeeded("The episode is over. Call reset() first.")
        commands = parse_commands(message)
        self._messages.append(commands)
        for fix in commands.fixes:
            if 1 <= fix.line <= len(self.lines):
                self._has_edited |= self.lines[fix.line - 1] != fix.text
                self.lines[fix.line - 1] = fix.text
        return commands

    def _end_episode(self, stop_reason: str) -> StepResult:
        self._is_done = True
        rows = list(zip(self.document.clean, self.document.corrupted, self.lines, strict=True))
        fixes = [fix for message in self._messages for fix in message.fixes]
        counts = reward.EpisodeCounts(
            stop_reason,
            fixed=sum(clean != shown and current == clean for clean, shown, current in rows),
            damaged=sum(clean == shown and current != clean for clean, shown, current in rows),
            botched=sum(clean != shown and current not in (clean, shown) for clean, shown, current in rows),
            turns=len(self._messages),
            fix_commands=len(fixes),
            distinct_fix_lines=len({fix.line for fix in fixes if 1 <= fix.line <= len(rows)}),
            edited=self._has_edited,
            near_miss=any(message.near_miss for message in self._messages),
        )
        metrics = reward.compute_telemetry(counts, self._scoring_settings)
        truncated = stop_reason in ("max_turns", "length")
        info = {"stop_reason": stop_reason, "metrics": metrics}
        return REPLY, reward.compute_reward(metrics, self._scoring_settings), not truncated, truncated, info


def _parse_document(options: Mapping[str, Any]) -> Document:
    versions = [options.get(key, ()) for key in ("clean", "corrupted")]
    if any(isinstance(lines, str) for lines in versions):
        raise InvalidInputError("A given document's `clean` and `corrupted` are lists of lines, not strings.")
    clean, corrupted = (tuple(line.strip() for line in lines) for lines in versions)
    if len(clean) != len(corrupted) or clean == corrupted:
        raise InvalidInputError(
            "A given document needs as many `clean` as `corrupted` lines, and at least one that differs."
        )
    return Document(clean, corrupted)
