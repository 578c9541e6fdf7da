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
from cachekit.hf.routing import attend
from cachekit.memory.span import Pair
from cachekit.plan.packing import SHORT_STEP

_tickets: "WeakValueDictionary[int, Ticket]" = WeakValueDictionary()
_numbers = count()


class Ticket:
    """Of one cache. Its number is a tensor, so that one graph serves every cache."""

    def __init__(self, core: Any) -> None:
        self.core, self.spans = core, dict[int, Any]()  # by layer, from its last update
        _tickets[number := next(_numbers)] = self
        with torch.inference_mode(False):
            self.number = torch.tensor(number, device="cpu")

    def __reduce__(self) -> tuple[Any, ...]:
        return Ticket, (self.core,)

    def update(self, layer: int, keys: torch.Tensor, values: torch.Tensor) -> Pair:
        """While a graph is traced. Where our attention takes over, the compiler drops the pair as unused."""
        pager, new = self.core.pager, keys.shape[2]
        columns = pager.mask_sizes(layer, new)[0]
        stored = torch.ops.cachekit.store(self.number, layer, pager.length(layer), keys, values)
        self.grow(layer, new)
        # The compiler lets only an operator's sole result have attributes.
        pair = [own.detach() for own in torch.ops.cachekit.stored(stored, layer, columns, keys, values)]
        span = _Span(stored, layer, columns, values)
        for side, tensor in enumerate(pair):
            tensor.span, tensor.side = span, side
        return pair[0], pair[1]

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

    def __init__(self, stored: torch.Tensor, layer: int, columns: int, values: torch.Tensor) -> None:
        self.stored, self.layer, self.count, self.width = stored, layer, columns, values.shape[3]

    def attend(self, query: torch.Tensor, how: Weighting) -> torch.Tensor:
        extras = how.mask, how.bias, how.sinks, how.scale, how.softcap, how.causal
        return torch.ops.cachekit.attend_stored(self.stored, self.layer, self.width, query, *extras)


def _store(number: torch.Tensor, layer: int, length: int, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Returns the number again, so that what reads the layer has to wait for this."""
    ticket = _tickets[int(number)]
    if (held := ticket.core.pager.length(layer)) != length:
        raise CacheError(f"Layer {layer} has {held} tokens, and a compiled forward saw {length}. Call it eagerly.")
    ticket.spans[layer] = ticket.core.update(layer, keys, values)[0].span
    return number.clone()


def _stored(number: torch.Tensor, layer: int, columns: int, keys: torch.Tensor, values: torch.Tensor) -> Pair:
    spans = _tickets[int(number)].spans
    span = spans.pop(layer) if keys.shape[2] > SHORT_STEP else spans[layer]  # a long step's holds a copy of its keys
    pair, span.gathered = span.ordered(), None
    first, second = (own.clone(memory_format=torch.contiguous_format) if pair is span.newest else own for own in pair)
    return first, second


def _attend(number: torch.Tensor, layer: int, width: int, query: torch.Tensor, *extras: Any) -> torch.Tensor:
    (mask, bias, sinks, scale, softcap, causal), span = extras, _tickets[int(number)].spans[layer]
    output = attend(query, span, Weighting(scale, mask, bias, softcap, sinks, causal), False)[0]
    span.gathered = None
    return output.to(query.dtype).contiguous()


def _count(number: torch.Tensor, layer: int, new: int) -> None:
    core = _tickets[int(number)].core
    state = core.layers[layer].state
    core.admit(layer, state.length, new, None)
    state.length += new


def _like_stored(number: torch.Tensor, layer: int, columns: int, keys: torch.Tensor, values: torch.Tensor) -> Any:
    return tuple(own.new_empty(*own.shape[:2], columns, own.shape[3]) for own in (keys, values))


def _like_attended(number: torch.Tensor, layer: int, width: int, query: torch.Tensor, *extras: Any) -> torch.Tensor:
    return query.new_empty(query.shape[0], query.shape[2], query.shape[1], width)


_LAYER, _PAIR = "Tensor number, SymInt layer", "Tensor keys, Tensor values"
_WEIGHTING = "Tensor? mask, Tensor? bias, Tensor? sinks, float scale, float? softcap, bool causal"
_library = torch.library.Library("cachekit", "FRAGMENT")
_OPERATORS: list[tuple[str, Any, Any]] = [
    (f"store({_LAYER}, SymInt length, {_PAIR}) -> Tensor", _store, lambda own, *_: own.clone()),
    (f"stored({_LAYER}, SymInt columns, {_PAIR}) -> (Tensor, Tensor)", _stored, _like_stored),
    (f"attend_stored({_LAYER}, SymInt width, Tensor query, {_WEIGHTING}) -> Tensor", _attend, _like_attended),
    ("count(Tensor(a!) number, SymInt layer, SymInt new) -> ()", _count, lambda *_: None),
]
for _schema, _real, _fake in _OPERATORS:
    _name = _library.define(_schema, tags=torch.Tag.cudagraph_unsafe)  # their Python must run in every step
    _library.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"cachekit::{_name}", _fake, lib=_library)
