"""What saved states and the store's folder both need of safetensors files."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

import torch
import xxhash
from safetensors import SafetensorError
from safetensors.torch import load

from cachekit.memory.parts import Tensors
from cachekit.model.digests import digest

_MOST_HEADER = 100_000_000  # bytes, as in safetensors


def checksum(text: str, tensors: Tensors) -> str:
    total = xxhash.xxh3_128(text.encode())
    for name, tensor in sorted(tensors.items()):
        total.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode() + digest(tensor))
    return total.hexdigest()


def is_utf8(path: Path) -> bool:
    """safetensors takes no other name."""
    return os.fsencode(path).decode(errors="replace") == str(path)


class TensorFile:
    """Like `safe_open`, which maps the header even with backend="pread".

    A mapped file kills the process with SIGBUS if it is cut short, or deleted over NFS, while it is read.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file, size = file, int.from_bytes(file.read(8), "little")
        try:
            self._metadata = json.loads(file.read(size if size <= _MOST_HEADER else 0)).get("__metadata__") or {}
            if not all(isinstance(value, str) for value in self._metadata.values()):
                raise ValueError("the metadata is not text")
        except (AttributeError, RecursionError, ValueError) as error:
            raise SafetensorError("it has no safetensors header") from error

    def metadata(self) -> dict[str, str]:
        return self._metadata

    def keys(self) -> list[str]:
        return list(self._tensors)

    def get_tensor(self, name: str) -> torch.Tensor:
        return self._tensors[name]

    @cached_property
    def _tensors(self) -> Tensors:
        self._file.seek(0)
        return load(self._file.read())


@contextmanager
def open_tensors(path: Path) -> Iterator[TensorFile]:
    """The file may change meanwhile, so check what it gives against its checksum."""
    with path.open("rb", buffering=0) as file:
        yield TensorFile(file)
