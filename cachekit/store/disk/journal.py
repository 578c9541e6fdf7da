"""The names of a shelf's newest entries, so that a process learns of them without listing all the others."""

import os
import re
from contextlib import suppress
from pathlib import Path

_NAME = re.compile(rb"[0-9a-f]{32}\.safetensors")
_MOST_BYTES = 1 << 18  # after which it begins anew


class Journal:
    """Only a hint. Any process may remove the file, and over NFS two writers may overwrite each other's lines."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._start, self._last = 0, b""  # where the last line that was read begins, and that line

    def add(self, name: str) -> None:
        with suppress(FileNotFoundError), open(self.path, "ab", opener=_for_its_owner) as file:
            file.write(f"{name}\n".encode())
            if file.tell() > _MOST_BYTES:
                self.path.unlink()

    def news(self) -> set[str] | None:
        """The names since the last call, or None if the file has been removed since."""
        data = b""
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            file.seek(self._start)
            data = file.read(2 * _MOST_BYTES)
        if not data.startswith(self._last):
            self._start, self._last = 0, b""
            return None
        names = {name.decode() for name in _NAME.findall(data, len(self._last))}
        end = data.rfind(b"\n") + 1
        start = data.rfind(b"\n", 0, max(end - 1, 0)) + 1
        self._start, self._last = self._start + start, data[start:end]
        return names


def _for_its_owner(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
