"""Compiles one layer and runs all like layers through it. What lies before and after the layers stays eager.

Dynamo's guards decide which layers are alike, so a layer that differs in any way gets a graph of its own.
"""

import platform
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from transformers import CompileConfig
from transformers.utils.output_capturing import _active_collector

from cachekit.errors import CacheError
from cachekit.hf.layers.base import LAYERS
from cachekit.hf.masks import CausalMask, LazyMask, traced_mask
from cachekit.kernels.products import kernel_pays, linear
from cachekit.memory.parts import Tensors
from cachekit.model.kinds import LayerSpec
from cachekit.steps.compiled import compiled
from cachekit.steps.shortcut import GraphCall, Shortcut, shortcut_of
from cachekit.steps.traced import Step, StepCache, TracedPager

_KINDS_OF_LAYER = 6  # with more, the whole step compiles about as fast
_latest = threading.local()  # the last call of a graph
_PLAIN = (torch.Tensor, bool, int, float, str, type(None))


class _Slot(NamedTuple):
    """What a layer needs of the step's cache."""

    spec: LayerSpec
    held: dict[str, Tensors]
    length: torch.Tensor
    positions: torch.Tensor
    layers: int
    reach: int


class _Mask(NamedTuple):
    dtype: torch.dtype


class Layered:
    """A direct step, called as its compiled whole would be."""

    def __init__(self, model: Any, step: Step, config: CompileConfig) -> None:
        decoder = model.get_decoder()
        stacks = [module for module in decoder.modules() if type(module) is torch.nn.ModuleList]
        stack = max(stacks, key=lambda stack: sum(map(torch.numel, stack.parameters())), default=None)
        paths = {module: path for path, module in model.named_modules()}
        self.stack, self.head = (paths.get(module) for module in (stack, model.get_output_embeddings()))
        self.step, self.layer, self.is_first = step, compiled(_run, config, _for_few_kernels(), _noted), True
        self.is_static = not config.dynamic
        self.shortcuts: dict[int, tuple[list[Any], Shortcut | None]] = {}  # by layer, with its other arguments

    def __call__(self, model: Any, inputs: Tensors) -> torch.Tensor:
        if self.stack is None:
            raise CacheError("it has no list of layers")
        layers = model.get_submodule(self.stack)._modules.items()
        guarded: set[Any] = set()  # the graphs whose guards have held in this step
        calls = {name: _twin(layer, partial(self._call, layer, int(name), inputs, guarded)) for name, layer in layers}
        twin = _replaced(model, self.stack, lambda stack: _twin(stack, _modules=calls))
        rows = inputs["positions"].shape[-2:].numel()
        if self.head is not None and model.device.type == "cpu" and kernel_pays(model.dtype, rows):
            twin = _replaced(twin, self.head, _with_our_product)
        # A layer's index becomes an input of its graph, and stays a constant only where the code depends on it.
        settings: Any = torch.compiler.config
        sources = ",".join(filter(None, [settings.dynamic_sources, r".*layer_idx\W*$"]))
        limit, self.is_first = {"recompile_limit": _KINDS_OF_LAYER} if self.is_first else {}, False
        with settings.patch(dynamic_sources=sources), torch._dynamo.config.patch(limit):
            return self.step(twin, inputs)

    def _call(self, module: Any, index: int, inputs: Tensors, guarded: set[Any], /, *args: Any, **kwargs: Any) -> Any:
        """The first layer of each kind goes through dynamo. The others were like it, and have not changed since."""
        tensors, others = [inputs["length"], inputs["positions"]], [*kwargs]
        _sort((*args, *kwargs.values()), tensors, others)
        cache = next(value for value in (*args, *kwargs.values()) if type(value) is StepCache)
        layer, new = cache.layers[index], inputs["positions"].shape[-1]
        held = {name: part.tensors for name, part in layer.parts.items()}
        tensors += [tensor for own in held.values() for tensor in own.values()]
        known, shortcut = self.shortcuts.get(index, (None, None))
        if shortcut is not None and shortcut.graph in guarded and known == others:
            output = shortcut(tensors)
        else:
            slot = _Slot(layer.spec, held, inputs["length"], inputs["positions"], len(cache.layers), cache.pager.width)
            args, kwargs = _for_a_graph(args, new), {name: _for_a_graph(value, new) for name, value in kwargs.items()}
            output, call = self.layer(module, index, slot, args, kwargs), vars(_latest).pop("call")
            guarded.add(call.graph)
            if self.is_static and new == 1 and (known != others or (shortcut and shortcut.graph is not call.graph)):
                self.shortcuts[index] = others, shortcut_of(call, module, tensors, output)
        cache.pager.new[index] = new
        return output


def _for_few_kernels() -> dict[str, Any]:
    """Inductor's preparations for many kernels take several times as long as a layer's few."""
    options: dict[str, Any] = {"cpp_cache_precompile_headers": False}
    if platform.machine() == "x86_64" and not torch.cpu._is_amx_tile_supported():
        options["cpp.vec_isa_ok"] = True  # any compiler that can read torch's headers knows these instructions
    return options


def _noted(graph: Callable[..., Any]) -> Callable[..., Any]:
    def run(*inputs: Any) -> Any:
        _latest.call = GraphCall(graph, inputs, outputs := graph(*inputs))
        return outputs

    return run


def _sort(values: tuple[Any, ...], tensors: list[torch.Tensor], others: list[Any]) -> None:
    for value in values:
        if (kind := type(value)) is tuple:
            _sort(value, tensors, others)
        elif kind is torch.Tensor or kind is LazyMask:
            tensors.append(value if kind is torch.Tensor else value.made())
        others.append(value if kind in (bool, int, float, str) else kind)


def _twin(module: Any, call: Callable[..., Any] | None = None, **attributes: Any) -> Any:
    """Shares all with `module`, which other threads may be running and so must not change."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), _compiled_call_impl=call, **attributes)
    if "forward" in vars(twin) and call is None:
        raise CacheError("it has a replaced forward")  # which would call the model itself
    return twin


def _replaced(module: Any, path: str, change: Callable[[Any], Any]) -> Any:
    name, _, rest = path.partition(".")
    child = module._modules[name]
    return _twin(module, _modules={**module._modules, name: _replaced(child, rest, change) if rest else change(child)})


def _with_our_product(head: Any) -> Any:
    plain = type(head) is torch.nn.Linear and "forward" not in vars(head) and not torch.is_autocast_enabled("cpu")
    return _twin(head, partial(linear, weight=head.weight, bias=head.bias)) if plain else head


def _for_a_graph(value: Any, new: int) -> Any:
    if type(value) is torch.Tensor:
        for axis in [axis for axis in (1, 2) if value.shape[axis : axis + 1] == (new,)] if new > 1 else ():
            torch._dynamo.maybe_mark_dynamic(value, axis)
        return value
    if type(value) is tuple:
        return tuple([_for_a_graph(item, new) for item in value])
    if type(value) is StepCache:
        return StepCache
    if type(value) is CausalMask:
        return _Mask(value.dtype)
    if type(value) is LazyMask:
        return value.made()
    if not isinstance(value, _PLAIN):
        raise CacheError(f"its layers share a {type(value).__name__}")
    return value


def _run(module: Any, layer_idx: int, slot: _Slot, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    pager: Any = _LayerPager(slot.length, slot.reach, True)
    layer = LAYERS[slot.spec.kind](slot.spec, pager, layer_idx)
    for name, part in layer.parts.items():
        part.hold(slot.held[name])
        part.length = slot.length
    cache = StepCache([], pager, None)
    cache.layers = _Only(layer, slot.layers)
    shape = slot.positions.shape[-2], 1, slot.positions.shape[-1], slot.reach

    def inside(value: Any) -> Any:
        if isinstance(value, _Mask):
            return traced_mask(slot.length, shape, value.dtype, True)
        return cache if value is StepCache else value

    # transformers leaves idle hooks on layers, which dynamo can follow only if their collector is set in the graph.
    token = _active_collector.set(None)
    output = module(*[inside(value) for value in args], **{name: inside(value) for name, value in kwargs.items()})
    _active_collector.reset(token)
    return output


class _LayerPager(TracedPager):
    def _key(self, layer: int) -> int:
        return 0  # a key in a dict would be a constant of the graph


class _Only:
    """The cache's layers, as one of them may see them."""

    def __init__(self, layer: Any, count: int) -> None:
        self.layer, self.count = layer, count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Any:
        if index != self.layer.index:
            raise CacheError("a layer reads another's cache")
        return self.layer
