"""A step as a function of tensors: its position is a tensor, and keys and values stay behind two operators."""

from contextlib import nullcontext
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch
import transformers

from cachekit.graphs import ops
from cachekit.graphs.hidden import Layers, packed, picked
from cachekit.hf.core import Core
from cachekit.hf.encoder_decoder import Crossed
from cachekit.hf.layers.base import LAYERS
from cachekit.hf.layers.cross import CrossLayer
from cachekit.hf.layers.recurrent import RecurrentLayer
from cachekit.hf.masks import LazyMask, Padding
from cachekit.hf.mixing import mixing
from cachekit.memory.parts import LazyPart, Tensors
from cachekit.model.adapters import Names
from cachekit.model.kinds import LayerSpec
from cachekit.model.profile import Convention, Encoded
from cachekit.model.storage import require_contiguous_storage, require_storage

_PAST = "past "


def past_of(path: str, token: int) -> str:
    """The name under which a step leaves a part as it was after one of its tokens, other than the last."""
    return f"{_PAST}{token} {path}"


def by_part(tensors: Tensors) -> dict[str, Tensors]:
    held: dict[str, Tensors] = {}
    for path, tensor in tensors.items():
        part, _, name = path.rpartition("/")
        held.setdefault(part, {})[name] = tensor
    return held


@dataclass(frozen=True, eq=False)
class Step:
    """Takes `tokens` or `embeds`, `positions`, `length` and `held_tensors`. Returns all logits.

    A direct step builds no mask and gathers no keys, so it serves every length up to its `reach` at no cost. It also
    takes each row's `pads`. Any other takes a `mask`, `[batch, width]`.

    A step that `is_padded` ends in its mask's last column, so the model sees the same length every time, as a number.
    """

    convention: Convention
    specs: tuple[LayerSpec, ...]
    reach: int | None
    is_padded: bool = False
    hidden_layers: Layers = ()  # their states are `packed` behind the logits
    adapters: tuple[Names, ...] = ()  # then it also takes each row's `adapter`, as a place among these

    def __call__(self, model: Any, inputs: Tensors) -> torch.Tensor:
        held = by_part(inputs)
        depth = inputs["positions"].shape[-1] - 1 if any(path.startswith(_PAST) for path in held) else 0
        start = inputs["mask"].shape[1] - inputs["positions"].shape[-1] if self.is_padded else inputs["length"]
        pager: Any = TracedPager(start, self.reach or inputs["mask"].shape[1], bool(self.reach))
        layers = [LAYERS[spec.kind](spec, pager, index) for index, spec in enumerate(self.specs)]
        cross = [CrossLayer(spec, pager, index) for index, spec in enumerate(self.specs) if "encoded" in inputs]
        for layer in layers + cross:
            for name, part in layer.parts.items():
                part.hold(held.get(f"{layer.index}.{name}", {}))
                part.length = inputs["length"]
        for layer in layers if depth else ():
            layer.activate_past_recording(depth)
        # Every token of a step is real.
        mask = None if self.convention.mask_new_tokens_only else self._mask(inputs, depth and depth + 1)
        cache, encoded = StepCache(layers, pager, Padding(mask, None) if self.reach else None), None
        if cross:
            cache, encoded = Crossed(cache, cross), (inputs["encoded"], inputs.get("encoded_mask"))
        given = {"input_ids": inputs["tokens"]} if "tokens" in inputs else {"inputs_embeds": inputs["embeds"]}
        arguments = self.convention.arguments(given, cache, start, mask, inputs["positions"], encoded, 0)
        arguments |= {"output_hidden_states": True} if self.hidden_layers else {}
        with mixing(self.adapters, inputs["adapter"]) if self.adapters else nullcontext():
            outputs = model(**arguments)
        for path, part in [
            (f"{own.index}.{name}", part) for own in layers if depth for name, part in own.parts.items()
        ]:
            for at, tensors in enumerate(part.last_states(depth)):
                for name, tensor in tensors.items():
                    held[past_of(path, at)][name].copy_(tensor)
        return packed(outputs.logits, picked(outputs, self.hidden_layers)) if self.hidden_layers else outputs.logits

    def inputs(self, given: Tensors, width: int) -> Tensors:
        """Fresh copies have the strides, and the freedom from inference mode, that the graph was traced with."""
        inputs = {
            name: torch.empty(t.shape, dtype=t.dtype if name == "embeds" else torch.long, device=t.device).copy_(t)
            for name, t in given.items()
        }
        if self.reach is None:
            inputs["mask"] = _padding_mask(inputs, width)
            del inputs["pads"]
        return inputs

    def _mask(self, inputs: Tensors, ones: int) -> torch.Tensor:
        """It ends in that many `ones`, as recurrent layers take those columns for the step's. Attention hides them."""
        if self.reach is None:
            mask = inputs["mask"]
            return torch.cat([mask[:, :-ones], mask.new_ones(len(mask), ones)], 1) if ones else mask
        if torch.compiler.is_compiling():
            return _padding_mask(inputs, self.reach)
        shape, device = (len(inputs["pads"]), self.reach), inputs["pads"].device
        lazy = _DirectMask.of(shape, torch.long, device, partial(_padding_mask, inputs, self.reach))
        lazy.ones = ones
        return lazy


class _DirectMask(LazyMask):
    """It is far too wide to be built for its last columns alone."""

    ones = 0

    def __getitem__(self, index: Any) -> torch.Tensor:
        if self.ones and repr(index) == repr((slice(None), slice(-self.ones, None))):  # an index may hold tensors
            return torch.ones(self.shape[0], self.ones, dtype=self.dtype, device=self.device)
        return super().__getitem__(index)


step_for = lru_cache(maxsize=None)(Step)  # equal steps are one object, which is quick to look up


def _padding_mask(inputs: Tensors, width: int) -> torch.Tensor:
    columns, stop = torch.arange(width, device=inputs["pads"].device), inputs["length"] + inputs["positions"].shape[-1]
    return ((columns >= inputs["pads"][:, None]) & (columns < stop)).long()


def held_tensors(core: Core, encoded: Encoded | None, depth: int) -> tuple[Tensors, Tensors]:
    """The recurrent state, of which a step returns a newer one, and what it only reads. Write to none of them."""
    if encoded is None and not core.parts() and not core.parts(cross=True):
        return {}, {}

    def of(cross: bool) -> Tensors:
        parts = [(name, part) for name, part in core.parts(cross).items() if isinstance(part, LazyPart)]
        return {f"{path}/{name}": tensor for path, part in parts for name, tensor in sorted(part.to_read().items())}

    given = {name: t for name, t in zip(("encoded", "encoded_mask"), encoded or (), strict=False) if t is not None}
    state, constants = of(cross=False), given | of(cross=True)
    require_contiguous_storage(*state.values())
    require_storage(*constants.values())
    return state | {past_of(path, at): own for at in range(depth) for path, own in state.items()}, constants


class TracedPager:
    """Takes the pager's place. Masks span all `width` columns, so that their shape does not depend on the position."""

    def __init__(self, start: torch.Tensor | int, width: int, direct: bool) -> None:
        self.start, self.width, self.direct = start, width, direct
        self.new: dict[int, int] = {}
        self.undo = 0

    def add(self, layer: int, spec: LayerSpec) -> None:
        """The real pager knows the layer already."""

    def length(self, layer: int) -> torch.Tensor | int:
        return self.start + self.new[layer] if layer in self.new else self.start

    def mask_sizes(self, layer: int, new: int) -> tuple[int, int]:
        return self.width, 0

    def update(self, layer: int, keys: torch.Tensor, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        self.new[layer] = keys.shape[2]
        return ops.update(layer, keys, values, self.width, self.direct)


class StepCache(transformers.Cache):
    is_compileable = is_initialized = True

    def __init__(self, layers: list[Any], pager: TracedPager, padding: Padding | None) -> None:
        super().__init__(layers=layers)
        self.pager, self.cachekit_padding = pager, padding

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return self.pager.length(layer_idx)

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self.pager.mask_sizes(layer_idx, query_length)

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        if layer_idx is not None and isinstance(layer := self.layers[layer_idx], RecurrentLayer) and layer.record_past:
            return layer.states_to_keep()
        return super().get_recurrent_states_to_keep(layer_idx)

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return self.pager.width
