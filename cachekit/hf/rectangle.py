"""Shows rows of unequal length to a model as the left-padded batch that it expects, and takes them apart again."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cachekit.hf.layers.base import LAYERS, Layer
from cachekit.hf.layers.cross import CrossLayer
from cachekit.hf.layers.stock import StockLayer
from cachekit.memory.group import Group
from cachekit.memory.held import Held, groups_of
from cachekit.memory.lending import LendingPager
from cachekit.memory.parts import Bundle, Part, Rows, Slice
from cachekit.plan.plan import CachePlan

Slices = list[Slice | None]


class Snapshot(NamedTuple):
    """What the layers hold. It costs no copy, as pages and bundles never change."""

    groups: list[Group]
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

    def why_not_filled(self, length: int) -> str | None:
        """Call after a forward that should have left `length` columns in each layer that it uses."""
        self.pager.flush()
        lengths = {self.length, *(group.length for group in self.pager.distinct())} - {length}
        return f"left {min(lengths)} tokens in the cache, not {length}" if lengths else None

    # From rows to the rectangle, and back.

    def show(self, rows: Sequence[Held], length: int, pads: tuple[int, ...] | None = None) -> None:
        """Have the layers hold `rows` as `length` columns. No tensor is copied until a forward asks for it."""
        pads = pads or tuple(length - row.length for row in rows)
        state, cross = [row.state for row in rows], [row.cross for row in rows]
        self._restore(Snapshot(groups_of(rows, length, pads), pads, state, cross, length))

    def collect(self, pads: Sequence[int]) -> list[Held]:
        """What the layers hold, row by row."""
        if len({own.bundle for own in self._shown.get(True) or () if own}) > 1:
            del self._shown[True]  # so that they stay gathered for the next step
        groups, _, state, cross, length = self.snapshot()
        tracks = [{group.layers: group.track_from(row, pad) for group in groups} for row, pad in enumerate(pads)]
        return [
            Held(max(length - pad, 0), tracks[row], state[row], cross[row], len(self.layers))
            for row, pad in enumerate(pads)
        ]

    def snapshot(self) -> Snapshot:
        self.pager.flush()
        rows, length = self.rows or 0, self.length
        if self.pager.edited:
            self._shown = {}
        state, cross = self._bundled(False, rows), self._shown.get(True) or self._bundled(True, rows)
        return Snapshot(self.pager.distinct(), self.pager.pads, state, cross, length)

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
