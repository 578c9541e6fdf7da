"""Notices when a model changes between two forwards."""

from functools import partial
from itertools import chain, compress, repeat
from operator import attrgetter
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch.nn.modules import module as torch_module

from cachekit.model.constants import Constants
from cachekit.model.foreign import INPUT_STEPS, Foreign, find_foreign, holds_its_model

ADAPTER_SWITCHES = ("_active_adapter", "_disable_adapters", "merged_adapters", "scaling")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_FORWARDS = {"forward", "_old_forward"}  # the second is accelerate's
_SAMPLED_WEIGHTS = 8
_VERSION = attrgetter("_version")


class Reading(NamedTuple):
    structure: int  # changes with the modules, their hooks and their adapters
    addresses: int  # changes when a weight or buffer is replaced or moved
    weights: int  # changes when a weight is replaced or written, other than through `.data`, and with the adapters
    numbers: str  # changes with any number, flag or name on a module or in a config
    objects: int  # changes when any other attribute is replaced, such as a function or a tensor that is no buffer
    training: int  # 0 unless a module is in training mode. Changes with which ones are
    hooked: bool  # a hook or a replaced forward runs in each forward
    foreign: tuple[Foreign, ...]
    compiled: bool  # its owner has passed some module through torch.compile


class Watch:
    """Read before every step, so its loops run in C. `root` is what the caller gave, with `model` in it."""

    def __init__(self, root: Any, model: Any) -> None:
        self.root, self.model = root, model
        self._addresses: int | None = None
        self._scan()
        self.read()

    def read(self) -> Reading:
        """Also keeps the result as `latest`."""
        if self._code() != self.code:
            self._scan()
        self.switches = switches = repr([[own.get(name) for name in ADAPTER_SWITCHES] for own in self.adapters])
        parameters = [weight for weight in _all(self.parameters) if weight is not None]
        weights = [*parameters, *(buffer for buffer in _all(self.buffers) if buffer is not None)]
        addresses = hash((*map(id, weights), *map(torch.Tensor.data_ptr, weights)))
        if addresses != self._addresses:
            self._note_weights(parameters)
            self._addresses = addresses
        training = tuple(map(dict.get, self.attributes, repeat("training")))
        numbers, objects = self._constants.read()
        self.latest = Reading(
            structure=hash((self._structure, switches)),
            addresses=addresses,
            weights=hash((self._weights, *map(_VERSION, compress(parameters, self._counts_writes)), switches)),
            numbers=numbers,
            objects=objects,
            training=any(training) and hash(training),
            hooked=self.hooked,
            foreign=self.foreign,
            compiled=self.compiled or any(map(dict.get, self.attributes, repeat("_compiled_call_impl"))),
        )
        return self.latest

    def _note_weights(self, parameters: list[torch.Tensor]) -> None:
        # accelerate makes new stand-ins on the meta device in each forward, and inference tensors count no writes.
        self._counts_writes = [not (w.is_meta or w.is_inference()) for w in parameters]
        data = (w.data_ptr() for w in parameters if type(w) is torch.nn.Parameter)  # `w.data = other`
        self._weights = hash((*(id(w) for w in parameters if not w.is_meta), *data))

    def sample(self) -> list[list[float]]:
        """A few values of a few trainable weights. They show an optimizer that writes through `.data`."""
        plain = [
            w for w in _all(self.parameters) if type(w) is torch.nn.Parameter and w.requires_grad and not w.is_meta
        ]
        chosen = [w.detach() for w in plain[:: len(plain) // _SAMPLED_WEIGHTS + 1] if w.is_contiguous()]
        return [w.view(-1)[:: w.numel() // 8 + 1].nan_to_num().tolist() for w in chosen]

    def _scan(self) -> None:
        self.modules = modules = list(self.root.modules())
        self.attributes: list[Any] = list(map(vars, modules))
        self.classes: list[Any] = list(set(map(type, modules)))
        self.adapters = [own for own in self.attributes if "_disable_adapters" in own]
        hooks = [own[name] for own in self.attributes for name in _HOOKS]
        hooks += [torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks]
        self.members = [*(own["_modules"] for own in self.attributes), *hooks]
        self.parameters, self.buffers = ([own[name] for own in self.attributes] for name in ("_parameters", "_buffers"))
        self.configs = list({id(m.config): m.config for m in modules if hasattr(m, "config")}.values())
        self._constants = Constants(self.attributes, self.configs)
        self.foreign = find_foreign(self.root, self.model)
        # transformers leaves hooks of its own behind, which do nothing unless hidden states are asked for.
        self.hooked = any(not str(getattr(hook, "__module__", "")).startswith("transformers.") for hook in _all(hooks))
        self.hooked |= bool(self.foreign) and any("forward" in own for own in self.attributes)
        self.compiled = any(hasattr(own.get("forward"), "_torchdynamo_orig_callable") for own in self.attributes)
        self.held = self._functions()  # so that no new function can get the id of an old one
        self.code = self._code()
        self._structure = hash(self.code)

    def _functions(self) -> list[Any]:
        return [
            *_all(self.members),
            *[own[name] for own in self.attributes if "forward" in own for name in sorted(own.keys() & _FORWARDS)],
            *map(type, self.modules),
            *[cls.forward for cls in self.classes],
            *map(vars(self.model).get, INPUT_STEPS),
        ]

    def _code(self) -> tuple[Any, ...]:
        attention = [getattr(config, "_attn_implementation_internal", None) for config in self.configs]
        return (*map(id, self._functions()), *attention)


class Frozen:
    """A model's modules, hooks and adapter switches at one moment. The weights stay shared with the model."""

    def __init__(self, watch: Watch) -> None:
        self.reading, self.sample = watch.latest, watch.sample()
        self._modules = [
            (module, {**vars(module), **{name: dict(vars(module)[name]) for name in ("_modules", *_HOOKS)}})
            for module in watch.modules
        ]
        self._classes = [(type(module), type(module).forward) for module in watch.modules]
        # Foreign code must not be called once its owner has removed it.
        self.can_run = not self.reading.foreign and all(
            _rebound(own[name], module, module) for module, own in self._modules for name in own.keys() & _FORWARDS
        )

    def model(self) -> Any:
        """A twin that runs as the model did then. The model is not touched, so other threads notice nothing."""
        twins: dict[int, Any] = {}
        for (module, _), (cls, forward) in zip(self._modules, self._classes, strict=True):
            twins[id(module)] = twin = object.__new__(cls)
            vars(twin)["forward"] = MethodType(forward, twin)
        for module, own in self._modules:
            twin, children = twins[id(module)], {name: twins.get(id(child)) for name, child in own["_modules"].items()}
            forwards = {name: _rebound(own[name], module, twin) for name in own.keys() & _FORWARDS}
            vars(twin).update(own, _modules=children, **forwards)
            # Calling `forward` directly also passes by any hook on every module.
            twin._compiled_call_impl = None if any(own[name] for name in _HOOKS) else twin.forward
        return twins[id(self._modules[0][0])]


def _rebound(forward: Any, module: Any, twin: Any) -> Any:
    """A forward that was set on `module`, for `twin`. None if it holds the module in a way that cannot be undone."""
    forward = getattr(forward, "_torchdynamo_orig_callable", forward)
    if holds_its_model(forward):
        return None
    if isinstance(forward, MethodType) and forward.__self__ is module:
        return MethodType(forward.__func__, twin)
    return partial(forward.func, twin) if isinstance(forward, partial) and forward.args == (module,) else None


def _all(dicts: list[Any]) -> Any:
    return chain.from_iterable(map(dict.values, filter(None, dicts)))  # most are empty
