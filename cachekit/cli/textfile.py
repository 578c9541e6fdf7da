"""Reads text as editors save it."""

import codecs
import sys
from pathlib import Path

from cachekit.errors import CacheError

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_bytes(path: Path) -> bytes:
    try:
        return sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
    except OSError as error:
        raise CacheError(f"Cannot read {path}: {error.strerror}.") from error


def read_text(path: Path) -> str:
    """UTF-8, UTF-16 or UTF-32, with any line endings. Line breaks at the end are dropped."""
    data = read_bytes(path)
    try:
        text = data.decode(_encoding(data))
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise CacheError(f"{path} is not Unicode text: line {line} has an unknown byte. Save it as UTF-8.") from error
    if "\0" in text:
        raise CacheError(f"{path} is not a text file: it holds NUL bytes.")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n").rstrip("\n")


def _encoding(data: bytes) -> str:
    for mark, name in _MARKS:
        if data.startswith(mark):
            return name
    # Without a mark, UTF-16 shows in the zero byte that each space and Latin letter has on one side.
    even, odd = data[::2].count(0), data[1::2].count(0)
    if max(even, odd) > 8 * min(even, odd) and max(even, odd) * 20 > len(data):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"
