"""Sampling with transformers, over one prefix tree for all active conversations."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from actors.engines.ngram_proposer import NgramProposer
from actors.engines.protocol import Completion, Request
from learner.model.attention import KeyValueCache
from learner.model.policy import Policy
from learner.model.prefix_tree import ROOT, PrefixTree
from learner.softmax import compute_block_probabilities
from learner.weights import Weights


@dataclass(frozen=True)
class SchedulerConfig:
    capacity: int
    max_num_batched_tokens: int
    """A forward pass schedules no further sequences once it has this many tokens."""
    overhead: float
    """The fixed cost of a forward pass, in tokens. A higher value gives longer drafts."""


_SCHEDULER_CONFIGS = {"cpu": SchedulerConfig(32, 1024, 15), "cuda": SchedulerConfig(256, 16_384, 1000)}


@dataclass
class _Sequence:
    request: Request
    tokens: list[int]
    path: list[int]
    """The tree nodes of the prefix of `tokens` that has been computed."""
    uniforms: np.ndarray
    """One uniform variate per generated token, so that sampling does not depend on the drafts."""
    logprobs: list[float] = field(default_factory=list)


class EmbeddedEngine:
    def __init__(self, policy: Policy, scheduler_config: SchedulerConfig | None = None) -> None:
        self._policy = policy
        self._config = scheduler_config or _SCHEDULER_CONFIGS[policy.device.type]
        self.capacity = self._config.capacity
        self.reset()

    def load_weights(self, weights: Weights | None) -> None:
        self._policy.load_weights(weights)
        self.reset()

    def reset(self) -> None:
        self._tree, self._cache, self._proposer = PrefixTree(), KeyValueCache(), NgramProposer()
        self._sequences: list[_Sequence] = []
        self._finished_paths: dict[int, list[int]] = {}

    def add_request(self, request: Request) -> None:
        self._proposer.index_prompt(request.group, request.tokens)
        uniforms = np.random.default_rng(request.seed).random(request.max_tokens)
        self._sequences.append(
            _Sequence(request, list(request.tokens), self._finished_paths.pop(request.episode, []), uniforms)
        )

    @torch.inference_mode()
    def step(self) -> list[Completion]:
        """One forward pass over each sequence's new tokens and draft. Identical sequences share their nodes."""
        # Sequences of one group attend to mostly the same keys, so sorting puts them in the same tile.
        self._sequences.sort(key=lambda sequence: (sequence.request.group, sequence.request.episode))
        start = len(self._tree)
        # An accepted draft token saves 1 + overhead / batch_size token costs, so propose it only if its acceptance
        # probability is at least the reciprocal of that.
        min_acceptance_probability = 1 / (1 + self._config.overhead / len(self._sequences))
        scheduled: list[tuple[_Sequence, list[int], list[int]]] = []
        for sequence in self._sequences:
            if len(self._tree) - start >= self._config.max_num_batched_tokens:
                break
            remaining_tokens = sequence.request.max_tokens - len(sequence.logprobs) - 1
            draft = self._proposer.propose(
                sequence.request.group, sequence.tokens, min_acceptance_probability, remaining_tokens
            )
            stop_indices = (index for index, token in enumerate(draft) if token in sequence.request.stop_tokens)
            draft = draft[: next(stop_indices, len(draft))]
            path = sequence.path + self._tree.add(
                sequence.tokens[len(sequence.path) : -1], sequence.path[-1] if sequence.path else ROOT
            )
            # Logits are not cached, so every node whose logits are needed must be computed in this pass.
            path += self._tree.add([sequence.tokens[-1], *draft], path[-1] if path else ROOT, min_node=start)
            scheduled.append((sequence, draft, path))

        nodes, rows = np.unique(
            [node for _, draft, path in scheduled for node in path[-len(draft) - 1 :]], return_inverse=True
        )
        logits = self._policy.compute_logits(
            self._tree, [path for *_, path in scheduled], nodes.tolist(), start, self._cache
        )
        uniforms = np.concatenate(
            [sequence.uniforms[len(sequence.logprobs) :][: len(draft) + 1] for sequence, draft, _ in scheduled]
        )
        tokens, logprobs = sample_tokens(logits, rows, uniforms, scheduled[0][0].request.temperature)

        finished, offset = [], 0
        for sequence, draft, path in scheduled:
            span = slice(offset, offset + len(draft) + 1)
            offset = span.stop
            self._accept_tokens(sequence, draft, tokens[span], logprobs[span])
            sequence.path = path[: len(sequence.tokens) - 1]
            stopped = sequence.tokens[-1] in sequence.request.stop_tokens
            if stopped or len(sequence.logprobs) == sequence.request.max_tokens:
                message = sequence.tokens[len(sequence.request.tokens) :]
                finished.append(Completion(sequence.request.episode, not stopped, message, sequence.logprobs))
                self._finished_paths[sequence.request.episode] = sequence.path
        self._sequences = [
            sequence for sequence in self._sequences if sequence.request.episode not in self._finished_paths
        ]
        return finished

    def _accept_tokens(self, sequence: _Sequence, draft: list[int], tokens: list[int], logprobs: list[float]) -> None:
        """Append `tokens` up to and including the first that differs from `draft`."""
        for draft_token, token, logprob in zip([*draft, None], tokens, logprobs, strict=True):
            self._proposer.observe(sequence.request.group, sequence.tokens, token)
            sequence.tokens.append(token)
            sequence.logprobs.append(logprob)
            if token != draft_token:
                return


def sample_tokens(
    logits: Tensor, rows: np.ndarray, uniforms: np.ndarray, temperature: float
) -> tuple[list[int], list[float]]:
    """Inverse-CDF sampling: one token and its log-probability for each entry of `rows` and `uniforms`.

    It selects a block of the vocabulary and then a token in it, because a cumulative sum over the vocabulary is slow.
    """
    logsumexp, block_probabilities = compute_block_probabilities(logits, temperature)
    row = torch.as_tensor(rows, device=logits.device)
    block, remainder = _invert_cdf(block_probabilities[row], torch.as_tensor(uniforms, device=logits.device))
    logprobs = logits.view(*block_probabilities.shape, -1)[row, block].float() / temperature - logsumexp[row, None]
    block_offset, _ = _invert_cdf(logprobs.exp(), remainder)
    return (block * logprobs.shape[1] + block_offset).tolist(), logprobs.gather(1, block_offset[:, None])[:, 0].tolist()


def _invert_cdf(weights: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """The column of each row of `weights` that its uniform selects, and the uniform rescaled within that column."""
    cumulative = weights.double().cumsum(-1)
    threshold = uniforms.clamp(0, 1 - 1e-12)[:, None] * cumulative[:, -1:]
    column = torch.searchsorted(cumulative, threshold, right=True).clamp_(max=weights.shape[1] - 1)
    return column[:, 0], 1 - ((cumulative.gather(1, column) - threshold) / weights.gather(1, column))[:, 0]
