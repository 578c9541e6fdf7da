"""The operators through which a graph reaches keys and values.

They find their cache when they run, so one graph serves any cache: growing or static, plain or packed, of any size.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn

import torch
from torch.fx import GraphModule

from cachekit.attention.exact import Weighting
from cachekit.errors import NotDirect
from cachekit.hf.layers.attention import handles
from cachekit.hf.routing import attend
from cachekit.kernels.products import linear
from cachekit.memory.group import Write
from cachekit.memory.span import Span


class _Binding:
    def __init__(self, writes: list[Write]) -> None:
        self.writes = {layer: write for write in writes for layer in write.before.layers}
        self.spans: dict[int, Span] = {}

    def span(self, layer: int, keys: torch.Tensor, values: torch.Tensor) -> Span:
        """The first operator to need a layer's new tokens stores them."""
        if layer not in self.spans:
            if not (write := self.writes[layer]).done:  # its layers are alike
                write.before.check_takes(keys, values)
            self.spans[layer] = write.add(layer, keys, values, later=True)
        return self.spans[layer]


_binding: ContextVar[_Binding] = ContextVar("cachekit_binding")


@contextmanager
def bound(writes: list[Write]) -> Iterator[None]:
    """Point the operators at one cache, for one step."""
    token = _binding.set(_Binding(writes))
    try:
        yield
        for span in _binding.get().spans.values():
            span.store()  # unless attention has
    finally:
        _binding.reset(token)


class TracedSpan:
    """What attention finds on the keys while a graph is traced."""

    def __init__(self, layer: int, keys: torch.Tensor, values: torch.Tensor, count: int, is_direct: bool) -> None:
        self.layer, self.keys, self.values, self.count, self.is_direct = layer, keys, values, count, is_direct

    def attend(self, query: torch.Tensor, weighting: Weighting) -> torch.Tensor:
        extras = weighting.mask, weighting.bias, weighting.sinks, weighting.scale, weighting.softcap, weighting.causal
        return torch.ops.cachekit.attend(self.layer, self.keys, self.values, query, *extras, weighting.latent)


def update(
    layer: int, keys: torch.Tensor, values: torch.Tensor, width: int, direct: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """Store `[batch, heads, new, size]` and return columns 0 to `width`."""
    if not torch.compiler.is_compiling():
        return handles(_binding.get().span(layer, keys, values), keys, values)
    # Where our attention takes over, nothing reads these, and the compiler drops the operator.
    if direct:
        pair = [torch.ops.cachekit.absent(t, [*t.shape[:2], width, t.shape[3]], t.dtype) for t in (keys, values)]
    else:
        pair = [torch.ops.cachekit.gather(layer, keys, values, width, side) for side in range(2)]
    span = TracedSpan(layer, keys, values, width, direct)
    for side, tensor in enumerate(pair):
        tensor.span, tensor.side = span, side
    return pair[0], pair[1]


def without_unused(module: GraphModule) -> GraphModule:
    """Drop what nothing reads from the cache, as not every backend would."""
    readers = torch.ops.cachekit.absent, torch.ops.cachekit.gather
    for node in reversed(module.graph.nodes):
        if getattr(node.target, "overloadpacket", node.target) in readers and not node.users:
            module.graph.erase_node(node)
    module.recompile()
    return module


def _attend(layer: int, keys: torch.Tensor, values: torch.Tensor, query: torch.Tensor, *extras: Any) -> Any:
    span, (mask, bias, sinks, scale, softcap, causal, latent) = _binding.get().span(layer, keys, values), extras
    if mask is not None or bias is not None:
        mask, bias = (t if t is None else t.narrow(3, span.columns.origin, span.count) for t in (mask, bias))
    return attend(query, span, Weighting(scale, mask, bias, softcap, sinks, causal, latent), False)[0].to(query.dtype)


def _absent(like: torch.Tensor, shape: list[int], dtype: torch.dtype) -> NoReturn:
    raise NotDirect("once compiled, it reads a mask or keys outside cachekit's attention")


def _gather(layer: int, keys: torch.Tensor, values: torch.Tensor, width: int, side: int) -> torch.Tensor:
    span, out = _binding.get().span(layer, keys, values), _gathered(layer, keys, values, width, side)
    start, stop = span.columns.origin, span.columns.origin + span.count
    out[:, :, :start], out[:, :, start:stop], out[:, :, stop:] = 0, span.ordered()[side], 0
    return out


def _attended(layer: int, keys: torch.Tensor, values: torch.Tensor, query: torch.Tensor, *extras: Any) -> Any:
    *_, latent = extras
    return query.new_empty(query.shape[0], query.shape[2], query.shape[1], (keys if latent else values).shape[3])


def _gathered(layer: int, keys: torch.Tensor, values: torch.Tensor, width: int, side: int) -> torch.Tensor:
    new = values if side else keys
    return new.new_empty(*new.shape[:2], width, new.shape[3])


def _shaped(like: torch.Tensor, shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    return like.new_empty(shape, dtype=dtype)


def _multiplied(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return input.new_empty(*input.shape[:-1], weight.shape[0])


_UPDATE = "SymInt layer, Tensor keys, Tensor values"
_WEIGHTING = "Tensor? mask, Tensor? bias, Tensor? sinks, float scale, float? softcap, bool causal, bool latent"
_library = torch.library.Library("cachekit", "DEF")
_OPERATORS: list[tuple[str, Any, Any]] = [
    (f"attend({_UPDATE}, Tensor query, {_WEIGHTING}) -> Tensor", _attend, _attended),
    (f"gather({_UPDATE}, SymInt width, int side) -> Tensor", _gather, _gathered),
    ("absent(Tensor like, SymInt[] shape, ScalarType dtype) -> Tensor", _absent, _shaped),
    ("linear(Tensor input, Tensor weight, Tensor? bias) -> Tensor", linear, _multiplied),
]
for _schema, _real, _fake in _OPERATORS:
    _name = _library.define(_schema)
    _library.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"cachekit::{_name}", _fake, lib=_library)
