"""A captured graph on an accelerator. It works on buffers of its own, which each step's inputs are copied to."""

import weakref

import numpy as np
import torch

from cachekit.graphs.capture import CAPTURERS, turn_on
from cachekit.graphs.recorder import Recordable, StepInputs
from cachekit.memory.allocation import to_device
from cachekit.memory.pages import Table
from cachekit.memory.parts import Tensors

_ALIGNMENT = 16  # numbers. Compiled kernels assume that their inputs are aligned


class Inputs:
    """Tokens, positions and tables lie in one buffer, so that one copy from the host brings them all."""

    def __init__(self, given: Tensors, tables: list[Table], device: torch.device) -> None:
        """The `tables` have been fixed, and move into the buffer."""
        numbers = {name: tensor for name, tensor in given.items() if not tensor.is_floating_point()}
        tensors = [*numbers.values(), *(table.tensor for table in tables)]
        starts = np.cumsum([0, *(-(-tensor.numel() // _ALIGNMENT) * _ALIGNMENT for tensor in tensors)])
        self._buffer = torch.zeros(starts[-1], dtype=torch.long, device=device)
        places = [start + np.arange(t.numel()).reshape(t.shape) for start, t in zip(starts, tensors, strict=False)]
        views = [
            self._buffer[start : start + t.numel()].view(t.shape).copy_(t)
            for start, t in zip(starts, tensors, strict=False)
        ]
        self._places, self._table_places = dict(zip(numbers, places, strict=False)), places[len(numbers) :]
        self.given = {name: tensor.to(device, copy=True) for name, tensor in given.items() if name not in numbers}
        self.given |= zip(numbers, views, strict=False)
        for table, view in zip(tables, views[len(numbers) :], strict=True):
            table.move(view)

    def load(self, given: Tensors, tables: list[Table]) -> None:
        """Sends each number with its place in the buffer, as most of a table's room is not in use."""
        values = [table.on_host() for table in tables]
        places = [room[:, : rows.shape[1]] for room, rows in zip(self._table_places, values, strict=True)]
        for name, tensor in given.items():
            if name in self._places and tensor.is_cpu:
                places.append(self._places[name])
                values.append(tensor.numpy())
            else:
                self.given[name].copy_(tensor)
        pairs = np.concatenate(places + values, axis=None).astype(np.int64, copy=False).reshape(2, -1)
        self._buffer.index_copy_(0, *to_device(torch.from_numpy(pairs), self._buffer.device).unbind())


class DeviceGraph:
    may_fail = False

    def __init__(self, step: Recordable, inputs: StepInputs, device: torch.device) -> None:
        self.device, self._inputs = device, Inputs(inputs.given, inputs.tables, device)
        self._held = held = {name: tensor.clone() for name, tensor in (inputs.state | inputs.constants).items()}
        self._state = [held[name] for name in inputs.state]
        self._sources = {name: weakref.ref(tensor) for name, tensor in inputs.constants.items()}
        self._results = results = [torch.empty(0, device=device)]
        given = self._inputs.given | held

        def action() -> None:
            results[0] = step(given)

        self._replay = CAPTURERS[device.type](action, device)

    def __call__(self, inputs: StepInputs) -> tuple[torch.Tensor, Tensors]:
        """The logits, and the state after the step."""
        state = {name: own.new_empty(own.shape) for name, own in inputs.state.items()}
        with turn_on(self.device):
            self._inputs.load(inputs.given, inputs.tables)
            for name, tensor in inputs.constants.items():
                if self._sources.pop(name, type(None))() is not tensor:
                    self._held[name].copy_(tensor)
                self._sources[name] = weakref.ref(tensor)
            if state:
                torch._foreach_copy_(self._state, list(inputs.state.values()))
            self._replay()
            if state:
                torch._foreach_copy_(list(state.values()), self._state)
            return self._results[0].clone(), state  # the next replay writes there again

    def launch(self) -> None:
        """Replays the bare graph once, with its last inputs."""
        with turn_on(self.device):
            self._replay()
