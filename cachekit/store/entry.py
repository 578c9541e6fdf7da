"""A sequence as an entry: JSON that names its parts. There is one for each page, and others for its state and logits.

Saved states and the store's folder both hold their rows so. They differ in where they keep the parts.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch

from cachekit.memory.pages import Layout, Page, PageRun
from cachekit.memory.parts import BatchState, Record, RowState, Tensors
from cachekit.memory.sequence import Regime, Sequence
from cachekit.memory.survivors import Survivors
from cachekit.memory.track import Track
from cachekit.plan.packing import Packing
from cachekit.plan.paging import Heads, Paging

Entry = dict[str, Any]  # JSON


class Place(NamedTuple):
    """Where a page lies in its row. Its first slot is for the token `start`, and `tokens` slots have been written."""

    layers: tuple[int, ...]
    kind: str
    start: int
    tokens: int

    @property
    def text(self) -> str:
        return json.dumps(self._asdict())

    @property
    def slots(self) -> slice:
        """Those that hold real tokens. A block cannot be cut."""
        return slice(None) if self.kind == "blocks" else slice(max(-self.start, 0), self.tokens)


@dataclass(frozen=True, eq=False)
class Unread(BatchState):
    """Its records lack their tensors, which lie in the part of this name."""

    name: str


def runs_of(track: Track) -> dict[str, PageRun]:
    return track.runs | ({"survivors": track.survivors} if track.survivors.pages else {})


def places(layers: tuple[int, ...], track: Track, kind: str) -> Iterator[tuple[Page, Place]]:
    run = getattr(track, kind)
    for start, page in zip(range(run.base, run.stop, run.size or 1), run.pages, strict=True):
        yield page, Place(layers, kind, start, min(track.length - start, run.size))


class Parts(ABC):
    """Writes and reads entries. What is in memory is neither written nor read a second time, so it stays shared."""

    def __init__(self, packing: Packing | None) -> None:
        self.packing = packing
        self._names: WeakKeyDictionary[Page | BatchState, dict[str, str]] = WeakKeyDictionary()  # by place or by row
        self._pages: WeakValueDictionary[str, Page] = WeakValueDictionary()
        self._batch_states: WeakValueDictionary[str, BatchState] = WeakValueDictionary()

    @abstractmethod
    def put(self, text: str, tensors: Tensors) -> str:
        """Keep a part, and return its name."""

    @abstractmethod
    def has(self, name: str) -> bool: ...

    @abstractmethod
    def get(self, name: str) -> tuple[str, Tensors]: ...

    @abstractmethod
    def number_of(self, device: torch.device) -> int: ...

    @abstractmethod
    def device_of(self, number: int, owners: list[str]) -> torch.device:
        """For a tensor of these parts of the cache, such as "3.tokens", that was written with this number."""

    # Writing.

    def written(self, sequence: Sequence) -> Entry:
        return {
            "length": sequence.length,
            "layers": sequence.layers,
            "regime": sequence.regime,
            "foreign": sequence.foreign,
            "tracks": [self._written_track(*item) for item in sequence.tracks.items()],
            "state": sequence.state and self._written_slice(sequence.state),
            "cross": sequence.cross and self._written_slice(sequence.cross),
            "logits": None if sequence.logits is None else {"part": self._write_tensors({"logits": sequence.logits})},
        }

    def _written_track(self, layers: tuple[int, ...], track: Track) -> Entry:
        paging, runs = track.layout.paging, {}
        for kind, run in runs_of(track).items():
            names = [
                self._once(page, place.text, partial(self._write_page, page, place))
                for page, place in places(layers, track, kind)
            ]
            runs[kind] = {"base": run.base, "size": run.size, "pages": names}
        return {
            "layers": layers,
            "heads": [[own.number, own.width, str(own.dtype)] for own in (paging.keys, paging.values)],
            "window": paging.window,
            "packed": paging.packing is not None,
            "device": self.number_of(track.layout.device),
            "length": track.length,
            "padding": sorted(track.padding),
            "runs": runs,
        }

    def _written_slice(self, own: RowState) -> Entry:
        records = own.batch_state.records
        tensors = {
            f"{part}/{name}": tensor[own.row : own.row + 1]
            for part, record in records.items()
            for name, tensor in record.tensors.items()
        }
        name = self._once(own.batch_state, str(own.row), partial(self._write_tensors, tensors))
        facts = {part: [record.length, record.can_crop] for part, record in records.items()}
        return {"part": name, "records": facts, "cropped": own.cropped}

    def _once(self, owner: Page | BatchState, key: str, write: Callable[[], str]) -> str:
        names = self._names.setdefault(owner, {})
        if key not in names or not self.has(names[key]):
            names[key] = write()
        return names[key]

    def _write_page(self, page: Page, place: Place) -> str:
        if isinstance(page, Survivors):
            tensors = {"counts": torch.tensor(page.counts, device="cpu"), "pages": page.all_pages}
        else:  # a running request may be writing the later slots
            tensors = {name: page.field(name)[:, :, place.slots] for name in page.shape.fields}
        name = self.put(place.text, copies(tensors))
        self._pages[name] = page
        return name

    def _write_tensors(self, tensors: Tensors) -> str:
        return self.put(
            json.dumps({name: self.number_of(own.device) for name, own in tensors.items()}), copies(tensors)
        )

    # Reading.

    def outline(self, entry: Entry) -> Sequence:
        """The sequence with names in place of its parts. It can be cut and checked before any of them is read."""
        tracks = {tuple(own["layers"]): self._outlined_track(own) for own in entry["tracks"]}
        held = entry["length"], tracks, _outlined(entry["state"]), _outlined(entry["cross"]), entry["layers"]
        return Sequence(*held, entry["logits"] and entry["logits"]["part"], Regime(*entry["regime"]), entry["foreign"])

    def _outlined_track(self, own: Entry) -> Track:
        keys, values = (Heads(n, width, getattr(torch, name.removeprefix("torch."))) for n, width, name in own["heads"])
        paging = Paging(keys, values, own["window"], self.packing if own["packed"] else None)
        device = self.device_of(own["device"], [f"{layer}.tokens" for layer in own["layers"]])
        layout = Layout(paging, len(own["layers"]), device)
        runs = {kind: PageRun(run["base"], run["size"], tuple(run["pages"])) for kind, run in own["runs"].items()}
        # Kernels trust these, and another release may cut its pages otherwise.
        if any(runs[kind].size != run.size for kind, run in Track.empty(layout).runs.items()):
            raise ValueError("its pages are of another size")
        return Track(layout, own["length"], padding=frozenset(own["padding"]), **runs)

    def read(self, outline: Sequence) -> Sequence:
        tracks = {layers: self._read_track(track) for layers, track in outline.tracks.items()}
        state, cross = self._read_slice(outline.state), self._read_slice(outline.cross)
        logits = None if outline.logits is None else self._tensors(str(outline.logits))["logits"]
        return replace(outline, tracks=tracks, state=state, cross=cross, logits=logits)

    def _read_track(self, track: Track) -> Track:
        runs: dict[str, Any] = {
            kind: replace(run, pages=tuple(self._page(str(name), track.layout, kind) for name in run.pages))
            for kind, run in runs_of(track).items()
        }
        return replace(track, **runs)

    def _page(self, name: str, layout: Layout, kind: str) -> Page:
        if (page := self._pages.get(name)) is None:
            text, tensors = self.get(name)
            if kind == "survivors":
                page = Survivors(layout, tensors["counts"].tolist(), tensors["pages"])
            else:
                page = _filled(layout.new_page(kind), Place(**json.loads(text)), tensors)
            self._pages[name], self._names[page] = page, {text: name}
        return page

    def _read_slice(self, own: RowState | None) -> RowState | None:
        if own is None or not isinstance(own.batch_state, Unread):
            return own
        if (batch_state := self._batch_states.get(key := repr(own.batch_state))) is None:
            records = {part: replace(record, tensors={}) for part, record in own.batch_state.records.items()}
            for path, tensor in self._tensors(own.batch_state.name).items():
                part, _, name = path.partition("/")
                records[part].tensors[name] = tensor
            batch_state = self._batch_states[key] = BatchState(records, 1)
        return own._replace(batch_state=batch_state)

    def _tensors(self, name: str) -> Tensors:
        text, tensors = self.get(name)
        with torch.inference_mode(False):  # or they could never be written outside it
            return {
                path: tensors[path].to(self.device_of(number, [path.partition("/")[0]]))
                for path, number in json.loads(text).items()
            }


def copies(tensors: Tensors) -> Tensors:
    """On the CPU. safetensors takes neither views nor tensors that share memory."""
    options: dict[str, Any] = {"copy": True, "memory_format": torch.contiguous_format}
    return {name: own.detach().to("cpu", **options) for name, own in tensors.items()}


def _filled(page: Page, place: Place, tensors: Tensors) -> Page:
    for name in page.shape.fields:
        if (target := page.field(name)[:, :, place.slots]).shape != tensors[name].shape:
            raise ValueError("a page does not fit its entry")
        target.copy_(tensors[name])
    page.claim(0, place.tokens)
    return page


def _outlined(own: Entry | None) -> RowState | None:
    if own is None:
        return None
    records = {part: Record(length, {}, can_crop) for part, (length, can_crop) in own["records"].items()}
    return RowState(Unread(records, 1, own["part"]), 0, own["cropped"])
