"""The files of a store's folder. Processes share them with no lock: a file is whole once it has its name.

Each file's time says when it was last used. An entry's parts are marked along with it, so dropping the oldest files
drops an entry before any of its parts, and nobody has to count who uses a part.
"""

import os
import re
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError
from safetensors.torch import save

from cachekit.errors import CacheError
from cachekit.memory.parts import Tensors
from cachekit.store.tensorfile import checksum, open_tensors

VERSION = 1
MOST_ENTRIES = 20_000  # each process keeps the tokens of all that it could use
_OURS = re.compile(r"[0-9a-f]{32}\.safetensors|draft-\w+|journal")
_SLACK = 0.05  # of the cap: what a process writes before it counts the folder again, and what it then leaves free
_DRAFT_SECONDS = 600  # after which its writer is taken for dead
_LEAST_BYTES = 4096  # that any file takes


class Damaged(Exception):
    """The file has been removed."""


class _File(NamedTuple):
    used: int
    is_part: bool
    nbytes: int
    path: str


class Folder:
    def __init__(self, directory: Path, max_bytes: int) -> None:
        self.root, self.max_bytes = directory / f"prefixes-{VERSION}", max_bytes
        self._bytes_left = self._entries_left = 0.0  # until the next count
        try:
            directory.mkdir(0o700, parents=True, exist_ok=True)
            self.root.mkdir(0o700, exist_ok=True)
        except OSError as error:
            raise CacheError(f"Cannot keep prefixes in {directory}: {error.strerror}. Pick another folder.") from error

    def read(self, path: Path) -> tuple[str, Tensors]:
        """Its text and its tensors. It may have been dropped, which is a `FileNotFoundError`."""
        try:
            with open_tensors(path) as file:
                metadata, tensors = file.metadata, file.read()
            found = checksum(text := metadata.get("text", ""), tensors)
            # A part is named by its checksum, so one that is whole but misplaced shows too.
            if found == metadata.get("checksum") and (path.parent.name != "parts" or found == path.stem):
                return text, tensors
        except SafetensorError:
            pass
        path.unlink(missing_ok=True)
        raise Damaged(f"{path} was damaged")

    def write(self, path: Path, text: str, tensors: Tensors) -> None:
        """Not flushed to the disk: what a loss of power leaves fails its checksum."""
        metadata = {"format": "cachekit-prefixes", "version": str(VERSION), "text": text}
        data = save(tensors, metadata | {"checksum": checksum(text, tensors)})
        for folder in (self.root, path.parent.parent, path.parent):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        descriptor, temporary = tempfile.mkstemp(prefix="draft-", dir=path.parent)
        try:
            with open(descriptor, "wb") as file:
                file.write(data)
            os.replace(temporary, path)
        finally:
            Path(temporary).unlink(missing_ok=True)
        self._bytes_left -= max(len(data), _LEAST_BYTES)
        self._entries_left -= path.parent.name != "parts"

    def mark_used(self, paths: Iterable[Path]) -> bool:
        """Returns whether all are there."""
        now = time.time_ns()
        try:
            for path in paths:
                os.utime(path, ns=(now, now))
        except FileNotFoundError:
            return False
        return True

    def trim(self) -> None:
        if min(self._bytes_left, self._entries_left) > 0:
            return
        files = sorted(self._files())
        nbytes, entries = sum(file.nbytes for file in files), sum(not file.is_part for file in files)
        is_full, keep = nbytes > self.max_bytes or entries > MOST_ENTRIES, 1 - _SLACK
        for file in files if is_full else ():
            if nbytes <= keep * self.max_bytes and entries <= keep * MOST_ENTRIES:
                break
            Path(file.path).unlink(missing_ok=True)
            nbytes, entries = nbytes - file.nbytes, entries - (not file.is_part)
        self._bytes_left = min(self.max_bytes - nbytes, _SLACK * self.max_bytes)
        self._entries_left = _SLACK * MOST_ENTRIES

    def _files(self) -> Iterator[_File]:
        """On the way, this removes dead writers' files, idle journals, and the folders that have no files left."""
        stale = time.time() - _DRAFT_SECONDS
        for folder, _, names in os.walk(self.root, topdown=False):
            is_part = os.path.basename(folder) == "parts"
            for name in filter(_OURS.fullmatch, names):
                with suppress(FileNotFoundError):
                    status = os.stat(path := os.path.join(folder, name))  # pathlib would take several times as long
                    if name.endswith(".safetensors"):
                        yield _File(status.st_mtime_ns, is_part, max(status.st_size, _LEAST_BYTES), path)
                    elif status.st_mtime < stale:
                        os.unlink(path)
            with suppress(OSError):
                if not names and Path(folder) != self.root and os.stat(folder).st_mtime < stale:
                    os.rmdir(folder)
