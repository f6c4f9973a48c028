"""Sequences packed as a prefix tree, so that each distinct prefix is computed once. No torch."""

from collections.abc import Sequence

ROOT = -1


class PrefixTree:
    """Nodes are numbered in insertion order, so a node's ancestors all have lower indices."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.parents: list[int] = []
        self.depths: list[int] = []
        self._children: dict[tuple[int, int], int] = {}

    def __len__(self) -> int:
        return len(self.tokens)

    def add(self, tokens: Sequence[int], parent: int = ROOT, min_node: int = 0) -> list[int]:
        """The path of `tokens` below `parent`. Missing nodes, and those with an index below `min_node`, are created."""
        path = []
        for token in tokens:
            node = self._children.get((parent, token), ROOT)
            if node < min_node:
                node = self._children[parent, token] = len(self.tokens)
                self.tokens.append(token)
                self.parents.append(parent)
                self.depths.append(0 if parent == ROOT else self.depths[parent] + 1)
            path.append(node)
            parent = node
        return path


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
