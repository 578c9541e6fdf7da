"""The cache of a model with an encoder."""

from dataclasses import replace

import transformers

from cachekit.layers.base import Rows
from cachekit.layers.cache import Cache
from cachekit.plan.kinds import LayerSpec
from cachekit.plan.plan import CachePlan
from cachekit.plan.sizing import Sizing


class EncoderDecoderCache(transformers.EncoderDecoderCache):
    """`plan` describes self-attention. Cross-attention is sized by the encoder's output when that arrives."""

    def __init__(self, plan: CachePlan) -> None:
        full = (LayerSpec("full_attention", "full"),) * len(plan._specs)
        super().__init__(Cache(plan), Cache(replace(plan, _specs=full, _sizing=Sizing(), _packing=None)))
        self.plan = plan

    @property
    def nbytes(self) -> int:
        return self.self_attention_cache.nbytes + self.cross_attention_cache.nbytes

    def batch_select_indices(self, indices: Rows) -> None:
        self.reorder_cache(indices)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.self_attention_cache.batch_repeat_interleave(repeats)
        self.cross_attention_cache.batch_repeat_interleave(repeats)
