"""Records CUDA graphs. All of a device's share one stream and one pool of memory, so they must take turns."""

import gc
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

Action = Callable[[], None]
_capturing = threading.Lock()  # a process captures one graph at a time


class _Graphs:
    """One device's graphs. Their pool lasts until the last of them is freed."""

    def __init__(self) -> None:
        self.turn = threading.RLock()
        self.last_stream: Any = None  # on which one was last replayed
        self.keepers: list[Any] = []  # a graph for each stream that has served, which keeps its workspaces' pool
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
    graphs = _graphs.setdefault(device, _Graphs())
    with _capturing, no_collection(), torch.cuda.device(device):
        torch.cuda.current_stream(device).synchronize()
        torch.cuda.empty_cache()  # a capture can neither use the allocator's idle memory nor free it
        try:
            with _lasting_workspaces(graphs, device):
                graph = _recorded(action, graphs.stream, next(iter(graphs.living), None), device)
        except BaseException:
            graphs.start_anew()  # torch may go on counting the pool as being recorded into
            raise
        graphs.living.add(graph)
    return graph.replay


def _recorded(action: Action, stream: Any, sibling: Any, device: torch.device) -> Any:
    """A graph in its `sibling`'s pool, or in a new one."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        with _spare_generator(device):
            graph.capture_begin(pool=sibling and sibling.pool(), capture_error_mode="thread_local")
        try:
            action()
        finally:
            graph.capture_end()
    return graph


@contextmanager
def _lasting_workspaces(graphs: _Graphs, device: torch.device) -> Iterator[None]:
    """Has cuBLAS take its workspaces for the stream from a pool that is never freed and holds nothing else.

    A graph has their addresses and does not own them. `torch.compile` drops all workspaces when it captures, and newer
    releases of torch do when a graph is freed. In any other pool, their memory could then go back to the driver.
    """
    (multiply := partial(_multiply, device))()
    is_first, graphs.stream = graphs.stream is None, graphs.stream or torch.cuda.Stream(device)
    keeper = _recorded(multiply, graphs.stream, None if is_first else graphs.keepers[-1], device)
    graphs.keepers += [keeper] * is_first
    yield


def _multiply(device: torch.device) -> None:
    """With a bias it goes to cuBLASLt, which may have a workspace of its own."""
    matrix = torch.zeros(16, 16, dtype=torch.float32, device=device)
    torch.addmm(matrix[0], matrix @ matrix, matrix)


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
