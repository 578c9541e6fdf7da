"""Captures a step on the device and replays it."""

import threading
import warnings
import weakref
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from cachetools import LRUCache

from cachekit.graphs import ops
from cachekit.graphs.autocast import no_kept_casts
from cachekit.graphs.call import StepCall
from cachekit.graphs.capture import CAPTURERS, turn_on
from cachekit.graphs.programs import Program
from cachekit.graphs.traced import Step
from cachekit.graphs.trials import new_verdict, shared_verdict
from cachekit.kernels.verdicts import Verdict
from cachekit.memory.allocation import to_device
from cachekit.memory.pages import Table
from cachekit.memory.parts import Tensors

_ALIGNMENT = 16  # numbers. Compiled kernels assume that their inputs are aligned
_KEPT = 64  # replays for each model, which all its states and calls share
_replays: "weakref.WeakKeyDictionary[Any, LRUCache[Any, Replay]]" = weakref.WeakKeyDictionary()
_lock = threading.RLock()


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


class Replay:
    """A step that reads its pages from tables and all else from buffers of its own, so it serves any cache."""

    def __init__(self, call: StepCall, step: Step, program: Program | None) -> None:
        """Captures `call`, and changes nothing: what the capture writes is dropped."""
        self.step, self.program, self.device = step, program, call.model.device
        self.key = _key(call, step, program)
        # What a compiler builds is checked in every process.
        self.verdict = Verdict(self.device) if program else new_verdict(call, "replay", self.key[-1])
        self._captured_at = call.length

        model, width, writes = call.model, call.width, call.fixed_writes(step)
        function, kind = program.forward if program else step, self.device.type
        tables = [table for write in writes for table in write.tables]
        self._inputs = inputs = Inputs(call.given(call.count), tables, self.device)
        self._held = held = {name: tensor.clone() for name, tensor in (call.state | call.constants).items()}
        self._state = [held[name] for name in call.state]
        self._sources = {name: weakref.ref(tensor) for name, tensor in call.constants.items()}
        self._results = results = [torch.empty(0, device=self.device)]

        def action() -> None:
            with ops.bound(writes), no_kept_casts(kind):
                results[0] = function(model, step.inputs(inputs.given, width) | held)

        self._replay = CAPTURERS[kind](action, self.device)

    def __call__(self, call: StepCall) -> torch.Tensor:
        """Takes the step."""
        writes, state = call.writes(call.count), list(call.state.values())
        with turn_on(self.device):
            self._inputs.load(call.given(call.count), [table for write in writes for table in write.tables])
            for name, tensor in call.constants.items():
                if self._sources.pop(name, type(None))() is not tensor:
                    self._held[name].copy_(tensor)
                self._sources[name] = weakref.ref(tensor)
            if state:
                torch._foreach_copy_(self._state, state)
            self._replay()
            if state:
                torch._foreach_copy_(state, self._state)
            logits = self._results[0].clone()  # the next replay writes there again
        return call.finish(writes, logits, call.count)

    def run_first(self, call: StepCall) -> torch.Tensor | None:
        """Takes the step before the check has passed. None, with nothing changed, if the replay is wrong."""
        # A count that was frozen in Python shows only at another position than the capture's.
        if call.length == self._captured_at:
            return call.eager()
        expected, kind = call.eager_logits(), _kind(call, self.step, self.program)
        with _guard(kind), call.taken_back(only_on_error=True):
            call.require_near(logits := self(call), expected)
            kind.keep()
            self.verdict.keep()
            return logits
        with _lock:
            replays_of(call.model).pop(self.key, None)
        return None

    def launch(self) -> None:
        """Replays the bare graph once, with its last inputs."""
        with turn_on(self.device):
            self._replay()


def replay_for(call: StepCall, step: Step, program: Program | None) -> Replay | None:
    """The model's replay for this call, which is captured now if there is none. None if that fails."""
    key, known = _key(call, step, program), replays_of(call.model)
    with _lock:
        if key in known:
            return known[key]
    if (kind := _kind(call, step, program)).skips():
        return None
    with _lock:  # free old graphs' memory before the next is captured
        for stale in [other for other in known if other[0] != key[0]]:
            del known[stale]
        if len(known) == _KEPT:
            known.popitem()
    with _guard(kind):
        replay = Replay(call, step, program)
        with _lock:
            known[key] = replay
        if replay.verdict.passed:
            kind.keep()
        return replay
    return None


def replays_of(model: Any) -> "LRUCache[Any, Replay]":
    return _replays.setdefault(model, LRUCache(_KEPT))


def _key(call: StepCall, step: Step, program: Program | None) -> tuple[Any, ...]:
    """Its first part changes when a module, a tensor or another object of the model is replaced."""
    model = call.version.structure, call.version.addresses, call.version.objects
    return model, program, (call.facts, bool(step.reach), step.reach or call.width, call.shapes)


def _kind(call: StepCall, step: Step, program: Program | None) -> Verdict:
    """What fails for one batch size or length would fail for the next, and each failed capture leaks memory."""
    facts = "replay", program, call.model.dtype, call.layouts, call.count, bool(step.reach)
    return shared_verdict(call, *facts, on_disk=False)


def _guard(kind: Verdict) -> AbstractContextManager[None]:
    def report(reason: str, error: Exception) -> None:
        then = "It goes on without" if kind.failure else "It will try again later"
        warnings.warn(f"cachekit cannot replay this model's step ({reason}). {then}.", stacklevel=1)

    return kind.guard(report, waits_for_memory=True)
