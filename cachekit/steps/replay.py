"""Captures a step on the device and replays it."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from cachekit.memory.parts import Tensors
from cachekit.memory.table import Table
from cachekit.steps.capture import CAPTURERS, turn_on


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
        self._given = inputs = {name: tensor.to(device, copy=True) for name, tensor in given.items()}
        self._held = held = {name: tensor.clone() for name, tensor in (state | constants).items()}
        self._sources = {name: weakref.ref(tensor) for name, tensor in constants.items()}
        self._results = results = [torch.empty(0, device=device)]

        def action() -> None:
            results[0] = step(inputs, held)

        self._replay = CAPTURERS[device.type](action, device)

    def __call__(self, given: Tensors, state: Tensors, constants: Tensors, tables: list[Table]) -> torch.Tensor:
        """Writes to `state`, and to the pages in `tables`."""
        with turn_on(self.device):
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
        with turn_on(self.device):
            self._replay()


def replays_of(model: Any) -> dict[Any, Replay]:
    """A model's captured steps, which all its states and calls share. The last was used last."""
    return _replays.setdefault(model, {})


_replays: "weakref.WeakKeyDictionary[Any, dict[Any, Replay]]" = weakref.WeakKeyDictionary()
