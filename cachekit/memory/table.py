"""The table from which kernels learn where each row's pages lie."""

import os
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from cachekit.kernels.interface import TABLE_HEADER
from cachekit.memory.allocation import to_device
from cachekit.memory.pages import Run
from cachekit.plan.paging import PageShape

_CHECKS = os.environ.get("CACHEKIT_CHECK_ADDRESSES") == "1"


class Entry(NamedTuple):
    """Columns `low` to `high` of a row lie in `run`, from its page `first` on. That page begins at column `base`."""

    low: int
    high: int
    base: int
    run: Run
    first: int
    pages: int

    @classmethod
    def of(cls, run: Run, low: int, high: int, shift: int) -> "Entry":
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
        self.pages = max(entry.pages for entry in self.entries)
        self._cells: dict[tuple[int, int, int], Cells] = {}

    @cached_property
    def tensor(self) -> torch.Tensor:
        return to_device(torch.from_numpy(self.on_host()), self.device)

    def on_host(self) -> np.ndarray:
        """What `tensor` holds, for kernels that are about to be queued on the current stream."""
        assert self.entries is not None
        rows = np.zeros((len(self.entries), TABLE_HEADER + max(self.pages, 1)), np.int64)
        rows[:, :TABLE_HEADER] = [(entry.low, entry.high, entry.base) for entry in self.entries]
        for row, (_, _, _, run, first, count) in zip(rows, self.entries, strict=True):
            row[TABLE_HEADER : TABLE_HEADER + count] = run.addresses[first : first + count]
        if _CHECKS:
            self._check(rows)
        if self.device_type == "cuda":
            self._tell_allocator(torch.cuda.current_stream(self.device))
        return rows

    @cached_property
    def place(self) -> tuple[int, int, int]:
        """For the CPU kernels: the address of `tensor`, the length of its rows, and the tokens in a page."""
        return self.tensor.data_ptr(), self.tensor.shape[1], self.shape.tokens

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
        self.tensor = tensor
        vars(self).pop("place", None)
