"""A radix tree: values by sequences of numbers, with each common beginning held once."""

from collections.abc import Container, Iterator
from itertools import pairwise
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from cachekit.prompts.prompt import common_length

Value = TypeVar("Value")


class Match(NamedTuple, Generic[Value]):
    length: int  # of the longest beginning that the hashes share with any in the tree
    within: list[Value]  # those whose hashes are such a beginning, shortest first
    beyond: Value | None  # one that has the longest beginning, and goes on otherwise


class Tree(Generic[Value]):
    """Each node is a tree. Every leaf has a value."""

    def __init__(self, edge: np.ndarray | None = None) -> None:
        self.edge = np.empty(0, np.int64) if edge is None else edge.copy()  # the hashes that lead here from the parent
        self.children: dict[int, Tree[Value]] = {}  # by their first hash
        self.value: Value | None = None

    def match(self, hashes: np.ndarray) -> Match[Value]:
        node, length, within = self, 0, list[Value]()
        while length < len(hashes) and (child := node.children.get(int(hashes[length]))):
            node, common = child, common_length(child.edge, hashes[length:])
            length += common
            if common < len(child.edge):
                return Match(length, within, child.nearest())
            within += [] if child.value is None else [child.value]
        return Match(length, within, node.nearest() if length and node.value is None else None)

    def get(self, hashes: np.ndarray) -> Value | None:
        if self.match(hashes).length < len(hashes):
            return None
        *_, (length, node) = self.path(hashes)
        return node.value if length == len(hashes) else None

    def path(self, hashes: np.ndarray) -> Iterator[tuple[int, "Tree[Value]"]]:
        """The nodes on the way to hashes that the tree has, each with the number of hashes that lead to it."""
        node, length = self, 0
        while length < len(hashes):
            node = node.children[int(hashes[length])]
            yield (length := length + len(node.edge)), node

    def hashes_of(self, values: Container[Value]) -> Iterator[np.ndarray]:
        pending: list[tuple[Tree[Value], tuple[np.ndarray, ...]]] = [(self, ())]
        while pending:
            node, edges = pending.pop()
            if node.value is not None and node.value in values:
                yield np.concatenate(edges)
            pending += [(child, (*edges, child.edge)) for child in node.children.values()]

    def nearest(self) -> Value | None:
        node = self
        while node.value is None and node.children:
            node = next(reversed(node.children.values()))
        return node.value

    def put(self, hashes: np.ndarray, value: Value) -> None:
        node = self
        while len(hashes):
            child = node.children.get(int(hashes[0])) or Tree(hashes)
            if (common := common_length(child.edge, hashes)) < len(child.edge):
                lower, child = child, Tree(hashes[:common])
                lower.edge = lower.edge[common:]
                child.children[int(lower.edge[0])] = lower
            node.children[int(hashes[0])] = child
            node, hashes = child, hashes[common:]
        node.value = value

    def remove(self, hashes: np.ndarray) -> None:
        path = [self]
        while len(hashes):
            path.append(path[-1].children[int(hashes[0])])
            hashes = hashes[len(path[-1].edge) :]
        path[-1].value = None
        for parent, node in reversed(list(pairwise(path))[-2:]):
            if node.value is None and not node.children:
                del parent.children[int(node.edge[0])]
            elif node.value is None and len(node.children) == 1:
                (child,) = node.children.values()
                child.edge = np.concatenate([node.edge, child.edge])
                parent.children[int(node.edge[0])] = child
