"""Cross-attention: the keys and values of an encoder's output."""

from typing import Any

import torch
from transformers.cache_utils import CacheLayerMixin

from cachekit.errors import CacheError
from cachekit.layers.base import Layer
from cachekit.storage.constant import Constant
from cachekit.storage.part import Part, Tensors, copy_rows


class CrossLayer(Layer, CacheLayerMixin):
    is_sliding = False

    def __init__(self, tensors: Tensors | None = None) -> None:
        self.part = Constant(tensors)

    @property
    def parts(self) -> dict[str, Part]:
        return {"cross": self.part}

    @property
    def rows(self) -> int | None:
        return self.part.rows

    @property
    def is_initialized(self) -> bool:
        return bool(self.part.tensors)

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
        self.part.hold(copy_rows({"keys": key_states, "values": value_states}, None))
        return key_states, value_states

    def get_seq_length(self) -> int:
        return 0 if self.keys is None else self.keys.shape[2]

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length(), 0

    def get_max_length(self) -> int:
        return -1
