"""Makes fewer calls of a list: it drops unused ones, joins products of one input, and fuses neighbouring formulas."""

import struct
from collections.abc import Iterator
from functools import lru_cache
from math import prod
from typing import Any

import torch

from cachekit.graphs.native.calls import Call, Map, Product, Shape, strides_over, touched_by
from cachekit.graphs.recorder import Buffer, Launch, Operation, Pause, View
from cachekit.kernels.compiler import kernel_for, thread_team, threads_for
from cachekit.kernels.formulas import REDUCTIONS
from cachekit.kernels.interface import DTYPES, JOINED, LOOP_DTYPES, LoopVariant
from cachekit.kernels.products import linear_arguments

_OUTER = 2  # axes that a loop has at least, so that few variants serve all shapes
_MOST_MAPS = 16  # in a loop
_ELEMENTS_A_THREAD = 8192
_PIECE = 512  # of one long axis, for a thread to take at a time


def optimized_in_pieces(calls: list[Call | Pause], result: Buffer) -> list[Launch | Operation | Pause]:
    """No work moves past a pause, as a hook may read or write any tensor that it has been given, and any weight.

    None moves past a write to such a tensor either: at run time a hook's result may be the very tensor that it got.
    """
    shown: set[Buffer] = set()
    pieces: list[tuple[list[Call], list[Pause]]] = [([], [])]
    for call in calls:
        written = {view.buffer for view in touched_by(call)[1]}
        if isinstance(call, Pause):
            shown |= written
            pieces += [([], [call]), ([], [])]
        elif shown.isdisjoint(written):
            pieces[-1][0].append(call)
        else:
            pieces += [([call], []), ([], [])]
    needed, done = {result, *shown}, list[Launch | Operation | Pause]()
    for piece, pauses in reversed(pieces):
        done[:0] = [*optimized(piece, needed), *pauses]
        needed |= {view.buffer for call in piece for view in touched_by(call)[0]}
    return done


def optimized(calls: list[Call], results: set[Buffer]) -> list[Launch | Operation]:
    """Of the step's own buffers, only the `results` hold afterwards what they would have."""
    needed, kept = set(results), []
    for call in reversed(calls):
        read, written = touched_by(call)
        is_opaque = isinstance(call, Operation) and call.operator.namespace != "aten"  # its shapes must be checked
        if is_opaque or not written or any(view.buffer in needed or not view.buffer.is_own for view in written):
            needed.update([view.buffer for view in read])
            kept.append((call, read, written))
    kept = list(_joined(kept[::-1]))
    last_read = {view.buffer: place for place, (_, read, _) in enumerate(kept) for view in read}
    last_read |= dict.fromkeys(results, len(kept))

    done: list[Launch | Operation] = []
    loop: _Loop | None = None
    for place, (call, _, _) in enumerate(kept):
        if loop and not (isinstance(call, Map) and loop.takes(call)):
            done.append(loop.launch(last_read, place))
            loop = None
        if isinstance(call, Map):
            (loop := loop or _Loop(call.shape)).add(call)
        else:
            done.append(_launch_of(call) if isinstance(call, Product) else call)
    return [*done, loop.launch(last_read, len(kept))] if loop else done


def _joined(calls: list[tuple[Call, list[View], list[View]]]) -> Iterator[tuple[Call, list[View], list[View]]]:
    """A product moves up to an earlier one of the same input, unless something has since written to what it reads."""
    open_to: dict[tuple[View, Any], tuple[int, Product]] = {}
    last_written: dict[Buffer, int] = {}
    for place, (call, read, written) in enumerate(calls):
        earlier = None
        if isinstance(call, Product) and not call.variant.transposed:
            start, earlier = open_to.get(key := (call.input, call.variant), (0, None))
            is_unchanged = all(last_written.get(view.buffer, -1) < start for view in read)
            if earlier and is_unchanged and len(earlier.matrices) < JOINED:
                earlier.matrices.extend(call.matrices)
                calls[start][1].extend(read)
            else:
                open_to[key], earlier = (place, call), None
        for view in written:
            last_written[view.buffer] = place
        if earlier is None:
            yield call, read, written


def _launch_of(call: Product) -> Launch:
    matrices = [(weight, bias or 0, out, out.shape[1], scales or 0) for weight, bias, out, scales in call.matrices]
    rows, inputs = call.input.shape
    return Launch(kernel_for(call.variant), linear_arguments(call.input, rows, inputs, matrices))


class _Loop:
    """Formulas over one shape. Each takes from the earlier ones only what they made for the same element."""

    def __init__(self, shape: Shape) -> None:
        self.sizes = tuple([size for size in shape if size != 1])
        self.instructions: list[tuple[Any, ...]] = []
        self.tensors: dict[View, int] = {}  # with `sizes` as their shape
        self.numbers: list[int] = []
        self.values: dict[View, int] = {}  # the instruction that gives each tensor's element
        self.written: dict[View, None] = {}
        self.maps, self.reduces = 0, False

    def _placed(self, view: View, shape: Shape) -> View:
        return View(*view[:3], self.sizes, strides_over(shape, *view[3:]))

    def takes(self, call: Map) -> bool:
        if self.reduces or self.maps == _MOST_MAPS or call.name == "take":
            return False
        if self.sizes != tuple([size for size in call.shape if size != 1]):
            return False
        out = self._placed(call.out, call.shape)
        if any(own.buffer is out.buffer and own != out for own in (*self.values, *self.tensors)):
            return False
        views = [self._placed(own, call.shape) for own in call.operands if type(own) is View]
        if call.name in REDUCTIONS and not self._runs_in_vectors(views):  # or its sum would take another order
            return False
        return not any(own.buffer is view.buffer and own != view for own in self.written for view in views)

    def _runs_in_vectors(self, views: list[View]) -> bool:
        is_dense = all(view.strides[-1] < 2 for view in (*self.values, *views))
        return is_dense and not any(own[0] in ("take", "index") for own in self.instructions)

    def _emit(self, name: str, dtype: torch.dtype, *arguments: int) -> int:
        self.instructions.append((name, LOOP_DTYPES[dtype], *arguments))
        return len(self.instructions) - 1

    def _tensor(self, view: View) -> int:
        return self.tensors.setdefault(view, len(self.tensors))

    def _value(self, operand: Any, call: Map) -> int:
        common = call.common
        if type(operand) is not View:
            assert common is not None
            self.numbers.append(_word(operand, common, call.name in ("mul", "div")))
            return self._emit("number", common, len(self.numbers) - 1)
        if (view := self._placed(operand, call.shape)) not in self.values:
            self.values[view] = self._emit("load", view.dtype, self._tensor(view))
        if common is None or common is view.dtype:
            return self.values[view]
        return self._emit("copy", common, self.values[view])

    def add(self, call: Map) -> None:
        name, out = call.name, self._placed(call.out, call.shape)
        self.maps += 1
        if name == "take":
            table, offsets = call.operands
            arguments = [self._tensor(self._placed(table, call.shape)), self._value(offsets, call)]  # type: ignore[arg-type]
        else:
            arguments = [self._value(operand, call) for operand in call.operands]
        if name in REDUCTIONS:
            self._emit(name, out.dtype, self._tensor(out), *arguments)
            self.reduces = True
        else:
            self.values[out] = arguments[0] if name == "copy" else self._emit(name, out.dtype, *arguments)
            self.written[out] = None

    def launch(self, last_read: dict[Buffer, int], stop: int) -> Launch:
        """It stores only what is read from the call at `stop` on."""
        for view in self.written:
            if not view.buffer.is_own or last_read.get(view.buffer, -1) >= stop:
                self._emit("store", view.dtype, self._tensor(view), self.values[view])
        sizes, strides = _simplified(self.sizes, tuple([view.strides for view in self.tensors]), self.reduces)
        threads = threads_for(min(prod(sizes) // _ELEMENTS_A_THREAD, sizes[1]))
        words: list[Any] = [0, 0, thread_team(), threads, *sizes]
        for view, own in zip(self.tensors, strides, strict=True):
            words += view, *[stride * view.dtype.itemsize for stride in own]
        inner = tuple([own[0] if own[0] < 2 else None for own in strides])
        return Launch(kernel_for(LoopVariant(len(sizes) - 1, inner, tuple(self.instructions))), words + self.numbers)


@lru_cache(maxsize=4096)
def _simplified(sizes: Shape, strides: tuple[Shape, ...], reduces: bool) -> tuple[Shape, list[Shape]]:
    """As few axes as give the same elements, the inner one first. Then come the outer ones, the outermost first."""
    axes = list(zip(sizes, *strides, strict=True)) or [(1, *[1] * len(strides))]
    if not reduces:
        axes.sort(key=lambda axis: (-axis[1:].count(1), axis[-1]), reverse=True)
    merged = axes[:1]
    for size, *steps in axes[1:]:
        if all(outer == size * step for outer, step in zip(merged[-1][1:], steps, strict=True)):
            size *= merged.pop()[0]
        merged.append((size, *steps))
    *outer, (size, *steps) = merged
    if not (outer or reduces) and size > _ELEMENTS_A_THREAD and size % _PIECE == 0:
        outer, size = [(size // _PIECE, *[step * _PIECE for step in steps])], _PIECE
    outer += [(1, *[0] * len(steps))] * (_OUTER - len(outer))
    all_sizes, *all_strides = zip((size, *steps), *outer, strict=True)
    return all_sizes, all_strides


@lru_cache(maxsize=4096, typed=True)
def _word(number: float, dtype: torch.dtype, is_a_factor: bool) -> int:
    """torch rounds a number to the tensor's dtype, except where it multiplies or divides by it."""
    if dtype not in DTYPES:
        return int(bool(number) if dtype is torch.bool else number)
    rounded = torch.tensor(number, dtype=torch.float64, device="cpu").to(torch.float32 if is_a_factor else dtype)
    return struct.unpack("=I", struct.pack("=f", rounded.item()))[0]
