"""The entries that compression keeps. Each head of each layer has its own number of them."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F

from cachekit.kernels.interface import TABLE_HEADER
from cachekit.memory.allocation import allocate
from cachekit.memory.blocks import pack, unpack
from cachekit.memory.codes import encode_for
from cachekit.memory.pages import Layout, Page

Pair = tuple[torch.Tensor, torch.Tensor]


class Survivors(Page):
    """One row's, in one group. `data` is a directory, and then small pages that each belong to one layer and head.

    The directory is int64: the length of a row, then a table row for each layer and head. Its columns count from
    the end of the compressed tokens, so a kernel sees a head's entries as if they were the last of those tokens.
    A head's first page is filled up in front.
    """

    def __init__(self, layout: Layout, counts: list[list[int]], pages: torch.Tensor | None = None) -> None:
        """`counts` are by member and head."""
        shape, flat = layout.paging.shapes["survivors"], [count for own in counts for count in own]
        sizes = [-(-count // shape.tokens) for count in flat]
        rows = np.zeros((len(flat), TABLE_HEADER + max(sizes)), np.int64)
        first = -(-8 * (1 + rows.size) // shape.layer_bytes)
        super().__init__(allocate((first + sum(sizes), shape.layer_bytes), torch.uint8, layout.device), shape)
        self.layout, self.counts, self._starts = layout, counts, list(accumulate(sizes, initial=first))
        for row, count, size, start in zip(rows, flat, sizes, self._starts, strict=False):
            row[:TABLE_HEADER] = -count, 0, -size * shape.tokens
            row[TABLE_HEADER:][:size] = self.data.data_ptr() + (start + np.arange(size)) * shape.layer_bytes
        directory = torch.from_numpy(np.append(rows.shape[1], rows)).view(torch.uint8)
        self.data.zero_().view(-1)[: len(directory)] = directory
        if pages is not None:
            self.data[first:] = pages

    def __reduce__(self) -> tuple[Any, ...]:
        return Survivors, (self.layout, self.counts, self.all_pages.clone())  # without the addresses

    @classmethod
    def of(cls, layout: Layout, kept: torch.Tensor, read: Callable[[int], Pair], queries: torch.Tensor | None) -> Self:
        """`kept` is bool `[members, heads, tokens]`. `read` gives a member's exact keys and values for those tokens.

        Packed keys are rounded to suit `queries`: the second moment of each head's, `[members, heads, width, width]`.
        """
        survivors, paging = cls(layout, kept.sum(2).tolist()), layout.paging.of_one_head
        size = survivors.shape.tokens
        for member, chosen in enumerate(kept.to(layout.device)):
            if not len(pages := survivors.pages(member)):
                continue
            keys, values, real = (
                torch.cat([_in_pages(line[own], size) for line, own in zip(tensor, chosen, strict=True)])
                for tensor in (*read(member), chosen[..., None])
            )
            if paging.packing:
                pages.copy_(pack(keys, values, real[:, 0, :, 0], paging))
                if queries is not None and not paging.packing.floating:
                    survivors._round_keys(member, keys, queries[member], paging.packing.key_bits)
            else:
                for name, tensor in (("keys", keys), ("values", values)):
                    survivors.shape.fields[name].within(pages).copy_(tensor)
        return survivors

    def _round_keys(self, member: int, keys: torch.Tensor, queries: torch.Tensor, bits: int) -> None:
        sizes = [-(-count // self.shape.tokens) for count in self.counts[member]]
        for pages, own, moment in zip(self.pages(member).split(sizes), keys.split(sizes), queries, strict=True):
            if len(pages):
                codes, ranges = (self.shape.fields[name].within(pages)[:, 0] for name in ("key_codes", "key_ranges"))
                codes.copy_(encode_for(moment, own[:, 0].float().mT, ranges, bits))

    @property
    def all_pages(self) -> torch.Tensor:
        """uint8 `[pages, bytes]`, member after member."""
        return self.data[self._starts[0] :]

    def pages(self, member: int) -> torch.Tensor:
        """uint8 `[pages, bytes]`, head after head."""
        heads = len(self.counts[0])
        return self.data[self._starts[member * heads] : self._starts[(member + 1) * heads]]

    def read(self, member: int, head: int) -> Pair:
        """Keys and values, `[entries, width]`."""
        place, paging = member * len(self.counts[0]) + head, self.layout.paging.of_one_head
        pages, count = self.data[self._starts[place] : self._starts[place + 1]], self.counts[member][head]
        if paging.packing and count:
            found = [tensor[0, 0] for tensor in unpack(pages[None], paging)]
        elif count:
            found = [self.shape.fields[name].within(pages).flatten(0, 2) for name in ("keys", "values")]
        else:
            found = [pages.new_empty(0, heads.width) for heads in (paging.keys, paging.values)]
        keys, values = (own[len(own) - count :] for own in found)
        return keys.to(paging.keys.dtype), values.to(paging.values.dtype)

    def of_members(self, members: list[int], used: int) -> "Survivors":
        layout = Layout(self.layout.paging, len(members), self.layout.device)
        return Survivors(layout, [self.counts[member] for member in members], torch.cat(list(map(self.pages, members))))


def _in_pages(entries: torch.Tensor, size: int) -> torch.Tensor:
    """`[entries, width]` -> `[pages, 1, size, width]`"""
    return F.pad(entries, (0, 0, -len(entries) % size, 0)).unflatten(0, (-(-len(entries) // size), 1, size))
