"""Captures a step on the device and replays it."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from cachekit.kernels.verdicts import Verdict
from cachekit.memory.parts import Tensors
from cachekit.memory.table import Table
from cachekit.steps.capture import CAPTURERS, turn_on
from cachekit.steps.failures import Failures
from cachekit.steps.inputs import Inputs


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
        self.checked, self.device, self.length = False, device, int(given["length"])
        self.verdict: Verdict | None = None  # where other processes learn that its check has passed
        self._inputs = inputs = Inputs(given, tables, device)
        self._held = held = {name: tensor.clone() for name, tensor in (state | constants).items()}
        self._state = [held[name] for name in state]
        self._sources = {name: weakref.ref(tensor) for name, tensor in constants.items()}
        self._results = results = [torch.empty(0, device=device)]

        def action() -> None:
            results[0] = step(inputs.given, held)

        self._replay = CAPTURERS[device.type](action, device)

    def __call__(self, given: Tensors, state: Tensors, constants: Tensors, tables: list[Table]) -> torch.Tensor:
        """Writes to `state`, and to the pages in `tables`."""
        with turn_on(self.device):
            self._inputs.load(given, tables)
            for name, tensor in constants.items():
                if self._sources.pop(name, type(None))() is not tensor:
                    self._held[name].copy_(tensor)
                self._sources[name] = weakref.ref(tensor)
            if state:
                torch._foreach_copy_(self._state, list(state.values()))
            self._replay()
            if state:
                torch._foreach_copy_(list(state.values()), self._state)
            return self._results[0].clone()  # the next replay writes there again

    def launch(self) -> None:
        """Replays the bare graph once, with its last inputs."""
        with turn_on(self.device):
            self._replay()


class Replays(dict[Any, Replay]):
    """A model's captured steps, which all its states and calls share. The last was used last."""

    def __init__(self) -> None:
        self.failures = Failures()


def replays_of(model: Any) -> Replays:
    if (known := _replays.get(model)) is None:
        known = _replays.setdefault(model, Replays())
    return known


_replays: "weakref.WeakKeyDictionary[Any, Replays]" = weakref.WeakKeyDictionary()
