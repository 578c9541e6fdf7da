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


def is_plain(value: Any) -> bool:
    """Kernels take no other kind of tensor."""
    return type(value) in PLAIN and value.layout is torch.strided and not value.is_nested


def is_weight_only(weight: Any) -> bool:
    """Whether it is quanto's 8 bits or bitsandbytes' 4, which take each token's activations as they are."""
    return type(weight).__name__ in ("WeightQBytesTensor", "Params4bit")


def has_address(tensor: torch.Tensor) -> bool:
    """A sparse tensor has none, and nor has the weight of a lazy module that has not run."""
    return not torch.nn.parameter.is_lazy(tensor) and tensor.layout is torch.strided


def why_freed(*values: Any) -> str | None:
    """Names the first plain tensor among these whose memory is not all there."""
    with torch._C.DisableTorchFunction():  # `fast_products` would be called for each attribute of a tensor
        for value in values:
            if value is None or not is_plain(value):
                continue
            if (has := value.untyped_storage().nbytes()) < (needs := bytes_needed(value)):
                return (
                    f"A tensor of shape {list(value.shape)} needs {needs:,} bytes and its storage has {has:,}. If FSDP "
                    "or offloading has freed the weights, gather them first."
                )
    return None


def require_storage(*values: Any) -> None:
    if reason := why_freed(*values):
        raise CacheError(reason)


def why_transformed() -> str | None:
    """These follow tensors through torch's operators, and would lose them in a kernel or a page."""
    if torch.autograd.forward_ad._current_level >= 0:
        return "cachekit cannot carry forward-mode derivatives"
    if torch._C._are_functorch_transforms_active():
        return "cachekit cannot run inside a transform of torch.func"
    return "cachekit cannot run inside torch.jit.trace" if torch._C._is_tracing() else None


def require_untransformed() -> None:
    if reason := why_transformed():
        raise CacheError(f"{reason}. Call the model with one of transformers' caches there, or with none.")


def require_contiguous_storage(*tensors: torch.Tensor) -> None:
    """For plain, contiguous tensors. It runs for each linear layer, where `require_storage` costs 3% of a step."""
    for tensor in tensors:
        if tensor.untyped_storage().nbytes() < tensor.nbytes + tensor.storage_offset() * tensor.itemsize:
            require_storage(tensor)
