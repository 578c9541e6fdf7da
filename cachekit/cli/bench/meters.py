"""Clocks, memory readings, and counts of CUDA graphs."""

import ctypes
import gc
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from unittest import mock

import psutil
import torch
from torch._dynamo.utils import counters

from cachekit.graphs.device import DeviceGraph
from cachekit.graphs.replay import Replay


def now(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def seconds_each(action: Callable[[], object], device: torch.device, count: int) -> float:
    """Waits for the device only at both ends, so that it always has work queued."""
    started = now(device)
    for _ in range(count):
        action()
    return (now(device) - started) / count


def dynamo_counts() -> dict[str, int]:
    return {f"{group}.{name}": count for group, found in counters.items() for name, count in found.items()}


class PeakMemory:
    """The most memory in use from its making until `stop`, above the level at the start."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.done = device, threading.Event()
        gc.collect()
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
            self.base = self.peak = torch.cuda.memory_allocated(device)
            return
        _release_freed_memory()
        self.process = psutil.Process()
        self.base = self.peak = self.process.memory_info().rss
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        while not self.done.wait(0.005):
            self.peak = max(self.peak, self.process.memory_info().rss)

    def stop(self) -> int:
        self.done.set()
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device) - self.base
        return max(self.peak, self.process.memory_info().rss) - self.base


def _release_freed_memory() -> None:
    """Or a contender would reuse, unseen, what the one before it freed."""
    with suppress(AttributeError, OSError):  # only glibc has this
        ctypes.CDLL("libc.so.6").malloc_trim(0)


def cache_bytes(cache: Any) -> int:
    """The memory under any cache's tensors, counting each allocation once."""
    if hasattr(cache, "nbytes"):
        return cache.nbytes
    storages = {}
    pending = [vars(layer) for layer in getattr(cache, "layers", ())]
    while pending:
        item = pending.pop()
        if isinstance(item, dict | list | tuple):
            pending += item.values() if isinstance(item, dict) else item
        elif hasattr(item, "__tensor_flatten__"):
            pending += [getattr(item, name) for name in item.__tensor_flatten__()[0]]
        elif isinstance(item, torch.Tensor):
            storages[item.untyped_storage().data_ptr()] = item.untyped_storage().nbytes()
    return sum(storages.values())


@dataclass
class Graphs:
    captures: int = 0
    replays: int = 0
    latest: DeviceGraph | None = None


@contextmanager
def watching(graphs: Graphs) -> Iterator[None]:
    """Counts what happens inside. A model's own list would not say which of its graphs this contender uses."""
    capture, replay = Replay.__init__, Replay.__call__

    def captured(self: Replay, *args: Any, **kwargs: Any) -> None:
        graphs.captures += 1
        capture(self, *args, **kwargs)

    def replayed(self: Replay, *args: Any, **kwargs: Any) -> Any:
        graphs.replays += 1
        graphs.latest = self.graph if isinstance(self.graph, DeviceGraph) else None
        return replay(self, *args, **kwargs)

    with mock.patch.multiple(Replay, __init__=captured, __call__=replayed):
        yield


def graph_seconds(graph: DeviceGraph, device: torch.device, block: int) -> float:
    """The graph writes to the pages of its last step, so their cache must still be alive."""
    return statistics.median(seconds_each(graph.launch, device, block) for _ in range(3))
