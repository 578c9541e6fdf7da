"""Gives transformers' own layers the operations that ours have."""

from typing import Any

import torch
from transformers.cache_utils import DummyLayer

from cachekit.layers.base import Layer
from cachekit.model.kinds import LayerSpec
from cachekit.plan.plan import CachePlan
from cachekit.storage.part import Part, Record, Tensors, copy_rows

_SCALAR = "#"
_RESTORED_ANYWAY = ("is_initialized", "cumulative_length", "sliding_window", "record_past")


class EmptyLayer(Layer, DummyLayer):
    """A layer that stores nothing: it has no attention, or reads another layer's keys."""

    def __init__(self, spec: LayerSpec, plan: CachePlan) -> None:
        DummyLayer.__init__(self)


class StockPart(Part):
    """The batched tensors among a stock layer's attributes, also those inside a dict."""

    def __init__(self, layer: Any) -> None:
        self.layer = layer

    @property
    def length(self) -> int:  # type: ignore[override]
        return int(self.layer.get_seq_length()) if self.tensors else 0

    @property
    def tensors(self) -> Tensors:  # type: ignore[override]
        found: Tensors = {}
        for name, value in vars(self.layer).items():
            items = {f"{name}.{key}": item for key, item in value.items()} if isinstance(value, dict) else {name: value}
            found |= {path: item for path, item in items.items() if isinstance(item, torch.Tensor) and item.ndim > 1}
        return found

    def select(self, rows: list[int]) -> None:
        self.layer.reorder_cache(torch.tensor(rows, device="cpu"))

    def reset(self) -> None:
        if self.tensors:
            self.layer.reset()

    def record(self, ahead: float | None = None, rows: list[int] | None = None) -> Record:
        tensors = _unshared(self.tensors)
        # Flags and counts ride along as tensors, as a class that we do not know may depend on them.
        for name, value in vars(self.layer).items() if tensors else ():
            if type(value) in (bool, int) and name not in _RESTORED_ANYWAY:
                tensors[f"{name}.{_SCALAR}"] = torch.full((len(tensors["keys"]),), value, device="cpu")
        record = Record(self.length, tensors)
        return record if rows is None else record.select(rows)

    def restore(self, record: Record) -> None:
        self.reset()
        if not record.tensors:
            return
        self.layer.lazy_initialization(record.tensors["keys"], record.tensors["values"])
        for path, tensor in _unshared(record.tensors).items():
            name, _, key = path.partition(".")
            if key == _SCALAR:
                setattr(self.layer, name, tensor[0].item())
            elif key:
                getattr(self.layer, name)[key] = tensor
            else:
                setattr(self.layer, name, tensor)
        if hasattr(self.layer, "cumulative_length"):
            self.layer.cumulative_length = record.length

    def load(self, record: Record) -> None:
        self.restore(Record(record.length, copy_rows(record.tensors or {}, None)))

    def reach(self, length: int) -> int:
        forgets = getattr(self.layer, "is_sliding", False) or getattr(self.layer, "compression_tails", None)
        return length if length == self.length or not forgets or getattr(self.layer, "record_past", False) else 0

    def cut(self, length: int) -> None:
        if length == 0:
            self.reset()
        elif length < self.length or getattr(self.layer, "record_past", False):
            self.layer.crop(length - self.length)

    def fits(self, record: Record) -> bool:
        names = {path.partition(".")[0] for path in record.tensors or {}}
        return not names or {"keys", "values"} <= names <= set(vars(self.layer))


def _unshared(tensors: Tensors) -> Tensors:
    # A growing stock layer replaces its keys and values on each step, and may write into anything else.
    return {name: t.detach() if name in ("keys", "values") else t.detach().clone() for name, t in tensors.items()}


class StockLayer(Layer):
    """A view of a stock layer. The layer itself stays in `Cache.layers`, where models expect it."""

    can_realign = False

    def __init__(self, layer: Any) -> None:
        self.part = StockPart(layer)

    def stop_recording(self) -> None:
        if getattr(self.part.layer, "record_past", False):
            self.part.cut(self.length)
            self.part.layer.record_past = False

    @property
    def parts(self) -> dict[str, Part]:
        return {"stock": self.part}
