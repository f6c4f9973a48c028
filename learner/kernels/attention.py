"""Attention over a prefix tree, per tile and key-value head. The backward pass recomputes the attention weights.

A vector's lanes are a tile's queries, so the softmax over keys needs no cross-lane reduction. Queries, keys and values
are matrices with one row per node and head.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numba import get_num_threads, prange
from torch import Tensor

from learner.kernels import LANES
from learner.kernels.attention_tile import (
    accumulate_values,
    allocate_workspace,
    compute_scores,
    compute_softmax,
    prepare_task,
    scatter_gradients,
)
from learner.kernels.launch import allocate_aligned, allocating_function, as_tensor, as_word_array, kernel
from learner.kernels.ragged_tiles import build_ragged_tiles
from learner.kernels.simd import Matrix, load, splat, store
from learner.model.lora import apply_function


def is_supported(head_dim: int, value_head_dim: int) -> bool:
    return head_dim == value_head_dim and head_dim % LANES == 0


class TreeAttention:
    """The attention of one forward pass, for layers with `num_heads` query heads and `num_kv_heads` key-value heads."""

    def __init__(self, parents: Sequence[int], start: int, num_heads: int, num_kv_heads: int) -> None:
        tiles = build_ragged_tiles(np.asarray(parents), start, num_heads // num_kv_heads)
        self._layout = tiles, num_heads, num_kv_heads, get_num_threads()

    def get_plan(self, scale: float) -> tuple[Any, ...]:
        """The trailing arguments of `forward`."""
        return *self._layout, scale

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Each tensor is contiguous, [nodes, heads, head_dim]. Keys and values start at the tree's first node."""
        return apply_function(_TreeAttentionFunction, query, key, value, self.get_plan(scale))


def as_head_rows(states: Tensor) -> Matrix:
    array = as_word_array(states)
    return array.reshape(-1, array.shape[-1])


class _TreeAttentionFunction(torch.autograd.Function):
    @staticmethod
    def forward(query: Tensor, key: Tensor, value: Tensor, plan: Any) -> Tensor:
        output = torch.zeros_like(query)  # the kernel does not write padding rows
        forward(as_head_rows(output), as_head_rows(query), as_head_rows(key), as_head_rows(value), *plan)
        return output

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:3])
        ctx.plan = inputs[3]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value = inputs = ctx.saved_tensors
        input_gradients = compute_gradients(
            as_head_rows(grad.contiguous()), as_head_rows(query), as_head_rows(key), as_head_rows(value), ctx.plan
        )
        return *(gradient.view_as(states) for gradient, states in zip(input_gradients, inputs, strict=True)), None


def compute_gradients(grad: Matrix, query: Matrix, key: Matrix, value: Matrix, plan: Any) -> tuple[Tensor, ...]:
    """The gradients of `query`, `key` and `value`."""
    grad_query, thread_count = torch.zeros_like(as_tensor(query)), plan[3]
    # Tiles share keys, so each thread accumulates into its own buffer.
    grad_kv = torch.zeros(thread_count, 2, len(key), grad_query.shape[1])
    _backward(grad_kv.numpy(), as_word_array(grad_query), grad, query, key, value, *plan)
    return grad_query, *(grad_kv.sum(0) if thread_count > 1 else grad_kv[0]).to(grad_query.dtype)


@kernel
def forward(
    output: Matrix, query: Matrix, key: Matrix, value: Matrix, tiles: Any, num_heads: int, num_kv_heads: int,
    thread_count: int, scale: float,
) -> None:  # fmt: skip
    for thread in prange(thread_count):
        tasks = range(np.int64(thread), num_kv_heads * (len(tiles[0]) - 1), thread_count)
        _forward_tasks(output, query, key, value, tiles, num_heads, num_kv_heads, scale, tasks)


@kernel
def _backward(
    grad_kv: Matrix, grad_query: Matrix, grad: Matrix, query: Matrix, key: Matrix, value: Matrix, tiles: Any,
    num_heads: int, num_kv_heads: int, thread_count: int, scale: float,
) -> None:  # fmt: skip
    for thread in prange(thread_count):
        tasks = range(np.int64(thread), num_kv_heads * (len(tiles[0]) - 1), thread_count)
        _backward_tasks(
            grad_kv[thread], grad_query, grad, query, key, value, tiles, num_heads, num_kv_heads, scale, tasks
        )


@allocating_function
def _forward_tasks(
    output: Matrix, query: Matrix, key: Matrix, value: Matrix, tiles: Any, num_heads: int, num_kv_heads: int,
    scale: float, tasks: range,
) -> None:  # fmt: skip
    workspace = allocate_workspace(query, tiles, num_heads // num_kv_heads)
    for task in tasks:
        tile_shape = prepare_task(workspace, tiles, task, num_heads, num_kv_heads)
        compute_scores(workspace.weights, key, query, tile_shape, workspace)
        compute_softmax(tile_shape, workspace, scale)
        accumulate_values(output, workspace.weights, value, tile_shape, workspace)


@allocating_function
def _backward_tasks(
    grad_kv: Matrix, grad_query: Matrix, grad: Matrix, query: Matrix, key: Matrix, value: Matrix, tiles: Any,
    num_heads: int, num_kv_heads: int, scale: float, tasks: range,
) -> None:  # fmt: skip
    workspace = allocate_workspace(query, tiles, num_heads // num_kv_heads)
    weights, grad_scores = workspace.weights, allocate_aligned(*workspace.weights.shape, np.float32)
    for task in tasks:
        tile_shape = prepare_task(workspace, tiles, task, num_heads, num_kv_heads)
        compute_scores(weights, key, query, tile_shape, workspace)
        compute_softmax(tile_shape, workspace, scale)
        compute_scores(grad_scores, value, grad, tile_shape, workspace)
        for lane in range(0, tile_shape.lane_count, LANES):
            mean = splat(0.0)
            for index in range(tile_shape.key_count):
                mean += load(weights, index, lane) * load(grad_scores, index, lane)
            mean = mean * load(workspace.inverse_sums, 0, lane)
            for index in range(tile_shape.key_count):
                centered = load(grad_scores, index, lane) - mean
                store(grad_scores, index, lane, load(weights, index, lane) * centered * scale)
        accumulate_values(grad_query, grad_scores, key, tile_shape, workspace)
        scatter_gradients(grad_kv[0], grad_scores, query, tile_shape, workspace)
        scatter_gradients(grad_kv[1], weights, grad, tile_shape, workspace)
