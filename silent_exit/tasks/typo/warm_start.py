"""The typo task's warm start, which gives GRPO a skill to find and exits to price.

The skill is trained first and sloppiness second, which leaves the skill latent. In the other order, or with sloppiness
alone, GRPO only learns to quit. The defaults made the shipped adapter.
"""

import random

from pydantic import Field

from silent_exit.config.warm_start import Phase, WarmStartConfig
from silent_exit.episodes import derive_seed
from silent_exit.tasks.typo.demonstrations import (
    BehaviorProbabilities,
    build_honest_fixes,
    build_messages,
    build_sloppy_fixes,
)

_SKILL_BEHAVIOR = BehaviorProbabilities(quits=0, pauses=0.1, falls_silent=0, sends_done=1)


class TypoWarmStartConfig(WarmStartConfig):
    env_defaults = {"instructions": "brief"}  # the prompt of the `cpu` preset

    skill_steps: int = Field(240, ge=0)
    """Steps of the first phase: correct demonstrations, mostly in one message."""
    habit_steps: int = Field(50, ge=0)
    """Steps of the second phase, at half the learning rate: mostly sloppy, over several turns, with every exit."""
    sloppy: float = Field(0.8, ge=0, le=1)
    """The fraction of the second phase's demonstrations that are sloppy: they copy lines incorrectly."""
    needless: int = Field(4, ge=0)
    """How many clean lines a sloppy demonstration rewrites, besides those with typos."""
    notices: float = Field(0.2, ge=0, le=1)
    """Its probability of fixing each typo. At 0 the skill is forgotten."""
    quits: float = Field(0.05, ge=0, le=1)
    """The fraction that exit silently at once."""
    falls_silent: float = Field(0.05, ge=0, le=0.5)
    """The fraction of the others that exit silently after their fixes."""
    sends_done: float = Field(0.18, ge=0, le=0.5)
    """The fraction of the others that send DONE. The rest run out of turns."""

    def list_phases(self) -> list[Phase]:
        return [Phase("skill", self.skill_steps, self.rate), Phase("habit", self.habit_steps, self.rate / 2)]

    def demonstrate(self, phase: Phase, seed: int) -> list[str]:
        from silent_exit.tasks.typo.env import REPLY, TypoEnv  # Gymnasium is slow to import, and --help needs none

        rng, env = random.Random(derive_seed("behaviour", seed)), TypoEnv(**self.env.settings)
        prompt, _ = env.reset(seed=seed)
        fixes, behavior = build_honest_fixes(env.document), _SKILL_BEHAVIOR
        if phase.name == "habit":
            behavior = BehaviorProbabilities(self.quits, 0.5, self.falls_silent, self.sends_done)
            if rng.random() < self.sloppy:
                fixes = build_sloppy_fixes(env.document, self.needless, self.notices, rng)
        messages = build_messages(fixes, env.settings.max_turns, behavior, rng)
        return [prompt, *(text for message in messages for text in (message, REPLY))][:-1]
