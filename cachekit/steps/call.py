"""One step on one cache, and the ways to take it through a graph."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from cachekit.errors import CacheError
from cachekit.hf.core import Core
from cachekit.memory.allocation import to_device
from cachekit.memory.group import Write
from cachekit.memory.parts import Tensors
from cachekit.memory.span import Span
from cachekit.model.convention import Encoded
from cachekit.steps import ops
from cachekit.steps.autocast import autocast_within, no_kept_casts
from cachekit.steps.programs import Function
from cachekit.steps.replay import Replay
from cachekit.steps.traced import Step, held_tensors, padding_mask

Forward = Callable[[], torch.Tensor]


@dataclass
class StepCall:
    model: Any
    step: Step
    core: Core
    given: Tensors  # what changes with each step: tokens or embeds, positions, pads and the length
    encoded: Encoded | None
    width: int  # the columns that the model is told of
    stop: int
    eager: Forward
    extra: int = 0  # tokens at the end of `given` that only fill a replay's size
    fails_eagerly: bool = False  # then no graph is at fault

    @property
    def new(self) -> int:
        return self.given["positions"].shape[-1]

    @property
    def layouts(self) -> tuple[Any, ...]:
        return tuple(sorted((own.layers, own.layout, own.has_survivors) for own in self.core.pager.distinct()))

    @property
    def shapes(self) -> tuple[Any, ...]:
        """All that a graph of it fixes, besides the model and the width."""
        state, constants = held_tensors(self.core, self.encoded)
        return *self.layouts, *[(name, t.shape, t.dtype) for name, t in (self.given | state | constants).items()]

    @property
    def input_shapes(self) -> dict[str, tuple[int, ...]]:
        """Those of `inputs`, with no copy to the device."""
        state, constants = held_tensors(self.core, self.encoded)
        shapes = {name: tuple(tensor.shape) for name, tensor in (self.given | state | constants).items()}
        return shapes if self.step.reach else shapes | {"mask": (*shapes["pads"], self.width)}

    def padded(self, count: int) -> "StepCall":
        """With its last token and position repeated, up to `count`."""
        if count == self.new:
            return self
        given = dict(self.given)
        for name in given.keys() & {"tokens", "embeds", "positions"}:
            axis = given[name].ndim - 1 if name == "positions" else 1
            last = given[name].narrow(axis, self.new - 1, 1)
            given[name] = torch.cat([given[name], *[last] * (count - self.new)], axis)
        return replace(self, given=given, extra=count - self.new)

    @cached_property
    def _on_device(self) -> Tensors:
        given = {name: to_device(tensor, self.model.device) for name, tensor in self.given.items()}
        return _for_step(given, self.step, self.width)

    @property
    def inputs(self) -> Tensors:
        state, constants = held_tensors(self.core, self.encoded)
        return self._on_device | state | constants

    def run(self, function: Function, fixed: bool = False) -> torch.Tensor:
        """With `fixed`, attention sees the cache as it would in a captured step."""
        writes = self._writes(0 if fixed else None)
        for write in writes if fixed else ():
            write.fix(self.width, bool(self.step.reach))
        with ops.bound(_storing(writes)):
            logits = function(self.model, self.inputs)
        return self._taken(writes, logits)

    def capture(self, function: Function) -> Replay:
        """Changes nothing: what the capture writes is dropped."""
        writes, model, step, width = self._writes(0), self.model, self.step, self.width
        store, kind = _storing(writes), self.model.device.type

        def action(given: Tensors, held: Tensors) -> torch.Tensor:
            with ops.bound(store), no_kept_casts(kind):
                return function(model, _for_step(given, step, width) | held)

        tables = [table for write in writes for table in write.fix(width, bool(step.reach))]
        return Replay(action, self.given, *held_tensors(self.core, self.encoded), tables, model.device)

    def replay(self, replay: Replay) -> torch.Tensor:
        writes = self._writes(0)
        tables = [table for write in writes for table in write.tables]
        return self._taken(writes, replay(self.given, *held_tensors(self.core, self.encoded), tables))

    def _writes(self, origin: int | None) -> list[Write]:
        pager = self.core.pager
        groups = sorted(pager.distinct(), key=lambda group: group.layers)
        return [Write(group, self.new, pager.undo, pager.spare, origin=origin) for group in groups]

    def _taken(self, writes: list[Write], logits: torch.Tensor) -> torch.Tensor:
        pager = self.core.pager
        pager.regroup(list(pager.groups), [write.result(write.before.layers, self.extra) for write in writes])
        for part in self.core.parts().values():  # a graph runs none of their Python
            part.length = part.length and self.stop
        return logits[:, : -self.extra] if self.extra else logits

    def checked(self, forward: Forward) -> torch.Tensor:
        """Take the step with `forward` if it agrees with the eager one. If not, nothing has changed."""
        undo = self.core.layers_undo_point()
        try:
            self.fails_eagerly = True
            expected = self.eager().float()
            self.fails_eagerly = False
            undo()
            logits = forward()
            found, expected = (
                t.where(expected.isfinite(), 0) for t in (logits[:, -expected.shape[1] :].float(), expected)
            )
            error = float((found - expected).norm() / expected.norm().clamp(min=1e-20))
            kind = logits.device.type
            casts = torch.is_autocast_enabled(kind) or autocast_within(self.model.modules(), kind)
            if not error < (0.1 if casts or self.model.dtype.itemsize < 4 else 0.005):
                raise CacheError(f"its logits differ from an eager step's by {error:.1%}")
        except BaseException:
            undo()
            raise
        return logits


def _storing(writes: list[Write]) -> ops.Store:
    by_layer = {layer: write for write in writes for layer in write.before.layers}

    def store(layer: int, keys: torch.Tensor, values: torch.Tensor) -> Span:
        if not (write := by_layer[layer]).done:  # its layers are alike
            write.before.check_takes(keys, values)
        return write.add(layer, keys, values, later=True)

    return store


def _for_step(given: Tensors, step: Step, width: int) -> Tensors:
    # Fresh copies have the strides, and the freedom from inference mode, that the graph was traced with.
    inputs = {
        name: torch.empty(t.shape, dtype=t.dtype if name == "embeds" else torch.long, device=t.device).copy_(t)
        for name, t in given.items()
    }
    if step.reach is None:
        inputs["mask"] = padding_mask(inputs, width)
        del inputs["pads"]
    return inputs
