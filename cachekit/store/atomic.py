"""Writes a file whole or not at all."""

import os
import platform
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import xxhash
from safetensors import SafetensorError
from safetensors.torch import save, save_file

from cachekit.errors import CacheError
from cachekit.memory.parts import Tensors

_TEMPS = re.compile(r"\.cachekit-(?P<host>[0-9a-f]{8})-(?P<process>\d+)-\w+\.tmp")
_TEMP_SECONDS = 24 * 3600  # after which one of another machine is taken for dead


@contextmanager
def replacing(path: Path, temporaries: Path) -> Iterator[Path]:
    """Yields a private file in the folder `temporaries`, which takes the place of `path` if the block ends well."""
    descriptor, temporary = tempfile.mkstemp(prefix="draft-", dir=temporaries)
    try:
        os.close(descriptor)
        yield Path(temporary)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)


def write_durably(path: Path, tensors: Tensors, metadata: dict[str, str]) -> None:
    """Flushed to the disk. A file that is there keeps its mode, and a link goes on pointing to it."""
    target, host = Path(os.path.realpath(path)), xxhash.xxh32_hexdigest(os.fsencode(platform.node()))
    try:
        if target.exists() and not target.is_file():
            raise CacheError(f"Cannot write {path}: it is a folder, a pipe or a device. Give a file's name.")
        _remove_dead_temporaries(target.parent, host)
        # A folder, as safetensors makes a temporary of its own.
        with (
            tempfile.TemporaryDirectory(".tmp", f".cachekit-{host}-{os.getpid()}-", target.parent) as folder,
            replacing(target, Path(folder)) as temporary,
        ):
            (new := Path(folder, "new")).touch()  # to learn the mode of a new file
            if os.fsencode(temporary).decode(errors="replace") == str(temporary):
                save_file(tensors, temporary, metadata)
            else:  # safetensors takes only names in UTF-8
                temporary.write_bytes(save(tensors, metadata))
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
            shutil.copymode(target if target.exists() else new, temporary)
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
