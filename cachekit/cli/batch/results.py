"""The file of results, which is also the record of what is done."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from filelock import FileLock, Timeout

from cachekit.errors import CacheError
from cachekit.formatting import printable

_START = b'{"line": '  # of every result


class Done(NamedTuple):
    """What a result says of the line that it answers. Those of 0.2.0 have only the first two."""

    line: int
    key: str
    copy: int
    settings: str | None


class Results:
    """`done` is what earlier runs have finished. Without a `path` this is a stream."""

    def __init__(self, file: BinaryIO, path: Path | None = None) -> None:
        self.file, self.path = file, path
        self.done: list[Done] = []
        self._torn_at: int | None = None
        self._lacks_break = False
        if path is not None:
            self._read()

    def _read(self) -> None:
        self.file.seek(0)
        for number, line in enumerate(self.file, 1):
            try:
                if line.strip():
                    result = json.loads(line)
                    known = int(result["line"]), str(result["key"]), int(result.get("copy", 0))
                    self.done.append(Done(*known, str(result["settings"]) if "settings" in result else None))
                self._lacks_break = not line.endswith(b"\n")
            except (KeyError, OverflowError, RecursionError, TypeError, ValueError) as error:
                # After a loss of power, a file may end in zeros.
                if line.endswith(b"\n") or not _START.startswith(line.rstrip(b"\0")[: len(_START)]):
                    raise CacheError(
                        f"Line {number} of {self.path} is not a result of cachekit batch. Give --output another name."
                    ) from error
                self._torn_at = self.file.tell() - len(line)

    def write(self, results: list[dict[str, Any]]) -> None:
        """They are on the disk when this returns."""
        if self._torn_at is not None:
            self.file.truncate(self._torn_at)
        lines = [_as_json(result).encode() + b"\n" for result in results]
        self.file.write(b"\n" * self._lacks_break + b"".join(lines))
        self._torn_at, self._lacks_break = None, False
        self.file.flush()
        if self.path is not None:
            os.fsync(self.file.fileno())


def _as_json(result: dict[str, Any]) -> str:
    """JSON has no NaN and no infinities, so those become the strings "NaN", "Infinity" and "-Infinity"."""
    return printable(json.dumps(json.loads(json.dumps(result), parse_constant=str), ensure_ascii=False))


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    with FileLock(path, timeout=0):
        try:
            yield
        finally:
            with suppress(OSError):  # Windows refuses, and there filelock removes it
                path.unlink()


@contextmanager
def open_results(path: Path) -> Iterator[Results]:
    with ExitStack() as stack:
        try:
            if str(path) == "-":
                results = Results(sys.stdout.buffer)
            elif path.exists() and not path.is_file():  # a pipe, say
                results = Results(stack.enter_context(path.open("wb")))
            else:
                file = stack.enter_context(path.open("a+b"))
                stack.enter_context(_locked(Path(f"{path.resolve()}.lock")))
                results = Results(file, path)
        except Timeout:
            raise CacheError(f"Another run is writing {path}. Wait for it, or give --output another name.") from None
        except OSError as error:
            raise CacheError(f"Cannot write {path}: {error.strerror}. Give --output another name.") from error
        yield results
