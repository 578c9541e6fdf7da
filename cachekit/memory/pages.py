"""Pages, and runs of them. A page is an ordinary tensor, so it goes when its last holder does."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch

from cachekit.memory.allocation import allocate
from cachekit.plan.paging import PageShape, Paging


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

    def field(self, name: str) -> torch.Tensor:
        """`[layers, heads, ...]`"""
        return self.shape.fields[name].within(self.data)

    def view(self, name: str, lane: int) -> torch.Tensor:
        """One layer's `[heads, tokens, width]`. The name "bytes" gives all of it as one token of one head."""
        if name not in self._views:
            with torch.inference_mode(False):
                self._views[name] = (self.data[:, None, None] if name == "bytes" else self.field(name)).unbind()
        return self._views[name][lane]

    def of_lanes(self, lanes: list[int], used: int) -> "Page":
        with torch.inference_mode(False):
            return Page(self.data[lanes], self.shape, used)


@dataclass(frozen=True, eq=False)
class Run(Shared):
    """Pages of `size` tokens, side by side. The first begins with the row's token `base`."""

    base: int
    size: int
    pages: tuple[Page, ...] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return Run, (self.base, self.size, self.pages)  # without the addresses

    @property
    def stop(self) -> int:
        return self.base + len(self.pages) * self.size

    @cached_property
    def addresses(self) -> np.ndarray:
        return _addresses(self.pages)

    @cached_property
    def streams(self) -> dict[Any, int]:
        """For each CUDA stream, how many of the first pages the allocator knows it to be reading."""
        return {}

    def spliced(self, start: int, stop: int, added: Sequence[Page] = ()) -> "Run":
        """Its pages `start` to `stop`, and then `added`. What is known of them is kept, so no step visits them all."""
        kept = self.pages[start:stop]
        run = Run(self.base + start * self.size, self.size, (*kept, *added))
        if "addresses" in vars(self):
            vars(run)["addresses"] = np.concatenate([self.addresses[start:stop], _addresses(added)])
            for stream, told in self.streams.copy().items():  # another thread may add one
                run.streams[stream] = min(max(told - start, 0), len(kept))
        return run

    def page_start(self, token: int) -> int:
        return token - (token - self.base) % self.size

    def since(self, token: int) -> "Run":
        """Without the pages that end before `token`."""
        if (count := (token - self.base) // self.size) <= 0:
            return self
        return self.spliced(count, len(self.pages))

    def until(self, length: int) -> "Run":
        count = -(-(length - self.base) // self.size) if self.pages else 0
        return self if count >= len(self.pages) else self.spliced(0, max(count, 0))

    def grown(self, length: int, stop: int, new_page: Callable[[], Page]) -> "Run":
        """With slots to write tokens `length` to `stop`. Tokens before `base` get none."""
        pages, size, kept, added = self.pages, self.size, len(self.pages), []
        if pages and length < self.stop and length < stop:
            start = self.stop - size
            used, end = length - start, min(stop - start, size)
            if not pages[-1].claim(used, end):
                (copy := new_page()).claim(0, end)
                copy.data.copy_(pages[-1].data)
                kept, added = kept - 1, [copy]
        for start in range(self.stop, stop, size) if length < stop else ():
            added.append(new_page())
            added[-1].claim(0, min(stop - start, size))
        return self.spliced(0, kept, added) if added else self

    def of_lanes(self, lanes: list[int], length: int) -> "Run":
        starts = range(self.base, self.stop, self.size or 1)
        pages = (page.of_lanes(lanes, min(length - at, self.size)) for page, at in zip(self.pages, starts, strict=True))
        return replace(self, pages=tuple(pages))

    def sharing(self, other: "Run", length: int) -> "Run":
        """With `other`'s pages in place of its own, where both hold the same first `length` tokens."""
        start, stop = max(self.base, other.base), min(self.stop, other.stop, length)
        if not self.pages or (self.base - other.base) % self.size or (count := (stop - start) // self.size) <= 0:
            return self
        ours, theirs = (start - self.base) // self.size, (start - other.base) // self.size
        return replace(self, pages=(*self.pages[:ours], *other.pages[theirs:][:count], *self.pages[ours + count :]))


def _addresses(pages: Sequence[Page]) -> np.ndarray:
    return np.array([page.data.data_ptr() for page in pages], np.int64)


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
