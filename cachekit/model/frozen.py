"""Runs a model as it was at an earlier moment."""

from functools import partial
from types import MethodType
from typing import Any

from cachekit.model.foreign import holds_its_model
from cachekit.model.identity import Watch
from cachekit.model.parts import FORWARDS, HOOKS


class Frozen:
    """A model's modules, hooks and adapter switches at one moment. The weights stay shared with the model."""

    def __init__(self, watch: Watch) -> None:
        modules = watch.modules
        self._modules = [
            (module, {**vars(module), **{name: dict(vars(module)[name]) for name in ("_modules", *HOOKS)}})
            for module in modules
        ]
        self._classes = [(type(module), type(module).forward) for module in modules]
        # Foreign code must not be called once its owner has removed it.
        self.can_run = not watch.latest.foreign and all(
            _rebound(own[name], module, module) for module, own in self._modules for name in own.keys() & FORWARDS
        )

    def model(self) -> Any:
        """A twin that runs as the model did then. The model is not touched, so other threads notice nothing."""
        twins: dict[int, Any] = {}
        for (module, _), (cls, forward) in zip(self._modules, self._classes, strict=True):
            twins[id(module)] = twin = object.__new__(cls)
            vars(twin)["forward"] = MethodType(forward, twin)
        for module, own in self._modules:
            twin, children = twins[id(module)], {name: twins.get(id(child)) for name, child in own["_modules"].items()}
            forwards = {name: _rebound(own[name], module, twin) for name in own.keys() & FORWARDS}
            vars(twin).update(own, _modules=children, **forwards)
            # Calling `forward` directly also passes by any hook on every module.
            twin._compiled_call_impl = None if any(own[name] for name in HOOKS) else twin.forward
        return twins[id(self._modules[0][0])]


def _rebound(forward: Any, module: Any, twin: Any) -> Any:
    """A forward that was set on `module`, for `twin`. None if it holds the module in a way that cannot be undone."""
    forward = getattr(forward, "_torchdynamo_orig_callable", forward)
    if holds_its_model(forward):
        return None
    if isinstance(forward, MethodType) and forward.__self__ is module:
        return MethodType(forward.__func__, twin)
    return partial(forward.func, twin) if isinstance(forward, partial) and forward.args == (module,) else None
