"""What a cache will hold, before it holds anything."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import Any

import torch

from cachekit.formatting import format_bytes, table
from cachekit.model.architectures import Traits
from cachekit.model.kinds import LayerSpec
from cachekit.plan.packing import Packing
from cachekit.plan.paging import Paging
from cachekit.plan.shapes import LayerShape, Shapes
from cachekit.plan.sizing import Sizing


@dataclass(frozen=True)
class LayerPlan:
    kind: str
    window: int | None
    nbytes: int
    note: str = ""


@dataclass(frozen=True, repr=False)
class CachePlan:
    """The layers and bytes of a cache with `batch_size` rows of `length` tokens. Made by `plan_cache`.

    `.nbytes` and `.layers` are for users. The rest is cachekit's own, and may change.
    """

    model_type: str
    batch_size: int = field(compare=False)
    length: int = field(compare=False)
    dtype: torch.dtype
    specs: tuple[LayerSpec, ...]
    sizing: Sizing
    packing: Packing | None
    traits: Traits
    hidden_size: int
    has_encoder: bool
    shapes: Shapes = field(compare=False)

    def __deepcopy__(self, memo: dict[int, Any]) -> "CachePlan":
        return self

    @cached_property
    def layers(self) -> tuple[LayerPlan, ...]:
        # A model that loops over its layers appends cache layers as it runs; only the probe sees those.
        shapes = self.shapes.layers
        specs = [*self.specs, *(shape.spec or LayerSpec("dummy", "none") for shape in shapes[len(self.specs) :])]
        return tuple(map(self._layer, specs, shapes))

    @property
    def nbytes(self) -> int:
        return sum(layer.nbytes for layer in self.layers)

    @cached_property
    def widest_window(self) -> int:
        return max(spec.window or 0 for spec in self.specs)

    @cached_property
    def forgets(self) -> bool:
        """Whether some layer may be unable to go back by itself."""
        return any(spec.kind not in ("full", "none") for spec in self.specs)

    @cached_property
    def has_stock_layers(self) -> bool:
        return any(spec.kind in ("stock", "indexed") for spec in self.specs)

    def packing_for(self, spec: LayerSpec) -> Packing | None:
        if self.packing is None or not spec.attends or spec.kind == "stock":
            return None
        return self.packing if self.packing.gains(spec.window, self.dtype.itemsize) else None

    def _layer(self, spec: LayerSpec, shape: LayerShape) -> LayerPlan:
        notes = ["estimated from the config"] if self.shapes.estimated else []
        row, packing = 0, self.packing_for(spec)
        if spec.kind == "stock":
            notes.append(f"transformers' own growing, exact layer for {spec.layer_type}")
            row = min(self.length, spec.window or self.length) * shape.token_bytes
        elif shape.per_token:
            keys, values = shape.per_token
            row = Paging(keys, values, spec.window, packing).row_bytes(self.sizing.slots(self.length))
        if packing and shape.per_token:
            notes.append(f"{packing.key_bits}-bit keys, {packing.value_bits}-bit values ({packing.backend})")
        elif self.packing and spec.kind not in ("none", "stock"):
            notes.append("exact: the window is too small to gain" if spec.window else "exact")
        if spec.kind == "indexed":
            notes.append("the index grows, exact")
        row += shape.state_bytes + round(self.length * shape.other_bytes_per_token)
        return LayerPlan(spec.kind, spec.window, self.batch_size * row, "; ".join(notes))

    def summary(self) -> dict[str, Any]:
        return {
            "model_type": self.model_type,
            "memory": "quantized" if self.packing else self.sizing.name,
            "batch_size": self.batch_size,
            "length": self.length,
            "dtype": str(self.dtype).removeprefix("torch."),
        }

    def __repr__(self) -> str:
        title = "{model_type}: {memory} cache, {batch_size} x {length:,} tokens, {dtype}".format(**self.summary())
        rows = [("layers", "kind", "window", "each", "total", "")]
        ordered = sorted(range(len(self.layers)), key=lambda index: self.layers.index(self.layers[index]))
        for layer, group in groupby(ordered, key=self.layers.__getitem__):
            indices = list(group)
            sizes = format_bytes(layer.nbytes), format_bytes(layer.nbytes * len(indices))
            rows.append((_ranges(indices), layer.kind, str(layer.window or "-"), *sizes, layer.note))
        rows.append(("all", "", "", "", format_bytes(self.nbytes), "without cross-attention" * self.has_encoder))
        return f"{title}\n{table(rows)}"


def _ranges(indices: list[int]) -> str:
    """[0, 1, 2, 4] -> "0-2,4". A long list is cut, with its count."""
    runs = [[index for _, index in run] for _, run in groupby(enumerate(indices), key=lambda pair: pair[1] - pair[0])]
    names = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return ",".join(names) if len(names) <= 4 else f"{names[0]},{names[1]},...,{names[-1]} ({len(indices)})"
