"""Like layers share their pages, and so grow together: one allocation, one table and one packing call for all."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import torch

from cachekit.kernels.interface import Direction
from cachekit.memory.allocation import mismatch, to_device
from cachekit.memory.blocks import pack
from cachekit.memory.pages import Entry, Layout, Shared, Spare, Table
from cachekit.memory.span import SIDES, Columns, Pair, Span, Unstored, bytes_table, table_of
from cachekit.memory.track import Track, settled
from cachekit.memory.transfer import store, transfer
from cachekit.plan.packing import SHORT_STEP

# Past this many new tokens over all rows, each layer packs its own at once, so that none waits with an exact copy.
PACKED_BY_LAYER = 1024


@dataclass(frozen=True, eq=False)
class Group(Shared):
    """A rectangle of `length` columns. Row `r` has `pads[r]` columns of padding, which take no memory, then its track.

    Those `layers` are its members, and each page has a line for each of them.
    """

    layers: tuple[int, ...]
    length: int
    tracks: tuple[Track, ...]
    pads: tuple[int, ...]

    @property
    def layout(self) -> Layout:
        return self.tracks[0].layout

    @property
    def has_survivors(self) -> bool:
        return any(track.survivors.pages for track in self.tracks)

    @property
    def needed_from(self) -> int:
        """The oldest column that the next step reads."""
        return self.tracks[0].needed_from(self.length)

    def check_takes(self, keys: torch.Tensor, values: torch.Tensor) -> None:
        layout, rows = self.layout, len(self.tracks)
        for heads, given in ((layout.paging.keys, keys), (layout.paging.values, values)):
            count, number, _, width = given.shape
            if (count, (number, width, given.dtype), given.device) != (rows, heads, layout.device):
                raise mismatch((rows, heads.number, None, heads.width), heads.dtype, layout.device, given)

    def columns(self, start: int | None = None) -> Columns:
        return Columns(self.tracks, self.pads, self.needed_from if start is None else start, self.length)

    def track_from(self, row: int, column: int) -> Track:
        """A hook that writes into a row's padding makes its track begin earlier than its tokens do."""
        extra = min(column, self.length) - self.pads[row]
        return self.tracks[row].without_first(extra) if extra > 0 else self.tracks[row]

    def select(self, rows: list[int]) -> "Group":
        return replace(self, tracks=tuple(self.tracks[row] for row in rows), pads=tuple(self.pads[row] for row in rows))

    def can_cut(self, length: int) -> bool:
        return all(track.can_cut(max(length - pad, 0)) for track, pad in zip(self.tracks, self.pads, strict=True))

    def cut(self, length: int) -> "Group":
        tracks = tuple(track.cut(length - pad) for track, pad in zip(self.tracks, self.pads, strict=True))
        return Group(self.layers, length, tracks, tuple(min(pad, length) for pad in self.pads))

    def only(self, layers: tuple[int, ...]) -> "Group":
        """A copy with only these layers. Rows that were one track stay so."""
        if layers == self.layers:
            return self
        members = list(map(self.layers.index, layers))
        copies = {track: track.of_members(members) for track in set(self.tracks)}
        return replace(self, layers=layers, tracks=tuple(map(copies.__getitem__, self.tracks)))


@lru_cache(maxsize=256)
def _members(layers: tuple[int, ...]) -> dict[int, int]:
    return {layer: member for member, layer in enumerate(layers)}


class Write:
    """One forward's `new` columns on their way into a group. `before` stays whole, so dropping this undoes it.

    `masked` lists, for each row, the columns that are stored although they are padding. Attention's columns are
    numbered from `origin`, by default the oldest that it reads.
    """

    def __init__(
        self,
        before: Group,
        new: int,
        undo: int,
        spare: Spare,
        masked: list[list[int]] | None = None,
        origin: int | None = None,
    ) -> None:
        self.before, self.new, self.undo, self.spare = before, new, undo, spare
        self.done: set[int] = set()
        self.members = _members(before.layers)
        stop, packs = before.length + new, before.layout.paging.packing is not None
        self.settles_early = new > SHORT_STEP and (not packs or new * len(before.tracks) > PACKED_BY_LAYER)
        tracks = []
        for row, (track, pad) in enumerate(zip(before.tracks, before.pads, strict=True)):
            length, padding = max(stop - pad, 0), [column - pad for column in masked[row]] if masked else ()
            if self.settles_early:
                tracks.append(track.grown_and_settled(length, undo, spare, padding))
            else:
                tracks.append(track.grown(length, spare, padding))
        self.after = Group(before.layers, stop, tuple(tracks), before.pads)
        self.targets = [table_of("exact", tracks, before.pads, before.length, stop, before.length)]
        if packs and any(old.fills_sinks and new.length for old, new in zip(before.tracks, tracks, strict=True)):
            self.targets.append(table_of("sinks", tracks, before.pads, before.length, stop, before.length))
        # A long step attends to its own tokens as they came, as they may be packed or dropped by then.
        seen = before if new > SHORT_STEP else self.after
        self.columns = Columns(seen.tracks, before.pads, before.needed_from, seen.length, origin)

    @classmethod
    def anew(
        cls,
        layers: tuple[int, ...],
        layout: Layout,
        length: int,
        pads: tuple[int, ...],
        new: int,
        undo: int,
        spare: Spare,
    ) -> "Write":
        """For a group of `length` columns that holds only the last `new`."""
        tracks = tuple(Track.empty(layout, max(length - new - pad, 0)) for pad in pads)
        return cls(Group(layers, length - new, tracks, pads), new, undo, spare)

    @property
    def tables(self) -> list[Table]:
        """All through which a short step writes and reads."""
        return [*self.targets, *self.columns.tables]

    def fix(self, width: int, direct: bool = False) -> list[Table]:
        """Make it stand for any like step that ends by column `width`, once its `tables` are loaded into these."""
        for table in self.targets:
            table.fix(self.new // table.shape.tokens + 2)
        self.columns.fix(width, self.new, direct)
        return self.tables

    def add(self, layer: int, keys: torch.Tensor, values: torch.Tensor, *, later: bool = False) -> Span:
        """Store one layer's `[rows, heads, new, width]`, and return all that those tokens may attend to.

        With `later`, attention may store them as it goes. The caller must call the span's `store` before `result`.
        """
        member = self.members[layer]
        if later and self.new <= SHORT_STEP and len(self.targets) == 1:
            self.done.add(layer)
            return Span(self.columns, member, unstored=Unstored(keys, values, self.targets[0]))
        for table in self.targets:
            store(keys, values, table, member)
        if self.settles_early and self.after.layout.paging.packing:
            self._pack(member, (keys, values))
        self.done.add(layer)
        return Span(self.columns, member, (keys, values) if self.new > SHORT_STEP else None)

    def result(self, layers: tuple[int, ...], dropped: int = 0) -> Group:
        """The group of `layers`, once each of them has been added. A short step's last columns may be `dropped`."""
        group = self.after.only(layers)
        group = group.cut(group.length - dropped) if dropped else group
        tracks = group.tracks if self.settles_early else settled(group.tracks, self.undo, self.spare)
        return group if tracks is group.tracks else Group(layers, group.length, tracks, group.pads)

    @cached_property
    def _due(self) -> tuple[Columns, Table, list[tuple[int, int, torch.Tensor]]]:
        """The exact columns before the new ones, the blocks to fill, and for each row where those begin among both."""
        before, rows, entries = self.before, [], []
        start = min(old.packed + pad for old, pad in zip(before.tracks, before.pads, strict=True))
        start = min(start, before.length)
        for row, (old, track, pad) in enumerate(zip(before.tracks, self.after.tracks, before.pads, strict=True)):
            first = max(old.packed, track.blocks.base)
            entries.append(Entry.of(track.blocks, first, track.packed, 0))
            if counted := [track.counted(at) for at in range(first, track.packed, track.blocks.size)]:
                rows.append(
                    (row, first + pad - start, to_device(torch.tensor(counted, device="cpu"), track.layout.device))
                )
        blocks = Table(entries, before.layout.paging.shapes["blocks"], before.layout.device)
        return before.columns(start), bytes_table(blocks), rows

    def _pack(self, member: int, newest: Pair) -> None:
        (held, table, rows), paging = self._due, self.after.layout.paging
        pair, size = held.new_pair(held.count + self.new), paging.shapes["blocks"].tokens
        for name, dense, new in zip(SIDES, pair, newest, strict=True):
            transfer(dense[:, :, : held.count], held.exact, name, member, Direction.READ_OR_ZERO)
            dense[:, :, held.count :] = new
        if not rows:
            return
        keys, values = (
            torch.cat(
                [dense[row, :, at : at + c.numel()].unflatten(1, (-1, size)).transpose(0, 1) for row, at, c in rows]
            )
            for dense in pair
        )
        step = max(PACKED_BY_LAYER // size, 1) if keys.is_cpu else len(keys)  # bounds the float32 copies
        pieces = zip(*(tensor.split(step) for tensor in (keys, values, torch.cat([c for *_, c in rows]))), strict=True)
        blocks = torch.cat(
            [pack(some_keys, some_values, counted, paging) for some_keys, some_values, counted in pieces]
        )
        data = blocks.new_empty(held.rows, 1, table.pages, blocks.shape[1])
        for (row, _, _), own in zip(rows, blocks.split([len(c) for *_, c in rows]), strict=True):
            data[row, 0, : len(own)] = own
        transfer(data, table, "bytes", member, Direction.WRITE)
