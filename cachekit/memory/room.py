"""Checks that a cache will fit in memory, and reserves ahead for one that asks for it."""

from dataclasses import replace

import torch

from cachekit.errors import CacheError
from cachekit.memory.allocation import device_memory, require_memory
from cachekit.memory.pager import Pager
from cachekit.memory.pages import Layout
from cachekit.memory.track import Track


class Room:
    def __init__(self, pager: Pager) -> None:
        self.pager, self.plan = pager, pager.plan
        self.slots = self.rows = 0  # reserved so far

    def check(self, rows: int, length: int, device: torch.device) -> None:
        plan = self.plan
        device = torch.device("cpu") if plan.sizing.offloaded else device
        if plan.nbytes_at_most(rows, length) > device_memory(device) and not self.pager.is_spread:
            try:
                nbytes = replace(plan, batch_size=rows, length=min(length, plan.sizing.limit or length)).nbytes
            except CacheError:
                return  # the model cannot be sized ahead
            require_memory(nbytes, device)

    def check_rows(self, rows: int, state: list[torch.Tensor]) -> None:
        """Each row needs a page and a copy of the `state` as soon as it goes on."""
        layouts = [group.layout for group in self.pager.distinct()]
        nbytes = sum(layout.layers * layout.paging.shapes["exact"].layer_bytes for layout in layouts)
        if not self.pager.is_spread:
            require_memory(rows * (nbytes + sum(t.nbytes // len(t) for t in state)), (layouts or state)[0].device)

    def reserve(self, tracks: list[Track], rows: int, length: int) -> None:
        """Have the pages at hand that these rows will need to grow past `length`."""
        if not tracks:
            return
        if length > self.slots or rows > self.rows:
            slots = self.slots if length <= self.slots else self.plan.sizing.slots(length, fresh=not self.slots)
            self.check(rows, slots, tracks[0].layout.device)
            self.slots = slots
        self.rows = rows
        counts: dict[tuple[Layout, str], int] = {}
        for layout in {id(track.layout): track.layout for track in tracks}.values():  # an id is quicker to hash
            own = [track for track in tracks if track.layout is layout]
            for kind, most in layout.paging.page_counts(self.slots - min(t.compressed for t in own)).items():
                held = sum(len(getattr(track, kind).pages) for track in own)
                counts[layout, kind] = counts.get((layout, kind), 0) + most * len(own) - held
        self.pager.spare.keep(counts)
