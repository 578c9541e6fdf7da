"""A sequence as files. An entry lists its parts: one for each page, and others for its state and its logits.

A part is named by its content, so entries that begin alike have those pages in common.
"""

import json
import weakref
from dataclasses import dataclass, replace
from math import inf, isfinite
from pathlib import Path
from typing import Any, NamedTuple

import torch

from cachekit.engine.resume import resumed
from cachekit.hf.contents import Regime, Sequence
from cachekit.memory.allocation import allocate
from cachekit.memory.held import Held
from cachekit.memory.pages import Layout, Page, Run
from cachekit.memory.parts import Bundle, Record, Slice, Tensors
from cachekit.memory.track import Track
from cachekit.plan.packing import Packing
from cachekit.plan.paging import Heads, Paging
from cachekit.prompts.row import Row
from cachekit.store.disk.folder import Folder
from cachekit.store.plumbing import checksum

Entry = dict[str, Any]  # JSON


class NotFinite(Exception):
    """A part holds what an overflow has left. It has been removed."""


class Home(NamedTuple):
    """One model with one kind of cache, as any process would name it, and where this one has its tensors."""

    content: str
    devices: tuple[torch.device, ...]
    packing: Packing | None


@dataclass(frozen=True, eq=False)
class _Unread(Bundle):
    name: str


def part_names(entry: Entry) -> list[str]:
    pages = [name for track in entry["tracks"] for run in track["runs"].values() for name in run["pages"]]
    return pages + [own["part"] for own in (entry["state"], entry["cross"], entry["logits"]) if own]


class Parts:
    """Those in one folder. A page that is in memory is neither hashed nor read a second time."""

    def __init__(self, folder: Folder, path: Path, home: Home) -> None:
        self.folder, self.root, self.home = folder, path, home
        self._names: weakref.WeakKeyDictionary[Page, dict[str, str]] = weakref.WeakKeyDictionary()  # by their text
        self._pages: weakref.WeakValueDictionary[str, Page] = weakref.WeakValueDictionary()
        self._finite: set[str] = set()  # the parts of older entries that have been checked

    def path(self, name: str) -> Path:
        return self.root / f"{name}.safetensors"

    # Writing.

    def written(self, sequence: Sequence) -> Entry:
        held, logits = sequence.held, sequence.logits
        return {
            "finite": True,  # the store keeps no others, but release 0.2.0 did
            "length": held.length,
            "layers": held.layers,
            "regime": sequence.regime,
            "foreign": sequence.foreign,
            "tracks": [self._written_track(*item) for item in held.tracks.items()],
            "state": held.state and self._written_slice(held.state),
            "cross": held.cross and self._written_slice(held.cross),
            "logits": None if logits is None else self._written_tensors({"logits": logits}),
        }

    def _written_track(self, layers: tuple[int, ...], track: Track) -> Entry:
        paging, runs = track.layout.paging, {}
        for kind, run in track.runs.items():
            names = []
            for start, page in zip(range(run.base, run.stop, run.size or 1), run.pages, strict=True):
                place = {"layers": layers, "kind": kind, "start": start, "tokens": min(track.length - start, run.size)}
                names.append(self._written_page(page, place))
            runs[kind] = {"base": run.base, "size": run.size, "pages": names}
        return {
            "layers": layers,
            "heads": [[own.number, own.width, str(own.dtype)] for own in (paging.keys, paging.values)],
            "window": paging.window,
            "packed": paging.packing is not None,
            "device": self.home.devices.index(track.layout.device),
            "length": track.length,
            "padding": sorted(track.padding),
            "runs": runs,
        }

    def _written_page(self, page: Page, place: Entry) -> str:
        names, text = self._names.setdefault(page, {}), json.dumps(place)
        if text not in names or not self.folder.mark_used([self.path(names[text])]):
            tensors = {name: page.field(name) for name in page.shape.fields}
            if place["kind"] != "blocks":  # a running request may be writing the later slots
                tensors = {name: own[:, :, max(-place["start"], 0) : place["tokens"]] for name, own in tensors.items()}
            names[text] = self._write(text, tensors)
            self._pages[names[text]] = page
        return names[text]

    def _written_slice(self, own: Slice) -> Entry:
        records = own.bundle.records
        tensors = {
            f"{part}/{name}": tensor[own.row : own.row + 1]
            for part, record in records.items()
            for name, tensor in record.tensors.items()
        }
        facts = {part: [record.length, record.can_crop] for part, record in records.items()}
        return self._written_tensors(tensors) | {"records": facts, "cropped": own.cropped}

    def _written_tensors(self, tensors: Tensors) -> Entry:
        text = json.dumps({name: self.home.devices.index(own.device) for name, own in tensors.items()})
        return {"part": self._write(text, tensors)}

    def _write(self, text: str, tensors: Tensors) -> str:
        options: dict[str, Any] = {"copy": True, "memory_format": torch.contiguous_format}  # safetensors takes no views
        tensors = {name: own.detach().to("cpu", **options) for name, own in tensors.items()}
        if not self.folder.mark_used([self.path(name := checksum(text, tensors))]):
            self.folder.write(self.path(name), text, tensors)
        return name

    # Reading.

    def check_finite(self, entry: Entry) -> None:
        """An entry that may hold an overflow is read whole once, as that spoils the keys of earlier tokens too."""
        for name in () if entry.get("finite") else part_names(entry):
            if name not in self._finite:
                self.checked(name)
                self._finite.add(name)

    def checked(self, name: str) -> tuple[str, Tensors]:
        """A part's text and tensors."""
        text, tensors = self.folder.read(self.path(name))
        if not all(_is_finite(*item) for item in tensors.items()):
            self.path(name).unlink(missing_ok=True)
            raise NotFinite
        return text, tensors

    def outline(self, entry: Entry, row: Row, regime: Regime, shared: int) -> Sequence:
        """What `row` can start from, with names in place of its parts. So only those that it needs are ever read."""
        tracks = {tuple(own["layers"]): self._outlined_track(own) for own in entry["tracks"]}
        held = Held(entry["length"], tracks, _outlined(entry["state"]), _outlined(entry["cross"]), entry["layers"])
        logits = entry["logits"] and entry["logits"]["part"]
        return resumed(Sequence(held, logits, Regime(*entry["regime"]), entry["foreign"]), row, regime, shared)

    def _outlined_track(self, own: Entry) -> Track:
        keys, values = (Heads(n, width, getattr(torch, name.removeprefix("torch."))) for n, width, name in own["heads"])
        paging = Paging(keys, values, own["window"], self.home.packing if own["packed"] else None)
        layout = Layout(paging, len(own["layers"]), self.home.devices[own["device"]])
        runs = {kind: Run(run["base"], run["size"], tuple(run["pages"])) for kind, run in own["runs"].items()}
        # Kernels trust these, and another release may cut its pages otherwise.
        if any(run.pages and run.size != paging.shapes[kind].tokens for kind, run in runs.items()):
            raise ValueError("its pages are of another size")
        return Track(layout, own["length"], padding=frozenset(own["padding"]), **runs)

    def read(self, outline: Sequence) -> Sequence:
        held, logits = outline.held, outline.logits
        tracks = {layers: self._read_track(track) for layers, track in held.tracks.items()}
        held = replace(held, tracks=tracks, state=self._read_slice(held.state), cross=self._read_slice(held.cross))
        return replace(outline, held=held, logits=None if logits is None else self._tensors(str(logits))["logits"])

    def _read_track(self, track: Track) -> Track:
        runs: dict[str, Any] = {
            kind: replace(run, pages=tuple(self._page(str(name), track.layout, kind) for name in run.pages))
            for kind, run in track.runs.items()
        }
        return replace(track, **runs)

    def _page(self, name: str, layout: Layout, kind: str) -> Page:
        if (page := self._pages.get(name)) is None:
            text, tensors = self.checked(name)
            page, place = layout.new_page(kind), json.loads(text)
            for field in page.shape.fields:
                slots = slice(None) if kind == "blocks" else slice(max(-place["start"], 0), place["tokens"])
                if (target := page.field(field)[:, :, slots]).shape != tensors[field].shape:
                    raise ValueError("a page does not fit its entry")
                target.copy_(tensors[field])
            page.claim(0, place["tokens"])
            self._pages[name], self._names[page] = page, {text: name}
        return page

    def _read_slice(self, own: Slice | None) -> Slice | None:
        if own is None or not isinstance(own.bundle, _Unread):
            return own
        records = {part: replace(record, tensors={}) for part, record in own.bundle.records.items()}
        for path, tensor in self._tensors(own.bundle.name).items():
            part, _, name = path.partition("/")
            records[part].tensors[name] = tensor
        return own._replace(bundle=Bundle(records, 1))

    def _tensors(self, name: str) -> Tensors:
        text, tensors = self.checked(name)
        return {
            name: allocate(tensors[name].shape, tensors[name].dtype, self.home.devices[place]).copy_(tensors[name])
            for name, place in json.loads(text).items()
        }


def _is_finite(name: str, tensor: torch.Tensor) -> bool:
    if not (tensor.is_floating_point() and tensor.numel()):
        return True
    low, high = map(float, (tensor.float() if tensor.itemsize == 1 else tensor).aminmax())  # NaN if any is
    if name == "logits":  # a model may mask some of its vocabulary with -inf
        return isfinite(high)
    if "/" in name:  # of a layer's state, where -inf may mark an empty slot
        return high < inf
    return isfinite(low) and isfinite(high)


def _outlined(own: Entry | None) -> Slice | None:
    if own is None:
        return None
    records = {part: Record(length, {}, can_crop) for part, (length, can_crop) in own["records"].items()}
    return Slice(_Unread(records, 1, own["part"]), 0, own["cropped"])
