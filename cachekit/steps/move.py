"""One step on one cache, and the ways to take it through a graph."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch

from cachekit.errors import CacheError
from cachekit.layers.cache import Cache
from cachekit.model.convention import Convention
from cachekit.steps import ops
from cachekit.steps.programs import Function
from cachekit.steps.traced import Step
from cachekit.storage.part import Tensors

Forward = Callable[[], torch.Tensor]


@dataclass
class Move:
    model: Any
    convention: Convention
    cache: Cache
    given: Tensors  # what changes with each step: tokens, positions, pads and the cursor
    held: Tensors  # what stays at its address
    width: int
    stop: int
    eager: Forward
    fails_eagerly: bool = False  # then no graph is at fault

    @property
    def new(self) -> int:
        return self.given["tokens"].shape[1]

    @cached_property
    def step(self) -> Step:
        return Step.of(self.convention, self.cache)

    @cached_property
    def inputs(self) -> Tensors:
        # Fresh copies have the strides, and the freedom from inference mode, that the graph was traced with.
        device = self.model.device
        return self._inputs(
            {name: torch.empty(t.shape, dtype=torch.long, device=device).copy_(t) for name, t in self.given.items()}
        )

    def _inputs(self, given: Tensors) -> Tensors:
        columns, length = torch.arange(self.width, device=given["pads"].device), given["cursor"][0].clone()
        mask = ((columns >= given["pads"][:, None]) & (columns < length + self.new)).long()
        return {"tokens": given["tokens"], "positions": given["positions"], "mask": mask, "length": length, **self.held}

    def live(self, function: Function) -> torch.Tensor:
        """The layers count, grow and pack as in an eager step."""
        with ops.bound(self.cache):
            return self.counted(partial(function, self.model, self.inputs))

    def pinned(self, function: Function, given: Tensors) -> torch.Tensor:
        """Only tensors change, so this can be captured."""
        with ops.bound(self.cache, given["cursor"]):
            return function(self.model, self._inputs(given))

    def counted(self, forward: Forward) -> torch.Tensor:
        logits = forward()
        self.cache._count_to(self.stop)
        return logits

    @contextmanager
    def undone(self, only_on_failure: bool = False) -> Iterator[None]:
        snapshot, undo = self.cache._snapshot(ahead=self.new), True
        try:
            yield
            undo = not only_on_failure
        finally:
            if undo:
                self.cache._restore(snapshot)

    def checked(self, forward: Forward) -> torch.Tensor:
        """Take the step with `forward` if it agrees with the eager one. If not, nothing has changed."""
        with self.undone():
            self.fails_eagerly = True
            expected = self.eager()[:, -1].float()
            self.fails_eagerly = False
        with self.undone(only_on_failure=True):
            logits = forward()
            found, expected = (t.where(expected.isfinite(), 0) for t in (logits[:, -1].float(), expected))
            error = float((found - expected).norm() / expected.norm().clamp(min=1e-20))
            exact = self.model.dtype.itemsize >= 4 and not torch.is_autocast_enabled(logits.device.type)
            if not error < (0.005 if exact else 0.1):
                raise CacheError(f"its logits differ from an eager step's by {error:.1%}")
            return logits
