"""Captures a step on the device and replays it."""

import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from cachekit.memory.parts import Tensors
from cachekit.memory.table import Table

Action = Callable[[], None]
_lock = threading.Lock()  # a process captures one graph at a time


def capture_on_cuda(action: Action, device: torch.device) -> Action:
    """Runs `action` once, which builds kernels and workspaces, and then records it without running it."""
    graph, stream, ours = torch.cuda.CUDAGraph(), torch.cuda.Stream(device), torch.cuda.current_stream(device)
    stream.wait_stream(ours)
    try:
        with _lock, torch.cuda.device(device), torch.cuda.stream(stream):
            action()
            stream.synchronize()
            try:
                _record(graph, action)
            except RuntimeError:
                with suppress(RuntimeError):  # torch's generator stays in capture mode until a capture ends well
                    _record(torch.cuda.CUDAGraph(), lambda: torch.zeros(1, device=device))
                raise
    finally:
        ours.wait_stream(stream)
    return graph.replay


def _record(graph: Any, action: Callable[[], object]) -> None:
    graph.capture_begin(capture_error_mode="thread_local")
    try:
        action()
    finally:
        graph.capture_end()


CAPTURERS: dict[str, Callable[[Action, torch.device], Action]] = {"cuda": capture_on_cuda}


class Replay:
    """A step that reads its pages from tables and all else from buffers of its own, so it serves any cache."""

    def __init__(
        self,
        step: Callable[[Tensors, Tensors], torch.Tensor],
        given: Tensors,
        state: Tensors,
        constants: Tensors,
        tables: list[Table],
        device: torch.device,
    ) -> None:
        self.checked, self.tables, self.device, self.length = False, tables, device, int(given["length"])
        self._turn = threading.RLock()  # threads share the buffers
        self._stream: Any = None  # of the last replay
        self._given = inputs = {name: tensor.to(device, copy=True) for name, tensor in given.items()}
        self._held = held = {name: tensor.clone() for name, tensor in (state | constants).items()}
        self._sources = {name: weakref.ref(tensor) for name, tensor in constants.items()}
        self._results = results = [torch.empty(0, device=device)]

        def action() -> None:
            results[0] = step(inputs, held)

        self._replay = CAPTURERS[device.type](action, device)

    def __call__(self, given: Tensors, state: Tensors, constants: Tensors, tables: list[Table]) -> torch.Tensor:
        """Writes to `state`, and to the pages in `tables`."""
        with self._turn:
            if self.device.type == "cuda":
                last, self._stream = self._stream, torch.cuda.current_stream(self.device)
                if last not in (None, self._stream):
                    self._stream.wait_stream(last)
            for name, tensor in given.items():
                self._given[name].copy_(tensor)
            for ours, theirs in zip(self.tables, tables, strict=True):
                ours.load(theirs)
            for name, tensor in constants.items():
                if self._sources.pop(name, type(None))() is not tensor:
                    self._held[name].copy_(tensor)
                self._sources[name] = weakref.ref(tensor)
            for name, tensor in state.items():
                self._held[name].copy_(tensor)
            self._replay()
            for name, tensor in state.items():
                tensor.copy_(self._held[name])
            return self._results[0].clone()  # the next replay writes there again

    def launch(self) -> None:
        """Replays the bare graph once, with its last inputs."""
        self._replay()


def replays_of(model: Any) -> dict[Any, Replay]:
    """A model's captured steps, which all its states and calls share. The last was used last."""
    return _replays.setdefault(model, {})


_replays: "weakref.WeakKeyDictionary[Any, dict[Any, Replay]]" = weakref.WeakKeyDictionary()
