"""Drops copies of whole buffers. A recurrent state is then read where it lies, and written where it is to stay."""

from collections import defaultdict
from math import prod
from typing import Any

from cachekit.graphs.native.calls import Call, Map, Matrix, Product, is_dense, touched_by
from cachekit.graphs.recorder import Buffer, Launch, Operation, View, views_in

Names = dict[Buffer, Buffer]  # what stands for each


def without_copies(calls: list[Call], result: Buffer) -> list[Call]:
    """A buffer that is written and is not the step's own must not be read before."""
    calls, writes = _in_versions(calls), defaultdict[Buffer, list[int]](list)
    for place, call in enumerate(calls):
        for view in touched_by(call)[1]:
            writes[view.buffer].append(place)
    placed = {result, *(view.buffer for own in calls if isinstance(own, Operation) for view in views_in(own.result))}
    names: Names = {}

    def merges(target: Buffer, source: Buffer, place: int) -> bool:
        """Two buffers can be one if neither changes after the copy."""
        if target is result or writes[target] != [place] or max(writes[source], default=-1) >= place:
            return False
        source = _name_of(source, names)
        if target.is_own:
            names[target] = source
        elif source.is_own and source not in placed:
            names[source] = target
        return target.is_own or source in names

    kept = []
    for place, call in enumerate(calls):
        source = _source_of(call)
        if not (source and isinstance(call, Map) and merges(call.out.buffer, source, place)):
            kept.append(call)
    return _renamed(kept, {buffer: _name_of(buffer, names) for buffer in names})


def _in_versions(calls: list[Call]) -> list[Call]:
    """Where a copy fills a buffer anew, what that held before gets a buffer of its own."""
    names: Names = {}
    done = []
    for call in reversed(calls):
        done.append(_renamed(call, names))
        filled = isinstance(call, Map) and call.name == "copy" and _is_whole(call.out) and call.out.buffer
        if filled and filled.is_own and all(view.buffer is not filled for view in touched_by(call)[0]):
            names[filled] = Buffer(filled.nbytes)
    return done[::-1]


def _source_of(call: Call) -> Buffer | None:
    """Of a call that copies all its bytes, in their order."""
    if not (isinstance(call, Map) and call.name == "copy" and type(source := call.operands[0]) is View):
        return None
    is_alike = (source.dtype, source.buffer.nbytes) == (call.out.dtype, call.out.buffer.nbytes)
    return source.buffer if is_alike and _is_whole(source) and _is_whole(call.out) else None


def _is_whole(view: View) -> bool:
    return prod(view.shape) * view.dtype.itemsize == view.buffer.nbytes and is_dense(view)


def _name_of(buffer: Buffer, names: Names) -> Buffer:
    while buffer in names:
        buffer = names[buffer]
    return buffer


def _renamed(value: Any, names: Names) -> Any:
    if (kind := type(value)) is View:
        return View(names[value.buffer], *value[1:]) if value.buffer in names else value
    if kind is dict:
        return {key: _renamed(own, names) for key, own in value.items()}
    if kind in (Map, Product, Matrix, Launch, Operation):
        return kind(*[_renamed(own, names) for own in value])
    return kind([_renamed(own, names) for own in value]) if kind in (list, tuple) else value
