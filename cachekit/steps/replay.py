"""Captures a step on the device and replays it."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from cachekit.storage.part import Tensors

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
    """Good for as long as everything in `key` stays as it was."""

    def __init__(self, key: Any, function: Callable[[Tensors], torch.Tensor], given: Tensors, device: Any) -> None:
        self.key, self.checked = key, False
        self.given = fixed = {name: tensor.to(device, copy=True) for name, tensor in given.items()}
        self.results = results = [torch.empty(0, device=device)]

        def action() -> None:
            results[0] = function(fixed)

        self.replay = CAPTURERS[device.type](action, device)

    def __call__(self, given: Tensors) -> torch.Tensor:
        for name, tensor in given.items():
            self.given[name].copy_(tensor)
        self.replay()
        return self.results[0].clone()  # the next replay writes there again
