"""The entries of one model, kind of cache and scope, and the index that finds them by their tokens."""

import json
import os
import re
import threading
from collections.abc import Callable
from contextlib import suppress
from math import inf, isfinite
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from cachekit.engine.resume import resumed
from cachekit.engine.tree import Tree
from cachekit.memory.parts import Tensors
from cachekit.memory.sequence import EMPTY, MAX_CHECKPOINTS, Regime, Sequence
from cachekit.plan.packing import Packing
from cachekit.prompts.prompt import Row, common_length
from cachekit.store.disk.folder import Damaged, Folder
from cachekit.store.entry import Entry, Parts
from cachekit.store.tensorfile import checksum

_ENTRY_NAME = re.compile(rb"[0-9a-f]{32}\.safetensors")
_JOURNAL_BYTES = 1 << 18  # after which a journal begins anew
_NAMES_A_LOOKUP = 64  # a shelf with n times as many entries is listed at every nth lookup
_ATTEMPTS = 16  # of a lookup whose entries turn out to be gone or unusable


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
    """Each part is a file named by its content, so entries that begin alike share pages."""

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


class Journal:
    """The names of the newest entries, so that a process learns of them without listing all the others.

    Only a hint. Any process may remove the file, and over NFS two writers may overwrite each other's lines.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._start, self._last = 0, b""  # where the last line that was read begins, and that line

    def add(self, name: str) -> None:
        with suppress(FileNotFoundError), open(self.path, "ab", opener=_for_its_owner) as file:
            file.write(f"{name}\n".encode())
            if file.tell() > _JOURNAL_BYTES:
                self.path.unlink()

    def news(self) -> set[str] | None:
        """The names since the last call, or None if the file has been removed since."""
        data = b""
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            file.seek(self._start)
            data = file.read(2 * _JOURNAL_BYTES)
        if not data.startswith(self._last):
            self._start, self._last = 0, b""
            return None
        names = {name.decode() for name in _ENTRY_NAME.findall(data, len(self._last))}
        end = data.rfind(b"\n") + 1
        start = data.rfind(b"\n", 0, max(end - 1, 0)) + 1
        self._start, self._last = self._start + start, data[start:end]
        return names


def _for_its_owner(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def name_of(hashes: np.ndarray) -> str:
    return xxhash.xxh3_128_hexdigest(hashes.tobytes()) + ".safetensors"


class Shelf:
    """`complain` is told of each fault that a lookup gets past."""

    def __init__(self, folder: Folder, name: str, home: Home, complain: Callable[[Exception], None]) -> None:
        self.folder, self.complain = folder, complain
        self.entries, self.notes = folder.root / name / "entries", folder.root / name / "notes"
        self.parts = FolderParts(folder, folder.root / name / "parts", home)
        self._lock = threading.Lock()  # for the index
        self._tree: Tree[str] = Tree()
        self._known: set[str] = set()
        self._journal = Journal(folder.root / name / "journal")
        self._until_listing = 0  # lookups

    def shared(self, hashes: np.ndarray) -> tuple[int, list[str]]:
        """How many of `hashes` some entry has, and the entries to start from, of which the last is the longest."""
        with self._lock:
            self._refresh()
            shared, within, beyond = self._tree.match(hashes)
        return shared, [*within[-MAX_CHECKPOINTS:], *filter(None, [beyond])]

    def find(self, row: Row, regime: Regime, least: int) -> tuple[Sequence, int, str | None]:
        """A start for `row` of more than `least` tokens if there is one, the shared length, and the entry's name."""
        for _ in range(_ATTEMPTS):
            (shared, names), best, chosen, name = self.shared(row.hashes), EMPTY, None, ""
            try:
                for name in reversed(names) if shared > least else ():
                    hashes, entry = self._read(name)
                    if (common := common_length(hashes, row.hashes)) <= max(best.length, least):
                        break
                    self.parts.check_finite(entry)
                    found = resumed(self.parts.outline(entry), row, regime, common)  # so only what it needs is read
                    if found.length > max(best.length, least):
                        best, chosen = found, name
                name = chosen or ""
                return self.parts.read(best), shared, chosen
            except (Damaged, FileNotFoundError, NotFinite, KeyError, ValueError) as error:
                # Another process may have made room, or a prompt has overflowed. Neither is the folder's fault.
                if not isinstance(error, FileNotFoundError | NotFinite):
                    self.complain(error)
                self._drop(name, checks_parts=isinstance(error, Damaged | NotFinite))
        return EMPTY, 0, None

    def _drop(self, name: str, checks_parts: bool) -> None:
        """Damage seldom hits one file alone, and a writer trusts any part that it finds."""
        with suppress(Damaged, FileNotFoundError):
            for part in part_names(self._read(name)[1]) if checks_parts else ():
                with suppress(Damaged, FileNotFoundError, NotFinite):
                    self.parts.get(part)
        (self.entries / name).unlink(missing_ok=True)
        with self._lock:
            self._until_listing = 0  # entries seldom go alone either

    def _read(self, name: str) -> tuple[np.ndarray, Entry]:
        text, tensors = self.folder.read(self.entries / name)
        return tensors["keys"].numpy().copy(), json.loads(text)

    def _refresh(self) -> None:
        """New entries come from the journal. A listing now and then finds those that it missed, and what has gone."""
        news, self._until_listing = self._journal.news(), self._until_listing - 1
        if news is None or self._until_listing < 0:
            try:
                names = {name for name in os.listdir(self.entries) if name.endswith(".safetensors")}
            except FileNotFoundError:
                names = set()
            news, gone, due = names - self._known, self._known - names, len(names) // _NAMES_A_LOOKUP
        else:
            news, gone, due = news - self._known, set(), self._until_listing
        # Until this ends, an interrupt leaves no index.
        tree, known, self._tree, self._known, self._until_listing = self._tree, self._known, Tree(), set(), 0
        for hashes in list(tree.hashes_of(gone)) if gone else ():
            tree.remove(hashes)
        known -= gone
        for name in news:
            try:
                if name != name_of(hashes := self._read(name)[0]):
                    raise Damaged(f"{self.entries / name} is misplaced")
                tree.put(hashes, name)
                known.add(name)
            except FileNotFoundError:
                pass
            except (Damaged, KeyError, ValueError) as error:
                (self.entries / name).unlink(missing_ok=True)
                self.complain(error)
        self._tree, self._known, self._until_listing = tree, known, due

    # On the writer's thread.

    def mark_used(self, name: str, needs_logits: bool = False) -> bool:
        """Returns whether the entry is there, with all its parts."""
        with suppress(Damaged, FileNotFoundError):
            entry = self._read(name)[1]
            return bool(entry["logits"] or not needs_logits) and self.folder.mark_used(self._paths(name, entry))
        return False

    def write(self, hashes: np.ndarray, sequence: Sequence) -> None:
        if not self.mark_used(name := name_of(hashes), needs_logits=sequence.logits is not None):
            entry = {"finite": True, **self.parts.written(sequence)}  # release 0.2.0 also kept what had overflowed
            self.folder.write(self.entries / name, json.dumps(entry), {"keys": torch.from_numpy(hashes)})
            self.folder.mark_used(self._paths(name, entry))
            self._journal.add(name)

    def _paths(self, name: str, entry: Entry) -> list[Path]:
        return [self.entries / name, *map(self.parts.path, part_names(entry))]

    # Notes: any JSON, under some tokens.

    def note(self, tokens: np.ndarray) -> Any:
        with suppress(FileNotFoundError):
            return json.loads(self.folder.read(self.notes / name_of(tokens))[0])
        return None

    def write_note(self, tokens: np.ndarray, value: Any) -> None:
        self.folder.write(self.notes / name_of(tokens), json.dumps(value), {})
