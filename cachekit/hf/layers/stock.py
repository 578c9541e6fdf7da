"""Gives transformers' own layers the operations that ours have."""

from dataclasses import replace
from typing import Any

import torch
from transformers.cache_utils import DummyLayer

from cachekit.hf.layers.base import LAYERS, Layer
from cachekit.memory.lending import LendingPager
from cachekit.memory.parts import Part, Record, StateRows, Tensors
from cachekit.model.kinds import LayerSpec
from cachekit.plan.shapes import stock_layer

LAYERS["stock"] = lambda spec, pager, index: stock_layer(spec)
# A growing stock layer replaces its keys and values on each step, and may write into anything else.
_NEVER_WRITTEN = ("keys", "values")
_SCALAR = "#"
_RESTORED_ANYWAY = ("is_initialized", "cumulative_length", "sliding_window", "record_past")


class EmptyLayer(Layer, DummyLayer):
    """A layer that stores nothing: it has no attention, or reads another layer's keys."""

    kinds = ("none",)

    def __init__(self, spec: LayerSpec, pager: LendingPager, index: int) -> None:
        Layer.__init__(self, spec, pager, index)
        DummyLayer.__init__(self)

    def activate_past_recording(self, *args: Any, **kwargs: Any) -> None:
        """It has no past."""


class StockPart(Part):
    """The batched tensors among a stock layer's attributes, also those inside a dict."""

    is_stock = True

    def __init__(self, layer: Any) -> None:
        self.layer = layer

    @property
    def length(self) -> int:  # type: ignore[override]
        return int(self.layer.get_seq_length()) if self.tensors else 0

    @property
    def tensors(self) -> Tensors:
        found: Tensors = {}
        for name, value in vars(self.layer).items():
            items = {f"{name}.{key}": item for key, item in value.items()} if isinstance(value, dict) else {name: value}
            found |= {path: item for path, item in items.items() if isinstance(item, torch.Tensor) and item.ndim > 1}
        return found

    @property
    def rows(self) -> int | None:
        return next(map(len, self.tensors.values()), None)

    @property
    def nbytes(self) -> int:
        return sum(tensor.untyped_storage().nbytes() for tensor in self.tensors.values())

    @property
    def samples(self) -> list[torch.Tensor]:
        return list(self.tensors.values())

    def select(self, rows: list[int]) -> None:
        self.layer.reorder_cache(torch.tensor(rows, device="cpu"))

    def reset(self) -> None:
        if self.tensors:
            self.layer.reset()

    def record(self) -> Record:
        tensors = {
            name: t.detach() if name in _NEVER_WRITTEN else t.detach().clone() for name, t in self.tensors.items()
        }
        # Flags and counts ride along as tensors, as a class that we do not know may depend on them.
        for name, value in vars(self.layer).items() if tensors else ():
            if type(value) in (bool, int) and name not in _RESTORED_ANYWAY:
                tensors[f"{name}.{_SCALAR}"] = torch.full((len(tensors["keys"]),), value, device="cpu")
        return Record(self.length, tensors, can_crop=not self._forgets)

    def restore(self, rows: StateRows, length: int) -> None:
        self.reset()
        tensors = rows.tensors(shared=_NEVER_WRITTEN)
        self.layer.lazy_initialization(tensors["keys"], tensors["values"])
        for path, tensor in tensors.items():
            name, _, key = path.partition(".")
            if key == _SCALAR:
                setattr(self.layer, name, tensor[rows.slices.index(rows.first)].item())
            elif key:
                getattr(self.layer, name)[key] = tensor
            else:
                setattr(self.layer, name, tensor)
        if hasattr(self.layer, "cumulative_length"):
            self.layer.cumulative_length = rows.record.length
        if rows.first.cropped:
            self.layer.crop(-rows.first.cropped)

    @property
    def _forgets(self) -> bool:
        return bool(getattr(self.layer, "is_sliding", False) or getattr(self.layer, "compression_tails", None))

    def can_cut(self, length: int) -> bool:
        return length in (0, self.length) or not self._forgets or getattr(self.layer, "record_past", False)

    def stop_recording(self) -> None:
        if getattr(self.layer, "record_past", False):
            self.cut(self.length)
            self.layer.record_past = False

    def cut(self, length: int) -> None:
        if length == 0:
            self.reset()
        elif length < self.length or getattr(self.layer, "record_past", False):
            self.layer.crop(length - self.length)

    def loaded(self, record: Record) -> Record:
        forgets = self._forgets or any(name.startswith("compression_tails") for name in record.tensors)
        return replace(super().loaded(record), can_crop=not forgets)

    def fits(self, record: Record) -> bool:
        names = {path.partition(".")[0] for path in record.tensors}
        return not names or {"keys", "values"} <= names <= set(vars(self.layer))


class StockLayer(Layer):
    """A view of a stock layer. The layer itself stays in `Cache.layers`, where models expect it."""

    def __init__(self, layer: Any, pager: LendingPager, index: int) -> None:
        self.pager, self.index, self.part = pager, index, StockPart(layer)

    def stop_recording(self) -> None:
        self.part.stop_recording()

    @property
    def parts(self) -> dict[str, Part]:
        return {"stock": self.part}
