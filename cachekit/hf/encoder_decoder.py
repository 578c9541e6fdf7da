"""The cache of a model with an encoder."""

from typing import Any

import transformers

from cachekit.hf.cache import Cache
from cachekit.hf.layers.base import RowIndices
from cachekit.hf.layers.cross import CrossLayer
from cachekit.plan.plan import CachePlan


class Crossed(transformers.EncoderDecoderCache):
    """A view with no state of its own, so that any number can stand for the same layers."""

    def __init__(self, own: Any, cross: list[CrossLayer]) -> None:
        self.self_attention_cache, self.cross_attention_cache = own, transformers.Cache(layers=cross)

    @property
    def is_updated(self) -> dict[int, bool]:
        return {index: layer.is_initialized for index, layer in enumerate(self.cross_attention_cache.layers)}


class EncoderDecoderCache(Crossed):
    """What `prepare_cache` returns for a model with an encoder: a `Cache` for self-attention, and cross-attention."""

    @property
    def plan(self) -> CachePlan:
        """Describes self-attention. Cross-attention is sized by the encoder's output when that arrives."""
        return self.self_attention_cache.plan

    @property
    def nbytes(self) -> int:
        return self.self_attention_cache.nbytes

    def batch_select_indices(self, indices: RowIndices) -> None:
        self.reorder_cache(indices)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.self_attention_cache.batch_repeat_interleave(repeats)
        self.cross_attention_cache.batch_repeat_interleave(repeats)


def outer(cache: Cache) -> Cache | EncoderDecoderCache:
    """The cache as its model takes it."""
    return EncoderDecoderCache(cache, cache.core.cross) if cache.core.cross else cache


def inner(cache: Any) -> Any:
    return cache.self_attention_cache if isinstance(cache, EncoderDecoderCache) else cache
