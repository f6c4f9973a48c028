"""Temperature-scaled softmax of logits [rows, vocab_size], for the sampler and the loss."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from learner.kernels import LANES

# Logits are upcast to float32 one chunk at a time, so a full float32 copy is never allocated.
_CHUNK_ELEMENTS = {"cpu": 1 << 20, "cuda": 1 << 27}


@functools.cache
def _get_block_size(vocab_size: int) -> int:
    return max((size % LANES == 0, size) for size in range(1, 513) if vocab_size % size == 0)[1]


def _uses_kernels(logits: Tensor) -> bool:
    return logits.is_cpu and logits.shape[1] % LANES == 0


def _iterate_softmax_chunks(logits: Tensor, temperature: float) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yield a slice of rows, their logits divided by `temperature`, and their softmax."""
    chunk_rows = max(1, _CHUNK_ELEMENTS[logits.device.type] // logits.shape[1])
    for start in range(0, len(logits), chunk_rows):
        rows = slice(start, start + chunk_rows)
        scaled = logits[rows] if temperature == 1 else logits[rows].float() / temperature
        yield rows, scaled, scaled.softmax(-1, dtype=torch.float32)


def compute_block_probabilities(logits: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Each row's logsumexp, and the probabilities [rows, blocks] of equal blocks of the vocabulary, in float32."""
    row_count, block_size = len(logits), _get_block_size(logits.shape[1])
    logsumexp, block_probabilities = (
        logits.new_empty(row_count, *trailing_shape, dtype=torch.float32)
        for trailing_shape in ([], [logits.shape[1] // block_size])
    )
    if _uses_kernels(logits):
        from learner.kernels import launch
        from learner.kernels import softmax as softmax_kernels

        softmax_kernels.compute_block_probabilities(
            *map(launch.as_word_array, (logsumexp, block_probabilities, logits)), float(temperature)
        )
        return logsumexp, block_probabilities
    for rows, scaled, softmax in _iterate_softmax_chunks(logits, temperature):
        logsumexp[rows] = scaled.amax(-1) - softmax.amax(-1).log()
        block_probabilities[rows] = softmax.unflatten(1, (-1, block_size)).sum(-1)
    return logsumexp, block_probabilities


def scale_softmax(logits: Tensor, temperature: float, logsumexp: Tensor, factors: Tensor) -> None:
    """Overwrite each row of `logits` with its softmax times its entry in `factors`."""
    if _uses_kernels(logits):
        from learner.kernels import launch
        from learner.kernels import softmax as softmax_kernels

        softmax_kernels.scale_softmax(
            launch.as_word_array(logits), float(temperature), *map(launch.as_word_array, (logsumexp, factors))
        )
        return
    for rows, _, softmax in _iterate_softmax_chunks(logits, temperature):
        logits[rows] = softmax.mul_(factors[rows, None])
