"""Records CUDA graphs. All of a device's share one stream and one pool of memory, so they must take turns."""

import gc
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

Action = Callable[[], None]
_capturing = threading.Lock()  # a process captures one graph at a time


class _Graphs:
    """One device's graphs.

    torch has few streams and hands them out again, and freeing a graph frees its stream's cuBLAS workspace, which
    other graphs may use. Here that workspace lies in their common pool, which lasts until the last of them is freed.
    """

    def __init__(self) -> None:
        self.turn = threading.RLock()
        self.last_stream: Any = None  # on which one was last replayed
        self.start_anew()

    def start_anew(self) -> None:
        self.stream: Any = None
        self.living: weakref.WeakSet[Any] = weakref.WeakSet()


_graphs: dict[torch.device, _Graphs] = {}


@contextmanager
def turn_on(device: torch.device) -> Iterator[None]:
    """Hold this from loading a graph's inputs until its results are copied out."""
    graphs = _graphs.get(device) or _graphs.setdefault(device, _Graphs())
    with graphs.turn:
        if device.type == "cuda":
            last, graphs.last_stream = graphs.last_stream, torch.cuda.current_stream(device)
            if last not in (None, graphs.last_stream):
                graphs.last_stream.wait_stream(last)
        yield


def capture_on_cuda(action: Action, device: torch.device) -> Action:
    """Runs `action` once, which builds its kernels, and then records it without running it."""
    action()
    graph, graphs = torch.cuda.CUDAGraph(), _graphs.setdefault(device, _Graphs())
    with _capturing, no_collection(), torch.cuda.device(device):
        graphs.stream = graphs.stream or torch.cuda.Stream(device)
        sibling = next(iter(graphs.living), None)
        torch.cuda.current_stream(device).synchronize()
        torch.cuda.empty_cache()  # a capture can neither use the allocator's idle memory nor free it
        try:
            with torch.cuda.stream(graphs.stream):
                with _spare_generator(device):
                    graph.capture_begin(pool=sibling and sibling.pool(), capture_error_mode="thread_local")
                try:
                    action()
                finally:
                    graph.capture_end()
        except BaseException:
            graphs.start_anew()  # torch may go on counting the pool as being recorded into
            raise
        graphs.living.add(graph)
    return graph.replay


@contextmanager
def no_collection() -> Iterator[None]:
    """Freeing a dead model's graph in the middle of a capture would spoil it. On a CPU it would only take long."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextmanager
def _spare_generator(device: torch.device) -> Iterator[None]:
    """A capture marks the default generator as its own, and no other thread could sample. Let it mark a copy."""
    generator = torch.cuda.default_generators[device.index]
    state = generator.graphsafe_get_state()
    generator.graphsafe_set_state(generator.clone_state())
    try:
        yield
    finally:
        generator.graphsafe_set_state(state)


CAPTURERS: dict[str, Callable[[Action, torch.device], Action]] = {"cuda": capture_on_cuda}
