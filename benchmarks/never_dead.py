"""The typo task with a little noise on its reward, so that every group is learned from."""

import random

from silent_exit import TypoEnv


class NeverDead(TypoEnv):
    def _end_episode(self, stop_reason):
        reply, reward, *rest = super()._end_episode(stop_reason)
        return reply, reward + random.uniform(0, 1e-3), *rest
