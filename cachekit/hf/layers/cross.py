"""Cross-attention: the keys and values of an encoder's output."""

from typing import Any

import torch
from transformers.cache_utils import CacheLayerMixin

from cachekit.errors import CacheError
from cachekit.hf.layers.base import Layer
from cachekit.memory.allocation import copy_of
from cachekit.memory.lending import LendingPager
from cachekit.memory.parts import Constant, Part
from cachekit.model.kinds import LayerSpec


class CrossLayer(Layer, CacheLayerMixin):
    is_sliding = False

    def __init__(self, spec: LayerSpec, pager: LendingPager, index: int) -> None:
        Layer.__init__(self, spec, pager, index)
        self.part = Constant()

    @property
    def parts(self) -> dict[str, Part]:
        return {"cross": self.part}

    @property
    def is_initialized(self) -> bool:
        return bool(self.part.rows)

    @property
    def keys(self) -> torch.Tensor | None:
        return self.part.tensors.get("keys")

    @property
    def values(self) -> torch.Tensor | None:
        return self.part.tensors.get("values")

    def lazy_initialization(self, *args: Any, **kwargs: Any) -> None:
        """The one update allocates."""

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.is_initialized:
            raise CacheError("Cross-attention is filled already. Call reset() before using the cache on another input.")
        self.part.hold({"keys": copy_of(key_states), "values": copy_of(value_states)})
        return key_states, value_states

    def get_seq_length(self) -> int:
        return 0 if self.keys is None else self.keys.shape[2]

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length(), 0

    def get_max_length(self) -> int:
        return -1
