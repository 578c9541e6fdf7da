"""All that a cache holds for one row."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from cachekit.memory.group import Group
from cachekit.memory.pages import Page, Shared
from cachekit.memory.parts import Bundle, Slice
from cachekit.memory.track import Track


@dataclass(frozen=True, eq=False)
class Held(Shared):
    """One row's pages, and its share of what is not paged: recurrent state and cross-attention."""

    length: int = 0  # real tokens
    tracks: dict[tuple[int, ...], Track] = field(default_factory=dict)  # by the layers of their group
    state: Slice | None = None
    cross: Slice | None = None
    layers: int = 0  # of the cache that it came from, which a model may have added to

    @property
    def columns(self) -> int:
        """Its tokens and the padding that transformers' own layers store with them."""
        return self.state.bundle.length - self.state.cropped if self.state else self.length

    @property
    def blocks_of_memory(self) -> list[Page | Bundle]:
        pages: list[Page | Bundle] = [page for track in self.tracks.values() for page in track.pages]
        return pages + [own.bundle for own in (self.state, self.cross) if own]

    def reach(self, length: int) -> int:
        """The greatest length up to `length` that `cut` returns to exactly."""
        if length >= self.length:
            return self.length
        if self.state and not all(record.can_crop for record in self.state.bundle.records.values()):
            return 0
        while (reached := min((track.reach(length) for track in self.tracks.values()), default=length)) < length:
            length = reached
        return length

    def cut(self, length: int) -> "Held":
        state = self.state and self.state._replace(cropped=self.state.cropped + self.length - length)
        tracks = {layers: track.cut(length) for layers, track in self.tracks.items()}
        return Held(length, tracks, state, self.cross, self.layers)

    def taken_back(self, count: int) -> "Held":
        """Straight after a forward, whose parts have taken as much back."""
        tracks = {layers: track.taken_back(count) for layers, track in self.tracks.items()}
        return replace(self, length=self.length - count, tracks=tracks)

    def sharing(self, other: "Held", length: int) -> "Held":
        """With `other`'s pages, where both hold the same first `length` tokens."""
        if self.tracks.keys() != other.tracks.keys():
            return self
        return replace(self, tracks={key: own.sharing(other.tracks[key], length) for key, own in self.tracks.items()})


def nbytes_of(block: Page | Bundle) -> int:
    return block.data.nbytes if isinstance(block, Page) else block.nbytes


def groups_of(rows: Sequence[Held], length: int, pads: tuple[int, ...]) -> list[Group]:
    """`rows` as rectangles of `length` columns."""
    tracks = [row.tracks for row in rows]
    first = next(filter(None, tracks), {})
    if any(own and own.keys() != first.keys() for own in tracks):  # one was edited or loaded, and so grouped otherwise
        tracks = [{(n,): t.of_lanes([i]) for key, t in own.items() for i, n in enumerate(key)} for own in tracks]
        first = next(filter(None, tracks))
    return [
        Group(layers, length, tuple(own[layers] if own else Track.empty(like.layout) for own in tracks), pads)
        for layers, like in first.items()
    ]


def compacted(rows: Iterable[Held], share: float) -> dict[Held, Held]:
    """Replacements for those of `rows` that together use no more than `share` of a bundle, and keep the rest alive."""
    rows = set(rows)
    used: dict[Bundle, set[int]] = {}
    for own in filter(None, (own for row in rows for own in (row.state, row.cross))):
        used.setdefault(own.bundle, set()).add(own.row)
    moved: dict[tuple[Bundle, int], tuple[Bundle, int]] = {}
    for bundle, kept in used.items():
        if len(kept) < bundle.rows and len(kept) <= share * bundle.rows:
            smaller = bundle.select(sorted(kept))
            moved |= {(bundle, old): (smaller, new) for new, old in enumerate(sorted(kept))}

    def move(own: Slice | None) -> Slice | None:
        return Slice(*moved[own[:2]], own.cropped) if own and own[:2] in moved else own

    return {row: replace(row, state=move(row.state), cross=move(row.cross)) for row in rows} if moved else {}
