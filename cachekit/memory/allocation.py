"""Allocation, and the check that comes before it."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil
import torch

from cachekit.errors import CacheError
from cachekit.formatting import format_bytes

_CGROUPS = Path("/sys/fs/cgroup")


@cache
def device_memory(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total if device.type in ("cpu", "mps") else float("inf")


def free_memory(device: torch.device) -> float:
    """With what torch's allocator keeps for later."""
    if device.type in ("cpu", "mps"):
        return min(psutil.virtual_memory().available, _free_in_container())
    memory = torch.accelerator.memory
    return memory.get_memory_info(device)[0] + memory.memory_reserved(device) - memory.memory_allocated(device)


def _free_in_container() -> float:
    """Its limit, less what its processes hold and the system cannot take back."""
    for limit, field in (("memory.max", "anon"), ("memory/memory.limit_in_bytes", "total_rss")):  # cgroups 2 and 1
        with suppress(OSError, ValueError):  # there is none, or the limit is "max"
            words = (path := _CGROUPS / limit).with_name("memory.stat").read_text().split()
            return max(int(path.read_text()) - int(words[words.index(field) + 1]), 0)
    return float("inf")


def require_memory(nbytes: int, device: torch.device) -> None:
    """Refuse early: the operating system grants any reservation and kills the process when it fills."""
    if nbytes > device_memory(device):
        raise CacheError(
            f"The cache needs {format_bytes(nbytes)} and {device} has {format_bytes(device_memory(device))}. "
            "Lower max_cache_len, max_new_tokens or the batch size."
        )


def allocate(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    # A tensor made in inference mode could never be written outside it.
    with torch.inference_mode(False):
        return torch.empty(tuple(shape), dtype=dtype, device=device)


def copy_of(tensor: torch.Tensor) -> torch.Tensor:
    return allocate(tensor.shape, tensor.dtype, tensor.device).copy_(tensor.detach())


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A plain copy to a GPU would wait for all the work that is queued there."""
    if tensor.is_cpu and device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def check_alike(held: torch.Tensor, given: torch.Tensor, any_length: bool = False) -> None:
    """Refuse what `copy_` would silently broadcast, cast or move. With `any_length`, the last axis may differ."""
    axes = held.ndim - any_length
    if (held.shape[:axes], held.ndim, held.dtype, held.device) != (
        given.shape[:axes],
        given.ndim,
        given.dtype,
        given.device,
    ):
        raise mismatch((*held.shape[:axes], *[None] * any_length), held.dtype, held.device, given)


def mismatch(shape: Sequence[int | None], dtype: torch.dtype, device: torch.device, given: torch.Tensor) -> CacheError:
    """For a cache that holds tensors of `shape`, with None for any size."""
    way_out = "Pass the same rows on every call, or reset() the cache to start a new batch."
    if shape[0] == given.shape[0]:
        way_out = "It was filled by another model or in another dtype; reset() it or make a new one."
    held, new = _describe(shape, dtype, device), _describe(given.shape, given.dtype, given.device)
    return CacheError(f"The cache holds {held} and this call gives {new}. {way_out}")


def _describe(shape: Sequence[int | None], dtype: torch.dtype, device: torch.device) -> str:
    sizes = ", ".join("*" if size is None else str(size) for size in shape)
    return f"a batch of {shape[0]} ([{sizes}], {dtype}, {device})"
