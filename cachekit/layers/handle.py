"""What `update` returns in place of keys and values."""

from typing import Any

import torch
from torch.utils._pytree import tree_map_only

_METADATA = {
    *(getattr(torch.Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "requires_grad", "is_cuda")),
    torch.Tensor.size,
    torch.Tensor.dim,
    torch.Tensor.numel,
}


class Handle(torch.Tensor):
    """Stands for a span's keys or values without gathering them.

    Our attention takes the span from it. Any other operation gets ordinary tensors, oldest token first.
    """

    span: Any
    side: int

    @staticmethod
    def __new__(cls, span: Any, side: int, like: torch.Tensor) -> "Handle":
        batch, heads, _, width = like.shape
        handle = torch.Tensor._make_wrapper_subclass(
            cls, (batch, heads, span.count, width), dtype=like.dtype, device=like.device
        )
        handle.span, handle.side = span, side
        return handle

    def __init__(self, span: Any, side: int, like: torch.Tensor) -> None:
        pass

    def ordered(self) -> torch.Tensor:
        return self.span.ordered()[self.side]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        # Layers that share keys move them to their own device, which is usually where they are.
        if func is torch.Tensor.to and not kwargs and len(args) == 2 and _is_device_of(*args):
            return args[0]
        return _on_ordered(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _on_ordered(func, args, kwargs)


def _is_device_of(tensor: torch.Tensor, target: Any) -> bool:
    return isinstance(target, torch.device) and target == tensor.device


def _on_ordered(func: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = tree_map_only(Handle, Handle.ordered, (args, kwargs or {}))
    return func(*args, **kwargs)
