"""Prefix-tree attention, registered with transformers' attention interface. The sampler and the learner share it."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface

from learner.model.attention_tiles import build_tiles
from learner.model.prefix_tree import PrefixTree

IMPLEMENTATION = "prefix_tree"


class KeyValueCache:
    """Keys and values, indexed by node. They are written in place, and copied only when the capacity grows."""

    def __init__(self) -> None:
        self._buffers: dict[int, list[Tensor]] = {}

    def get_kv_buffers(
        self, call_index: int, start: int, end: int, reference: Tensor, shapes: Sequence[tuple[int, int]]
    ) -> list[Tensor]:
        """Key and value buffers, [nodes, *shape], valid before `start` and with a capacity of at least `end`."""
        buffers = self._buffers.get(call_index)
        if buffers is None or buffers[0].shape[0] < end:
            grown = [reference.new_empty(max(end + end // 3, 5120), *shape) for shape in shapes]
            for new, old in zip(grown, buffers or (), strict=False):
                new[:start] = old[:start]
            buffers = self._buffers[call_index] = grown
        return buffers


class TreeBatch:
    """The inputs of one forward pass over a tree's nodes from `start` on. Earlier nodes are in `cache`.

    `paths` are the full paths that created the new nodes, in insertion order.
    """

    def __init__(
        self,
        tree: PrefixTree,
        paths: Sequence[Sequence[int]],
        start: int,
        cache: KeyValueCache | None,
        device: torch.device,
        pad_length: bool,
    ) -> None:
        self._tree, self._paths, self.start, self._cache = tree, paths, start, cache
        node_count = len(tree) - start
        # oneDNN compiles a kernel per shape, so padding limits their number. No node attends to the padding.
        multiple = 8 if node_count <= 64 else 16 if node_count <= 256 else 32
        padding = [0] * (-node_count % multiple if pad_length else 0)
        self._end = len(tree) + len(padding)
        self.input_ids = torch.tensor([tree.tokens[start:] + padding], device=device)
        self.position_ids = torch.tensor([tree.depths[start:] + padding], device=device)
        self._call_indices = itertools.count()
        self._attentions: dict[tuple[int, ...], Any] = {}
        if device.type == "cpu":
            from learner.kernels.launch import sync_thread_count

            sync_thread_count()

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Each tensor is [nodes, heads, head_dim]."""
        attention = self.get_attention(query, query.shape[1], key.shape[1], key.shape[2], value.shape[2])
        if self._cache is not None:
            keys, values = self.get_kv_buffers(key, key.shape[1:], value.shape[1:])
            keys[self.start : self._end], values[self.start : self._end] = key, value
            key, value = keys, values
        return attention(query.contiguous(), key.contiguous(), value.contiguous(), scale)

    def get_kv_buffers(self, reference: Tensor, *shapes: Any) -> list[Tensor]:
        """The key and value buffers of the next attention call. A looped model calls one layer several times."""
        if self._cache is None:
            return [reference.new_empty(self._end, *shape) for shape in shapes]
        return self._cache.get_kv_buffers(next(self._call_indices), self.start, self._end, reference, shapes)

    def get_attention(
        self, reference: Tensor, num_heads: int, num_kv_heads: int, head_dim: int, value_head_dim: int
    ) -> Any:
        """The attention function for this shape, built once and shared by all layers."""
        if (shape := (num_heads, num_kv_heads, head_dim, value_head_dim)) not in self._attentions:
            self._attentions[shape] = self._build_attention(reference, *shape)
        return self._attentions[shape]

    def _build_attention(
        self, reference: Tensor, num_heads: int, num_kv_heads: int, head_dim: int, value_head_dim: int
    ) -> Any:
        if reference.is_cpu:
            from learner.kernels import attention

            if attention.is_supported(head_dim, value_head_dim):
                return attention.TreeAttention(self._tree.parents, self.start, num_heads, num_kv_heads)
        return _TiledAttention(self._paths, self.start, reference, num_kv_heads)


class _TiledAttention:
    """Torch's fused attention over equally shaped tiles. The gather indices are computed once for all layers.

    A row is one head of one node. Query heads that share a key-value head are stacked into one taller tile, so keys are
    never repeated.
    """

    def __init__(self, paths: Sequence[Sequence[int]], start: int, query: Tensor, num_kv_heads: int) -> None:
        tiles, num_heads, self._num_kv_heads = build_tiles(paths, start), query.shape[1], num_kv_heads
        tile_count, height, width = tiles.mask.shape
        queries, keys, output_indices, visible = (
            torch.as_tensor(array, device=query.device)
            for array in (tiles.queries, tiles.keys, np.resize(tiles.output_indices, len(query)), tiles.mask)
        )
        head_indices = torch.arange(num_heads, device=query.device)
        # Flattened from [tiles, num_heads, height] and [tiles, num_kv_heads, width].
        self._query_rows = (queries[:, None, :] * num_heads + head_indices[:, None]).flatten()
        self._key_rows = (keys[:, None, :] * num_kv_heads + head_indices[:num_kv_heads, None]).flatten()
        tile_indices, tile_rows = output_indices[:, None] // height, output_indices[:, None] % height
        self._output_rows = ((tile_indices * num_heads + head_indices) * height + tile_rows).flatten()
        mask = query.new_zeros(visible.shape).masked_fill_(~visible, -torch.inf)
        self._mask = (
            mask[:, None].expand(tile_count, num_heads // num_kv_heads, height, width).reshape(tile_count, 1, -1, width)
        )

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        def gather(states: Tensor, rows: Tensor) -> Tensor:
            return states.flatten(0, 1).index_select(0, rows).unflatten(0, (len(self._mask), self._num_kv_heads, -1))

        output = torch.nn.functional.scaled_dot_product_attention(
            gather(query, self._query_rows),
            gather(key, self._key_rows),
            gather(value, self._key_rows),
            self._mask,
            scale=scale,
        )
        return output.flatten(0, 2).index_select(0, self._output_rows).unflatten(0, query.shape[:2])


def tree_attention(
    module: Any,
    query: Tensor,  # [1, num_heads, nodes, head_dim]
    key: Tensor,  # [1, num_kv_heads, nodes, head_dim]
    value: Tensor,
    attention_mask: None,
    *,
    tree: TreeBatch,
    scaling: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    return tree.attend(query, key, value, scaling or query.shape[2] ** -0.5)[None], None


AttentionInterface.register(IMPLEMENTATION, tree_attention)
