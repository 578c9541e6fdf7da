"""Autocast around a step, also where it is hidden in a forward, as accelerate's mixed precision hides it."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch


def autocast_dtype(kind: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def autocast_within(modules: Iterable[Any], kind: str) -> Callable[[], torch.autocast] | None:
    """Makes copies of the last autocast for this kind of device that wraps one of these modules' forwards."""
    found = None
    for module in modules:
        forward = vars(module).get("forward")
        while forward is not None:
            held = inspect.getclosurevars(forward).nonlocals if inspect.isfunction(forward) else {}
            for own in held.values():
                if isinstance(own, torch.autocast) and own.device == kind:
                    found = partial(torch.autocast, kind, own.fast_dtype, own._enabled)  # one cannot be entered twice
            inner = getattr(forward, "__func__", None) or getattr(forward, "__wrapped__", None)
            forward = inner or held.get("original_forward")  # the last is TRL's
    return found


@contextmanager
def no_kept_casts(kind: str) -> Iterator[None]:
    """Autocast keeps its copies of the weights. A graph must neither read those, nor leave its own among them."""
    torch.clear_autocast_cache()
    try:
        # Turning the cache off saves memory, but a forward can turn it on again.
        with torch.autocast(kind, cache_enabled=False) if torch.is_autocast_enabled(kind) else nullcontext():
            yield
    finally:
        torch.clear_autocast_cache()
