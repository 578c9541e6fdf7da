"""Reads text as editors save it."""

import os
import select
import stat
import sys
import warnings
from contextlib import nullcontext, suppress
from pathlib import Path

from charset_normalizer import from_bytes

from cachekit.errors import CacheError
from cachekit.formatting import format_bytes

MOST_TEXT = 16 << 20  # bytes, or about four million tokens. A tokenizer takes a hundred times the text's memory.
_PATIENCE = 3  # seconds


def _name(path: Path) -> str:
    return "Standard input" if str(path) == "-" else str(path)


def read_bytes(path: Path, most: int = MOST_TEXT) -> bytes:
    try:
        with nullcontext(sys.stdin.buffer) if str(path) == "-" else path.open("rb") as file:
            data = bytearray()
            while len(data) <= most and (piece := file.read(1 << 20)):
                data += piece
    except OSError as error:
        raise CacheError(f"Cannot read {path}: {error.strerror}.") from error
    if len(data) > most:
        raise CacheError(f"{_name(path)} is longer than {format_bytes(most)}, which is the limit. Split it.")
    return bytes(data)


def read_text(path: Path) -> str:
    return as_text(read_bytes(path), _name(path))


def as_text(data: bytes, name: str) -> str:
    """UTF-8, UTF-16 or UTF-32, with any line endings. Line breaks at the end are dropped."""
    # Nearly any bytes are valid UTF-16, so without its mark it counts only with the zeros that its spaces would have.
    encodings = ["utf_8", "utf_16", "utf_32", *["utf_16_le", "utf_16_be"] * (20 * data.count(0) > len(data))]
    readings = map(str, from_bytes(data, cp_isolation=encodings, threshold=1e9, preemptive_behaviour=False))
    # Its own ranking takes a coloured log for Chinese. In the wrong byte order, no space or Latin letter is left.
    text = max(
        (own for own in readings if "\0" not in own), key=lambda own: len(own.encode("ascii", "ignore")), default=None
    )
    if text is None:
        raise CacheError(f"{name} is not Unicode text. Save it as UTF-8.")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n").rstrip("\n")


def piped_text() -> str:
    """What a pipe or a file has on standard input. A parent process may hold its pipe open and never write."""
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    with suppress(OSError):  # Windows cannot ask a pipe
        is_file = stat.S_ISREG(os.fstat(sys.stdin.fileno()).st_mode)
        if not (is_file or select.select([sys.stdin], [], [], _PATIENCE)[0]):
            warnings.warn("Nothing came on standard input. To wait for it, add --prompt-file -.", stacklevel=1)
            return ""
    return read_text(Path("-"))
