"""Writes a file whole or not at all."""

import os
import platform
import re
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import xxhash
from safetensors import SafetensorError
from safetensors.torch import save, save_file

from cachekit.errors import CacheError
from cachekit.memory.parts import Tensors
from cachekit.store.plumbing import is_utf8

# The first release's drafts are files, and name no writer.
_DRAFT = re.compile(r"\.cachekit-(?:(?P<host>[0-9a-f]{8})-(?P<process>\d+)-\w+|[0-9a-f]{16})\.tmp")
_DRAFT_SECONDS = 24 * 3600  # after which one of another machine is taken for dead


def write_atomically(path: Path, tensors: Tensors, metadata: dict[str, str]) -> None:
    """A file that is there keeps its mode, and a link goes on pointing to it."""
    target, host = Path(os.path.realpath(path)), xxhash.xxh32_hexdigest(os.fsencode(platform.node()))
    try:
        if target.exists() and not target.is_file():
            raise CacheError(f"Cannot write {path}: it is a folder, a pipe or a device. Give a file's name.")
        _remove_dead_drafts(target.parent, host)
        # A folder, as safetensors makes a draft of its own.
        with tempfile.TemporaryDirectory(".tmp", f".cachekit-{host}-{os.getpid()}-", target.parent) as folder:
            (draft := Path(folder, "state")).touch()
            mode = (target if target.exists() else draft).stat().st_mode  # safetensors would make it private
            if is_utf8(draft):
                save_file(tensors, draft, metadata)
            else:
                draft.write_bytes(save(tensors, metadata))
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            draft.chmod(mode)
            draft.replace(target)
    except (OSError, SafetensorError) as error:
        raise CacheError(f"Cannot write {path}: {getattr(error, 'strerror', None) or error}.") from error


def _remove_dead_drafts(folder: Path, host: str) -> None:
    for draft in folder.glob(".cachekit-*.tmp"):
        with suppress(OSError):
            if (found := _DRAFT.fullmatch(draft.name)) and (
                (found["host"] == host and not psutil.pid_exists(int(found["process"])))
                or time.time() - draft.stat().st_mtime > _DRAFT_SECONDS
            ):
                shutil.rmtree(draft) if draft.is_dir() else draft.unlink()
