"""Records CUDA graphs. All of a device's share one stream and one pool of memory, so they must take turns."""

import gc
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch

Action = Callable[[], None]
Between = Callable[[int], None]  # runs after that piece of a graph, and before the next
Launcher = Callable[..., None]  # replays a graph. One of several pieces takes a `Between`
ends_a_piece: ContextVar[Action] = ContextVar("cachekit_pieces", default=lambda: None)  # a capturer sets it
_capturing = threading.Lock()  # a process captures one graph at a time


class _Graphs:
    """One device's graphs. Their pool lasts until the last of them is freed."""

    def __init__(self) -> None:
        self.turn = threading.RLock()
        self.turns = 0
        self.last_stream: Any = None  # on which one was last replayed
        self.keepers: list[Any] = []  # a graph for each stream that has served, which keeps its workspaces' pool
        self.start_anew()

    def start_anew(self) -> None:
        self.stream: Any = None
        self.living: weakref.WeakSet[Any] = weakref.WeakSet()


_graphs: dict[torch.device, _Graphs] = {}


@contextmanager
def turn_on(device: torch.device) -> Iterator[Callable[[], bool]]:
    """Hold this from loading a graph's inputs until its results are copied out.

    It gives a function that tells whether the turn is unbroken, as a hook may replay another graph in the same pool.
    """
    graphs = _graphs.get(device) or _graphs.setdefault(device, _Graphs())
    with graphs.turn:
        if device.type == "cuda":
            last, graphs.last_stream = graphs.last_stream, torch.cuda.current_stream(device)
            if last not in (None, graphs.last_stream):
                graphs.last_stream.wait_stream(last)
        graphs.turns = turn = graphs.turns + 1
        yield lambda: graphs.turns == turn


def capture_on_cuda(action: Action, device: torch.device) -> Launcher:
    """Runs `action` once, which builds its kernels, and then records it without running it."""
    action()
    graphs = _graphs.setdefault(device, _Graphs())
    with _capturing, no_collection(), torch.cuda.device(device):
        torch.cuda.current_stream(device).synchronize()
        torch.cuda.empty_cache()  # a capture can neither use the allocator's idle memory nor free it
        try:
            _keep_workspaces(graphs, device)
            pieces = _recorded(action, graphs.stream, next(iter(graphs.living), None), device)
        except BaseException:
            graphs.start_anew()  # torch may go on counting the pool as being recorded into
            raise
        graphs.living.update(pieces)
    return pieces[0].replay if len(pieces) == 1 else partial(in_turn, [piece.replay for piece in pieces])


def in_turn(pieces: list[Action], between: Between | None = None) -> None:
    for place, piece in enumerate(pieces):
        if place and between:
            between(place - 1)
        piece()


def _recorded(action: Action, stream: Any, sibling: Any, device: torch.device) -> list[Any]:
    """A graph for each piece, in their `sibling`'s pool or in a new one."""
    pieces: list[Any] = []

    def begin() -> None:
        graph, earlier = torch.cuda.CUDAGraph(), pieces[0] if pieces else sibling
        with _spare_generator(device):
            graph.capture_begin(pool=earlier and earlier.pool(), capture_error_mode="thread_local")
        pieces.append(graph)

    def end_a_piece() -> None:
        pieces[-1].capture_end()
        begin()

    with torch.cuda.stream(stream):
        begin()
        token = ends_a_piece.set(end_a_piece)
        try:
            action()
        finally:
            ends_a_piece.reset(token)
            pieces[-1].capture_end()
    return pieces


def _keep_workspaces(graphs: _Graphs, device: torch.device) -> None:
    """Has cuBLAS take its workspaces for the stream from a pool that is never freed and holds nothing else.

    A graph has their addresses and does not own them. `torch.compile` drops all workspaces when it captures, and newer
    releases of torch do when a graph is freed. In any other pool, their memory could then go back to the driver.
    """
    (multiply := partial(_multiply, device))()
    is_first, graphs.stream = graphs.stream is None, graphs.stream or torch.cuda.Stream(device)
    (keeper,) = _recorded(multiply, graphs.stream, None if is_first else graphs.keepers[-1], device)
    graphs.keepers += [keeper] * is_first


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


CAPTURERS: dict[str, Callable[[Action, torch.device], Launcher]] = {"cuda": capture_on_cuda}
