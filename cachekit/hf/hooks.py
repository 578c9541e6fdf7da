"""Hooks that are in place while any cachekit cache is alive.

They route attention, report padding, defer masks and latents, and speed up recurrent layers.
"""

import sys
import threading
import weakref
from collections.abc import Callable
from functools import lru_cache, partial, wraps
from types import CellType, FunctionType
from typing import Any

import torch
from transformers import AttentionInterface, masking_utils
from transformers.utils import import_utils

from cachekit.hf.latent import deferring_expansion
from cachekit.hf.masks import deferring_masks, reporting_padding, telling_windows
from cachekit.hf.recurrences import STAND_INS, with_stand_in
from cachekit.hf.routing import routing
from cachekit.kernels.compiler import recorder
from cachekit.model.foreign import is_modeling
from cachekit.model.parts import set_wrapper


class Replacement:
    """An attribute of transformers' with our wrapper around it."""

    def __init__(self, owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
        self.owner, self.name, self.wrap = owner, name, wrap
        self.original: Any = None
        self.ours: Any = None
        self.installed = False
        self._set: Any = setattr if isinstance(owner, CellType) else set_wrapper

    def install(self) -> None:
        if not self.installed:
            if (found := getattr(self.owner, self.name)) is not self.original:  # a new wrapper would recompile graphs
                self.original, self.ours = found, wraps(found, updated=())(self.wrap(found))
            self._set(self.owner, self.name, self.ours)
            self.installed = True

    def remove(self) -> None:
        # If someone has wrapped ours since, taking it out would take theirs too. It stays, and passes calls through.
        if self.installed and getattr(self.owner, self.name) is self.ours:
            self._set(self.owner, self.name, self.original)
            self.installed = False


def _telling_of_recordings(original: Any) -> Any:
    """transformers leaves out its shortcuts that depend on the data while a step is being captured."""
    return lambda: original() or (not torch.compiler.is_compiling() and recorder() is not None)


_HOOKS = (
    Replacement(import_utils, "is_cuda_stream_capturing", _telling_of_recordings),
    Replacement(AttentionInterface, "get_interface", routing),
    Replacement(masking_utils, "_preprocess_mask_arguments", reporting_padding),
    Replacement(masking_utils.AttentionMaskInterface, "__getitem__", deferring_masks),
    Replacement(masking_utils, "sliding_window_causal_mask_function", telling_windows),
)
_CELLS = {"kernels": "func", "transformers": "implementation"}  # by the package that has wrapped a function
_in_models: dict[tuple[Any, str], Replacement] = {}  # by owner and name
_lock = threading.RLock()
_leases: "weakref.WeakSet[Lease]" = weakref.WeakSet()


@lru_cache(maxsize=1)
def _all_hooks(imported: int) -> list[Replacement]:
    """With those in the modeling modules, as of when that many modules had been `imported`."""
    for module in [own for name, own in list(sys.modules.items()) if is_modeling(name) and ".modeling_" in name]:
        for name, value in list(vars(module).items()):
            if name in STAND_INS and (cell := _cell_of(value)):
                _in_models.setdefault((module, name), Replacement(cell, "cell_contents", partial(with_stand_in, name)))
            elif type(value) is type and "expand_kv" in vars(value):
                _in_models.setdefault((value, "expand_kv"), Replacement(value, "expand_kv", deferring_expansion))
    return [*_HOOKS, *_in_models.values()]


def _cell_of(value: Any) -> CellType | None:
    """Where a reference function lies, inside what picks a kernel for it. That goes on choosing, and can be pickled."""
    function = value if isinstance(value, FunctionType) else getattr(type(value), "forward", None)
    if not isinstance(function, FunctionType):
        return None
    name = _CELLS.get(function.__globals__.get("__name__", "").partition(".")[0], "")
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)).get(name)


class Lease:
    """Keeps the hooks in place for as long as it lives."""

    def __init__(self) -> None:
        with _lock:
            _leases.add(self)
            weakref.finalize(self, _lapse)
            for hook in _all_hooks(len(sys.modules)):
                hook.install()

    def __reduce__(self) -> tuple[Any, ...]:
        return Lease, ()


def _lapse() -> None:
    if torch._guards.CompileContext.try_get():  # a garbage collection within torch.compile, which has traced the hooks
        return
    with _lock:
        for hook in () if list(_leases) else (*_HOOKS, *_in_models.values()):
            hook.remove()
