"""The calls that a recording is turned into: formulas, products, launches, and operators that stay with torch."""

from collections.abc import Sequence
from functools import lru_cache, partial, reduce
from math import prod
from typing import Any, NamedTuple

import torch

from cachekit.graphs.recorder import Buffer, Launch, Operation, Pause, View, views_in, written_by
from cachekit.kernels.interface import DTYPES, LinearVariant

Shape = tuple[int, ...]
MOST_STRIDED = 1 << 14  # elements up to which a loop that takes them one by one is no slower than torch
_FEW_TERMS = 16


class Map(NamedTuple):
    """A formula or a reduction for each place in `shape`, which the operands broadcast to.

    They are first converted to `common`, unless that is None. A reduction takes the last axis.
    """

    name: str
    out: View
    operands: Sequence[View | float]
    shape: Shape
    common: torch.dtype | None


class Matrix(NamedTuple):
    weight: View
    bias: View | None
    out: View
    scales: View | None = None  # of weights that are codes


class Product(NamedTuple):
    """`[rows, inputs]` times each of some matrices."""

    variant: LinearVariant
    input: View
    matrices: list[Matrix]


Call = Map | Product | Launch | Operation


class Unsupported(Exception):
    """Leaves an operator to torch."""


def require(condition: Any) -> None:
    if not condition:
        raise Unsupported


class Calls(list[Call]):
    def map(self, name: str, *operands: Any, out: View | None = None, dtype: torch.dtype = torch.float32) -> View:
        """Computes in the dtype of `out`, which by default is a new tensor."""
        out = out or new_view(dtype, broadcast(*operands))
        if out.dtype not in DTYPES and out.dtype is not torch.bool:  # what NaN becomes depends on the processor
            require(not any(own.dtype in DTYPES if type(own) is View else type(own) is float for own in operands))
        self.append(Map(name, out, operands, out.shape, out.dtype))
        return out

    def reduce(self, name: str, x: View) -> View:
        """In float32, over the last axis, which is kept."""
        require(x.dtype in DTYPES and x.shape)
        if name == "sum" and x.strides[-1] != 1 and 1 < x.shape[-1] <= _FEW_TERMS:  # as of a token's experts
            step, line = x.strides[-1] * x.dtype.itemsize, x._replace(shape=(*x.shape[:-1], 1))
            terms = [line._replace(offset=x.offset + step * term) for term in range(x.shape[-1])]
            return reduce(partial(self.map, "add"), terms)
        require(x.strides[-1] == 1 or prod(x.shape) <= MOST_STRIDED)
        out = new_view(torch.float32, (*x.shape[:-1], 1))
        self.append(Map(name if x.shape[-1] > 1 else "copy", out, [x], x.shape, torch.float32))
        return out

    def mean(self, x: View) -> View:
        return self.map("div", self.reduce("sum", x), x.shape[-1])

    def dense(self, x: View, dtype: torch.dtype | None = None) -> View:
        return x if is_dense(x) and dtype in (None, x.dtype) else self.map("copy", x, dtype=dtype or x.dtype)


def touched_by(call: Call | Pause) -> tuple[list[View], list[View]]:
    """What it may read, and what it may write."""
    if isinstance(call, Map):
        return [own for own in call.operands if type(own) is View], [call.out]
    if isinstance(call, Product):
        matrices = [[own.weight, own.bias, own.scales] for own in call.matrices]
        return views_in([call.input, matrices]), [own.out for own in call.matrices]
    if isinstance(call, Pause):
        return call.given, [*call.given, *call.results]
    if isinstance(call, Launch):
        views = [own for own in call.words if type(own) is View]
        return [own for own in views if own not in call.outputs], list(call.outputs or views)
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


def axis_last(view: View, axis: int) -> View:
    require(view.shape)
    axis %= len(view.shape)
    return permuted(view, [*(own for own in range(len(view.shape)) if own != axis), axis])


def reduced_last(out: View, axis: int, keepdim: bool) -> View:
    """A reduction's result, with a last axis of one in place of the reduced one."""
    return axis_last(out, axis) if keepdim else View(*out[:3], (*out.shape, 1), (*out.strides, 0))


def broadcast(*operands: Any) -> Shape:
    shapes = [own.shape[::-1] for own in operands if type(own) is View]
    axes = range(max(map(len, shapes), default=0))
    return tuple(max(own[axis] for own in shapes if axis < len(own)) for axis in axes)[::-1]
