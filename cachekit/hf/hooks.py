"""Hooks that are in place while any cachekit cache is alive. They route attention, report padding and defer masks."""

import threading
import weakref
from collections.abc import Callable
from functools import partial, update_wrapper, wraps
from typing import Any

import torch
from transformers import AttentionInterface, masking_utils

from cachekit.hf.core import Core
from cachekit.hf.masks import BUILDERS, Sliding, deferred_mask, preprocessed
from cachekit.hf.routing import route


class Replacement:
    """An attribute of transformers' with our wrapper around it."""

    def __init__(self, owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
        self.owner, self.name, self.wrap = owner, name, wrap
        self.original: Any = None
        self.ours: Any = None
        self.installed = False

    def install(self) -> None:
        if not self.installed:
            if (found := getattr(self.owner, self.name)) is not self.original:  # a new wrapper would recompile graphs
                self.original, self.ours = found, wraps(found)(self.wrap(found))
            setattr(self.owner, self.name, self.ours)
            self.installed = True

    def remove(self) -> None:
        # If someone has wrapped ours since, taking it out would take theirs too. It stays, and passes calls through.
        if self.installed and getattr(self.owner, self.name) is self.ours:
            setattr(self.owner, self.name, self.original)
            self.installed = False


def _routing(original: Any) -> Any:
    def get_interface(*args: Any, **kwargs: Any) -> Any:
        return partial(route, original(*args, **kwargs))

    return get_interface


def _reporting_padding(original: Any) -> Any:
    def preprocess(config: Any, inputs_embeds: Any, attention_mask: Any, cache: Any, *args: Any, **kwargs: Any) -> Any:
        ours = getattr(cache, "self_attention_cache", cache)
        if isinstance(core := getattr(ours, "core", None), Core) and not core.is_running:
            core.pager.mask = attention_mask if isinstance(attention_mask, torch.Tensor) else None
        padding = getattr(ours, "cachekit_padding", None)
        if padding is not None and attention_mask is padding.mask:
            return preprocessed(original, padding, config, inputs_embeds, cache, *args, **kwargs)
        return original(config, inputs_embeds, attention_mask, cache, *args, **kwargs)

    return preprocess


def _deferring_masks(original: Any) -> Any:
    ours = {name: update_wrapper(partial(deferred_mask, builder), builder) for name, builder in BUILDERS.items()}

    def builder_for(interface: Any, name: str) -> Any:
        builder = original(interface, name)
        return ours[name] if builder is BUILDERS.get(name) else builder

    return builder_for


def _telling_windows(original: Any) -> Any:
    def rule_for(sliding_window: int) -> Sliding:
        return Sliding(original(sliding_window), sliding_window)

    return rule_for


_HOOKS = (
    Replacement(AttentionInterface, "get_interface", _routing),
    Replacement(masking_utils, "_preprocess_mask_arguments", _reporting_padding),
    Replacement(masking_utils.AttentionMaskInterface, "__getitem__", _deferring_masks),
    Replacement(masking_utils, "sliding_window_causal_mask_function", _telling_windows),
)
_lock = threading.RLock()
_leases: "weakref.WeakSet[Lease]" = weakref.WeakSet()


class Lease:
    """Keeps the hooks in place for as long as it lives."""

    def __init__(self) -> None:
        with _lock:
            _leases.add(self)
            weakref.finalize(self, _lapse)
            for hook in _HOOKS:
                hook.install()

    def __reduce__(self) -> tuple[Any, ...]:
        return Lease, ()


def _lapse() -> None:
    with _lock:
        for hook in () if list(_leases) else _HOOKS:
            hook.remove()
