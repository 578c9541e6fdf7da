"""The keys and values of all of a cache's layers."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple, Self

import torch

from cachekit.errors import CacheError
from cachekit.memory.extent import Extent
from cachekit.memory.group import Group, Write
from cachekit.memory.pages import Layout, Spare
from cachekit.memory.span import Span
from cachekit.memory.track import Track
from cachekit.model.kinds import LayerSpec, Stream
from cachekit.plan.packing import Packing
from cachekit.plan.paging import Heads, Paging
from cachekit.plan.plan import CachePlan

_STREAM_OFFSETS = {"indexer": 1 << 16, "compressor": 2 << 16}


def stream_number(layer: int, name: str) -> int:
    """The pager holds a layer's stream as one more layer, with this number."""
    return layer + _STREAM_OFFSETS[name]


class Kind(NamedTuple):
    """What layers must agree on to start as one group."""

    window: int | None
    packing: Packing | None
    stream: Stream | None = None

    def paging(self, keys: torch.Tensor, values: torch.Tensor) -> Paging:
        return Paging(Heads.of(keys), Heads.of(values), self.window, self.packing)


class Pager:
    """Layers that look alike in the plan start as one group. Any that turns out to go its own way is split off."""

    extent: Extent | None = None  # its length as a compiler sees it, if the caller may compile over it
    # Whether a first forward attends to its keys as they came, so that its padding too comes out as on transformers.
    shows_padding = False

    def __init__(self, plan: CachePlan) -> None:
        self.plan, self.sizing = plan, plan.sizing
        self.kinds: dict[int, Kind] = {}
        self.groups: dict[int, Group] = {}  # by layer, for those that hold something. Replaced, never changed
        self.pads: tuple[int, ...] | None = None  # of the rows of the groups that are yet to be made
        self.mask: torch.Tensor | None = None  # of the bare forward that is running
        self.is_spread = False  # whether the layers lie on several devices, so that none are grouped
        self.undo = 0  # tokens that `crop` must be able to take back
        self.spare = Spare()
        self.written = self.edited = False  # by anyone, since `show`: through `update`, and in any other way
        self._writes: dict[int, tuple[Write, tuple[Any, ...]]] = {}  # by layer, with the shapes that they take

    def __getstate__(self) -> dict[str, Any]:
        self.flush()
        return {**vars(self), "mask": None}

    def add(self, layer: int, spec: LayerSpec) -> None:
        self.kinds[layer] = Kind(spec.window, self.plan.packing_for(spec))
        self.kinds |= {stream_number(layer, stream.name): Kind(None, None, stream) for stream in spec.streams}

    def with_streams(self, layers: Iterable[int]) -> list[int]:
        offsets = 0, *_STREAM_OFFSETS.values()
        return [layer + offset for layer in layers for offset in offsets if layer + offset in self.kinds]

    def copy_of(self, layer: int) -> Self:
        """A pager for a copy of one layer."""
        twin = type(self)(self.plan)
        twin.undo, twin.pads, twin.mask = self.undo, self.pads, self.mask
        for own in self.with_streams([layer]):
            twin.kinds[own] = self.kinds[own]
            if own in self._writes and own in (write := self._writes[own][0]).done:
                twin.groups[own] = write.result((own,))
            elif own in self.groups:
                twin.groups[own] = self.groups[own].only((own,))
        return twin

    def adopt(self, layer: int, other: "Pager", its_layer: int) -> None:
        """Take in a layer of `other` as `layer`."""
        other.flush()
        for theirs in other.with_streams([its_layer]):
            ours = theirs - its_layer + layer
            self.kinds[ours] = other.kinds[theirs]
            if group := other.groups.get(theirs):
                self.groups = self.groups | {ours: replace(group.only((theirs,)), layers=(ours,))}

    def release(self, layers: list[int]) -> list[Self]:
        """Give up these layers, each to a pager of its own."""
        pagers = [self.copy_of(layer) for layer in layers]
        self.edit(layers := self.with_streams(layers), lambda group: None)
        self.kinds = {layer: kind for layer, kind in self.kinds.items() if layer not in layers}
        return pagers

    @property
    def is_writing(self) -> bool:
        return bool(self._writes)

    def is_under_way(self, layer: int) -> bool:
        """Whether a forward has begun with that layer's group, and does not end it with that layer."""
        write = self._writes[layer][0] if layer in self._writes else None
        return write is not None and layer not in write.done and len(write.done) + 1 < len(write.members)

    def group_of(self, layer: int) -> Group | None:
        """As that layer sees it, in the middle of a forward too."""
        if layer in self._writes and layer in (write := self._writes[layer][0]).done:
            return write.after
        return self.groups.get(layer)

    def distinct(self) -> list[Group]:
        return list(dict.fromkeys(self.groups.values()))

    @property
    def tracks(self) -> list[Track]:
        groups = {*self.groups.values(), *(write.after for write, _ in self._writes.values())}
        return [track for group in groups for track in group.tracks]

    def length(self, layer: int) -> int:
        if self.extent is not None and self.extent.is_traced:
            return self.extent.length(layer)
        return group.length if (group := self.group_of(layer)) else 0

    def mask_sizes(self, layer: int, new: int) -> tuple[int, int]:
        length, window = self.length(layer), self.kinds[layer].window
        offset = max(length - window + 1, 0) if window else 0
        return length - offset + new, offset

    # Writing.

    def update(self, layer: int, keys: torch.Tensor, values: torch.Tensor, later: bool = False) -> Any:
        """Store `[rows, heads, new, width]`, and return the `Span` that they may attend to. See `Write.add`."""
        if self.sizing.offloaded:
            keys, values = keys.cpu(), values.cpu()
        form = keys.shape, values.shape, keys.dtype, values.dtype, keys.device, values.device
        write, expected = self._writes.get(layer) or (None, None)
        if write is None or form != expected or layer in write.done:
            write = self._begin(layer, keys, values)
            self._writes.update(dict.fromkeys(write.before.layers, (write, form)))
        self.written = True
        span = write.add(layer, keys, values, later=later and self.is_under_way(layer))
        if self.shows_padding and not write.before.length:
            span = Span(write.before.columns(), span.member, (keys, values))
        if len(write.done) == len(write.members):
            self._close(write)
        return span

    def _begin(self, layer: int, keys: torch.Tensor, values: torch.Tensor) -> Write:
        if layer in self._writes:
            self._close(self._writes[layer][0])
        group, kind = self.groups.get(layer), self.kinds[layer]
        if group is None or not group.length:
            paging = kind.paging(keys, values)
            like = [other for other, its in self.kinds.items() if its == kind and not self.length(other)]
            layers = (layer,) if self.is_spread else tuple(other for other in like if other not in self._writes)
            pads = self.pads if self.pads and len(self.pads) == len(keys) else (0,) * len(keys)
            group = Group(layers, 0, (Track.empty(Layout(paging, len(layers), keys.device)),) * len(keys), pads)
        group.check_takes(keys, values)
        return Write(group, keys.shape[2], self.undo, self.spare, self._masked(group, keys.shape[2]))

    def _masked(self, group: Group, new: int) -> list[list[int]] | None:
        """Packed layers must keep padding out of their ranges and their sinks."""
        mask, start = self.mask, group.length
        if mask is None or not group.layout.paging.packing or mask.shape != (len(group.tracks), start + new):
            return None
        rows = mask[:, start:].tolist()
        return [[column for column, real in enumerate(row, start) if not real] for row in rows]

    def _close(self, write: Write) -> None:
        """Take over what has been written. Layers that were left out go on as a group of their own."""
        before = write.before
        if len(write.done) == len(before.layers):
            return self.regroup(before.layers, [write.result(before.layers)])
        done = tuple(layer for layer in before.layers if layer in write.done)
        rest = tuple(layer for layer in before.layers if layer not in write.done)
        groups = [write.result(done)] if done else []
        groups += [before.only(rest)] if rest and before.length else []
        return self.regroup(before.layers, groups)

    def regroup(self, layers: Iterable[int], groups: Iterable[Group]) -> None:
        """Put `groups` in the place of all that `layers` hold."""
        held, writes = dict(self.groups), dict(self._writes)
        for layer in layers:
            held.pop(layer, None)
            writes.pop(layer, None)
        for group in groups:
            held |= dict.fromkeys(group.layers, group)
        self.groups, self._writes = held, writes
        self.show_extent()

    def show_extent(self) -> None:
        if self.extent is not None:
            self.extent.show({self.length(layer) for layer in self.kinds})

    def flush(self) -> None:
        """Make `groups` say all that there is."""
        while self._writes:
            self._close(next(iter(self._writes.values()))[0])

    def show(self, groups: dict[int, Group], pads: tuple[int, ...] | None = None) -> None:
        self.groups, self.pads = groups, pads
        self._writes, self.mask = {}, None
        self.written = self.edited = False
        self.show_extent()

    def edit(self, layers: Iterable[int], change: Callable[[Group], Group | None]) -> None:
        """Apply `change` to the groups of `layers`."""
        self.flush()
        chosen, self.edited, self.pads = set(layers), True, None
        old = [group for group in self.distinct() if chosen.intersection(group.layers)]
        new = [change(group.only(tuple(layer for layer in group.layers if layer in chosen))) for group in old]
        new += [group.only(rest) for group in old if (rest := tuple(n for n in group.layers if n not in chosen))]
        self.regroup((layer for group in old for layer in group.layers), filter(None, new))


def check_pair(keys: torch.Tensor, values: torch.Tensor) -> None:
    ours, theirs = keys.shape, values.shape
    if len(ours) != 4 or len(theirs) != 4 or ours[0] != theirs[0] or ours[2] != theirs[2]:
        raise CacheError(
            "Keys and values must be [batch, heads, tokens, width] with the same batch and tokens, "
            f"not {list(ours)} and {list(theirs)}."
        )
