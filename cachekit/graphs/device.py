"""A captured graph on an accelerator. It works on buffers of its own, which each step's inputs are copied to."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from cachekit.graphs.capture import CAPTURERS, ends_a_piece, turn_on
from cachekit.graphs.cuts import Cut, copies_of, sent_to
from cachekit.graphs.hooked import Diverged, HookCalls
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

        self._pauses = pauses = list[tuple[Cut, list[torch.Tensor], list[torch.Tensor]]]()
        self._writes = writes = dict[int, int]()  # to each of their tensors, when it is first met

        def pause(cut: Cut, shown: list[torch.Tensor], going: list[torch.Tensor]) -> list[torch.Tensor]:
            pauses.append((cut, shown, copies := copies_of(going)))
            for own in (*shown, *copies):
                writes.setdefault(id(own), own._version)
            ends_a_piece.get()()
            return copies

        def action() -> None:
            pauses.clear()
            writes.clear()
            with sent_to(pause):
                results[0] = step(given)

        self._replay = CAPTURERS[device.type](action, device)
        self.cuts = [cut for cut, _, _ in pauses]

    def __call__(self, inputs: StepInputs, hooks: HookCalls | None = None) -> tuple[torch.Tensor, Tensors]:
        """The logits, and the state after the step."""
        state = {name: own.new_empty(own.shape) for name, own in inputs.state.items()}
        with turn_on(self.device) as is_unbroken:
            self._inputs.load(inputs.given, inputs.tables)
            for name, tensor in inputs.constants.items():
                if self._sources.pop(name, type(None))() is not tensor:
                    self._held[name].copy_(tensor)
                self._sources[name] = weakref.ref(tensor)
            if state:
                torch._foreach_copy_(self._state, list(inputs.state.values()))
            self._replay(*[partial(self._pause, hooks, {}, is_unbroken)] if hooks and self.cuts else [])
            if state:
                torch._foreach_copy_(list(state.values()), self._state)
            return self._results[0].clone(), state  # the next replay writes there again

    def _pause(self, hooks: HookCalls, lent: dict[int, Any], is_unbroken: Callable[[], bool], place: int) -> None:
        """Hooks get copies, which are theirs to keep. `lent` has the one for each of the graph's tensors, by its id."""
        _, shown, going = self._pauses[place]
        lent.update({id(own): (own, own.clone()) for own in shown if id(own) not in lent})
        given = [lent[id(own)][1] for own in shown]
        in_use = set(map(id, given + hooks.held))
        for own, copy in lent.values():
            if id(copy) in in_use and own._version != self._writes[id(own)]:  # the model may have written to it
                copy.data.copy_(own)
        results = hooks(given)
        if not is_unbroken():
            raise Diverged
        lent.update({id(own): (own, result) for own, result in zip(going, results, strict=True)})
        in_use.update(map(id, results))
        if pairs := [(own, copy) for own, copy in lent.values() if id(copy) in in_use]:
            torch._foreach_copy_([own.data for own, _ in pairs], [copy for _, copy in pairs])

    def launch(self) -> None:
        """Replays the bare graph once, with its last inputs."""
        with turn_on(self.device):
            self._replay()
