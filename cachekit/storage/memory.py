"""Allocation, and the check that comes before it."""

from collections.abc import Sequence
from functools import cache

import psutil
import torch

from cachekit.errors import CacheError
from cachekit.formatting import format_bytes


@cache
def device_memory(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total if device.type in ("cpu", "mps") else float("inf")


def require_memory(nbytes: int, device: torch.device) -> None:
    """Refuse early: the operating system grants any reservation and kills the process when it fills."""
    if nbytes > device_memory(device):
        raise CacheError(
            f"The cache needs {format_bytes(nbytes)} and {device} has {format_bytes(device_memory(device))}. "
            "Lower max_cache_len, max_new_tokens or the batch size."
        )


def allocate(like: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    require_memory(torch.Size(shape).numel() * like.element_size(), like.device)
    # A tensor made in inference mode could never be written outside it.
    with torch.inference_mode(False):
        return torch.empty(tuple(shape), dtype=like.dtype, device=like.device)


def copy_of(tensor: torch.Tensor) -> torch.Tensor:
    return allocate(tensor, tensor.shape).copy_(tensor.detach())


def check_alike(held: torch.Tensor, given: torch.Tensor, free_axis: int | None = None) -> None:
    """Refuse what `copy_` would silently broadcast, cast or move."""
    if not alike(held, given, free_axis):
        way_out = "Pass the same rows on every call, or reset() the cache to start a new batch."
        if held.shape[0] == given.shape[0]:
            way_out = "It was filled by another model or in another dtype; reset() it or make a new one."
        raise CacheError(
            f"The cache holds {_describe(held, free_axis)} and this call gives {_describe(given, free_axis)}. {way_out}"
        )


def alike(held: torch.Tensor, given: torch.Tensor, free_axis: int | None = None) -> bool:
    ours, theirs = held.shape, given.shape
    if free_axis is not None:
        ours, theirs = ours[:free_axis] + ours[free_axis + 1 :], theirs[:free_axis] + theirs[free_axis + 1 :]
    return ours == theirs and held.dtype == given.dtype and held.device == given.device


def _describe(tensor: torch.Tensor, free_axis: int | None) -> str:
    sizes = ", ".join("*" if axis == free_axis else str(size) for axis, size in enumerate(tensor.shape))
    return f"a batch of {tensor.shape[0]} ([{sizes}], {tensor.dtype}, {tensor.device})"
