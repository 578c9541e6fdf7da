"""A radix tree: values by sequences of numbers, with each common beginning held once."""

from collections.abc import Container, Iterator
from itertools import pairwise
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from cachekit.prompts.prompt import common_length

Value = TypeVar("Value")


class Match(NamedTuple, Generic[Value]):
    length: int  # of the longest beginning that the keys share with any in the tree
    within: list[Value]  # those whose keys are such a beginning, shortest first
    beyond: Value | None  # one that has the longest beginning, and goes on otherwise


class Tree(Generic[Value]):
    """Each node is a tree. Every leaf has a value."""

    def __init__(self, edge: np.ndarray | None = None) -> None:
        self.edge = np.empty(0, np.int64) if edge is None else edge.copy()  # the keys that lead here from the parent
        self.children: dict[int, Tree[Value]] = {}  # by their first key
        self.value: Value | None = None

    def match(self, keys: np.ndarray) -> Match[Value]:
        node, length, within = self, 0, list[Value]()
        while length < len(keys) and (child := node.children.get(int(keys[length]))):
            node, common = child, common_length(child.edge, keys[length:])
            length += common
            if common < len(child.edge):
                return Match(length, within, child.nearest())
            within += [] if child.value is None else [child.value]
        return Match(length, within, node.nearest() if length and node.value is None else None)

    def get(self, keys: np.ndarray) -> Value | None:
        if self.match(keys).length < len(keys):
            return None
        *_, (length, node) = self.path(keys)
        return node.value if length == len(keys) else None

    def path(self, keys: np.ndarray) -> Iterator[tuple[int, "Tree[Value]"]]:
        """The nodes on the way to keys that the tree has, each with the number of keys that lead to it."""
        node, length = self, 0
        while length < len(keys):
            node = node.children[int(keys[length])]
            yield (length := length + len(node.edge)), node

    def keys_of(self, values: Container[Value]) -> Iterator[np.ndarray]:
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

    def put(self, keys: np.ndarray, value: Value) -> None:
        node = self
        while len(keys):
            child = node.children.get(int(keys[0])) or Tree(keys)
            if (common := common_length(child.edge, keys)) < len(child.edge):
                lower, child = child, Tree(keys[:common])
                lower.edge = lower.edge[common:]
                child.children[int(lower.edge[0])] = lower
            node.children[int(keys[0])] = child
            node, keys = child, keys[common:]
        node.value = value

    def remove(self, keys: np.ndarray) -> None:
        path = [self]
        while len(keys):
            path.append(path[-1].children[int(keys[0])])
            keys = keys[len(path[-1].edge) :]
        path[-1].value = None
        for parent, node in reversed(list(pairwise(path))[-2:]):
            if node.value is None and not node.children:
                del parent.children[int(node.edge[0])]
            elif node.value is None and len(node.children) == 1:
                (child,) = node.children.values()
                child.edge = np.concatenate([node.edge, child.edge])
                parent.children[int(node.edge[0])] = child
