"""The learner's training samples, their packing into micro-batches, and its metrics. No torch."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from learner.model.prefix_tree import PrefixTree

_BUDGET_FACTOR = 1.5


@dataclass(frozen=True)
class TrainingSample:
    """An episode as input to the loss."""

    tokens: list[int]
    sampled: list[int]
    """The indices in `tokens` that the loss covers."""
    logprobs: list[float]
    advantage: float

    @property
    def context(self) -> list[int]:
        """The tokens before the last sampled one. No later token needs a forward pass."""
        return self.tokens[: self.sampled[-1]]


@dataclass(frozen=True)
class UpdateMetrics:
    loss: float
    grad_norm: float
    """Before clipping."""
    logprob_gap: float | None
    """The mean of |sampler - learner| over the tokens that the learner computed."""


def pack_micro_batches(groups: Iterable[list[TrainingSample]], budget: int) -> Iterator[list[TrainingSample]]:
    """Pack groups, in order, into trees of at most `budget` nodes, or 1.5 times their first sample's length.

    Each subgroup recomputes its prompt, so a group is split only if it exceeds the limit by itself. The second limit
    lets a prompt that fills `budget` share a tree with several replies.
    """
    subgroups = (subgroup for group in groups for subgroup in _pack(([sample] for sample in group), budget))
    return _pack(subgroups, budget)


def _pack(subgroups: Iterable[list[TrainingSample]], budget: int) -> Iterator[list[TrainingSample]]:
    batch: list[TrainingSample] = []
    tree = PrefixTree()

    def add_to_tree(subgroup: list[TrainingSample]) -> None:
        for sample in subgroup:
            tree.add(sample.context)

    for subgroup in subgroups:
        add_to_tree(subgroup)
        if batch and len(tree) > max(budget, _BUDGET_FACTOR * len(batch[0].tokens)):
            yield batch
            batch, tree = [], PrefixTree()
            add_to_tree(subgroup)
        batch += subgroup
    if batch:
        yield batch
