"""One row, as far as it has been computed."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import torch

from cachekit.memory.group import Group
from cachekit.memory.pages import Page, Shared
from cachekit.memory.parts import BatchState, RowState
from cachekit.memory.track import Track

MAX_CHECKPOINTS = 4


class Regime(NamedTuple):
    """What a row's keys depend on, besides the tokens before them."""

    long_rope: bool = False  # they were rotated with the frequencies for long inputs
    two_way: int = 0  # the leading tokens that attended to each other both ways


class Hidden(NamedTuple):
    """The hidden states of one token."""

    layers: tuple[int, ...]
    states: torch.Tensor  # `[layers, width]`

    def of(self, layers: tuple[int, ...]) -> torch.Tensor:
        return torch.stack([self.states[self.layers.index(layer)] for layer in layers])


@dataclass(frozen=True, eq=False)
class Sequence(Shared):
    """A row's first `length` real tokens: their pages, and its share of what is not paged. It never changes."""

    length: int = 0
    tracks: dict[tuple[int, ...], Track] = field(default_factory=dict)  # by the layers of their group
    state: RowState | None = None  # recurrent
    cross: RowState | None = None  # of cross-attention
    layers: int = 0  # of the cache that it came from, which a model may have added to
    logits: torch.Tensor | None = None  # `[vocab]`, after those tokens
    regime: Regime = Regime()  # noqa: RUF009
    foreign: bool = False  # some tokens were fed beside foreign code
    checkpoints: tuple["Sequence", ...] = ()  # earlier ones, for layers that cannot be cut back
    compressed: "Sequence | None" = None  # itself as compression left it; it cannot go back any further
    hidden: Hidden | None = None  # that gave the logits, if someone asked for them

    def has_hidden(self, layers: tuple[int, ...]) -> bool:
        return not layers or (self.hidden is not None and set(layers) <= set(self.hidden.layers))

    @property
    def columns(self) -> int:
        """Its tokens and the padding that transformers' own layers store with them."""
        return self.state.batch_state.length - self.state.cropped if self.state else self.length

    @property
    def blocks_of_memory(self) -> list[Page | BatchState]:
        pages: list[Page | BatchState] = [page for track in self.tracks.values() for page in track.pages]
        return pages + [own.batch_state for own in (self.state, self.cross) if own]

    @cached_property
    def is_finite(self) -> bool:
        """A token that overflows spoils the keys of its whole forward, also those before it, and all later logits."""
        return not isinstance(self.logits, torch.Tensor) or bool(self.logits.max() < torch.inf)

    def reach(self, length: int) -> int:
        """The greatest length up to `length` that `cut` returns to exactly."""
        if length >= self.length:
            return self.length
        if self.state and not all(record.can_crop for record in self.state.batch_state.records.values()):
            return 0
        while (reached := min((track.reach(length) for track in self.tracks.values()), default=length)) < length:
            length = reached
        return length

    def cut(self, length: int) -> "Sequence":
        state = self.state and self.state._replace(cropped=self.state.cropped + self.length - length)
        tracks = {layers: track.cut(length) for layers, track in self.tracks.items()}
        return replace(self, length=length, tracks=tracks, state=state, logits=None, hidden=None)

    def sharing(self, other: "Sequence", length: int) -> "Sequence":
        """With `other`'s pages, where both hold the same first `length` tokens."""
        if self.tracks.keys() != other.tracks.keys():
            return self
        return replace(self, tracks={key: own.sharing(other.tracks[key], length) for key, own in self.tracks.items()})

    def without_checkpoints(self) -> "Sequence":
        return replace(self, checkpoints=()) if self.checkpoints else self

    def checkpointed(self) -> "Sequence":
        """With itself as a checkpoint. Past the limit, drops the one that saves the least recomputation."""
        if not self.length or (self.checkpoints and self.checkpoints[-1].length == self.length):
            return self
        kept = [*self.checkpoints, replace(self, checkpoints=())]
        lengths = [0, *(item.length for item in kept)]

        def worth(index: int) -> float:
            before, own, after = lengths[index : index + 3]
            return (own - before) * (after - own) / (self.length - own)  # recent ones count for more

        if len(kept) > MAX_CHECKPOINTS:
            del kept[min(range(MAX_CHECKPOINTS), key=worth)]
        return replace(self, checkpoints=tuple(kept))


EMPTY = Sequence()


def nbytes_of(block: Page | BatchState) -> int:
    return block.data.nbytes if isinstance(block, Page) else block.nbytes


def bytes_held(sequences: Iterable[Sequence]) -> int:
    """What they have in common counts once."""
    return sum(map(nbytes_of, {block for own in sequences for block in own.blocks_of_memory}))


def one_track_a_layer(tracks: dict[tuple[int, ...], Track]) -> dict[tuple[int, ...], Track]:
    """Copies, in which no layers share pages."""
    return {
        (layer,): track.of_members([member]) for layers, track in tracks.items() for member, layer in enumerate(layers)
    }


def groups_of(rows: list[Sequence | None], length: int, pads: tuple[int, ...]) -> dict[int, Group]:
    """`rows` as rectangles of `length` columns, by layer."""
    tracks = [row.tracks if row else {} for row in rows]
    first = next(filter(None, tracks), {})
    if any(own and own.keys() != first.keys() for own in tracks):  # one was edited or loaded, and so grouped otherwise
        tracks = list(map(one_track_a_layer, tracks))
        first = next(filter(None, tracks))
    groups = [
        Group(layers, length, tuple(own[layers] if own else Track.empty(like.layout) for own in tracks), pads)
        for layers, like in first.items()
    ]
    return {layer: group for group in groups for layer in group.layers}


def trimmed(sequences: Iterable[Sequence], share: float = 0.5) -> tuple[Sequence, ...]:
    """Copy out what these keep of a batch's state and logits, where that is no more than `share` of it."""
    sequences = tuple(sequences)
    every = {item for own in sequences for item in (own, *own.checkpoints)}
    moved = _compacted({part for own in every for part in (own.state, own.cross) if part}, share)
    users = Counter(own.logits.untyped_storage().data_ptr() for own in every if own.logits is not None)
    done: dict[Sequence, Sequence] = {}
    for own in sorted(every, key=lambda own: bool(own.checkpoints)):  # checkpoints first
        if (logits := own.logits) is not None:
            storage = logits.untyped_storage()
            in_use = users[storage.data_ptr()] * logits.nbytes
            if logits.nbytes < storage.nbytes() and in_use <= share * storage.nbytes():
                logits = logits.clone()
        state, cross = (moved.get(part, part) for part in (own.state, own.cross))
        checkpoints = tuple(map(done.__getitem__, own.checkpoints))
        done[own] = replace(own, state=state, cross=cross, logits=logits, checkpoints=checkpoints)
    return tuple(map(done.__getitem__, sequences))


def _compacted(slices: set[RowState], share: float) -> dict[RowState | None, RowState]:
    """Replacements for those that together use no more than `share` of a batch state, and keep the rest alive."""
    used: dict[BatchState, list[RowState]] = {}
    for own in slices:
        used.setdefault(own.batch_state, []).append(own)
    moved: dict[RowState | None, RowState] = {}
    for batch_state, users in used.items():
        if len(rows := sorted({own.row for own in users})) < batch_state.rows and len(rows) <= share * batch_state.rows:
            smaller, places = batch_state.select(rows), {row: place for place, row in enumerate(rows)}
            moved |= {own: RowState(smaller, places[own.row], own.cropped) for own in users}
    return moved
