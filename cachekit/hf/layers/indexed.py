"""Sparse attention: our keys and values, beside the indexer's own, which transformers' layer keeps."""

from typing import Any

import torch
from transformers import cache_utils

from cachekit.hf.layers.attention import AttentionLayer
from cachekit.hf.layers.stock import StockPart
from cachekit.memory.lending import LendingPager
from cachekit.memory.parts import Part
from cachekit.model.kinds import LayerSpec

# Older releases have another class for these layers, which the planner leaves as it is.
_Stock: Any = getattr(cache_utils, "DynamicCompressedLayer", object)


class IndexedLayer(AttentionLayer, _Stock):
    kinds = ("indexed",)

    def __init__(self, spec: LayerSpec, pager: LendingPager, index: int) -> None:
        AttentionLayer.__init__(self, spec, pager, index)
        self.indexer = _Stock()

    @property
    def parts(self) -> dict[str, Part]:
        return {"index": StockPart(self.indexer)}

    @property
    def compressed_states(self) -> dict[str, torch.Tensor]:
        return self.indexer.compressed_states

    @property
    def compression_tails(self) -> dict[str, torch.Tensor]:
        return self.indexer.compression_tails

    @property
    def record_past(self) -> bool:
        return self.indexer.record_past

    @record_past.setter
    def record_past(self, value: bool) -> None:
        self.indexer.record_past = value

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = super().update(key_states, value_states, *args, **kwargs)
        marks = key_states.new_zeros(len(key_states), 1, key_states.shape[2], 1, dtype=torch.uint8)
        self.indexer.update(marks, marks.clone())  # it tells its length by its keys
        return result

    def update_compressed_states(self, states: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        return self.indexer.update_compressed_states(states, *args, **kwargs)

    def activate_past_recording(self, recurrent_states_to_keep: int = 0, **kwargs: Any) -> None:
        super().activate_past_recording(recurrent_states_to_keep)
        self.indexer.activate_past_recording()

    def stop_recording(self) -> None:
        super().stop_recording()
        StockPart(self.indexer).stop_recording()
