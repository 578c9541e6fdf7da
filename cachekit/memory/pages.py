"""Pages, runs of them, and the tables from which kernels learn where they lie.

A page is an ordinary tensor, so it goes when its last holder does.
"""

import os
import weakref
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from cachekit.kernels.interface import TABLE_HEADER
from cachekit.memory.allocation import allocate, to_device
from cachekit.plan.paging import PageShape, Paging

_CHECKS = os.environ.get("CACHEKIT_CHECK_ADDRESSES") == "1"


class Shared:
    """Never changed, so a deep copy may be the thing itself."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


@dataclass(frozen=True)
class Layout(Shared):
    """The pages of a group of like layers."""

    paging: Paging
    layers: int
    device: torch.device

    def __reduce__(self) -> tuple[Any, ...]:
        # As a tensor, the device follows torch.load's map_location along with the pages.
        return _layout, (self.paging, self.layers, torch.empty(0, device=self.device))

    def new_page(self, kind: str) -> "Page":
        shape = self.paging.shapes[kind]
        return Page(allocate((self.layers, shape.layer_bytes), torch.uint8, self.device), shape)


def _layout(paging: Paging, layers: int, like: torch.Tensor) -> Layout:
    return Layout(paging, layers, like.device)


class Page(Shared):
    """`data` is uint8 `[layers, layer bytes]`. Each slot is written once, so those in use can be shared freely."""

    def __init__(self, data: torch.Tensor, shape: PageShape, used: int = 0) -> None:
        self.data, self.shape = data, shape
        # The block that it ends and then that block's other pages, so that forks pack it once.
        self.packed: tuple[weakref.ref[Page], ...] = ()
        self._used = {used}
        self._views: dict[str, tuple[torch.Tensor, ...]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        data, used = self.data.clone(), max(self._used, default=self.shape.tokens)
        for name in self.shape.fields.keys() & {"keys", "values"}:
            self.shape.fields[name].within(data)[:, :, used:] = 0  # whatever the allocator left there
        return Page, (data, self.shape, used)

    def claim(self, start: int, stop: int) -> bool:
        """Take slots `start` to `stop` for writing. Of all who hold the page up to `start`, only the first succeeds."""
        try:
            self._used.remove(start)  # atomic, and no lock that an interrupt could leave held
        except KeyError:
            return False
        self._used.add(stop)
        return True

    @contextmanager
    def withheld(self) -> Iterator[None]:
        """Whoever goes on meanwhile copies it. So a trial that is taken back leaves the free slots to the real step."""
        held = [used for used in list(self._used) if self.claim(used, self.shape.tokens + 1)]
        try:
            yield
        finally:
            for used in held:
                self.claim(self.shape.tokens + 1, used)

    def field(self, name: str) -> torch.Tensor:
        """`[layers, heads, ...]`"""
        return self.shape.fields[name].within(self.data)

    def view(self, name: str, member: int) -> torch.Tensor:
        """One layer's `[heads, tokens, width]`. The name "bytes" gives all of it as one token of one head."""
        if name not in self._views:
            with torch.inference_mode(False):
                self._views[name] = (self.data[:, None, None] if name == "bytes" else self.field(name)).unbind()
        return self._views[name][member]

    def of_members(self, members: list[int], used: int) -> "Page":
        with torch.inference_mode(False):
            return Page(self.data[members], self.shape, used)


@dataclass(frozen=True, eq=False)
class PageRun(Shared):
    """Pages of `size` tokens, side by side. The first begins with the row's token `base`."""

    base: int
    size: int
    pages: tuple[Page, ...] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return PageRun, (self.base, self.size, self.pages)  # without the addresses

    @property
    def stop(self) -> int:
        return self.base + len(self.pages) * self.size

    @cached_property
    def addresses(self) -> "array[int]":
        return _addresses(self.pages)

    @cached_property
    def streams(self) -> dict[Any, int]:
        """For each CUDA stream, how many of the first pages the allocator knows it to be reading."""
        return {}

    def spliced(self, start: int, stop: int, added: Sequence[Page] = ()) -> "PageRun":
        """Its pages `start` to `stop`, and then `added`. What is known of them is kept, so no step visits them all."""
        kept = self.pages[start:stop]
        run = PageRun(self.base + start * self.size, self.size, (*kept, *added))
        if "addresses" in vars(self):
            vars(run)["addresses"] = self.addresses[start:stop] + _addresses(added)
            for stream, told in self.streams.copy().items():  # another thread may add one
                run.streams[stream] = min(max(told - start, 0), len(kept))
        return run

    def page_start(self, token: int) -> int:
        return token - (token - self.base) % self.size

    def since(self, token: int) -> "PageRun":
        """Without the pages that end before `token`."""
        if (count := (token - self.base) // self.size) <= 0:
            return self
        return self.spliced(count, len(self.pages))

    def until(self, length: int) -> "PageRun":
        count = -(-(length - self.base) // self.size) if self.pages else 0
        return self if count >= len(self.pages) else self.spliced(0, max(count, 0))

    def grown(self, length: int, stop: int, new_page: Callable[[], Page]) -> "PageRun":
        """With slots to write tokens `length` to `stop`. Tokens before `base` get none."""
        pages, size, kept, added = self.pages, self.size, len(self.pages), []
        held = self.base + kept * size
        if pages and length < held and length < stop:
            start = held - size
            used, end = length - start, min(stop - start, size)
            if not pages[-1].claim(used, end):
                (copy := new_page()).claim(0, end)
                copy.data.copy_(pages[-1].data)
                kept, added = kept - 1, [copy]
        for start in range(held, stop, size) if length < stop else ():
            added.append(new_page())
            added[-1].claim(0, min(stop - start, size))
        return self.spliced(0, kept, added) if added else self

    def of_members(self, members: list[int], length: int) -> "PageRun":
        starts = range(self.base, self.stop, self.size or 1)
        pages = (
            page.of_members(members, min(length - at, self.size)) for page, at in zip(self.pages, starts, strict=True)
        )
        return replace(self, pages=tuple(pages))

    def sharing(self, other: "PageRun", length: int) -> "PageRun":
        """With `other`'s pages in place of its own, where both hold the same first `length` tokens."""
        start, stop = max(self.base, other.base), min(self.stop, other.stop, length)
        if not self.pages or (self.base - other.base) % self.size or (count := (stop - start) // self.size) <= 0:
            return self
        ours, theirs = (start - self.base) // self.size, (start - other.base) // self.size
        return replace(self, pages=(*self.pages[:ours], *other.pages[theirs:][:count], *self.pages[ours + count :]))


def _addresses(pages: Sequence[Page]) -> "array[int]":
    return array("q", [page.data.data_ptr() for page in pages])


class Spare:
    """Pages allocated ahead, for a cache that reserves its memory."""

    def __init__(self) -> None:
        self.pages: dict[tuple[Layout, str], list[Page]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Spare, ()  # a copy reserves when it first needs room

    @property
    def nbytes(self) -> int:
        return sum(page.data.nbytes for pages in self.pages.values() for page in pages)

    def take(self, layout: Layout, kind: str) -> Page:
        ready = self.pages and self.pages.get((layout, kind))
        return ready.pop() if ready else layout.new_page(kind)

    def keep(self, counts: dict[tuple[Layout, str], int]) -> None:
        self.pages = {key: self.pages.get(key, [])[: max(count, 0)] for key, count in counts.items()}
        for (layout, kind), pages in self.pages.items():
            pages += (layout.new_page(kind) for _ in range(counts[layout, kind] - len(pages)))


class Entry(NamedTuple):
    """Columns `low` to `high` of a row lie in `run`, from its page `first` on. That page begins at column `base`."""

    low: int
    high: int
    base: int
    run: PageRun
    first: int
    pages: int

    @classmethod
    def of(cls, run: PageRun, low: int, high: int, shift: int) -> "Entry":
        """For a row's tokens `low` to `high`, as far as `run` holds them. A column is a token plus `shift`."""
        low, high = max(low, run.base, 0), min(high, run.stop)
        if low >= high:
            return cls(0, 0, 0, run, 0, 0)
        first = (low - run.base) // run.size
        base = run.base + first * run.size
        return cls(low + shift, high + shift, base + shift, run, first, -(-(high - base) // run.size))


class Cells(NamedTuple):
    """Indices with one number for each of some tokens, so that torch can copy all rows' at once."""

    rows: torch.Tensor
    columns: torch.Tensor
    in_row: torch.Tensor  # the token's slot, if its row's pages lay end to end
    in_all: torch.Tensor  # and if all rows' did


class Table:
    """`tensor` is int64 `[rows, 3 + pages]`: each row's `low`, `high` and `base`, and its pages' addresses.

    It holds the pages too, so they stay until the kernels that read them are queued.
    """

    def __init__(self, entries: Iterable[Entry], shape: PageShape, device: torch.device) -> None:
        self.entries: list[Entry] | None = list(entries)  # None once only the tensor says where the pages are
        self.shape, self.device, self.device_type = shape, device, device.type
        self.pages = max([entry.pages for entry in self.entries])
        self._cells: dict[tuple[int, int, int], Cells] = {}
        # A plain array, as making a tensor would take a small model's step longer than its attention does.
        self._numbers, width = array("q"), max(self.pages, 1)
        for low, high, base, run, first, count in self.entries:
            self._numbers.extend((low, high, base))
            self._numbers += run.addresses[first : first + count]
            self._numbers.frombytes(bytes(8 * (width - count)))
        # For the CPU kernels: the address of those numbers, the length of their rows, and the tokens in a page.
        self.place = self._numbers.buffer_info()[0], TABLE_HEADER + width, shape.tokens
        if _CHECKS:
            self._check(np.frombuffer(self._numbers, np.int64).reshape(len(self.entries), -1))

    @cached_property
    def tensor(self) -> torch.Tensor:
        return to_device(torch.from_numpy(self.on_host()), self.device)

    def on_host(self) -> np.ndarray:
        """What `tensor` holds, for kernels that are about to be queued on the current stream."""
        if self.device_type == "cuda":
            self._tell_allocator(torch.cuda.current_stream(self.device))
        return np.frombuffer(self._numbers, np.int64).reshape(-1, self.place[1])

    def cells(self, columns: int, first: int, pages: int) -> Cells:
        """Of the tokens in each row's `pages` pages from `first` on, before column `columns`. All layers share them."""
        if (key := (columns, first, pages)) not in self._cells:
            assert self.entries is not None
            low, high, base, counts = np.array([(*entry[:3], entry.pages) for entry in self.entries], np.int64).T
            size, counts = self.shape.tokens, (counts - first).clip(0, pages)
            places = base[:, None] + first * size + np.arange(pages * size)
            rows, slots = ((places >= low[:, None]) & (places < high.clip(max=columns)[:, None])).nonzero()
            indices = np.stack([rows, places[rows, slots], slots, (counts.cumsum() - counts)[rows] * size + slots])
            self._cells[key] = Cells(*to_device(torch.from_numpy(indices), self.device))
        return self._cells[key]

    def _tell_allocator(self, stream: torch.Stream) -> None:
        """Or it could hand out a freed page while a kernel on this stream still reads it."""
        for entry in self.entries or ():
            pages, streams = entry.run.pages, entry.run.streams
            if (told := streams.get(stream, 0)) < len(pages):
                for page in pages[told:]:
                    page.data.record_stream(stream)
                streams[stream] = len(pages)

    def _check(self, rows: np.ndarray) -> None:
        """Kernels take addresses on trust."""
        for (low, high, base, *addresses), entry in zip(rows.tolist(), self.entries or (), strict=True):
            pages = {page.data.data_ptr(): page.data for page in entry.run.pages}
            size = entry.run.size  # not the shape's, as one page stands for all compressed tokens
            assert low >= high or base <= low < base + size
            for index in range(max(-(-(high - base) // size), entry.pages) if low < high else 0):
                data = pages[addresses[index]]
                assert (data.device, data.stride()) == (self.device, (self.shape.layer_bytes, 1))

    def fix(self, pages: int) -> None:
        """Give it a tensor of its own with room for this many pages, for a graph that others' tables will serve."""
        given, self.pages = self.tensor, max(pages, self.pages)
        wider, self.entries = given.new_zeros(len(given), TABLE_HEADER + self.pages), None
        wider[:, : given.shape[1]] = given
        self.move(wider)

    def move(self, tensor: torch.Tensor) -> None:
        self.tensor, self.place = tensor, (tensor.data_ptr(), tensor.shape[1], self.shape.tokens)
