"""Shows rows of unequal length to a model as the left-padded batch that it expects, and takes them apart again."""

from collections.abc import Iterable
from itertools import repeat
from typing import Any, NamedTuple

import torch

from cachekit.hf.layers.base import LAYERS, Layer
from cachekit.hf.layers.cross import CrossLayer
from cachekit.hf.layers.stock import StockLayer
from cachekit.memory.group import Group
from cachekit.memory.lending import LendingPager
from cachekit.memory.parts import Bundle, Part, Rows, Slice
from cachekit.memory.sequence import EMPTY, Sequence, groups_of
from cachekit.plan.plan import CachePlan
from cachekit.prompts.prompt import Source

Slices = list[Slice | None]


class Snapshot(NamedTuple):
    """What the layers hold. It costs no copy, as pages and bundles never change."""

    groups: dict[int, Group]  # by layer
    pads: tuple[int, ...] | None
    state: Slices
    cross: Slices
    length: int


class Rectangle:
    """A cache's layers. `show` loads rows into them before a forward, and `collect` reads the rows back after it."""

    def __init__(self, plan: CachePlan) -> None:
        self.pager, self.plan = LendingPager(plan), plan
        self.layers = [LAYERS[spec.kind](spec, self.pager, index) for index, spec in enumerate(plan.specs)]
        self.cross = [CrossLayer(spec, self.pager, index) for index, spec in enumerate(plan.specs) if plan.has_encoder]
        self._shown: dict[bool, Slices | None] = {}  # the slices that state and cross-attention hold unchanged
        # The rows that were last shown or collected, their length and their pads. A step goes on from their groups.
        self._batch: tuple[list[Sequence | None], int, tuple[int, ...], dict[int, Group]] | None = None
        self.source: Source | None = None  # that batch's encoder output, once a forward has needed it
        self._scanned: list[Any] = []
        self._own: list[Layer] = []
        self._scan()

    # Its layers.

    @property
    def own_layers(self) -> list[Layer]:
        if self._scanned != self.layers:  # callers move layers, and a model that loops over them adds copies
            self._scan()
        return self._own

    def _scan(self) -> None:
        if self.layers[: len(self._scanned)] != self._scanned:
            paged = (layer for layer in self._own if layer.is_paged and layer.pager is self.pager)
            moved = [layer for layer in paged if layer not in self.layers[layer.index : layer.index + 1]]
            for layer, pager in zip(moved, self.pager.release([layer.index for layer in moved]), strict=True):
                layer.pager = pager
        self._own = [
            layer if isinstance(layer, Layer) else StockLayer(layer, self.pager, index)
            for index, layer in enumerate(self.layers)
        ]
        for index, layer in enumerate(self._own):
            if layer.is_paged and layer.pager is not self.pager:
                self.pager.adopt(index, layer.pager, layer.index)
            layer.pager, layer.index = self.pager, index
        self._parts = {
            is_cross: {f"{layer.index}.{name}": part for layer in layers for name, part in layer.parts.items()}
            for is_cross, layers in ((False, self._own), (True, self.cross))
        }
        self._unpaged = [layer for layer in self._own if layer.parts and not layer.is_paged]
        self._scanned = list(self.layers)

    def parts(self, cross: bool = False) -> dict[str, Part]:
        return self._parts[cross] if self.own_layers else {}

    @property
    def length(self) -> int:
        return max(layer.length for layer in self.own_layers)

    @property
    def rows(self) -> int | None:
        return next((layer.rows for layer in self.own_layers if layer.rows), None)

    def stop_recording(self) -> None:
        for layer in self.own_layers:
            layer.stop_recording()

    def _lengths(self) -> set[int]:
        """Of the groups, and of the longest layer."""
        self.pager.flush()
        paged = {group.length for group in self.pager.distinct()}
        others = [layer.length for layer in self._unpaged] if self.parts() else []
        return paged | {max([0, *paged, *others])}

    def why_not_filled(self, length: int) -> str | None:
        """Call after a forward that should have left `length` columns in each layer that it uses."""
        lengths = self._lengths() - {length}
        return f"left {min(lengths)} tokens in the cache, not {length}" if lengths else None

    # From rows to the rectangle, and back.

    def show(self, rows: list[Sequence | None], length: int, pads: tuple[int, ...] = ()) -> None:
        """Have the layers hold `rows` as `length` columns. No tensor is copied until a forward asks for it.

        Each row begins at its column in `pads`, by default so that it ends with the last. A None only keeps a place.
        """
        pads = pads or tuple([length - row.length if row else length for row in rows])
        if self._batch is None or self._batch[:3] != (rows, length, pads):
            self._batch, self.source = (rows, length, pads, groups_of(rows, length, pads)), None
        lead = next(filter(None, rows), EMPTY)
        state, cross = [(row or lead).state for row in rows], [(row or lead).cross for row in rows]
        self._restore(Snapshot(self._batch[3], pads, state, cross, length))

    def collect(
        self, earlier: list[Sequence | None], pads: tuple[int, ...], logits: Iterable[torch.Tensor | None] = ()
    ) -> list[Sequence | None]:
        """What has become of the `earlier` rows in the layers."""
        if len({own.bundle for own in self._shown.get(True) or () if own}) > 1:
            del self._shown[True]  # so that they stay gathered for the next step
        (by_layer, _, state, cross, length), groups = self.snapshot(len(pads)), self.pager.distinct()
        rows = []
        for row, (old, pad, own) in enumerate(zip(earlier, pads, logits or repeat(None), strict=False)):
            tracks = {group.layers: group.track_from(row, pad) for group in groups}
            held = max(length - pad, 0), tracks, state[row], cross[row], len(self.layers)
            rows.append(old and Sequence(*held, own, old.regime, old.foreign, old.checkpoints, old.compressed))
        self._batch = (rows, length, pads, by_layer) if all(group.pads == pads for group in groups) else None
        return rows

    def snapshot(self, rows: int = 0) -> Snapshot:
        length = max(self._lengths())
        if self.pager.edited:
            self._shown = {}
        state, cross = self._bundled(False, rows), self._shown.get(True) or self._bundled(True, rows)
        return Snapshot(self.pager.groups, self.pager.pads, state, cross, length)

    def _bundled(self, cross: bool, rows: int) -> Slices:
        parts = {name: part for name, part in self.parts(cross).items() if part.rows}
        if not parts:
            return [None] * rows
        bundle = Bundle({name: part.record() for name, part in parts.items()}, next(iter(parts.values())).rows or 0)
        slices: Slices = [Slice(bundle, row) for row in range(bundle.rows)]
        for name, part in parts.items():
            if not part.is_stock:
                part.restore(Rows(slices, name), part.length)  # so that it copies them before it writes again
        self._shown[cross] = slices
        return slices

    def _restore(self, snapshot: Snapshot) -> None:
        if self.pager.edited:
            self._shown = {}
        for cross, slices in ((False, snapshot.state), (True, snapshot.cross)):
            same, first = self._shown.pop(cross, None) == slices, next(filter(None, slices), None)
            for name, part in self.parts(cross).items():
                if first is None or name not in first.bundle.records:
                    part.reset()
                elif not (same and (cross or part.is_stock)):
                    part.restore(Rows(slices, name), snapshot.length)
            self._shown[cross] = slices if first else None
        self.pager.show(snapshot.groups, snapshot.pads)
