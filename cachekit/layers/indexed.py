"""Sparse attention: our keys and values, beside the indexer's own, which transformers' layer keeps."""

from typing import Any

import torch
from transformers import cache_utils

from cachekit.layers.attention import AttentionLayer
from cachekit.layers.stock import StockLayer
from cachekit.model.kinds import LayerSpec
from cachekit.plan.plan import CachePlan
from cachekit.storage.part import Part

# Older releases have another class for these layers, which the planner leaves as it is.
_Stock: Any = getattr(cache_utils, "DynamicCompressedLayer", object)


class IndexedLayer(AttentionLayer, _Stock):
    can_realign = False

    def __init__(self, spec: LayerSpec, plan: CachePlan) -> None:
        AttentionLayer.__init__(self, spec, plan)
        self.index = _Stock()

    @property
    def parts(self) -> dict[str, Part]:
        return {"tokens": self.store, "index": StockLayer(self.index).part}

    @property
    def compressed_states(self) -> dict[str, torch.Tensor]:
        return self.index.compressed_states

    @property
    def compression_tails(self) -> dict[str, torch.Tensor]:
        return self.index.compression_tails

    @property
    def record_past(self) -> bool:
        return self.index.record_past

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = super().update(key_states, value_states, *args, **kwargs)
        marks = key_states.new_zeros(len(key_states), 1, key_states.shape[2], 1, dtype=torch.uint8)
        self.index.update(marks, marks.clone())  # it tells its length by its keys
        return result

    def update_compressed_states(self, states: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        return self.index.update_compressed_states(states, *args, **kwargs)

    def activate_past_recording(self, recurrent_states_to_keep: int = 0, **kwargs: Any) -> None:
        super().activate_past_recording(recurrent_states_to_keep)
        self.index.activate_past_recording()

    def stop_recording(self) -> None:
        StockLayer(self.index).stop_recording()

    def reset(self) -> None:
        super().reset()
        self.index.reset()
