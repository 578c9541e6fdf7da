"""A step as a function of tensors: its position is a tensor, and keys and values stay behind two operators."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers.cache_utils import CacheLayerMixin, DummyLayer

from cachekit.layers.cache import Cache
from cachekit.layers.cross import CrossLayer
from cachekit.layers.encoder_decoder import Crossed
from cachekit.layers.recurrent import RecurrentLayer
from cachekit.model.convention import Convention, Encoded
from cachekit.steps import ops
from cachekit.storage.part import Tensors
from cachekit.storage.state import FixedState


@dataclass(frozen=True)
class Step:
    """Takes `tokens`, `positions`, `mask` `[batch, width]`, `length`, and `held_tensors`. Returns all logits."""

    convention: Convention
    layers: tuple[tuple[bool, int | None, int], ...]  # whether each attends, its window, and its number of states
    cold_scan: str | None

    @classmethod
    def of(cls, convention: Convention, cache: Cache) -> "Step":
        layers = tuple(
            (hasattr(layer, "store"), getattr(layer, "sliding_window", None), getattr(layer, "number_of_states", 0))
            for layer in cache.layers
        )
        return cls(convention, layers, cache.plan._traits.cold_scan)

    def __call__(self, model: Any, inputs: Tensors) -> torch.Tensor:
        groups: dict[str, Tensors] = {}
        for path, tensor in inputs.items():
            group, _, name = path.rpartition("/")
            groups.setdefault(group, {})[name] = tensor
        layers = []
        for index, (attends, window, states) in enumerate(self.layers):
            layer = _LAYERS[attends, states > 0](index, window, inputs["length"], inputs["mask"].shape[1])
            if isinstance(layer, RecurrentLayer):
                layer.number_of_states, layer.cold_scan, layer.state = states, self.cold_scan, FixedState()
                layer.state.tensors = groups.get(f"state{index}", {})
            layers.append(layer)
        cache, encoded = _StepCache(layers=layers), None
        if "encoded" in inputs:
            cross = [CrossLayer(groups.get(f"cross{index}")) for index in range(len(layers))]
            cache, encoded = Crossed(cache, cross), (inputs["encoded"], inputs.get("encoded_mask"))
        # Every token of a step is real.
        mask = None if self.convention.mask_new_tokens_only else inputs["mask"]
        given = {"input_ids": inputs["tokens"]}
        arguments = self.convention.arguments(given, cache, inputs["length"], mask, inputs["positions"], encoded, 0)
        return model(**arguments).logits


def held_tensors(cache: Cache, encoded: Encoded | None) -> Tensors:
    """What a graph reads or writes by itself: an encoder's output, recurrent state and cross-attention."""
    found = {name: t for name, t in zip(("encoded", "encoded_mask"), encoded or (), strict=False) if t is not None}
    for index, layer in enumerate(cache.layers):
        if isinstance(layer, RecurrentLayer):
            found |= {f"state{index}/{name}": tensor for name, tensor in sorted(layer.state.tensors.items())}
    for index, layer in enumerate(cache._cross):
        found |= {f"cross{index}/{name}": tensor for name, tensor in sorted(layer.part.tensors.items())}
    return found


class _StepCache(transformers.Cache):
    is_compileable = True


class _Counted:
    """Masks span all `width` columns, whatever the window, so that their shape does not depend on the position."""

    def __init__(self, index: int, window: int | None, start: torch.Tensor, width: int) -> None:
        self.index, self.sliding_window, self.is_sliding = index, window, window is not None
        self.start, self.width = start, width
        self.new: int | None = None

    def get_seq_length(self) -> Any:
        return self.start if self.new is None else self.start + self.new

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.width, 0

    def get_max_length(self) -> int:
        return self.width


class _Attention(_Counted, CacheLayerMixin):
    is_initialized = True

    def lazy_initialization(self, *args: Any, **kwargs: Any) -> None:
        """The real layer is filled already."""

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        self.new = key_states.shape[2]
        return ops.update(self.index, key_states, value_states, self.width)


class _Recurrent(_Counted, RecurrentLayer):
    pass


class _Hybrid(_Attention, RecurrentLayer):
    pass


class _Empty(_Counted, DummyLayer):
    pass


_LAYERS = {(True, False): _Attention, (False, True): _Recurrent, (True, True): _Hybrid, (False, False): _Empty}
