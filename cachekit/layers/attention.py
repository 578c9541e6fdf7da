"""A layer of keys and values: full, sliding or chunked."""

from typing import Any

import torch
from transformers.cache_utils import CacheLayerMixin

from cachekit.errors import CacheError
from cachekit.layers.base import Layer
from cachekit.layers.handle import handles
from cachekit.model.kinds import LayerSpec
from cachekit.plan.plan import CachePlan
from cachekit.storage.packed import PackedStore
from cachekit.storage.part import Part
from cachekit.storage.plain import PlainStore


class AttentionLayer(Layer, CacheLayerMixin):
    def __init__(self, spec: LayerSpec, plan: CachePlan) -> None:
        self.sliding_window = window = spec.window
        self.is_sliding = window is not None
        self.sizing = plan._sizing
        self.store: PlainStore | PackedStore
        if packing := plan._packing_for(spec):
            self.store, self.can_realign = PackedStore(self.sizing.slots, window, packing), False
        else:
            self.store = PlainStore(self.sizing.slots, window)

    @property
    def parts(self) -> dict[str, Part]:
        return {"tokens": self.store}

    @property
    def length(self) -> int:
        return self.store.length

    @property
    def is_initialized(self) -> bool:
        return bool(self.store.tensors)

    @property
    def keys(self) -> torch.Tensor | None:
        """`[batch, heads, tokens, width]`: what the next step will attend to, oldest first."""
        return self._visible()[0]

    @property
    def values(self) -> torch.Tensor | None:
        return self._visible()[1]

    def _visible(self) -> tuple[torch.Tensor, torch.Tensor] | tuple[None, None]:
        return self.store.span(self.get_mask_sizes(0)[1]).ordered() if self.is_initialized else (None, None)

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        self.store.add(key_states[:, :, :0], value_states[:, :, :0])

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Store `[batch, heads, new, width]` and return all that the new tokens may attend to."""
        ours, theirs = key_states.shape, value_states.shape
        if len(ours) != 4 or len(theirs) != 4 or ours[0] != theirs[0] or ours[2] != theirs[2]:
            raise CacheError(
                "Keys and values must be [batch, heads, tokens, width] with the same batch and tokens, "
                f"not {list(ours)} and {list(theirs)}."
            )
        keys, values = (key_states.cpu(), value_states.cpu()) if self.sizing.offloaded else (key_states, value_states)
        span = self.store.add(keys, values, kwargs.get("real"))
        if key_states.requires_grad or value_states.requires_grad or torch.compiler.is_compiling():
            keys, values = span.ordered()
            return keys.to(key_states.device), values.to(value_states.device)
        return handles(span, key_states, value_states)

    def get_seq_length(self) -> int:
        return self.store.length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        length = self.store.length
        offset = max(length - self.sliding_window + 1, 0) if self.sliding_window else 0
        return length - offset + query_length, offset

    def get_max_length(self) -> int:
        return min(filter(None, (self.sliding_window, self.sizing.limit)), default=-1)

    def expect(self, length: int) -> None:
        self.store.expected = length

    def activate_past_recording(self, recurrent_states_to_keep: int = 0, **kwargs: Any) -> None:
        """Let `crop` take back this many tokens."""
        self.store.allow_undo(recurrent_states_to_keep or 0)

    def reset(self) -> None:
        self.store.reset(keep_memory=self.sizing.reserved)
