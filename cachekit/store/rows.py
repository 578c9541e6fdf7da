"""The rows of a saved state: entries whose parts lie in the one file. Kernels trust pages, so this checks them all."""

import json
from collections import defaultdict
from dataclasses import replace
from operator import index
from typing import NamedTuple

import torch
import torch.nn.functional as F

from cachekit.memory.pager import Kind
from cachekit.memory.parts import Part, Record, RowState, Tensors
from cachekit.memory.sequence import EMPTY, Sequence, one_track_a_layer
from cachekit.memory.track import Track
from cachekit.model.kinds import LayerSpec
from cachekit.plan.packing import Packing
from cachekit.plan.paging import Paging
from cachekit.store.entry import Entry, Parts, Place, Unread, places, runs_of

# Far beyond any model. A layer whose entries were all dropped has no page that would prove its heads.
_MOST_HEADS, _WIDEST_HEAD = 1 << 12, 1 << 16


class Target(NamedTuple):
    """The cache that a file is read for."""

    layers: int
    paged: dict[int, LayerSpec]  # by layer
    kinds: dict[int, Kind]  # of those layers and their streams
    state: dict[str, Part]
    cross: dict[str, Part]
    homes: dict[str, torch.device]  # of the parts that may not lie on `device`
    device: torch.device


def written(sequences: tuple[Sequence, ...], packing: Packing | None) -> tuple[list[Entry | None], Tensors]:
    """Each row's entry, and the tensors of all their parts."""
    parts = _FileParts(packing, {}, {}, torch.device("cpu"))
    entries = [
        parts.written(own) | {"compressed": own.compressed and parts.written(own.compressed)} if own.length else None
        for own in sequences
    ]
    return entries, {f"parts/{part}/{name}": t for part, own in parts.tensors.items() for name, t in own.items()}


def read(entries: list[Entry | None], tensors: Tensors, target: Target, packing: Packing | None) -> list[Sequence]:
    """Takes the parts out of `tensors`, so that each is freed once it is a page. A misfit is a `ValueError`."""
    parts = _FileParts(packing, tensors, target.homes, target.device)
    outlines = [parts.outline(entry) if entry else EMPTY for entry in entries]
    earlier = [parts.outline(entry["compressed"]) if entry and entry["compressed"] else None for entry in entries]
    _Check(parts, target).of_rows(outlines, earlier)
    rows = [
        replace(parts.read(own), compressed=old and parts.read(old)) for own, old in zip(outlines, earlier, strict=True)
    ]
    groups = {layers for own in rows for layers in own.tracks}
    if any(len(parts.homes_of([f"{layer}.tokens" for layer in layers])) > 1 for layers in groups):
        # Layers that shared pages now lie on several devices. Write them apart, and each is read to its own.
        return read(*written(tuple(map(_by_layer, rows)), packing), target, packing)
    return rows


def _by_layer(own: Sequence) -> Sequence:
    return replace(own, tracks=one_track_a_layer(own.tracks), compressed=own.compressed and _by_layer(own.compressed))


class _FileParts(Parts):
    """Parts are numbered. The file holds no text for them, as their entries say it all."""

    def __init__(
        self, packing: Packing | None, tensors: Tensors, homes: dict[str, torch.device], device: torch.device
    ) -> None:
        super().__init__(packing)
        self.homes, self.device = homes, device
        self.places: dict[str, Place] = {}  # of the pages that have been checked
        self.tensors: dict[str, Tensors] = defaultdict(dict)
        for path in [path for path in tensors if path.startswith("parts/")]:
            _, part, name = path.split("/", 2)
            self.tensors[part][name] = tensors.pop(path)

    def put(self, text: str, tensors: Tensors) -> str:
        # A page of sinks is as long as the options say. Keep all of it, so that they cannot claim more than is there.
        if self.packing and (place := json.loads(text)).get("kind") == "sinks":
            before = min(max(-place["start"], 0), size := self.packing.sinks)
            tensors = {name: F.pad(own, (0, 0, before, size - before - own.shape[2])) for name, own in tensors.items()}
        self.tensors[name := str(len(self.tensors))] = tensors
        return name

    def has(self, name: str) -> bool:
        return True

    def get(self, name: str) -> tuple[str, Tensors]:
        if (place := self.places.get(name)) is None:
            return json.dumps(dict.fromkeys(self.tensors[name], 0)), self.tensors[name]
        tensors = self.tensors.pop(name)
        return place.text, {n: t[:, :, place.slots] for n, t in tensors.items()} if place.kind == "sinks" else tensors

    def number_of(self, device: torch.device) -> int:
        return 0  # a file may be opened on any devices

    def device_of(self, number: int, owners: list[str]) -> torch.device:
        devices = self.homes_of(owners)
        return devices.pop() if len(devices) == 1 else torch.device("cpu")

    def homes_of(self, owners: list[str]) -> set[torch.device]:
        return {self.homes.get(owner, self.device) for owner in owners}


class _Check:
    """That outlines fit the cache, each other and the file's tensors. It runs before any page is allocated."""

    def __init__(self, parts: _FileParts, target: Target) -> None:
        self.parts, self.target = parts, target

    def of_rows(self, rows: list[Sequence], earlier: list[Sequence | None]) -> None:
        forms = [self._form(own) for own in (*rows, *earlier) if own and own is not EMPTY]
        _require(all(form == forms[0] for form in forms), "the rows have different layers")
        for own, old in zip(rows, earlier, strict=True):
            lengths = {track.compressed for track in own.tracks.values()} - {0}
            _require(lengths <= {old and old.length}, "the layers have compressed different tokens")
            _require(old is None or 0 < old.length <= own.length, "more tokens are compressed than there are")

    def _form(self, held: Sequence) -> tuple[dict[int, Paging], list[str]]:
        """What all rows of a batch must agree on."""
        pagings: dict[int, Paging] = {}
        for layers, track in held.tracks.items():
            paging = track.layout.paging
            for layer in layers:
                kind = self.target.kinds[layer]
                fits = (kind.window, kind.packing) == (paging.window, paging.packing)
                _require(fits and layer not in pagings, f"layer {layer} is of another kind")
                pagings[layer] = paging
            _require(track.length == held.length > 0 and _is_whole(track), "some keys and values are missing")
            self._pages(layers, track)
        state = self._records(held.state, self.target.state, held.length)
        if any(self.target.state[part].is_stock for part in state):
            _require(held.columns >= held.length, "transformers' own layers lack some tokens")
        state += self._records(held.cross, self.target.cross, 0)
        return pagings, sorted(state)

    def _pages(self, layers: tuple[int, ...], track: Track) -> None:
        numbers = 0
        for kind in runs_of(track):
            for name, place in places(layers, track, kind):
                tensors = self.parts.tensors[str(name)]
                found = {field: (own.shape, own.dtype) for field, own in tensors.items()}
                _require(found == _forms(track, place, tensors), "a page does not fit its entry")
                _require(self.parts.places.setdefault(str(name), place) == place, "a page lies in two places")
                numbers += sum(own.numel() for own in tensors.values())
        _require(numbers > 0, "a layer holds nothing")

    def _records(self, own: RowState | None, parts: dict[str, Part], length: int) -> list[str]:
        if own is None or not isinstance(own.batch_state, Unread):
            return []
        tensors = self.parts.tensors[own.batch_state.name]
        _require(own.cropped >= 0 and all(len(t) == 1 for t in tensors.values()), "a state is not of one row")
        for part in own.batch_state.records:
            held = {path.partition("/")[2]: t for path, t in tensors.items() if path.startswith(f"{part}/")}
            _require(bool(held) and parts[part].fits(Record(length, held)), f"{part} does not fit its layer")
        return list(own.batch_state.records)


def _is_whole(track: Track) -> bool:
    """Whether its runs hold each token that a step reads, and end where the next one writes."""
    paging, length = track.layout.paging, index(track.length)
    (exact, blocks, sinks), heads = track.runs.values(), (paging.keys, paging.values)
    if paging.packing:
        fits = exact.base <= blocks.stop <= length and (exact.base - blocks.base) % exact.size == 0
        fits = fits and (not sinks.pages or (len(sinks.pages) == 1 and index(sinks.base) < length))
    else:
        fits = not (blocks.pages or sinks.pages) and blocks.base <= max(exact.base, 0)
    if track.survivors.pages:
        fits = fits and not paging.window and (track.survivors.base, track.survivors.size) == (0, track.oldest)
        fits = fits and len(track.survivors.pages) == 1 and track.oldest > 0
    return (
        fits
        and all(0 < own.number <= _MOST_HEADS and 0 <= own.width <= _WIDEST_HEAD for own in heads)
        and paging.keys.width > 0  # latent attention may have no values
        and -blocks.size < min(index(exact.base), index(blocks.base))
        and exact.base <= length <= exact.stop < length + exact.size
        and track.can_cut(length)
    )


def _forms(track: Track, place: Place, tensors: Tensors) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    """The shapes and dtypes that a page's `tensors` must have."""
    paging, members = track.layout.paging, len(place.layers)
    shape = paging.shapes[place.kind]
    if place.kind == "survivors":
        counts, most = tensors["counts"], max(track.compressed - track.sinks.size, 0)
        _require(bool(((counts >= 0) & (counts <= most)).all()), "more entries have survived than there were")
        pages = int((-(-counts // shape.tokens)).sum())
        return {
            "counts": ((members, paging.keys.number), torch.long),
            "pages": ((pages, shape.layer_bytes), torch.uint8),
        }
    if place.kind == "exact":
        used = len(range(shape.tokens)[place.slots])
        return {name: ((members, own.shape[0], used, own.shape[2]), own.dtype) for name, own in shape.fields.items()}
    return {name: ((members, *own.shape), own.dtype) for name, own in shape.fields.items()}


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise ValueError(fault)
