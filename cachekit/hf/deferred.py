"""Tensors that are made only if an operation asks for their values."""

from typing import Any

import torch

_METADATA = {
    *(getattr(torch.Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "requires_grad", "is_cuda")),
    torch.Tensor.size,
    torch.Tensor.dim,
    torch.Tensor.numel,
}
_Used = list[tuple["Deferred", torch.Tensor, int]]  # each with its tensor, and that tensor's version


class Deferred(torch.Tensor):
    """Has a shape, a dtype and a device. Any operation on it gets the ordinary tensor that it stands for."""

    def made(self) -> torch.Tensor:
        raise NotImplementedError

    def after_use(self, tensor: torch.Tensor, edited: bool) -> None:
        """An operation has run on `tensor`, which `made` returned."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        # Layers move what they share to their own device, which is usually where it is.
        if func is torch.Tensor.to and not kwargs and len(args) == 2 and _is_device_of(*args):
            return args[0]
        return _on_made(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _on_made(func, args, kwargs)


def _is_device_of(tensor: torch.Tensor, target: Any) -> bool:
    return isinstance(target, torch.device) and target == tensor.device


def _made(value: Any, used: _Used) -> Any:
    """torch's `tree_map` would cost a small model 3% of its step."""
    if isinstance(value, Deferred):
        if not (tensor := value.made()).is_inference():
            used.append((value, tensor, tensor._version))
        return tensor
    if isinstance(value, list | tuple):
        items = [_made(item, used) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def _on_made(func: Any, args: Any, kwargs: Any) -> Any:
    used: _Used = []
    kwargs = {name: _made(value, used) for name, value in (kwargs or {}).items()}
    result = func(*_made(args, used), **kwargs)
    for deferred, tensor, version in used:
        deferred.after_use(tensor, tensor._version != version)
    return result
