"""Rescoring of one episode, and the check that a change of settings affects only the reward."""

import dataclasses
import math
from collections.abc import Mapping

from silent_exit.environment.contract import Environment, Outcome
from silent_exit.episodes import LENGTH, Episode
from silent_exit.errors import InvalidInputError

_REPLAY_SEEDS = range(3)
_REWARD_TOLERANCE = 1e-6


def rescore_episode(old_env: Environment, new_env: Environment, episode: Episode) -> Episode:
    if _is_unpaid_truncation(old_env, episode.stop_reason, episode.reward or 0.0, episode.metrics):
        return episode  # `check_same_episode` has verified that the new settings give it the same reward
    return dataclasses.replace(episode, reward=_compute_reward(new_env, episode))


def check_same_episode(old_env: Environment, new_env: Environment, episode: Episode, changed_keys: list[str]) -> None:
    """No environment declares which settings belong to its reward, so replay stored messages in both and compare."""
    reward, changed = episode.reward or 0.0, " and ".join(changed_keys)
    is_unpaid = _is_unpaid_truncation(old_env, episode.stop_reason, reward, episode.metrics)
    if not (is_unpaid or _is_close(recomputed := _compute_reward(old_env, episode), reward)):
        raise InvalidInputError(
            f"The environment's rescore(metrics) gives {recomputed:g} where the stored reward is {reward:g}. "
            "Has its code changed?"
        )
    for seed in _REPLAY_SEEDS:
        (*old_replies, old), (*new_replies, new) = _replay(old_env, seed, episode), _replay(new_env, seed, episode)
        if isinstance(old, Outcome) and isinstance(new, Outcome):
            is_unpaid = _is_unpaid_truncation(old_env, old.stop_reason, old.reward, old.metrics)
            if is_unpaid and not _is_close(old.reward, new.reward):
                raise InvalidInputError(
                    f"Some episodes were truncated at sampling.max_tokens, and {changed} changes the reward that they "
                    "had earned by then, which rescore(metrics) does not give. Give the environment a cut(text) "
                    "method, or run eval with the new settings."
                )
            has_same_end = old.stop_reason == new.stop_reason and (
                is_unpaid or _is_close(new_env.rescore(old.metrics), new.reward)
            )
        else:
            has_same_end = old == new
        if old_replies != new_replies or not has_same_end:
            raise InvalidInputError(
                f"With {changed} changed, the episodes themselves would differ, so they cannot be rescored. Change "
                "only settings of the reward, or run eval with the new settings."
            )


def _is_close(first: float, second: float) -> bool:
    return math.isclose(first, second, abs_tol=_REWARD_TOLERANCE)


def _compute_reward(env: Environment, episode: Episode) -> float:
    try:
        return env.rescore(episode.metrics)
    except KeyError as error:
        raise InvalidInputError(
            f"An episode with stop_reason={episode.stop_reason!r} lacks the metric {error}, which rescore needs. "
            "Have the environment report its metrics at every step, or give it a cut(text) method."
        ) from None


def _is_unpaid_truncation(env: Environment, stop_reason: str, reward: float, metrics: Mapping[str, float]) -> bool:
    """Whether the token limit ended the episode before the environment paid the reward that `rescore` computes."""
    if stop_reason != LENGTH or env.handles_truncation:
        return False
    try:
        return not _is_close(env.rescore(metrics), reward)
    except KeyError:
        return True


def _replay(env: Environment, seed: int, episode: Episode) -> list[str | Outcome]:
    replies: list[str | Outcome] = [env.reset(seed)]
    messages = episode.messages[1::2]
    for turn, message in enumerate(messages, 1):
        is_truncated = turn == len(messages) and episode.stop_reason == LENGTH
        replies.append(env.step_truncated(message) if is_truncated else env.step(message))
        if isinstance(replies[-1], Outcome):
            break
    return replies
