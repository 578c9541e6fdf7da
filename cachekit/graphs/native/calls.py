"""The calls that a recording is turned into: formulas, products, launches, and operators that stay with torch."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import torch

from cachekit.graphs.recorder import Buffer, Launch, Operation, View, views_in, written_by
from cachekit.kernels.interface import LinearVariant

Shape = tuple[int, ...]


class Map(NamedTuple):
    """A formula or a reduction for each place in `shape`, which the operands broadcast to.

    They are first converted to `common`, unless that is None. A reduction takes the last axis.
    """

    name: str
    out: View
    operands: Sequence[View | float]
    shape: Shape
    common: torch.dtype | None


class Product(NamedTuple):
    """`[rows, inputs]` times each of some matrices, which are a weight, a bias or None, and an output."""

    variant: LinearVariant
    input: View
    matrices: list[tuple[View, View | None, View]]


Call = Map | Product | Launch | Operation


def touched_by(call: Call) -> tuple[list[View], list[View]]:
    """What it may read, and what it may write."""
    if isinstance(call, Map):
        return [own for own in call.operands if type(own) is View], [call.out]
    if isinstance(call, Product):
        return views_in([call.input, [own[:2] for own in call.matrices]]), [own[2] for own in call.matrices]
    if isinstance(call, Launch):
        return (views := [own for own in call.words if type(own) is View]), views
    read = views_in([call.args, list(call.kwargs.values())])
    return read, views_in([call.result, written_by(*call[:3])])


def new_view(dtype: torch.dtype, shape: Shape) -> View:
    return View(Buffer(prod(shape) * dtype.itemsize), 0, dtype, shape, dense_strides(shape))


@lru_cache(maxsize=4096)
def dense_strides(shape: Shape) -> Shape:
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


@lru_cache(maxsize=4096)
def strides_over(whole: Shape, shape: Shape, strides: Shape) -> Shape:
    """Of a tensor that is broadcast to `whole`, along those of its axes that are longer than 1."""
    own = [0] * (len(whole) - len(shape)) + [step * (size > 1) for size, step in zip(shape, strides, strict=True)]
    return tuple(step for size, step in zip(whole, own, strict=True) if size != 1)


def is_dense(view: View) -> bool:
    return strides_over(view.shape, *view[3:]) == strides_over(view.shape, view.shape, dense_strides(view.shape))


def permuted(view: View, order: Sequence[int]) -> View:
    return View(*view[:3], tuple(view.shape[axis] for axis in order), tuple(view.strides[axis] for axis in order))


def broadcast(*operands: Any) -> Shape:
    shapes = [own.shape[::-1] for own in operands if type(own) is View]
    axes = range(max(map(len, shapes), default=0))
    return tuple(max(own[axis] for own in shapes if axis < len(own)) for axis in axes)[::-1]
