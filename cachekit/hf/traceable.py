"""Lets `torch.compile` make one graph of the caller's own forward over a cache.

A compiler can follow neither addresses nor handles. So it sees operators, which find the cache by its ticket when
they run, and the length as an `Extent`.
"""

from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import torch

from cachekit.attention.exact import Weighting
from cachekit.errors import CacheError
from cachekit.hf.routing import attend_unchecked
from cachekit.memory.span import Pair, Span
from cachekit.model.storage import require_storage
from cachekit.plan.packing import SHORT_STEP

_tickets: "WeakValueDictionary[int, Ticket]" = WeakValueDictionary()
_numbers = count()


class Ticket:
    """Of one cache. Its number is a tensor, so that one graph serves every cache."""

    def __init__(self, core: Any) -> None:
        self.core, self.spans = core, dict[int, tuple[int, Span]]()  # by layer: its last update, and the length before
        _tickets[number := next(_numbers)] = self
        with torch.inference_mode(False):
            self.number = torch.tensor(number, device="cpu")

    def __reduce__(self) -> tuple[Any, ...]:
        return Ticket, (self.core,)

    def update(self, layer: int, keys: torch.Tensor, values: torch.Tensor) -> Pair:
        """While a graph is traced. Where our attention takes over, the compiler drops the pair as unused."""
        pager, new = self.core.pager, keys.shape[2]
        columns = pager.mask_sizes(layer, new)[0]
        update = self.number, layer, pager.length(layer), keys, values
        self.grow(layer, new)
        # The compiler lets only an operator's sole result have attributes.
        pair = [own.detach() for own in torch.ops.cachekit.stored(*update, columns)]
        span = _Span(update, columns)
        for side, tensor in enumerate(pair):
            tensor.span, tensor.side = span, side
        return pair[0], pair[1]

    def span(self, layer: int, length: int, keys: torch.Tensor, values: torch.Tensor) -> Span:
        """While a graph runs. The first operator to need a layer's new tokens adds them, and may have to store them."""
        pager = self.core.pager
        if (held := pager.length(layer)) == length:
            if pager.is_under_way(layer):  # so the forward has been admitted
                self.spans[layer] = length, pager.update(layer, keys, values, later=True)
            else:
                self.spans[layer] = length, self.core.update(layer, keys, values)[0].span
        elif (held, self.spans.get(layer, [None])[0]) != (length + keys.shape[2], length):
            raise CacheError(f"Layer {layer} has {held} tokens, and a compiled forward saw {length}. Call it eagerly.")
        return self.spans[layer][1]

    def count(self, layer: int, new: int) -> None:
        """While a graph is traced, for a recurrent layer. Its tensors are part of the graph."""
        torch.ops.cachekit.count(self.number, layer, new)
        if layer not in self.core.pager.kinds:
            self.grow(layer, new)

    def grow(self, layer: int, new: int) -> None:
        if (extent := self.core.pager.extent) is not None and extent.is_traced:
            extent.grow(layer, new)


class _Span:
    """What attention finds on the keys."""

    is_direct = False

    def __init__(self, update: tuple[Any, ...], columns: int) -> None:
        self.update, self.count = update, columns

    def attend(self, query: torch.Tensor, how: Weighting) -> torch.Tensor:
        extras = how.mask, how.bias, how.sinks, how.scale, how.softcap, how.causal
        return torch.ops.cachekit.attend_stored(*self.update, query, *extras)


def _stored(number: torch.Tensor, layer: int, length: int, keys: torch.Tensor, values: torch.Tensor, _: int) -> Pair:
    span = (ticket := _tickets[int(number)]).span(layer, length, keys, values)
    if keys.shape[2] > SHORT_STEP:  # a long step's holds a copy of its keys
        del ticket.spans[layer]
    pair, span.gathered = span.ordered(), None
    first, second = (own.clone(memory_format=torch.contiguous_format) if pair is span.newest else own for own in pair)
    return first, second


def _attend(number: torch.Tensor, layer: int, length: int, keys: Any, values: Any, query: Any, *extras: Any) -> Any:
    (mask, bias, sinks, scale, softcap, causal), span = extras, _tickets[int(number)].span(layer, length, keys, values)
    try:
        if sinks is not None:  # a weight. The graph has just computed the rest
            require_storage(sinks)
        output = attend_unchecked(query, span, Weighting(scale, mask, bias, softcap, sinks, causal), False)[0]
    finally:
        span.store()  # unless attention has
    span.gathered = None
    return output.to(query.dtype).contiguous()


def _count(number: torch.Tensor, layer: int, new: int) -> None:
    core = _tickets[int(number)].core
    state = core.layers[layer].state
    core.admit(layer, state.length, new, None)
    state.length += new


def _like_stored(number: Any, layer: int, length: int, keys: torch.Tensor, values: torch.Tensor, columns: int) -> Any:
    return tuple(own.new_empty(*own.shape[:2], columns, own.shape[3]) for own in (keys, values))


def _like_attended(number: Any, layer: int, length: int, keys: Any, values: Any, query: Any, *extras: Any) -> Any:
    return query.new_empty(query.shape[0], query.shape[2], query.shape[1], values.shape[3])


_UPDATE = "Tensor number, SymInt layer, SymInt length, Tensor keys, Tensor values"
_WEIGHTING = "Tensor? mask, Tensor? bias, Tensor? sinks, float scale, float? softcap, bool causal"
_library = torch.library.Library("cachekit", "FRAGMENT")
_OPERATORS: list[tuple[str, Any, Any]] = [
    (f"stored({_UPDATE}, SymInt columns) -> (Tensor, Tensor)", _stored, _like_stored),
    (f"attend_stored({_UPDATE}, Tensor query, {_WEIGHTING}) -> Tensor", _attend, _like_attended),
    ("count(Tensor(a!) number, SymInt layer, SymInt new) -> ()", _count, lambda *_: None),
]
for _schema, _real, _fake in _OPERATORS:
    _name = _library.define(_schema, tags=torch.Tag.cudagraph_unsafe)  # their Python must run in every step
    _library.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"cachekit::{_name}", _fake, lib=_library)
