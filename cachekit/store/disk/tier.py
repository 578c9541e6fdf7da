"""The folder as the store uses it. Whatever goes wrong here costs a miss and one warning."""

import os
import threading
import warnings
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from cachetools import LRUCache, cached

from cachekit.errors import one_line
from cachekit.memory.sequence import EMPTY, Regime, Sequence, nbytes_of
from cachekit.model.content import devices_of, folder_name
from cachekit.model.description import Nameless
from cachekit.model.identity import Identity
from cachekit.model.profile import Profile
from cachekit.model.wrappers import is_sharded
from cachekit.plan.plan import CachePlan
from cachekit.prompts.prompt import Row
from cachekit.store.disk.folder import Damaged, Folder
from cachekit.store.disk.shelf import Home, Shelf

_LEAST_BACKLOG = 1 << 30  # bytes that may wait to be written, if the store itself holds fewer
_SHELVES = 256  # whose indexes are kept


class _Task(NamedTuple):
    action: Callable[[], object]
    blocks: list[Any]  # the pages and batch states that it keeps alive
    devices: tuple[torch.device, ...]  # that it copies from


@cache
def _copying_stream(device: torch.device) -> torch.cuda.Stream:
    """So that no step waits for a copy. torch hands out each priority's streams in turn, and graphs use priority 0."""
    return torch.cuda.Stream(device, priority=-1)


def can_name(scope: Hashable) -> bool:
    """Whether its `repr` means the same in every process."""
    return all(map(can_name, scope)) if type(scope) is tuple else type(scope) in (str, bytes, int, bool, type(None))


class Disk:
    def __init__(self, directory: Path, max_bytes: int, max_backlog: int) -> None:
        self.folder, self._max_backlog = Folder(directory, max_bytes), max(max_backlog, _LEAST_BACKLOG)
        self.shelf = lru_cache(_SHELVES)(self._shelf)
        remember = cached(LRUCache(_SHELVES), key=lambda profile, plan, *key: key, lock=threading.Lock())
        self._home = remember(self._new_home)
        self._said: set[str] = set()
        self._process: int | None = None
        self._notice_fork()

    def _notice_fork(self) -> None:
        """A child has neither the writer nor its work, and may have the lock as the writer held it."""
        if self._process != os.getpid():
            self._lock, self._tasks = threading.Lock(), deque[_Task]()
            self._writer: threading.Thread | None = None
            self._waiting: Counter[Any] = Counter()
            self._backlog, self._process = 0, os.getpid()

    def home(self, profile: Profile, plan: CachePlan, identity: Identity, memory: str) -> Home | None:
        """`memory` names the plan's kind of cache."""
        if is_sharded(profile.model):
            self._warn("ranks", "every rank must find the same prefixes")
            return None
        return self._home(profile, plan, identity, memory)

    def _new_home(self, profile: Profile, plan: CachePlan, identity: Identity, memory: str) -> Home | None:
        devices, code = devices_of(profile.model, profile.device), [own.what for own in profile.foreign]
        try:
            facts = folder_name(profile, identity, devices), code, plan.specs, plan.packing, plan.sizing.offloaded
        except Nameless as reason:
            self._warn("nameless", f"another process could not tell this model from others, as {reason}")
            return None
        return Home(xxhash.xxh3_128_hexdigest(repr(facts).encode()), devices, plan.packing)

    def _shelf(self, home: Home, scope: str, long_rope: bool) -> Shelf:
        name = xxhash.xxh3_128_hexdigest(repr((home.content, scope, long_rope)).encode())
        return Shelf(self.folder, name, home, self._complain)

    # Reading.

    def find(self, shelf: Shelf, row: Row, regime: Regime, least: int) -> tuple[Sequence, int]:
        with self.forgiving():
            sequence, shared, name = shelf.find(row, regime, least)
            if name:
                self.later(partial(shelf.mark_used, name))
            return sequence, shared
        return EMPTY, 0

    @contextmanager
    def forgiving(self) -> Iterator[None]:
        try:
            yield
        except (Damaged, OSError) as error:
            self._complain(error)

    def _complain(self, error: Exception) -> None:
        self._warn("fault", one_line(error) if not isinstance(error, Damaged) else str(error))

    def _warn(self, kind: str, reason: str) -> None:
        if kind not in self._said:
            self._said.add(kind)
            warnings.warn(f"The prefix store goes on without some of {self.folder.root}: {reason}.", stacklevel=1)

    # Writing.

    def keep(self, shelf: Shelf, hashes: np.ndarray, sequence: Sequence) -> None:
        blocks, devices = sequence.blocks_of_memory, shelf.parts.home.devices
        if (nbytes := sum(map(nbytes_of, blocks))) > self.folder.max_bytes:
            return self._warn("size", "a prefix is larger than max_disk_bytes")
        if self._backlog > max(self._max_backlog, 2 * nbytes):  # a long prompt's checkpoints have its pages
            return self._warn("backlog", "prefixes come faster than the disk takes them")
        return self.later(partial(shelf.write, hashes, sequence), blocks, devices)

    def later(
        self, action: Callable[[], object], blocks: list[Any] | None = None, devices: tuple[torch.device, ...] = ()
    ) -> None:
        self._notice_fork()
        task = _Task(action, blocks or [], devices)
        if not threading.main_thread().is_alive():  # Python is exiting, and would not wait for a new thread
            return self._run(task)
        with self._lock:
            self._backlog += sum(nbytes_of(block) for block in task.blocks if block not in self._waiting)
            self._waiting.update(task.blocks)
            self._tasks.append(task)
        self._wake()
        return None

    def _wake(self) -> threading.Thread | None:
        """The thread ends when it has nothing to do. It is no daemon, so a process that exits waits for it."""
        with self._lock, suppress(RuntimeError):  # Python is shutting down
            if self._tasks and not (self._writer and self._writer.is_alive()):
                self._writer = threading.Thread(target=self._write_all, name="cachekit-store", daemon=False)
                self._writer.start()
        return self._writer

    def flush(self) -> None:
        self._notice_fork()
        while (writer := self._wake()) and writer.is_alive():
            writer.join()

    def _write_all(self) -> None:
        while True:
            with self._lock:
                if not self._tasks:
                    self._writer, self._backlog = None, 0
                    return self._waiting.clear()
                task = self._tasks.popleft()
            with suppress(Warning):  # where warnings are errors, there is no caller to raise it to
                self._run(task)
            with self._lock:
                self._waiting.subtract(task.blocks)
                for block in {block for block in task.blocks if self._waiting[block] <= 0}:
                    del self._waiting[block]
                    self._backlog -= nbytes_of(block)

    def _run(self, task: _Task) -> None:
        try:
            with ExitStack() as stack:
                for device in (own for own in task.devices if own.type == "cuda"):
                    stack.enter_context(torch.cuda.stream(_copying_stream(device)))
                task.action()
            self.folder.trim()
        except Exception as error:
            self._complain(error)
