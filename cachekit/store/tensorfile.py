"""Reads, writes and checks the safetensors files of saved states and of the store's folder."""

import json
import os
import platform
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BufferedReader
from math import prod
from pathlib import Path

import psutil
import torch
import xxhash
from safetensors import SafetensorError
from safetensors.torch import save, save_file

from cachekit.errors import CacheError
from cachekit.memory.allocation import allocate
from cachekit.memory.parts import Tensors
from cachekit.model.digests import digest

_MOST_HEADER = 100_000_000  # bytes, as in safetensors
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "BOOL": torch.bool,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
}
_TEMPS = re.compile(r"\.cachekit-(?P<host>[0-9a-f]{8})-(?P<process>\d+)-\w+\.tmp")
_TEMP_SECONDS = 24 * 3600  # after which one of another machine is taken for dead


def checksum(text: str, tensors: Tensors) -> str:
    total = xxhash.xxh3_128(text.encode())
    for name, tensor in sorted(tensors.items()):
        total.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode() + digest(tensor))
    return total.hexdigest()


def under(prefix: str, tensors: Tensors) -> Tensors:
    return {name.removeprefix(prefix): own for name, own in tensors.items() if name.startswith(prefix)}


class TensorFile:
    """Reads each tensor straight into memory of its own.

    safetensors' `load` holds the file twice. Its `safe_open` maps the header even with backend="pread", and a mapped
    file kills the process with SIGBUS if it is cut short, or deleted over NFS, while it is read.
    """

    def __init__(self, file: BufferedReader) -> None:
        self._file, size = file, int.from_bytes(file.read(8), "little")
        try:
            self._header = json.loads(file.read(size if size <= _MOST_HEADER else 0))
            self.metadata: dict[str, str] = self._header.pop("__metadata__", None) or {}
            if not all(isinstance(value, str) for value in self.metadata.values()):
                raise ValueError("the metadata is not text")
        except (AttributeError, RecursionError, TypeError, ValueError) as error:
            raise SafetensorError("it has no safetensors header") from error

    def read(self) -> Tensors:
        """All tensors. They lie end to end, so nothing is allocated that the file does not hold."""
        file, tensors, done = self._file, {}, 0
        size = os.fstat(file.fileno()).st_size - file.tell()
        try:
            for name, own in sorted(self._header.items(), key=lambda item: item[1]["data_offsets"]):
                (start, stop), dtype = own["data_offsets"], _DTYPES[own["dtype"]]
                if start != done or stop > size or stop - start != prod(map(int, own["shape"])) * dtype.itemsize:
                    raise ValueError(name)
                tensors[name] = allocate(own["shape"], dtype, torch.device("cpu"))
                done += file.readinto(tensors[name].view(-1).view(torch.uint8).numpy().data)
        except (KeyError, OverflowError, RuntimeError, TypeError, ValueError) as error:
            raise SafetensorError("its tensors are not where its header says") from error
        if done != size:
            raise SafetensorError("it does not end with its last tensor")
        return tensors


@contextmanager
def open_tensors(path: Path) -> Iterator[TensorFile]:
    """The file may change meanwhile, so check what it gives against its checksum."""
    with path.open("rb") as file:
        yield TensorFile(file)


def write_durably(path: Path, tensors: Tensors, metadata: dict[str, str]) -> None:
    """Whole or not at all, and flushed to the disk. A file that is there keeps its mode, and its symbolic links."""
    target, host = Path(os.path.realpath(path)), xxhash.xxh32_hexdigest(os.fsencode(platform.node()))
    try:
        if target.exists() and not target.is_file():
            raise CacheError(f"Cannot write {path}: it is a folder, a pipe or a device. Give a file's name.")
        _remove_dead_temporaries(target.parent, host)
        # A folder, as safetensors makes a temporary of its own.
        with tempfile.TemporaryDirectory(".tmp", f".cachekit-{host}-{os.getpid()}-", target.parent) as folder:
            (new := Path(folder, "new")).touch()  # to learn the mode of a new file
            temporary = Path(folder, "state")
            if os.fsencode(temporary).decode(errors="replace") == str(temporary):
                save_file(tensors, temporary, metadata)
            else:  # safetensors takes only names in UTF-8
                temporary.write_bytes(save(tensors, metadata))
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
            shutil.copymode(target if target.exists() else new, temporary)
            os.replace(temporary, target)
    except (OSError, SafetensorError) as error:
        raise CacheError(f"Cannot write {path}: {getattr(error, 'strerror', None) or error}.") from error


def _remove_dead_temporaries(folder: Path, host: str) -> None:
    for temporary in folder.glob(".cachekit-*.tmp"):
        with suppress(OSError):
            if (found := _TEMPS.fullmatch(temporary.name)) and (
                (found["host"] == host and not psutil.pid_exists(int(found["process"])))
                or time.time() - temporary.stat().st_mtime > _TEMP_SECONDS
            ):
                shutil.rmtree(temporary)
