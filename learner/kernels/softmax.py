"""Row-wise softmax kernels that make no float32 copy of the logits."""

import math

from numba import prange

from learner.kernels import LANES
from learner.kernels.launch import LOG2_E, exp2, kernel
from learner.kernels.simd import Matrix, elements_per_word, load, reduce_max, reduce_sum, splat, store


@kernel
def compute_block_probabilities(
    logsumexp: Matrix, block_probabilities: Matrix, logits: Matrix, temperature: float
) -> None:
    vocab_size, scale = logits.shape[1] * elements_per_word(logits), LOG2_E / temperature
    block_size = vocab_size // block_probabilities.shape[1]
    for row in prange(len(logits)):
        lane_maxima = load(logits, row, 0)
        for column in range(0, vocab_size, LANES):
            lane_maxima = max(lane_maxima, load(logits, row, column))
        row_max, row_sum = reduce_max(lane_maxima), 0.0
        for block in range(block_probabilities.shape[1]):
            block_sum = splat(0.0)
            for column in range(block * block_size, (block + 1) * block_size, LANES):
                block_sum += exp2((load(logits, row, column) - row_max) * scale)
            block_probabilities[row, block] = reduce_sum(block_sum)
            row_sum += block_probabilities[row, block]
        for block in range(block_probabilities.shape[1]):
            block_probabilities[row, block] /= row_sum
        logsumexp[row] = row_max / temperature + math.log(row_sum)


@kernel
def scale_softmax(logits: Matrix, temperature: float, logsumexp: Matrix, factors: Matrix) -> None:
    for row in prange(len(logits)):
        scale, shift, factor = LOG2_E / temperature, LOG2_E * logsumexp[row], factors[row]
        for column in range(0, logits.shape[1] * elements_per_word(logits), LANES):
            store(logits, row, column, exp2(load(logits, row, column) * scale - shift) * factor)
