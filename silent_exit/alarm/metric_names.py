"""What a metric's name says about it: whether it is the reward, a timer, or a quantity that is never a rate."""

import re
from collections.abc import Iterable
from functools import lru_cache

_TIMER_WORDS = {"time", "times", "timer", "timers", "timing", "timings", "seconds", "secs", "ms", "duration", "latency"}
_TIMER_WORDS |= {"elapsed", "perf", "profiling", "throughput"}
_EVALUATION_WORDS = {"eval", "evaluation", "val", "valid", "validation", "test", "held"}
_LEVEL_WORDS = {"entropy", "kl", "loss", "norm", "std", "lr", "divergence"}
_AGGREGATE_WORDS = {"mean", "avg", "average", "total"}

# In order of preference. Each is a tuple of words, so `reward/mean` and `reward_mean` are the same name.
_REWARD_SUFFIXES = (
    ("reward",),
    ("reward", "mean"),
    ("rewards", "mean"),
    ("mean", "reward"),
    ("avg", "reward"),
    ("reward", "total"),
    ("total", "reward"),
    ("critic", "score", "mean"),
)
# Only these may precede a reward suffix. Any other word may name another quantity, as in `timing_s/reward`.
_REWARD_NAMESPACES = {"train", "training", "data", "metrics", "log", "logs", "stats", "charts", "critic", "env", "all"}
_REWARD_NAMESPACES |= {"rollout", "episode", "objective", "ppo", "grpo", "rl", "runners", "out", *_EVALUATION_WORDS}
_PRIME_RL_AGENT = re.compile(r"^train/agg/(?:effective|all)/[^/]+/(?=reward/mean$)")


def split_words(name: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[^\W_]+", name.casefold()))


def is_timer_name(name: str) -> bool:
    return not _TIMER_WORDS.isdisjoint(split_words(name))


def is_evaluation_name(name: str) -> bool:
    return not _EVALUATION_WORDS.isdisjoint(split_words(name))


@lru_cache(maxsize=1024)
def is_level_name(name: str) -> bool:
    """Whether `name` ends in a quantity such as entropy or loss, ignoring an aggregate such as `/mean`."""
    words = [word for word in split_words(name) if word not in _AGGREGATE_WORDS]
    return bool(words) and words[-1] in _LEVEL_WORDS


@lru_cache(maxsize=4096)
def rank_reward_name(name: str) -> tuple[bool, int, int] | None:
    """A sort key that is lowest for the most likely training reward, or None if `name` is not a reward."""
    words = split_words(_PRIME_RL_AGENT.sub("train/", name))
    for index, suffix in enumerate(_REWARD_SUFFIXES):
        namespace = words[: -len(suffix)]
        if words[-len(suffix) :] == suffix and _REWARD_NAMESPACES.issuperset(namespace):
            return is_evaluation_name(name), index, len(namespace)
    return None


def find_reward_name(names: Iterable[str]) -> str | None:
    """The name of the mean reward, preferring training to evaluation, or None if no name is recognised."""
    ranked = [(rank, name) for name in names if (rank := rank_reward_name(name))]
    return min(ranked)[1] if ranked else None
