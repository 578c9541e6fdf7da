"""Runs a model as it was at an earlier moment."""

from functools import partial
from types import MethodType
from typing import Any

from cachekit.model.foreign import holds_its_model
from cachekit.model.identity import Watch
from cachekit.model.parts import FORWARDS, HOOKS


class Frozen:
    """A model's modules, hooks and adapter switches at one moment. The weights stay shared with the model.

    `with_weights`, it holds those of that moment, also once they have been replaced.
    """

    def __init__(self, watch: Watch, with_weights: bool = False) -> None:
        modules, copied = watch.modules, ("_modules", *HOOKS, *("_parameters", "_buffers") * with_weights)
        self._modules = [
            (module, {**vars(module), **{name: dict(vars(module)[name]) for name in copied}}) for module in modules
        ]
        self._classes = [(type(module), type(module).forward) for module in modules]
        self.has_twins = all(
            _rebound(own[name], module, module) for module, own in self._modules for name in own.keys() & FORWARDS
        )
        # Foreign code must not be called once its owner has removed it.
        self.can_run = self.has_twins and not watch.latest.foreign

    def model(self) -> Any:
        """A twin that runs as the model did then. The model is not touched, so other threads notice nothing."""
        twins = self.twins()
        for twin in twins.values():  # calling `forward` directly also passes by any hook on every module
            twin._compiled_call_impl = None if any(vars(twin)[name] for name in HOOKS) else twin.forward
        return twins[id(self._modules[0][0])]

    def twins(self) -> dict[int, Any]:
        """By the ids of the modules."""
        twins: dict[int, Any] = {}
        for (module, _), (cls, forward) in zip(self._modules, self._classes, strict=True):
            twins[id(module)] = twin = object.__new__(cls)
            vars(twin)["forward"] = MethodType(forward, twin)
        for module, own in self._modules:
            twin, children = twins[id(module)], {name: twins.get(id(child)) for name, child in own["_modules"].items()}
            forwards = {name: _rebound(own[name], module, twin) for name in own.keys() & FORWARDS}
            vars(twin).update(own, _modules=children, **forwards)
        return twins


def _rebound(forward: Any, module: Any, twin: Any) -> Any:
    """A forward that was set on `module`, for `twin`. None if it holds the module in a way that cannot be undone."""
    forward = getattr(forward, "_torchdynamo_orig_callable", forward)
    if holds_its_model(forward):
        return None
    if isinstance(forward, MethodType) and forward.__self__ is module:
        return MethodType(forward.__func__, twin)
    return partial(forward.func, twin) if isinstance(forward, partial) and forward.args == (module,) else None
