"""One row's keys and values in one group of layers, and the rules for what is kept, dropped and packed."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from cachekit.memory.blocks import pack_pages, unpack
from cachekit.memory.pages import Layout, Page, PageRun, Shared, Spare
from cachekit.memory.survivors import Pair, Survivors
from cachekit.plan.packing import SHORT_STEP
from cachekit.plan.sizing import window_and_slack

_NO_SURVIVORS = PageRun(0, 0)


@dataclass(frozen=True, eq=False)
class Track(Shared):
    """Tokens before `packed` are read from `blocks`, except the first few, which `sinks` keeps exact.

    A block is packed from a few short exact pages. Those outlive it for as long as a short step could be taken back.
    """

    layout: Layout
    length: int
    exact: PageRun
    blocks: PageRun
    sinks: PageRun  # has no page before the first real token
    padding: frozenset[int] = frozenset()  # tokens that a bare call stored and masked
    survivors: PageRun = _NO_SURVIVORS  # one page for all the tokens that were compressed

    @classmethod
    def empty(cls, layout: Layout, length: int = 0) -> "Track":
        """One that holds none of its first `length` tokens."""
        size, packing = layout.paging.shapes["exact"].tokens, layout.paging.packing
        block, sinks = (packing.block, packing.sinks) if packing else (size, 0)
        return cls(layout, length, PageRun(length, size), PageRun(length, block), PageRun(0, sinks))

    @classmethod
    def of_survivors(
        cls, layout: Layout, kept: torch.Tensor, read: Callable[[int], Pair], queries: torch.Tensor | None = None
    ) -> "Track":
        """With the arguments of `Survivors.of`. A packed one keeps its sinks apart, as ever."""
        track, length = cls.empty(layout, kept.shape[2]), kept.shape[2]
        sinks = track.sinks.grown(0, count := min(track.sinks.size, length), partial(layout.new_page, "sinks"))
        for member in range(layout.layers) if count else ():
            for name, tensor in zip(("keys", "values"), read(member), strict=True):
                sinks.pages[0].view(name, member)[:, :count] = tensor[:, :count]
        survivors = Survivors.of(layout, kept & (torch.arange(length, device=kept.device) >= count), read, queries)
        return replace(track, sinks=sinks, survivors=PageRun(0, length, (survivors,)))

    @property
    def compressed(self) -> int:
        """How many of its first tokens are."""
        return self.survivors.stop

    @property
    def surviving(self) -> Survivors | None:
        return next((page for page in self.survivors.pages if isinstance(page, Survivors)), None)

    @property
    def runs(self) -> dict[str, PageRun]:
        return {"exact": self.exact, "blocks": self.blocks, "sinks": self.sinks}

    @property
    def pages(self) -> tuple[Page, ...]:
        return self.exact.pages + self.blocks.pages + self.sinks.pages + self.survivors.pages

    @property
    def packed(self) -> int:
        return self.blocks.stop

    @property
    def oldest(self) -> int:
        """The first token that it still holds."""
        return max(self.blocks.base if self.layout.paging.packing else self.exact.base, 0)

    @property
    def fills_sinks(self) -> bool:
        return bool(self.sinks.size) and (not self.sinks.pages or self.length < self.sinks.stop)

    @property
    def until_packing(self) -> int | None:
        """The tokens after which a block is next due."""
        packing = self.layout.paging.packing
        return max(self.packed + packing.block + packing.recent - self.length, 1) if packing else None

    def needed_from(self, length: int) -> int:
        """The oldest token that a step taken at `length` reads."""
        return max(length - window + 1, 0) if (window := self.layout.paging.window) else 0

    def counted(self, start: int) -> list[bool]:
        """Which tokens of the block at `start` shape its ranges: neither padding nor sinks."""
        tokens, sinks = range(start, start + self.blocks.size), range(self.sinks.base, self.sinks.stop)
        return [token >= 0 and token not in sinks and token not in self.padding for token in tokens]

    # Growing.

    def grown(self, length: int, spare: Spare, padding: Sequence[int] = ()) -> "Track":
        """With slots for the tokens up to `length`, which are yet to be written."""
        exact = self.exact.grown(self.length, length, partial(spare.take, self.layout, "exact"))
        if not (padding or self.fills_sinks):
            return Track(self.layout, length, exact, self.blocks, self.sinks, self.padding, self.survivors)
        return replace(self._with_sinks(length, spare, padding), length=length, exact=exact)

    def grown_and_settled(self, length: int, undo: int, spare: Spare, padding: Sequence[int]) -> "Track":
        """`grown` and then `settled`, with no page for what that would drop. The new blocks are yet to be written."""
        blocks, due = self.blocks, self._due(length, undo)
        if self.layout.paging.packing:
            blocks = blocks.since(self._blocks_from(due, undo))
            blocks = blocks.grown(blocks.stop, due, partial(spare.take, self.layout, "blocks"))
        exact = self.exact.since(self._exact_from(length, due, undo))
        exact = exact.grown(self.length, length, partial(spare.take, self.layout, "exact"))
        return replace(self._with_sinks(length, spare, padding), length=length, exact=exact, blocks=blocks)

    def _with_sinks(self, length: int, spare: Spare, padding: Sequence[int]) -> "Track":
        sinks, masked = self.sinks, self.padding.union(padding)
        if self.fills_sinks:
            if not sinks.pages:
                sinks = PageRun(next((t for t in range(self.length, length) if t not in masked), length), sinks.size)
            stop = min(length, sinks.base + sinks.size)
            sinks = sinks.grown(self.length, stop, partial(spare.take, self.layout, "sinks"))
        return replace(self, sinks=sinks, padding=masked)

    def _due(self, length: int, undo: int) -> int:
        """Where the blocks end at `length`, if `undo` tokens may be taken back."""
        if (packing := self.layout.paging.packing) is None:
            return self.packed
        return max(self.blocks.page_start(length - max(packing.recent, undo)), self.packed)

    def _blocks_from(self, due: int, undo: int) -> int:
        window, packing = self.layout.paging.window, self.layout.paging.packing
        return due - packing.window_blocks(window + undo) * packing.block if window and packing else self.blocks.base

    def _exact_from(self, length: int, due: int, undo: int) -> int:
        window, packing = self.layout.paging.window, self.layout.paging.packing
        if packing:
            return min(due, self.blocks.page_start(length - SHORT_STEP - 1))
        return length - max(window_and_slack(window), window + undo) if window else 0

    # Going back.

    def can_cut(self, length: int) -> bool:
        return length == 0 or (
            length >= self.compressed if self.compressed else self.needed_from(length) >= self.oldest
        )

    def reach(self, length: int) -> int:
        """The greatest length up to `length` that `cut` returns to with no token quantized twice."""
        if length < self.packed and (start := self.blocks.page_start(length)) < self.exact.base:
            length = max(start, 0)
        return length if self.can_cut(length) else 0

    def cut(self, length: int) -> "Track":
        """A block that is cut through leaves its other tokens as they unpack, to be packed a second time."""
        if length >= self.length:
            return self
        if length <= 0:
            return Track.empty(self.layout)
        exact, blocks = self.exact.until(length), self.blocks
        if self.layout.paging.packing and length < self.packed:
            start = blocks.page_start(length)
            blocks = blocks.until(start)
            if start < exact.base:
                exact = self._unpacked(start, length)
        padding = frozenset(token for token in self.padding if token < length)
        return Track(self.layout, length, exact, blocks, self.sinks.until(length), padding, self.survivors)

    def free_last(self, count: int) -> None:
        """Nobody may hold its last tokens. Whoever goes on from before them then gets their slots."""
        shorter = self.cut(self.length - count)
        if (run := shorter.exact).pages and run.pages[-1] in self.exact.pages:
            start = run.stop - run.size
            run.pages[-1].claim(min(self.length - start, run.size), shorter.length - start)

    def _unpacked(self, start: int, length: int) -> PageRun:
        """Exact pages with the tokens up to `length` of the block at `start`."""
        run = PageRun(start, self.exact.size).grown(start, length, partial(self.layout.new_page, "exact"))
        if not run.pages:
            return run
        block, sinks = self.blocks.since(start).pages[0], self.sinks
        low, high = max(sinks.base, start), min(sinks.stop, length)
        for name, data in zip(("keys", "values"), unpack(block.data[:, None], self.layout.paging), strict=True):
            if low < high:
                first = sinks.pages[0].field(name)[:, :, low - sinks.base : high - sinks.base]
                data = data.to(first.dtype)
                data[:, :, low - start : high - start] = first
            for page, piece in zip(run.pages, data.split(run.size, 2), strict=False):
                page.field(name).copy_(piece)
        return run

    # Regrouping and sharing.

    def of_members(self, members: list[int]) -> "Track":
        """A copy with only these of the group's layers."""
        exact, blocks, sinks = (run.of_members(members, self.length) for run in self.runs.values())
        layout, survivors = replace(self.layout, layers=len(members)), self.survivors.of_members(members, self.length)
        return Track(layout, self.length, exact, blocks, sinks, self.padding, survivors)

    def without_first(self, count: int) -> "Track":
        """With its tokens numbered from `count` on."""
        exact, blocks, sinks = (replace(run, base=run.base - count) for run in self.runs.values())
        padding = frozenset(token - count for token in self.padding if token >= count)
        sinks = sinks if sinks.pages else self.sinks
        return Track(self.layout, self.length - count, exact.since(0), blocks.since(0), sinks, padding)

    def sharing(self, other: "Track", length: int) -> "Track":
        """With `other`'s whole pages, where both hold the same first `length` tokens."""
        if other.layout != self.layout or self.padding or other.padding:
            return self
        exact, blocks, sinks = (run.sharing(other.runs[kind], length) for kind, run in self.runs.items())
        return Track(self.layout, self.length, exact, blocks, sinks)


def settled(tracks: Sequence[Track], undo: int, spare: Spare) -> tuple[Track, ...]:
    """After a step: pack the blocks that are due, in all rows and layers at once, and drop what no step will read."""
    paging = tracks[0].layout.paging
    if not (paging.window or paging.packing):
        return tuple(tracks)
    dues = [track._due(track.length, undo) for track in tracks]
    packed = _packed({own: (t, at) for t, due in zip(tracks, dues, strict=True) for at, own in _pages(t, due)}, spare)
    result = []
    for track, due in zip(tracks, dues, strict=True):
        exact, blocks = track.exact.since(track._exact_from(track.length, due, undo)), track.blocks
        if due > track.packed:
            added = [packed[own] for _, own in _pages(track, due)]
            blocks = blocks.spliced(0, len(blocks.pages), added).since(track._blocks_from(due, undo))
        same = exact is track.exact and blocks is track.blocks
        result.append(track if same else replace(track, exact=exact, blocks=blocks))
    return tuple(result)


def _pages(track: Track, due: int) -> Iterator[tuple[int, tuple[Page, ...]]]:
    """The exact pages of each block that is to be packed, with its first token."""
    for start in range(track.packed, due, track.blocks.size):
        yield start, track.exact.since(start).until(start + track.blocks.size).pages


def _packed(due: dict[tuple[Page, ...], tuple[Track, int]], spare: Spare) -> dict[tuple[Page, ...], Page]:
    """Each block once. Its last page alone would not tell it: in a first layer, unlike texts can share a page."""
    known = {pages: [own() for own in pages[-1].packed] for pages in due}
    done = {pages: own[0] for pages, own in known.items() if own and own[0] and own[1:] == list(pages[:-1])}
    if left := [pages for pages in due if pages not in done]:
        layout = due[left[0]][0].layout
        twins = [spare.take(layout, "blocks") for _ in left]
        pack_pages(left, [track.counted(start) for track, start in map(due.__getitem__, left)], twins, layout)
        for pages, twin in zip(left, twins, strict=True):
            done[pages], pages[-1].packed = twin, tuple(map(weakref.ref, (twin, *pages[:-1])))
    return done
