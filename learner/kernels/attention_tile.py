"""The steps of attention for one task: the queries and keys of one tile and one key-value head."""

from typing import Any, NamedTuple

import numpy as np

from learner.kernels import LANES
from learner.kernels.gemm_microkernel import matmul
from learner.kernels.launch import LOG2_E, allocate_aligned, allocating_function, exp2, inner_function
from learner.kernels.ragged_tiles import MAX_TILE_NODES
from learner.kernels.simd import Matrix, elements_per_word, load, splat, store, store_rows, where_bits

_MASKED_SCORE = -1e30


class TileShape(NamedTuple):
    query_count: int
    lane_count: int
    """`query_count` rounded up to a multiple of `LANES`."""
    key_count: int


class Workspace(NamedTuple):
    """One thread's buffers, large enough for any task."""

    query_rows: np.ndarray
    key_rows: np.ndarray
    key_masks: np.ndarray
    lane_masks: Matrix  # [1, lanes]: the bit of each lane's node, and 0 for padding
    weights: Matrix  # [keys, lanes]: the softmax's numerators
    inverse_sums: Matrix  # [1, lanes]: the reciprocals of its denominators, and 0 for padding
    cast_weights: Matrix  # [keys, lanes] in the model's dtype, like the next three
    gathered: Matrix  # [keys, head_words]
    transposed: Matrix  # [head_words, lanes]
    packed: Matrix  # [keys or lanes, head_dim]
    product: Matrix  # [keys or lanes, head_dim]


@allocating_function
def allocate_workspace(query: Matrix, tiles: Any, num_queries_per_kv: int) -> Workspace:
    dtype, head_words, key_offsets = query.dtype, query.shape[1], tiles[1]
    head_dim = head_words * elements_per_word(query)
    key_count = lane_count = -(-MAX_TILE_NODES * num_queries_per_kv // LANES) * LANES
    for tile in range(len(key_offsets) - 1):
        key_count = max(key_count, key_offsets[tile + 1] - key_offsets[tile])
    return Workspace(
        np.empty(lane_count, np.int64),
        np.empty(key_count, np.int64),
        np.empty(key_count, np.int32),
        allocate_aligned(1, lane_count, np.int32),
        allocate_aligned(key_count, lane_count, np.float32),
        allocate_aligned(1, lane_count, np.float32),
        allocate_aligned(key_count, lane_count, dtype),
        allocate_aligned(key_count, head_words, dtype),
        allocate_aligned(head_words, lane_count, dtype),
        allocate_aligned(key_count, head_dim, dtype),
        allocate_aligned(key_count, head_dim, np.float32),
    )


@inner_function
def prepare_task(workspace: Workspace, tiles: Any, task: int, num_heads: int, num_kv_heads: int) -> TileShape:
    """Write the row indices and masks of `task` to `workspace`."""
    node_offsets, key_offsets, keys, key_masks = tiles
    kv_head, tile = divmod(task, len(node_offsets) - 1)
    num_queries_per_kv, first, end = num_heads // num_kv_heads, key_offsets[tile], key_offsets[tile + 1]
    query_count = (node_offsets[tile + 1] - node_offsets[tile]) * num_queries_per_kv
    lane_count = -(-query_count // LANES) * LANES
    for lane in range(lane_count):
        node, query_head = divmod(min(lane, query_count - 1), num_queries_per_kv)
        workspace.query_rows[lane] = (node_offsets[tile] + node) * num_heads + kv_head * num_queries_per_kv + query_head
        workspace.lane_masks[0, lane] = (lane < query_count) << node
    for index in range(first, end):
        workspace.key_rows[index - first] = keys[index] * num_kv_heads + kv_head
        workspace.key_masks[index - first] = key_masks[index]
    return TileShape(query_count, lane_count, end - first)


@inner_function
def compute_scores(
    out: Matrix, key_states: Matrix, query_states: Matrix, tile_shape: TileShape, workspace: Workspace
) -> None:
    """out[key, lane] = the dot product of the key's row of `key_states` and the lane's row of `query_states`."""
    for index in range(tile_shape.key_count):
        row = workspace.key_rows[index]
        for column in range(0, workspace.packed.shape[1], LANES):
            store(workspace.gathered, index, column, load(key_states, row, column))
    for lane in range(tile_shape.lane_count):
        row = workspace.query_rows[lane]
        for word in range(query_states.shape[1]):
            workspace.transposed[np.uint64(word), np.uint64(lane)] = query_states[np.uint64(row), np.uint64(word)]
    matmul(out, workspace.gathered, workspace.transposed, tile_shape.key_count, tile_shape.lane_count)


@inner_function
def compute_softmax(tile_shape: TileShape, workspace: Workspace, scale: float) -> None:
    """Replace the scores in `workspace.weights` with softmax numerators, and set `workspace.inverse_sums`."""
    weights = workspace.weights
    for lane in range(0, tile_shape.lane_count, LANES):
        max_score, exp_sum = splat(_MASKED_SCORE), splat(0.0)
        for index in range(tile_shape.key_count):
            score = load(weights, index, lane) * (scale * LOG2_E)
            score = where_bits(workspace.key_masks[index], workspace.lane_masks, lane, score, _MASKED_SCORE)
            store(weights, index, lane, score)
            max_score = max(score, max_score)
        for index in range(tile_shape.key_count):
            weight = exp2(load(weights, index, lane) - max_score)
            store(weights, index, lane, weight)
            exp_sum += weight
        store(workspace.inverse_sums, 0, lane, where_bits(-1, workspace.lane_masks, lane, 1.0 / exp_sum, 0.0))


@inner_function
def _pack_rows(out: Matrix, source: Matrix, rows: np.ndarray, row_count: int) -> None:
    """Pack source[rows[:row_count]] as the right operand of `matmul`."""
    for index in range(0, row_count, 2):
        first, second = rows[index], rows[index + 1]
        for column in range(0, out.shape[1], LANES):
            store_rows(out, index, column, load(source, first, column), load(source, second, column))


@inner_function
def accumulate_values(
    query_states: Matrix, weights: Matrix, key_states: Matrix, tile_shape: TileShape, workspace: Workspace
) -> None:
    """Set each query's row of `query_states` to the normalised `weights`-weighted sum of `key_states`."""
    head_dim = workspace.product.shape[1]
    for index in range(0, tile_shape.key_count, 2):
        for lane in range(0, tile_shape.lane_count, LANES):
            store_rows(workspace.cast_weights, index, lane, load(weights, index, lane), load(weights, index + 1, lane))
    _pack_rows(workspace.packed, key_states, workspace.key_rows, tile_shape.key_count)
    right = workspace.packed[: tile_shape.key_count // elements_per_word(key_states)]
    matmul(workspace.product, workspace.cast_weights.T, right, tile_shape.query_count, head_dim)
    for lane in range(tile_shape.query_count):
        for column in range(0, head_dim, LANES):
            normalized = load(workspace.product, lane, column) * workspace.inverse_sums[0, lane]
            store(query_states, workspace.query_rows[lane], column, normalized)


@inner_function
def scatter_gradients(
    key_states: Matrix, weights: Matrix, query_states: Matrix, tile_shape: TileShape, workspace: Workspace
) -> None:
    """Add to each key's row of `key_states` the normalised `weights`-weighted sum of `query_states`."""
    head_dim = workspace.product.shape[1]
    for index in range(tile_shape.key_count):
        for lane in range(0, tile_shape.lane_count, LANES):
            normalized = load(weights, index, lane) * load(workspace.inverse_sums, 0, lane)
            store(workspace.cast_weights, index, lane, normalized)
    _pack_rows(workspace.packed, query_states, workspace.query_rows, tile_shape.lane_count)
    right = workspace.packed[: tile_shape.lane_count // elements_per_word(query_states)]
    matmul(workspace.product, workspace.cast_weights, right, tile_shape.key_count, head_dim)
    for index in range(tile_shape.key_count):
        row = workspace.key_rows[index]
        for column in range(0, head_dim, LANES):
            store(key_states, row, column, load(key_states, row, column) + load(workspace.product, index, column))
