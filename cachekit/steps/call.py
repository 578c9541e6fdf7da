"""One step on one cache, and the ways to take it through a graph."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from cachekit.errors import CacheError
from cachekit.hf.core import Core
from cachekit.memory.group import Write
from cachekit.memory.parts import Tensors
from cachekit.model.convention import Convention, Encoded
from cachekit.steps import ops
from cachekit.steps.programs import Function
from cachekit.steps.replay import Replay
from cachekit.steps.traced import Step, held_tensors

Forward = Callable[[], torch.Tensor]


@dataclass
class StepCall:
    model: Any
    convention: Convention
    core: Core
    given: Tensors  # what changes with each step: tokens, positions, pads and the length
    encoded: Encoded | None
    width: int  # of the mask
    stop: int
    eager: Forward
    fails_eagerly: bool = False  # then no graph is at fault

    @property
    def new(self) -> int:
        return self.given["tokens"].shape[1]

    @cached_property
    def step(self) -> Step:
        return Step(self.convention, tuple(layer.spec for layer in self.core.own_layers))

    @cached_property
    def _on_device(self) -> Tensors:
        # Fresh copies have the strides, and the freedom from inference mode, that the graph was traced with.
        device = self.model.device
        given = {name: torch.empty(t.shape, dtype=torch.long, device=device).copy_(t) for name, t in self.given.items()}
        return _with_mask(given, self.width)

    @property
    def inputs(self) -> Tensors:
        state, constants = held_tensors(self.core, self.encoded)
        return self._on_device | state | constants

    def run(self, function: Function) -> torch.Tensor:
        """The pager grows and packs as in an eager step."""
        with ops.bound(self.core.pager.update):
            return self._counted(function(self.model, self.inputs))

    def capture(self, function: Function) -> Replay:
        """Changes nothing: what the capture writes is dropped."""
        writes, model, width = self._writes(), self.model, self.width
        by_layer = {layer: write for write in writes for layer in write.before.layers}

        def step(given: Tensors, held: Tensors) -> torch.Tensor:
            with ops.bound(lambda layer, keys, values: by_layer[layer].add(layer, keys, values)):
                return function(model, _with_mask(given, width) | held)

        tables = [table for write in writes for table in write.fix(width)]
        return Replay(step, self.given, *held_tensors(self.core, self.encoded), tables, model.device)

    def replay(self, replay: Replay) -> torch.Tensor:
        writes, pager = self._writes(), self.core.pager
        tables = [table for write in writes for table in write.tables]
        logits = replay(self.given, *held_tensors(self.core, self.encoded), tables)
        pager.regroup(list(pager.groups), [write.result(write.before.layers) for write in writes])
        return self._counted(logits)

    def _writes(self) -> list[Write]:
        pager = self.core.pager
        groups = sorted(pager.distinct(), key=lambda group: group.layers)
        return [Write(group, self.new, pager.undo, pager.spare, origin=0) for group in groups]

    def _counted(self, logits: torch.Tensor) -> torch.Tensor:
        for part in self.core.parts().values():  # a graph runs none of their Python
            part.length = part.length and self.stop
        return logits

    def checked(self, forward: Forward) -> torch.Tensor:
        """Take the step with `forward` if it agrees with the eager one. If not, nothing has changed."""
        undo = self.core.layers_undo_point()
        try:
            self.fails_eagerly = True
            expected = self.eager()[:, -1].float()
            self.fails_eagerly = False
            undo()
            logits = forward()
            found, expected = (t.where(expected.isfinite(), 0) for t in (logits[:, -1].float(), expected))
            error = float((found - expected).norm() / expected.norm().clamp(min=1e-20))
            exact = self.model.dtype.itemsize >= 4 and not torch.is_autocast_enabled(logits.device.type)
            if not error < (0.005 if exact else 0.1):
                raise CacheError(f"its logits differ from an eager step's by {error:.1%}")
        except BaseException:
            undo()
            raise
        return logits


def _with_mask(given: Tensors, width: int) -> Tensors:
    columns, length = torch.arange(width, device=given["pads"].device), given["length"].clone()
    mask = ((columns >= given["pads"][:, None]) & (columns < length + given["tokens"].shape[1])).long()
    return {"tokens": given["tokens"], "positions": given["positions"], "mask": mask, "length": length}
