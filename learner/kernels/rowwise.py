"""Fused row-wise kernels and their gradients: RMS norm, SwiGLU, rotary embeddings and addition.

Every matrix has one row per node.
"""

import math
from typing import Any

from numba import prange

from learner.kernels import LANES
from learner.kernels.launch import LOG2_E, exp2, inner_function, kernel
from learner.kernels.simd import Matrix, elements_per_word, load, reduce_sum, splat, store


@kernel
def add(out: Matrix, other: Matrix) -> None:
    """out += other. If `other` has one row, it is broadcast."""
    for row in prange(len(out)):
        for column in range(0, out.shape[1] * elements_per_word(out), LANES):
            store(out, row, column, load(out, row, column) + load(other, min(int(row), len(other) - 1), column))


@inner_function
def _compute_inverse_rms(x: Matrix, row: int, epsilon: float) -> float:
    width, squares = x.shape[1] * elements_per_word(x), splat(0.0)
    for column in range(0, width, LANES):
        squares += load(x, row, column) * load(x, row, column)
    return 1 / math.sqrt(reduce_sum(squares) / width + epsilon)


@kernel
def rms_norm(out: Matrix, x: Matrix, weight: Matrix, epsilon: float) -> None:
    for row in prange(len(x)):
        scale = _compute_inverse_rms(x, row, epsilon)
        for column in range(0, x.shape[1] * elements_per_word(x), LANES):
            store(out, row, column, load(x, row, column) * scale * load(weight, 0, column))


@kernel
def rms_norm_backward(grad: Matrix, x: Matrix, weight: Matrix, epsilon: float, grad_residual: Matrix) -> None:
    """Overwrite `grad`, the output's gradient, with the input's gradient plus `grad_residual`."""
    width = x.shape[1] * elements_per_word(x)
    for row in prange(len(x)):
        scale, dot_product = _compute_inverse_rms(x, row, epsilon), splat(0.0)
        for column in range(0, width, LANES):
            dot_product += load(grad, row, column) * load(weight, 0, column) * load(x, row, column)
        correction = reduce_sum(dot_product) * scale * scale / width
        for column in range(0, width, LANES):
            grad_normed = load(grad, row, column) * load(weight, 0, column) - load(x, row, column) * correction
            store(grad, row, column, grad_normed * scale + load(grad_residual, row, column))


@inner_function
def _sigmoid(x: Any) -> Any:
    return 1.0 / (exp2(x * -LOG2_E) + 1.0)


@kernel
def swiglu(out: Matrix, gate_up: Matrix) -> None:
    """silu(gate) * up, where `gate_up` is their concatenation along the columns."""
    width = out.shape[1] * elements_per_word(out)
    for row in prange(len(out)):
        for column in range(0, width, LANES):
            gate = load(gate_up, row, column)
            store(out, row, column, gate * _sigmoid(gate) * load(gate_up, row, width + column))


@kernel
def swiglu_backward(gate_up: Matrix, grad: Matrix) -> None:
    """Overwrite `gate_up` with its gradient."""
    width = grad.shape[1] * elements_per_word(grad)
    for row in prange(len(grad)):
        for column in range(0, width, LANES):
            gate, up = load(gate_up, row, column), load(gate_up, row, width + column)
            sigmoid = _sigmoid(gate)
            scaled_grad = load(grad, row, column) * sigmoid
            store(gate_up, row, column, scaled_grad * up * (gate * (1.0 - sigmoid) + 1.0))
            store(gate_up, row, width + column, scaled_grad * gate)


@kernel
def apply_rotary(
    qkv: Matrix, query: Matrix, key: Matrix, value: Matrix, cos: Matrix, sin: Matrix, backward: bool
) -> None:
    """Split `qkv` into `query`, `key` and `value`, and rotate the first two. `backward` applies the inverse."""
    for row in prange(len(qkv)):
        start = 0
        for index in range(3):
            states = query if index == 0 else key if index == 1 else value
            start = _rotate_row(qkv, start, states, row, cos, sin, index < 2, backward)


@inner_function
def _rotate_row(
    qkv: Matrix, start: int, states: Matrix, row: int, cos: Matrix, sin: Matrix, rotates: bool, backward: bool
) -> int:
    """Copy `row` from qkv[:, start:] to `states`, or the reverse if `backward`. Returns the end column in `qkv`."""
    width, half_dim = states.shape[1] * elements_per_word(states), cos.shape[1] * elements_per_word(cos) // 2
    source, source_start, target, target_start = (states, 0, qkv, start) if backward else (qkv, start, states, 0)
    for head_start in range(0, width, 2 * half_dim):
        for column in range(0, half_dim, LANES):
            offset = head_start + column
            first = load(source, row, source_start + offset)
            second = load(source, row, source_start + offset + half_dim)
            if rotates:
                cosine, sine = load(cos, row, column), load(sin, row, column) * (-1.0 if backward else 1.0)
                first, second = first * cosine - second * sine, second * cosine + first * sine
            store(target, row, target_start + offset, first)
            store(target, row, target_start + offset + half_dim, second)
    return start + width
