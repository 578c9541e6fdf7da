"""A layer of keys and values, full, sliding or chunked, and the handles that it returns in their place."""

import copy
from contextlib import nullcontext
from typing import Any, ClassVar

import torch
from transformers.cache_utils import CacheLayerMixin

from cachekit.hf.deferred import Deferred
from cachekit.hf.layers.base import Layer
from cachekit.memory.lending import LendingPager
from cachekit.memory.pager import check_pair
from cachekit.memory.span import Pair, Span
from cachekit.model.kinds import LayerSpec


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


def _lent(side: int) -> Any:
    """`[batch, heads, tokens, width]`: a copy of what the next step attends to. That step takes over any edit."""
    return property(
        lambda layer: layer.pager.lend(layer.index).tensors[side],
        lambda layer, tensor: layer.pager.assign(layer.index, side, tensor),
    )


class AttentionLayer(Layer, CacheLayerMixin):
    kinds: ClassVar[tuple[str, ...]] = ("full", "sliding", "chunked")
    is_paged = True
    keys, values = _lent(0), _lent(1)

    def __init__(self, spec: LayerSpec, pager: LendingPager, index: int) -> None:
        Layer.__init__(self, spec, pager, index)
        self.sliding_window, self.is_sliding = spec.window, spec.window is not None
        pager.add(index, spec)

    def __copy__(self) -> "AttentionLayer":
        return copy.deepcopy(self)  # transformers' layers replace their tensors, so their copies are independent too

    def __deepcopy__(self, memo: dict[int, Any]) -> "AttentionLayer":
        if id(self.pager) not in memo:  # copied without its cache
            memo = {**memo, id(self.pager): self.pager.copy_of(self.index)}
        twin = object.__new__(type(self))
        twin.__dict__.update(copy.deepcopy(vars(self), memo))
        return twin

    @property
    def is_initialized(self) -> bool:
        return self.pager.group_of(self.index) is not None or self.length > 0

    @property
    def dtype(self) -> torch.dtype | None:
        return group.layout.paging.keys.dtype if (group := self.pager.group_of(self.index)) else None

    @property
    def device(self) -> torch.device | None:
        return group.layout.device if (group := self.pager.group_of(self.index)) else None

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        self.pager.update(self.index, key_states[:, :, :0], value_states[:, :, :0])

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any) -> Pair:
        """Store `[batch, heads, new, width]` and return all that the new tokens may attend to."""
        # `fast_products` would be called for each attribute of a tensor.
        is_plain = type(key_states) is type(value_states) is torch.Tensor
        with torch._C.DisableTorchFunction() if is_plain else nullcontext():
            check_pair(key_states, value_states)
            found = self.pager.update(self.index, key_states, value_states)
            return handles(found, key_states, value_states, self) if isinstance(found, Span) else found

    def get_seq_length(self) -> int:
        return self.pager.length(self.index)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.pager.mask_sizes(self.index, query_length)

    def get_max_length(self) -> int:
        return min(filter(None, (self.sliding_window, self.pager.sizing.limit)), default=-1)

    def activate_past_recording(self, recurrent_states_to_keep: int = 0, **kwargs: Any) -> None:
        """Let `crop` take back this many tokens."""
        self.pager.undo = max(self.pager.undo, recurrent_states_to_keep or 0)

    def stop_recording(self) -> None:
        self.pager.undo = 0
