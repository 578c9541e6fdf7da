"""Kernels and graphs take addresses on trust. A tensor keeps its shape when its storage is freed, as FSDP frees it."""

from typing import Any

import torch

from cachekit.errors import CacheError

PLAIN = (torch.Tensor, torch.nn.Parameter)


def bytes_needed(tensor: torch.Tensor) -> int:
    """How far into its storage it reaches."""
    if not (count := tensor.numel()):
        return 0
    if not tensor.is_contiguous():
        count = 1 + sum([(size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)])
    return int(tensor.storage_offset() + count) * tensor.itemsize


def require_storage(*values: Any) -> None:
    """Refuse any plain tensor among these whose memory is not all there. Kernels take no other kind."""
    with torch._C.DisableTorchFunction():  # `fast_products` would be called for each attribute of a tensor
        for value in values:
            is_plain = type(value) in PLAIN and value.layout is torch.strided and not value.is_nested
            if is_plain and value.untyped_storage().nbytes() < bytes_needed(value):
                raise freed(value)


def freed(tensor: torch.Tensor) -> CacheError:
    return CacheError(
        f"A tensor of shape {list(tensor.shape)} needs {bytes_needed(tensor):,} bytes and its storage has "
        f"{tensor.untyped_storage().nbytes():,}. If FSDP or offloading has freed the weights, gather them first."
    )
