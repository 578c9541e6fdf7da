"""What a forward's tokens attend to: some columns of a group's rows."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch

from cachekit.errors import Compressed, NotDirect
from cachekit.kernels.interface import DTYPES, Direction
from cachekit.memory.blocks import unpack
from cachekit.memory.cuda_blocks import unpack_on_cuda
from cachekit.memory.pages import Entry, Table
from cachekit.memory.track import Track
from cachekit.memory.transfer import store, transfer
from cachekit.plan.paging import Field, PageShape

Pair = tuple[torch.Tensor, torch.Tensor]  # keys and values, `[rows, heads, columns, width]`
SIDES = ("keys", "values")
_PIECE = 1024  # tokens unpacked at a time, which bounds the float32 copies


class Columns:
    """Columns `start` to `stop`, as tables that number them from `origin`. Row `r` begins at column `pads[r]`."""

    def __init__(
        self, tracks: Sequence[Track], pads: Sequence[int], start: int, stop: int, origin: int | None = None
    ) -> None:
        self.layout, self.rows, self.paging = tracks[0].layout, len(tracks), tracks[0].layout.paging
        self.start, self.stop, self.origin = start, stop, start if origin is None else origin
        self.count = stop - self.origin
        self.tracks, self.pads, rows = tracks, pads, zip(tracks, pads, strict=True)
        self.has_survivors = any(start < pad + track.compressed for track, pad in rows if track.survivors.pages)
        self.checked_mask: torch.Tensor | None = None  # one that is known to show all of those
        self.is_direct = False  # in a graph for every length, where only a kernel may read it

    def table(self, kind: str, reads: bool = True) -> Table:
        return table_of(kind, self.tracks, self.pads, self.start, self.stop, self.origin, reads)

    @cached_property
    def exact(self) -> Table:
        return self.table("exact")

    @cached_property
    def blocks(self) -> Table:
        return self.table("blocks")

    @cached_property
    def sinks(self) -> Table:
        return self.table("sinks")

    @cached_property
    def survivors(self) -> Table:
        """Each row's compressed columns, and the address of their directory."""
        return self.table("survivors")

    @cached_property
    def block_bytes(self) -> Table:
        return bytes_table(self.blocks)

    @cached_property
    def has_blocks(self) -> bool:
        return self.paging.packing is not None and (self.blocks.pages > 0 or self.has_survivors)

    @property
    def tables(self) -> list[Table]:
        tables = [self.exact, self.blocks, self.sinks, self.block_bytes] if self.paging.packing else [self.exact]
        return [*tables, self.survivors] if self.has_survivors else tables

    def fix(self, count: int, new: int, direct: bool = False) -> None:
        """Make it stand for any rows' columns 0 to `count`, in a graph."""
        self.is_direct = direct
        tokens = min(self.paging.window + new, count) if self.paging.window else count
        for table in self.tables:
            size = packing.block if (packing := self.paging.packing) and table is not self.exact else table.shape.tokens
            table.fix(1 if self.has_survivors and table is self.survivors else tokens // size + 2)
        self.count, self.has_blocks = count, self.paging.packing is not None

    def fit_a_kernel(self, query: torch.Tensor, widest: int, latent: bool) -> bool:
        """Kernels read raw memory, so the query must match the pages in every way."""
        (batch, heads, _, width), keys, values = query.shape, self.paging.keys, self.paging.values
        return (
            type(query) is torch.Tensor
            and query.dtype in DTYPES
            and query.dtype is keys.dtype is values.dtype
            and (self.rows, values.number, heads % keys.number) == (batch, keys.number, 0)
            and width == keys.width + values.width * latent
            and max(keys.width, values.width) <= widest
        )

    def causal_mask(self, new: int) -> torch.Tensor:
        """`[rows, 1, new, count]`: what each of the last `new` tokens sees. It reads only tensors, as a graph must."""
        bounds = [table.tensor[:, :2, None, None, None].unbind(1) for table in self.tables[:3]]
        columns = torch.arange(self.count, device=self.layout.device)
        own = bounds[0][1] + torch.arange(-new, 0, device=columns.device)[:, None]
        held = torch.stack([(columns >= low) & (columns < high) for low, high in bounds]).any(0)
        mask = held & (columns <= own)
        mask = mask & (columns > own - window) if (window := self.paging.window) else mask
        return mask | ~mask.any(3, keepdim=True)  # a row that only keeps its place must not become NaN

    def new_pair(self, count: int) -> Pair:
        with torch.inference_mode(False):  # so that torch counts writes to them
            keys, values = (
                torch.empty((self.rows, heads.number, count, heads.width), dtype=heads.dtype, device=self.layout.device)
                for heads in (self.paging.keys, self.paging.values)
            )
        return keys, values

    def read(self, member: int, pair: Pair) -> None:
        """Gather one layer's columns into `pair`, with zeros for padding."""
        for name, dense in zip(SIDES, pair, strict=True):
            transfer(dense, self.exact, name, member, Direction.READ_OR_ZERO)
        if self.has_blocks:
            self._read_blocks(member, pair)
            for name, dense in zip(SIDES, pair, strict=True):
                transfer(dense, self.sinks, name, member, Direction.READ)

    def read_block_bytes(self, member: int) -> torch.Tensor:
        """uint8 `[rows, blocks, layer bytes]`, each row from its first block."""
        table = self.block_bytes
        data = torch.empty((self.rows, 1, table.pages, table.shape.layer_bytes), dtype=torch.uint8, device=table.device)
        transfer(data, table, "bytes", member, Direction.READ_OR_ZERO)
        return data[:, 0]

    def _read_blocks(self, member: int, pair: Pair) -> None:
        if unpack_on_cuda(self.blocks, member, pair, self.paging, unpack):
            return None
        data, table = self.read_block_bytes(member), self.blocks
        if table.entries is None:
            return self._place_blocks(unpack(data, self.paging), pair)
        (low, high, base), *others = {entry[:3] for entry in table.entries}
        step, size = max(_PIECE // table.shape.tokens, 1), table.shape.tokens
        for first in range(0, table.pages, step):
            start = base + first * size
            for dense, found in zip(pair, unpack(data[:, first : first + step], self.paging), strict=True):
                if others:
                    cells = table.cells(dense.shape[2], first, step)
                    dense[cells.rows, :, cells.columns] = found.to(dense.dtype)[cells.rows, :, cells.in_row]
                elif (left := max(low, start)) < (right := min(high, start + step * size)):  # a slice is faster
                    dense[:, :, left:right] = found[:, :, left - start : right - start]
        return None

    def _place_blocks(self, unpacked: Pair, pair: Pair) -> None:
        """In a graph, only tensors say where each row's blocks lie."""
        low, high, base = self.blocks.tensor[:, :3, None, None, None].unbind(1)
        columns = torch.arange(self.count, device=low.device)[:, None]
        for dense, found in zip(pair, unpacked, strict=True):
            found = found.take_along_dim((columns - base).clamp(0, found.shape[2] - 1), 2)
            dense.copy_(found.where((columns >= low) & (columns < high), dense))


def table_of(
    kind: str, tracks: Sequence[Track], pads: Sequence[int], start: int, stop: int, origin: int, reads: bool = False
) -> Table:
    """One kind of pages, as for `Columns`. What `reads` them takes packed tokens only from blocks and sinks."""
    entries, layout = [], tracks[0].layout
    for track, pad in zip(tracks, pads, strict=True):
        low, high = start - pad, min(track.length, stop - pad)
        if reads and kind == "exact":
            low = max(low, track.packed)
        elif reads and kind == "sinks":
            high = min(high, track.packed)
        entries.append(Entry.of(getattr(track, kind), low, high, pad - origin))
    return Table(entries, layout.paging.shapes[kind], layout.device)


def bytes_table(blocks: Table) -> Table:
    """The same pages, with each block as one column of one head."""
    nbytes = blocks.shape.layer_bytes
    shape = PageShape(1, {"bytes": Field(0, (1, 1, nbytes), torch.uint8)}, nbytes)
    entries = (Entry(0, pages, 0, run, first, pages) for _, _, _, run, first, pages in blocks.entries or ())
    return Table(entries, shape, blocks.device)


class Unstored(NamedTuple):
    """A short step's `[rows, heads, new, width]`, which belong in the last `new` columns of each row's exact pages."""

    keys: torch.Tensor
    values: torch.Tensor
    table: Table  # of those columns alone


class Span:
    """One layer's `columns`, followed by `newest` if a long step brought those.

    A kernel that finds `unstored` tokens calls `store` first, or stores them itself and sets that to None.
    """

    def __init__(
        self, columns: Columns, member: int, newest: Pair | None = None, unstored: Unstored | None = None
    ) -> None:
        self.columns, self.member, self.newest, self.unstored = columns, member, newest, unstored
        self.count = columns.count + (newest[0].shape[2] if newest else 0)
        self.gathered: Pair | None = newest if not columns.count else None

    @property
    def in_pages(self) -> bool:
        """Whether a kernel should read the pages. Once gathered, the copy is at hand and may have been edited."""
        return self.newest is None and self.gathered is None

    def store(self) -> None:
        if self.unstored is not None:
            store(*self.unstored, self.member)
            self.unstored = None

    def ordered(self) -> Pair:
        """Keys and values as ordinary tensors, oldest first."""
        if self.columns.has_survivors:
            raise Compressed(
                "This cache is compressed: each head has its own number of keys, so they make no tensor. Only sdpa or "
                "eager attention can read them, under torch.no_grad() and without output_attentions."
            )
        return self.from_pages()

    def from_pages(self) -> Pair:
        """`ordered`, with zeros in place of compressed tokens."""
        if self.gathered is None:
            if self.columns.is_direct:
                raise NotDirect("it reads keys outside cachekit's attention")
            self.store()
            (keys, values), held = self.columns.new_pair(self.count), self.columns.count
            if self.newest is None:
                self.columns.read(self.member, (keys, values))
            else:
                self.columns.read(self.member, (keys[:, :, :held], values[:, :, :held]))
                keys[:, :, held:], values[:, :, held:] = self.newest
            self.gathered = keys, values
        return self.gathered
