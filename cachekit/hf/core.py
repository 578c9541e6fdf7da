"""The inside of a cache: how rows are shown in its layers, and what is known of them. `Core.commit` is the way in."""

from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager
from itertools import repeat
from typing import Any, NamedTuple

import torch

from cachekit.errors import CacheError
from cachekit.hf.bare_calls import BareCall
from cachekit.hf.contents import Contents
from cachekit.hf.layers.base import LAYERS, Layer, reset_layers
from cachekit.hf.layers.cross import CrossLayer
from cachekit.hf.layers.stock import StockLayer
from cachekit.memory.extent import Extent
from cachekit.memory.group import Group
from cachekit.memory.lending import LendingPager
from cachekit.memory.parts import BatchState, Part, RowState, StateRows
from cachekit.memory.room import Room
from cachekit.memory.sequence import EMPTY, Hidden, Sequence, groups_of, nbytes_of
from cachekit.model.storage import require_untransformed
from cachekit.plan.plan import CachePlan
from cachekit.prompts.prompt import Prompt, Source

RowStates = list[RowState | None]


class Snapshot(NamedTuple):
    """What the layers hold. It costs no copy, as pages and batch states never change."""

    groups: dict[int, Group]  # by layer
    pads: tuple[int, ...] | None
    state: RowStates
    cross: RowStates
    length: int


class Rectangle:
    """A cache's layers. `show` loads rows into them before a forward, and `collect` reads the rows back after it."""

    def __init__(self, plan: CachePlan) -> None:
        self.pager, self.plan = LendingPager(plan), plan
        self.layers = [LAYERS[spec.kind](spec, self.pager, index) for index, spec in enumerate(plan.specs)]
        self.cross = [CrossLayer(spec, self.pager, index) for index, spec in enumerate(plan.specs) if plan.has_encoder]
        self._shown: dict[bool, RowStates | None] = {}  # the slices that state and cross-attention hold unchanged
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
        if self._scanned != self.layers:
            self._scan()
        return self._parts[cross]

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
        if self.parts():
            paged.add(max([0, *paged, *(layer.length for layer in self._unpaged)]))
        return paged or {0}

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
        if not (self.parts() or self.cross):
            return self.pager.show(self._batch[3], pads)
        lead = next(filter(None, rows), EMPTY)
        state, cross = [(row or lead).state for row in rows], [(row or lead).cross for row in rows]
        return self._restore(Snapshot(self._batch[3], pads, state, cross, length))

    def collect(
        self,
        earlier: list[Sequence | None],
        pads: tuple[int, ...],
        logits: Iterable[torch.Tensor | None] = (),
        hidden: Iterable[Hidden | None] = (),
    ) -> list[Sequence | None]:
        """What has become of the `earlier` rows in the layers."""
        if self.cross and (shown := self._shown.get(True)):
            origins = {own.batch_state for own in shown if own}
            if len(origins) > 1 or any(origin.rows > len(shown) for origin in origins):
                del self._shown[True]  # so that they stay gathered for the next step, and rows that have left are freed
        (by_layer, _, state, cross, length), groups = self.snapshot(len(pads)), self.pager.distinct()
        rows = []
        results = zip(earlier, pads, logits or repeat(None), hidden or repeat(None), strict=False)
        for row, (old, pad, own, states) in enumerate(results):
            tracks = {group.layers: group.track_from(row, pad) for group in groups}
            held = max(length - pad, 0), tracks, state[row], cross[row], len(self.layers)
            rows.append(old and Sequence(*held, own, old.regime, old.foreign, old.checkpoints, old.compressed, states))
        self._batch = (rows, length, pads, by_layer) if all(group.pads == pads for group in groups) else None
        return rows

    def snapshot(self, rows: int = 0) -> Snapshot:
        length = max(self._lengths())
        if self.pager.edited:
            self._shown = {}
        state: RowStates = [None] * rows
        cross = state
        if self.parts() or self.cross:
            state, cross = self._batch_state_of(False, rows), self._shown.get(True) or self._batch_state_of(True, rows)
        return Snapshot(self.pager.groups, self.pager.pads, state, cross, length)

    def _batch_state_of(self, cross: bool, rows: int) -> RowStates:
        parts = {name: part for name, part in self.parts(cross).items() if part.rows}
        if not parts:
            return [None] * rows
        batch_state = BatchState(
            {name: part.record() for name, part in parts.items()}, next(iter(parts.values())).rows or 0
        )
        slices: RowStates = [RowState(batch_state, row) for row in range(batch_state.rows)]
        for name, part in parts.items():
            if not part.is_stock:
                part.restore(StateRows(slices, name), part.length)  # so that it copies them before it writes again
        self._shown[cross] = slices
        return slices

    def _restore(self, snapshot: Snapshot) -> None:
        if self.pager.edited:
            self._shown = {}
        for cross, slices in ((False, snapshot.state), (True, snapshot.cross)):
            same, first = self._shown.pop(cross, None) == slices, next(filter(None, slices), None)
            for name, part in self.parts(cross).items():
                if first is None or name not in first.batch_state.records:
                    part.reset()
                elif not (same and (cross or part.is_stock)):
                    part.restore(StateRows(slices, name), snapshot.length)
            self._shown[cross] = slices if first else None
        self.pager.show(snapshot.groups, snapshot.pads)


class Core(Rectangle):
    """While `contents` are known, they are the truth, and the layers can be rebuilt from them at any time.

    A caller who writes to the cache makes the layers the truth, and the contents unknown.
    """

    is_lent = False  # whether the caller has it: see `lend`

    def __init__(self, plan: CachePlan) -> None:
        super().__init__(plan)
        self.room = Room(self.pager)
        self.is_running = False  # whether the layers are in use for cachekit's own forwards
        self.note: Any = None  # about a call that transformers ran; good until the next write
        self.forwards = 0  # grows with each that writes
        self.computed = 0  # the real tokens that cachekit's own forwards have taken
        self._contents: Contents | None = None
        self._prompt: Prompt | None = None  # that it begins with, as far as calls from outside have shown it

    # cachekit's own forwards.

    def commit(self, compute: Callable[..., Contents], *arguments: Any) -> Contents:
        """Take the result as the contents. `compute` may use the layers, and if it fails nothing has changed."""
        try:
            self.is_running = True
            self._contents = contents = compute(*arguments)
            self._show_contents()
        except BaseException:
            self._show_contents()
            raise
        return contents

    @contextmanager
    def running(self) -> Iterator[None]:
        """For forwards over sequences that the caller keeps. Afterwards the layers hold none of them."""
        try:
            self.is_running = True
            yield
        finally:
            self._show_contents()

    def keep_only(self, sequences: Container[Sequence]) -> None:
        """Let go of the last batch, unless all its rows are among these and so may take another step together."""
        if self._batch is None or not all(own in sequences for own in self._batch[0] if own):
            self.clear()

    # Memory.

    @property
    def nbytes(self) -> int:
        if not self.is_running and self._contents and not self._is_touched:
            blocks = {block for own in self._contents.sequences for block in own.blocks_of_memory}
            return sum(map(nbytes_of, blocks)) + self.pager.spare.nbytes + self._stock_copies(blocks)
        parts = [*self.parts().values(), *self.parts(cross=True).values()]
        pages = {page for track in self.pager.tracks for page in track.pages}
        return sum(map(nbytes_of, pages)) + sum(part.nbytes for part in parts) + self.pager.spare.nbytes

    def _stock_copies(self, blocks: set[Any]) -> int:
        """The bytes that transformers' own layers hold beside the batch states, as they write in place."""
        records = [record for block in blocks if isinstance(block, BatchState) for record in block.records.values()]
        counted = {tensor.data_ptr() for record in records for tensor in record.tensors.values()}
        held = [tensor for part in self.parts().values() if part.is_stock for tensor in part.samples]
        return sum(tensor.nbytes for tensor in held if tensor.data_ptr() not in counted)

    def clear(self) -> None:
        self._contents = self.note = None
        self.show([], 0)

    def reset(self) -> None:
        """Of self-attention alone, as transformers expects."""
        self.room = Room(self.pager)
        reset_layers(self.own_layers)
        self.leave_note(None)

    # Forwards from outside.

    def lend(self) -> None:
        """Call when the caller gets the cache. Their hooks may then look at it, and they may compile over it."""
        self.is_lent = True
        if self.plan.can_be_traced and self.pager.extent is None:
            self.pager.extent = Extent(sum(spec.kind != "none" for spec in self.plan.specs))
            self.pager.show_extent()

    def update(self, index: int, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        layer = self.layers[index]
        if self.is_running:
            return layer.update(keys, values, *args, **kwargs)
        self.admit(index, layer.get_seq_length(), keys.shape[2], keys)
        result = layer.update(keys, values, *args, **kwargs)
        self.after_write()
        return result

    def before_forward(self) -> None:
        """Call before the layers are written."""
        self._shown[False], self._batch, self.note, self.pager.written = None, None, None, True
        self.forwards += 1

    def admit(self, layer: int, length: int, new: int, given: torch.Tensor | None) -> None:
        """Call before a forward from outside adds `new` columns to a layer of `length`."""
        if self.is_running:
            return
        require_untransformed()
        sizing = self.plan.sizing
        sizing.check(length + new, can_roll=False)
        if (known := self._contents) and known.why_no_padding and min(known.prompt.totals) < length == known.columns:
            raise CacheError(
                f"This cache holds padded rows, and {known.why_no_padding}. Go on through a state, or pass the whole "
                "prompt to patched generate."
            )
        if layer == self.plan.first_layer:
            self._check_bare_call(length, new)
        if length == 0 and layer == 0 and given is not None:
            self.room.check(len(given), new + sizing.headroom * sizing.reserved, given.device)
        if self._contents and length != self._contents.columns:  # a second forward, so the first one has ended
            self._contents = None
        self.before_forward()

    def _check_bare_call(self, length: int, new: int) -> None:
        self.pager.flush()  # the caller may have written keys over the padding
        group = next(iter(self.pager.groups.values()), None)
        pads = group.pads if group else (self.pager.pads or ()) if self.plan.has_stock_layers else ()
        call = BareCall(self.layers)
        if length and (any(pads) or self.plan.traits.restarts_positions):
            call.check_positions(pads, length + new, self.plan.traits.restarts_positions)
        if self.plan.packing and any(spec.kind == "indexed" for spec in self.plan.specs):
            # These models build their masks without the function that tells us of padding.
            self.pager.mask = mask if isinstance(mask := call.given.get("attention_mask"), torch.Tensor) else None
        known = None if self.pager.edited or not length else self._contents.prompt if self._contents else self._prompt
        self._prompt = call.checked_prompt(length, known)

    def after_write(self) -> None:
        """Call after a write from outside."""
        if self.plan.sizing.reserved and not self.pager.is_writing:
            self.room.reserve(self.pager.tracks, self.rows or 0, self.length)

    def reserve(self, contents: Contents) -> None:
        if self.plan.sizing.reserved:
            tracks = [track for own in contents.sequences for track in own.tracks.values()]
            self.room.reserve(tracks, contents.prompt.rows, contents.prompt.length)

    def check_rows(self, rows: int) -> None:
        if rows > (self.rows or rows):
            self.room.check_rows(rows, [tensor for part in self.parts().values() for tensor in part.samples])

    # What is known.

    @property
    def _is_touched(self) -> bool:
        return self.pager.written or self.pager.edited

    @property
    def contents(self) -> Contents | None:
        """None unless cachekit fed everything that the cache holds."""
        if self._contents is not None and not self.is_running and self.own_layers:
            self.pager.flush()
            if self.pager.edited or (self.pager.written and not self._stopped_part_way(self._contents)):
                self._contents = self._batch = None
            elif self.pager.written:
                self._show_contents()
        return self._contents

    @property
    def last_note(self) -> Any:
        """The note, unless the cache has changed since."""
        self.pager.flush()
        return None if self.pager.edited else self.note

    def leave_note(self, note: Any) -> None:
        self.pager.flush()
        self._contents = self._batch = self.source = None
        self.note, self._shown = note, {}
        self.pager.edited = False

    @property
    def last_known(self) -> Contents | None:
        """`contents`, with no check for writes."""
        return self._contents

    def _stopped_part_way(self, contents: Contents) -> bool:
        """Whether a forward from outside was refused or interrupted, so that some layer has not grown."""
        lengths = {layer.length for layer in self.own_layers if layer.is_paged or layer.parts}
        return contents.columns in lengths | {group.length for group in self.pager.distinct()}

    def can_show(self, contents: Contents) -> bool:
        """transformers' own layers store their padding, so their rows must all be as long as the cache is."""
        if not self.plan.has_stock_layers or contents.is_empty:
            return True
        rows = [own for own in contents.sequences if own.length]
        stored = {row.state and (row.state.batch_state.length, row.state.cropped) for row in rows}
        return len(stored) == 1 and all(row.columns == contents.columns for row in rows)

    def _show_contents(self) -> None:
        contents = self._contents
        if contents and (columns := contents.columns) and self.can_show(contents):
            self.show(list(contents.sequences), columns)
        else:
            self.show([], 0)
        self.is_running = False

    def undo_point(self) -> Callable[[], None]:
        """A function that puts the cache back as it is now, whoever has written to it since."""
        contents, note = self.contents, self.last_note
        snapshot = None if contents else self.snapshot()

        def undo() -> None:
            self._contents = contents
            if snapshot is None:
                self._show_contents()
            else:
                self._restore(snapshot)
            self.note, self.is_running = note, False

        return undo

    def layers_undo_point(self) -> Callable[[], None]:
        """A function that takes back the forwards from now on, and leaves what is known alone."""
        snapshot, edited = self.snapshot(), self.pager.edited
        self.before_forward()

        def undo() -> None:
            self._restore(snapshot)
            self.pager.edited = edited
            self.before_forward()

        return undo
