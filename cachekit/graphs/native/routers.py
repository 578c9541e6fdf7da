"""The rows of the table of operators that choose experts, and send tokens to them."""

from collections.abc import Callable
from math import prod
from typing import Any

import torch

from cachekit.graphs.native.calls import MOST_STRIDED, Calls, Map, axis_last, new_view, reduced_last, require
from cachekit.graphs.recorder import Launch, Operation, View, aten
from cachekit.kernels.compiler import kernel_for
from cachekit.kernels.interface import DTYPES, LOOP_DTYPES, LineVariant

_MOST_MOVES = 1 << 18  # that sorting may take, which inserts one number after another


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in DTYPES else torch.int64


def _on_lines(calls: Calls, name: str, x: View, output: View, places: View | None = None, tie: Any = None) -> None:
    """`tie` has the operator that is to choose among equal numbers, and its further arguments."""
    require(prod(x.shape) <= 4 * MOST_STRIDED)
    x = calls.dense(x, _wide(x.dtype))
    kernel = kernel_for(LineVariant(name, LOOP_DTYPES[x.dtype], LOOP_DTYPES[output.dtype], bool(tie)))
    words: list[Any] = [prod(x.shape[:-1]), x.shape[-1], output.shape[-1], x, output, places or 0]
    calls.append(Launch(kernel, words, on_a_tie=tie and Operation(tie[0], [x, *tie[1:]], {}, [output, places])))


def _first(calls: Calls, outs: list[View], x: View, count: int, dim: int, largest: bool, tie: Any = None) -> None:
    """In sorted order. Without a `tie`, equal numbers keep their own."""
    require(x.shape and x.shape[dim] * count <= _MOST_MOVES)
    values, places = (axis_last(out, dim) for out in outs)
    found = new_view(_wide(x.dtype), values.shape), new_view(torch.int64, places.shape)
    _on_lines(calls, "largest" if largest else "smallest", axis_last(x, dim), *found, tie)
    for own, out in zip(found, (values, places), strict=True):
        calls.map("copy", own, out=out)


def _topk(
    calls: Calls, outs: list[View], x: View, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> None:
    """torch has no rule for equal scores, which 16 bits often give. So it is asked, or other experts would run."""
    _first(calls, outs, x, k, dim, largest, (aten.topk.default, k, -1, largest))


def _sort(calls: Calls, outs: list[View], x: View, dim: int = -1, descending: bool = False, stable: Any = None) -> None:
    require(x.shape)
    are_scores = x.dtype in DTYPES and not stable  # and not the choices of experts, whose order does not matter
    _first(calls, outs, x, x.shape[dim], dim, descending, (aten.sort.default, -1, descending) if are_scores else None)


def _max(calls: Calls, outs: list[View], x: View, dim: int, keepdim: bool = False) -> None:
    require(type(dim) is int and x.shape)
    kept = [reduced_last(out, dim, keepdim) for out in outs]
    _first(calls, kept, axis_last(x, dim), 1, -1, largest=True)


def _cumsum(calls: Calls, out: View, x: View, dim: int, dtype: Any = None) -> None:
    """torch first converts each number to the result's dtype."""
    require(out.dtype in (torch.int32, torch.int64) or out.dtype is x.dtype is torch.float32)
    x = axis_last(x, dim)
    _on_lines(calls, "cumsum", x, sums := new_view(_wide(out.dtype), x.shape))
    calls.map("copy", sums, out=axis_last(out, dim))


def _histc(calls: Calls, out: View, x: View, bins: int, min: float, max: float) -> None:
    require(len(x.shape) == 1 and x.dtype is torch.float32 and min == 0 < max == bins - 1)
    _on_lines(calls, "histc", x, out)


def _put(calls: Calls, out: View, x: View, index: View, values: Any, wraps: bool) -> None:
    """Along the last axis of each."""
    require(index.shape[:-1] == x.shape[:-1] and index.dtype.itemsize > 1 and prod(x.shape) <= 4 * MOST_STRIDED)
    places = calls.map("index", index, -x.shape[-1] * wraps, x.shape[-1], dtype=torch.int64)
    values = calls.map("copy", values, out=new_view(x.dtype, index.shape))
    _on_lines(calls, "put", values, result := calls.map("copy", x, dtype=_wide(x.dtype)), places)
    calls.map("copy", result, out=out)


def _scatter(calls: Calls, out: View, x: View, dim: int, index: View, values: Any) -> None:
    values = axis_last(values._replace(shape=index.shape), dim) if type(values) is View else values
    _put(calls, axis_last(out, dim), axis_last(x, dim), axis_last(index, dim), values, wraps=False)


def _index_put(calls: Calls, out: View, x: View, indices: list[View], values: View) -> None:
    require(len(x.shape) == 1)  # or the first index may be None
    require(len(indices[0].shape) == 1 and values.shape in ((), (1,), indices[0].shape))
    _put(calls, out, x, indices[0], values, wraps=True)


def _gather(calls: Calls, out: View, x: View, dim: int, index: View) -> None:
    require(x.shape and len(x.shape) == len(index.shape) and prod(out.shape) <= MOST_STRIDED)
    places = calls.map("index", index, 0, x.shape[dim], dtype=torch.int64)
    offsets = calls.map("mul", places, x.strides[dim] * x.dtype.itemsize, dtype=torch.int64)
    strides = tuple(stride * (axis != dim % len(x.shape)) for axis, stride in enumerate(x.strides))
    calls.append(Map("take", out, [View(*x[:3], index.shape, strides), offsets], out.shape, None))


def _floor_divide(calls: Calls, out: View, x: View, divisor: Any) -> None:
    require(out.dtype is torch.int64 and type(divisor) is int and divisor > 0)
    calls.map("floor_divide", x, divisor, out=out)


OPERATORS: dict[str, Callable[..., None]] = {
    "cumsum": _cumsum,
    "floor_divide": _floor_divide,
    "gather": _gather,
    "histc": _histc,
    "index_put": _index_put,
    "max": _max,
    "scatter": _scatter,
    "sort": _sort,
    "topk": _topk,
}
