"""Partitions a forward pass's nodes into tiles for the CPU attention kernel. Tiles may differ in shape."""

import functools

import numpy as np

from learner.kernels import LANES
from learner.kernels.launch import inner_function, kernel

MAX_TILE_NODES = 16


@functools.partial(kernel, parallel=False)
def build_ragged_tiles(parents: np.ndarray, start: int, num_queries_per_kv: int) -> tuple[np.ndarray, ...]:
    """Tile the nodes from `start` on. Each node contributes `num_queries_per_kv` queries per key-value head.

    Returns each tile's node offset, relative to `start`; each tile's key offset; the keys, which are a tile's nodes and
    their ancestors, padded to an even count; and for each key a bitmask of the tile's nodes that attend to it.
    """
    node_masks = np.zeros(len(parents), np.int32)
    node_offsets, key_offsets, keys, key_masks = [0], [0], [0][:0], [0][:0]
    first = start
    while first < len(parents):
        end = _find_tile_end(parents, first, num_queries_per_kv)
        for node in range(first, end):
            ancestor = node
            while ancestor >= 0:
                if not node_masks[ancestor]:
                    keys.append(ancestor)
                node_masks[ancestor] |= 1 << (node - first)
                ancestor = parents[ancestor]
        if len(keys) % 2:
            keys.append(first)
        for index in range(key_offsets[-1], len(keys)):
            key_masks.append(node_masks[keys[index]])
            node_masks[keys[index]] = 0
        node_offsets.append(end - start)
        key_offsets.append(len(keys))
        first = end
    return np.array(node_offsets), np.array(key_offsets), np.array(keys), np.array(key_masks)


@inner_function
def _find_tile_end(parents: np.ndarray, first: int, num_queries_per_kv: int) -> int:
    """A second branch adds keys that are masked for the other queries, so it only fills otherwise unused lanes."""
    end, limit = first + 1, min(first + MAX_TILE_NODES, len(parents))
    while end < limit:
        if parents[end] != end - 1:
            lane_count = -(-(end - first) * num_queries_per_kv // LANES) * LANES
            limit = min(limit, first + lane_count // num_queries_per_kv)
        end += end < limit
    return end
