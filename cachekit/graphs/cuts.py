"""A graph cannot hold a hook, so it is cut there. This finds the cuts, in forwards that call no hook.

All trials and recordings of a hooked model are such forwards. Only a real step calls the hooks: see `hooked.py`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from cachekit.errors import Unrecordable
from cachekit.hf.module_calls import Args, Forward, Hook, Kwargs, hooks_of, run_after, run_before
from cachekit.model.foreign import is_idle

Tensors = list[torch.Tensor]
_LITERALS = (bool, int, float, str, type(None))


class _Slot(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


class Form(NamedTuple):
    """A nest of tensors and plain values, less the tensors' data."""

    nest: TreeSpec
    leaves: list[Any]

    def filled(self, tensors: Tensors) -> Any:
        left = iter(tensors)
        return tree_unflatten([next(left) if type(own) is _Slot else own for own in self.leaves], self.nest)


def taken_apart(value: Any) -> tuple[Form | None, Tensors]:
    """There is no form if it holds any other object, such as a cache, a sparse tensor or a mask not yet built."""
    leaves, nest = tree_flatten(value)
    tensors = [own for own in leaves if _is_dense(own)]
    leaves = [_Slot(own.shape, own.dtype, own.device) if _is_dense(own) else own for own in leaves]
    return Form(nest, leaves) if all(type(own) in (_Slot, *_LITERALS) for own in leaves) else None, tensors


def _is_dense(value: Any) -> bool:
    return type(value) is torch.Tensor and value.layout is torch.strided


@dataclass
class Cut:
    """The place of one module's pre-hooks, or of its hooks. Modules are known by their places in the model's walk.

    The hooks are `given` the module's args, its kwargs if one takes them, and after its forward its output. What the
    forward goes on with has the form of the `result`.
    """

    module: int
    is_before: bool
    given: Form
    result: Form
    following: set[int] = field(compare=False, repr=False)  # the modules that run between this cut and the next
    held: list[int] = field(compare=False, repr=False)  # the earlier cuts of whose tensors the forward still holds one


# Takes a cut, the tensors that are given there and those that would go on, and returns those that do.
AtCut = Callable[[Cut, Tensors, Tensors], Tensors]
_listener: ContextVar[AtCut | None] = ContextVar("cachekit_cuts", default=None)


@contextmanager
def sent_to(listener: AtCut) -> Iterator[None]:
    """For whoever makes a graph of the forward in this block."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def copies_of(tensors: Tensors) -> Tensors:
    """What follows a cut must read other memory than what came before it, as a hook may replace a tensor."""
    return [own.new_empty_strided(own.shape, own.stride()).copy_(own) for own in tensors]


def around_the_cut(hooks: list[Hook]) -> tuple[list[Hook], list[Hook], list[Hook]]:
    """transformers' own hooks that come first, the hooks that make the cut, and the rest of transformers' own."""
    first = next((place for place, hook in enumerate(hooks) if not is_idle(hook.function)), len(hooks))
    rest = hooks[first:]
    return hooks[:first], [own for own in rest if not is_idle(own.function)], [h for h in rest if is_idle(h.function)]


class AtHooks:
    """Runs the hooks that transformers collects hidden states with, and has `cut` stand for all others."""

    def cut(self, module: Any, is_before: bool, given: Any, going: Any) -> Any:
        raise NotImplementedError

    def before(self, module: Any, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        first, cut, rest = around_the_cut(hooks_of(module, before=True))
        args, kwargs = run_before(first, module, args, kwargs)
        if cut:
            given = args, kwargs if self.takes_kwargs(cut) else None
            args, new = self.cut(module, True, given, given)
            kwargs = kwargs if new is None else new
        return run_before(rest, module, args, kwargs)

    def after(self, module: Any, args: Args, kwargs: Kwargs, output: Any) -> Any:
        first, cut, rest = around_the_cut(hooks_of(module, before=False))
        output = run_after(first, module, args, kwargs, output)
        if cut:
            output = self.cut(module, False, (args, kwargs if self.takes_kwargs(cut) else None, output), output)
        return run_after(rest, module, args, kwargs, output)

    def takes_kwargs(self, hooks: list[Hook]) -> bool:
        return any(hook.takes_kwargs for hook in hooks)


class Cutting(AtHooks):
    """An `Around` for forwards of these modules. It calls no hook, and adds each cut to `cuts`."""

    def __init__(self, modules: list[Any], cuts: list[Cut]) -> None:
        self.places, self.cuts = {id(module): place for place, module in enumerate(modules)}, cuts
        self._running: list[int] = []
        self._following: set[int] = set()
        self._memory: list[list[StorageWeakRef]] = []  # of each cut's tensors

    def __call__(self, module: Any, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
        if not self._running:  # another forward
            self._following, self._memory = set(), []
        self._running.append(place := self.places.get(id(module), 0))
        self._following.add(place)
        try:
            args, kwargs = self.before(module, args, kwargs)
            output = forward(*args, **kwargs)
        finally:
            self._running.pop()
        return self.after(module, args, kwargs, output)

    def cut(self, module: Any, is_before: bool, given: Any, going: Any) -> Any:
        with torch._C.DisableTorchFunction():
            (form, tensors), (result, results) = taken_apart(given), taken_apart(going)
            if form is None or result is None or id(module) not in self.places or any(map(_repeats, tensors)):
                raise Unrecordable("a hook is given more than tensors of its own")
            held = [place for place, refs in enumerate(self._memory) if not all(ref.expired() for ref in refs)]
            self._memory.append([StorageWeakRef(own.untyped_storage()) for own in tensors])
        self._following = set(self._running)
        self.cuts.append(cut := Cut(self.places[id(module)], is_before, form, result, self._following, held))
        listener = _listener.get()
        return result.filled(listener(cut, tensors, results)) if listener else going


def _repeats(tensor: torch.Tensor) -> bool:
    """Whether it has been expanded, so that nothing can be copied to it."""
    return any(size > 1 and not step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
