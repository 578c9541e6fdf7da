"""What `update` returns in place of keys and values."""

from typing import Any

import torch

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
    side: int  # 0 for keys, 1 for values
    layer: Any

    def ordered(self) -> torch.Tensor:
        return self.span.ordered()[self.side].to(self.device)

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


def handles(span: Any, keys: torch.Tensor, values: torch.Tensor, layer: Any = None) -> tuple[Handle, Handle]:
    """For a span of `layer` whose newest tokens are `keys` and `values`."""
    (batch, heads, _, width), (_, value_heads, _, value_width) = keys.shape, values.shape
    make, device = torch.Tensor._make_wrapper_subclass, keys.device
    first = make(Handle, (batch, heads, span.count, width), dtype=keys.dtype, device=device)
    second = make(Handle, (batch, value_heads, span.count, value_width), dtype=values.dtype, device=device)
    first.span, first.side, second.span, second.side = span, 0, span, 1
    first.layer = second.layer = layer
    return first, second


def _is_device_of(tensor: torch.Tensor, target: Any) -> bool:
    return isinstance(target, torch.device) and target == tensor.device


def _ordered(value: Any, versions: list[tuple[Handle, torch.Tensor, int]]) -> Any:
    """torch's `tree_map` would cost a small model 3% of its step."""
    if isinstance(value, Handle):
        if not (tensor := value.ordered()).is_inference():
            versions.append((value, tensor, tensor._version))
        return tensor
    if isinstance(value, list | tuple):
        items = [_ordered(item, versions) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def _on_ordered(func: Any, args: Any, kwargs: Any) -> Any:
    versions: list[tuple[Handle, torch.Tensor, int]] = []
    kwargs = {name: _ordered(value, versions) for name, value in (kwargs or {}).items()}
    result = func(*_ordered(args, versions), **kwargs)
    for handle, tensor, version in versions:
        if (layer := handle.layer) is None:
            continue
        if tensor._version != version:  # as on stock, an edit in place stays
            layer.pager.assign(layer.index, handle.side, tensor)
        if handle.span.columns.count:  # or it is the tensor that `update` was given
            layer.pager.watch(layer.index, handle.side, tensor)
    return result
