"""What `update` returns in place of keys and values."""

from typing import Any

import torch

from cachekit.hf.deferred import Deferred


class Handle(Deferred):
    """Stands for a span's keys or values without gathering them.

    Our attention takes the span from it. Any other operation gets ordinary tensors, oldest token first.
    """

    span: Any
    side: int  # 0 for keys, 1 for values
    layer: Any

    def made(self) -> torch.Tensor:
        return self.span.ordered()[self.side].to(self.device)

    def after_use(self, tensor: torch.Tensor, edited: bool) -> None:
        if (layer := self.layer) is None:
            return
        if edited:  # as on stock, an edit in place stays
            layer.pager.assign(layer.index, self.side, tensor)
        if self.span.columns.count:  # or it is the tensor that `update` was given
            layer.pager.watch(layer.index, self.side, tensor)


def handles(span: Any, keys: torch.Tensor, values: torch.Tensor, layer: Any = None) -> tuple[Handle, Handle]:
    """For a span of `layer` whose newest tokens are `keys` and `values`."""
    (batch, heads, _, width), (_, value_heads, _, value_width) = keys.shape, values.shape
    make, device = torch.Tensor._make_wrapper_subclass, keys.device
    first = make(Handle, (batch, heads, span.count, width), dtype=keys.dtype, device=device)
    second = make(Handle, (batch, value_heads, span.count, value_width), dtype=values.dtype, device=device)
    first.span, first.side, second.span, second.side = span, 0, span, 1
    first.layer = second.layer = layer
    return first, second
