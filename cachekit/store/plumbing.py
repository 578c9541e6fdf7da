"""What saved states and the store's folder both need of safetensors files."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash
from safetensors import safe_open

from cachekit.memory.parts import Tensors
from cachekit.model.identity import digest


def checksum(text: str, tensors: Tensors) -> str:
    total = xxhash.xxh3_128(text.encode())
    for name, tensor in sorted(tensors.items()):
        total.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode() + digest(tensor))
    return total.hexdigest()


def is_utf8(path: Path) -> bool:
    """safetensors takes no other name."""
    return os.fsencode(path).decode(errors="replace") == str(path)


@contextmanager
def open_tensors(path: Path) -> Iterator[Any]:
    """Through a descriptor where the system has names for those, as the file may be replaced or removed meanwhile."""
    with path.open("rb") as file:
        opened = Path(f"/dev/fd/{file.fileno()}")
        with safe_open(opened if opened.exists() else path, "pt") as tensors:
            yield tensors
