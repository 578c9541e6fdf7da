"""One group of layers, without a model."""

from dataclasses import replace

import torch

from cachekit.memory.group import Group, Write
from cachekit.memory.pages import Layout, Spare
from cachekit.memory.span import Span
from cachekit.memory.track import Track
from cachekit.plan.paging import Heads, Paging


class Stored:
    """The data goes to the second of two layers, so that a wrong offset meets the first one's NaN."""

    def __init__(self, window=None, packing=None, pads=None, group=None):
        self.window, self.packing, self.pads, self.group = window, packing, pads, group

    def write(self, keys, values, real=None, **options):
        if self.group is None:
            layout = Layout(Paging(Heads.of(keys), Heads.of(values), self.window, self.packing), 2, keys.device)
            self.group = Group((0, 1), 0, (Track.empty(layout),) * len(keys), self.pads or (0,) * len(keys))
        masked = None if real is None else [((~row).nonzero()[:, 0] + self.group.length).tolist() for row in real]
        return Write(self.group, keys.shape[2], 0, Spare(), masked, **options)

    def add(self, keys, values, real=None):
        write = self.write(keys, values, real)
        other = 1.0 if self.packing else torch.nan  # a quantizer may refuse NaN
        write.add(0, torch.full_like(keys, other), torch.full_like(values, other))
        span = write.add(1, keys, values)
        self.group = write.result((0, 1))
        return span

    def compress(self, kept, keys, values):
        """The first row, whose tokens these are. The other layer keeps the other entries."""
        track = Track.of_survivors(self.group.layout, torch.stack([~kept, kept]), lambda member: (keys, values))
        self.group = replace(self.group, tracks=(track, *self.group.tracks[1:]))

    def read(self):
        return torch.stack(Span(self.group.columns(), 1).ordered())
