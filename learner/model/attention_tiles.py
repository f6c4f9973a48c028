"""Partitions a forward pass's attention into equally shaped tiles, for torch's fused kernel. No torch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from learner.model.prefix_tree import round_up

_MAX_TILE_QUERIES = 64
# A tile accepts further branches until its key count is this multiple of the longest path's length.
_MAX_KEYS_FACTOR = 1.5


@dataclass(frozen=True)
class Tiles:
    """A tile is a range of nodes and the union of their ancestors, which is far smaller than a mask over the tree."""

    queries: np.ndarray  # [tiles, height], relative to the pass's first node
    keys: np.ndarray  # [tiles, width], absolute node indices
    mask: np.ndarray  # [tiles, height, width]
    output_indices: np.ndarray  # [nodes], each node's index in the flattened `queries`


@dataclass(frozen=True)
class _Segment:
    """A path from the root, of which the last `new_count` nodes are computed in this pass."""

    path: np.ndarray
    new_count: int


def build_tiles(paths: Sequence[Sequence[int]], start: int = 0) -> Tiles:
    """Tile the nodes from `start` on. `paths` are the full paths that created them, in insertion order."""
    branches, end = [], start
    for path in paths:
        if path[-1] >= end:
            branches.append(_Segment(np.asarray(path), path[-1] + 1 - end))
            end = path[-1] + 1
    node_count = end - start
    width = int(_MAX_KEYS_FACTOR * max(len(branch.path) for branch in branches))
    partitions = list(_partition(branches, _MAX_TILE_QUERIES, width, end))
    # With short branches, most of a tall tile would be padding.
    if node_count < 0.7 * len(partitions) * max(
        sum(segment.new_count for segment in segments) for segments, _ in partitions
    ):
        partitions = list(_partition(branches, round_up(-(-node_count // len(partitions)), 4), width, end))

    # Fused kernels require aligned dimensions.
    height = round_up(max(sum(segment.new_count for segment in segments) for segments, _ in partitions), 4)
    width = round_up(max(len(keys) for _, keys in partitions), 32)
    tiles = Tiles(
        queries=np.zeros((len(partitions), height), np.int64),
        keys=np.zeros((len(partitions), width), np.int64),
        mask=np.zeros((len(partitions), height, width), bool),
        output_indices=np.zeros(node_count, np.int64),
    )
    for tile_index, (segments, keys) in enumerate(partitions):
        tiles.keys[tile_index, : len(keys)] = keys
        row = 0
        for segment in segments:
            nodes, rows = segment.path[-segment.new_count :], slice(row, row + segment.new_count)
            tiles.queries[tile_index, rows] = nodes - start
            tiles.output_indices[nodes - start] = np.arange(rows.start, rows.stop) + tile_index * height
            tiles.mask[tile_index, rows][:, np.searchsorted(keys, segment.path)] = segment.path <= nodes[:, None]
            row = rows.stop
        tiles.mask[tile_index, row:, 0] = True  # a fully masked padding row would be NaN
    return tiles


def _partition(
    branches: Sequence[_Segment], max_queries: int, max_keys: int, end: int
) -> Iterator[tuple[list[_Segment], np.ndarray]]:
    """Fill tiles in order, each with at most `max_queries` queries and `max_keys` keys."""
    segments: list[_Segment] = []
    is_key, query_count, key_count = np.zeros(end, bool), 0, 0
    for branch in branches:
        remaining = branch.new_count
        while remaining:
            new_count = min(remaining, max_queries - query_count)
            path = branch.path[: len(branch.path) - remaining + new_count]
            added_key_count = len(path) - np.count_nonzero(is_key[path])
            if segments and (new_count == 0 or key_count + added_key_count > max_keys):
                yield segments, np.flatnonzero(is_key)
                segments, is_key, query_count, key_count = [], np.zeros(end, bool), 0, 0
                continue
            segments.append(_Segment(path, new_count))
            is_key[path] = True
            query_count = query_count + new_count
            key_count = key_count + int(added_key_count)
            remaining = remaining - new_count
    yield segments, np.flatnonzero(is_key)
