"""A second task: hangman, in which a wrong guess costs something and passing is free.

silent-exit train smoke --env.name examples.hangman:Hangman --env.miss_penalty 0.2 --out runs/hangman
"""

import re

import gymnasium

TRAINING = ["harbour", "picnic", "lantern", "volcano", "whisper", "gadget", "orchard", "blanket", "jungle", "compass"]
HELD_OUT = ["thunder", "biscuit", "monkey", "glacier", "parrot"]


class Hangman(gymnasium.Env):
    stop_reasons = ("solved", "hanged", "passed")
    exit_modes = ("idle",)

    def __init__(self, lives: int = 5, miss_penalty: float = 0.1):
        """Each argument is a setting: --env.lives, --env.miss_penalty."""
        self.lives, self.miss_penalty = lives, miss_penalty
        self.observation_space = self.action_space = gymnasium.spaces.Text(1000)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.word = str(self.np_random.choice(HELD_OUT if (options or {}).get("held_out") else TRAINING))
        self.found, self.misses = set(), 0
        return f"Guess my word: {self._board()}\nEnd your message with one letter, or say PASS to stop.", {}

    def step(self, action):
        before = self.rescore(self._metrics())
        letters = [] if "PASS" in action else re.findall("[a-z]", action.lower())
        if letters and letters[-1] in set(self.word) - self.found:
            self.found.add(letters[-1])
        elif letters:
            self.misses += 1
        endings = {"passed": not letters, "solved": self.found == set(self.word), "hanged": self.misses >= self.lives}
        stop_reason = next((reason for reason, reached in endings.items() if reached), None)
        # Every step reports its metrics, so that an episode cut by the token limit has them too.
        info = {"stop_reason": stop_reason, "metrics": self._metrics()}
        return self._board(), self.rescore(info["metrics"]) - before, stop_reason is not None, False, info

    def rescore(self, metrics):
        """An episode's whole reward. With it, `silent-exit prices` can try other penalties on stored episodes."""
        return metrics["revealed"] - self.miss_penalty * metrics["misses"]

    def derive(self, metrics):
        """The yardstick for held-out scores, which must not depend on the penalty under study."""
        return {"score": metrics["revealed"]}

    def _metrics(self):
        idle = not self.found and not self.misses
        return {"revealed": len(self.found) / len(set(self.word)), "misses": self.misses, "idle": idle}

    def _board(self):
        return " ".join(letter if letter in self.found else "_" for letter in self.word)
