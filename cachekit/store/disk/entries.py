"""The parts of a folder's entries. Each is a file named by its content, so entries that begin alike share pages."""

from math import inf, isfinite
from pathlib import Path
from typing import NamedTuple

import torch

from cachekit.memory.parts import Tensors
from cachekit.plan.packing import Packing
from cachekit.store.disk.folder import Folder
from cachekit.store.entry import Entry, Parts
from cachekit.store.tensorfile import checksum


class NotFinite(Exception):
    """A part holds what an overflow has left. It has been removed."""


class Home(NamedTuple):
    """One model with one kind of cache, as any process would name it, and where this one has its tensors."""

    content: str
    devices: tuple[torch.device, ...]
    packing: Packing | None


def part_names(entry: Entry) -> list[str]:
    pages = [name for track in entry["tracks"] for run in track["runs"].values() for name in run["pages"]]
    return pages + [own["part"] for own in (entry["state"], entry["cross"], entry["logits"]) if own]


class FolderParts(Parts):
    def __init__(self, folder: Folder, path: Path, home: Home) -> None:
        super().__init__(home.packing)
        self.folder, self.root, self.home = folder, path, home
        self._finite: set[str] = set()  # the parts of older entries that have been checked

    def path(self, name: str) -> Path:
        return self.root / f"{name}.safetensors"

    def put(self, text: str, tensors: Tensors) -> str:
        if not self.has(name := checksum(text, tensors)):
            self.folder.write(self.path(name), text, tensors)
        return name

    def has(self, name: str) -> bool:
        return self.folder.mark_used([self.path(name)])

    def get(self, name: str) -> tuple[str, Tensors]:
        text, tensors = self.folder.read(self.path(name))
        if not all(_is_finite(*item) for item in tensors.items()):
            self.path(name).unlink(missing_ok=True)
            raise NotFinite
        return text, tensors

    def number_of(self, device: torch.device) -> int:
        return self.home.devices.index(device)

    def device_of(self, number: int, owners: list[str]) -> torch.device:
        return self.home.devices[number]

    def check_finite(self, entry: Entry) -> None:
        """An entry that may hold an overflow is read whole once, as that spoils the keys of earlier tokens too."""
        for name in () if entry.get("finite") else part_names(entry):
            if name not in self._finite:
                self.get(name)
                self._finite.add(name)


def _is_finite(name: str, tensor: torch.Tensor) -> bool:
    if not (tensor.is_floating_point() and tensor.numel()):
        return True
    low, high = map(float, (tensor.float() if tensor.itemsize == 1 else tensor).aminmax())  # NaN if any is
    if name == "logits":  # a model may mask some of its vocabulary with -inf
        return isfinite(high)
    if "/" in name:  # of a layer's state, where -inf may mark an empty slot
        return high < inf
    return isfinite(low) and isfinite(high)
