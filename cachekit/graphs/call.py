"""One step on one cache: what a graph is given, and how its result becomes part of the cache."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from operator import attrgetter, ge
from typing import Any

import numpy as np
import torch

from cachekit.errors import CacheError
from cachekit.graphs import ops
from cachekit.graphs.autocast import autocast_dtype, autocast_within
from cachekit.graphs.cuts import Cut, Cutting
from cachekit.graphs.hidden import Layers
from cachekit.graphs.limits import reach_for
from cachekit.graphs.recorder import StepInputs
from cachekit.graphs.traced import Step, by_part, held_tensors, past_of
from cachekit.hf.core import Core
from cachekit.hf.mixing import Mix
from cachekit.hf.module_calls import taken_over
from cachekit.memory.allocation import copy_of, to_device
from cachekit.memory.group import Write
from cachekit.memory.parts import FixedState, Tensors
from cachekit.model.adapters import Names
from cachekit.model.frozen import Frozen
from cachekit.model.profile import Encoded, Profile

Forward = Callable[[], torch.Tensor]
Function = Callable[[Any, Tensors], torch.Tensor]  # a `Step`, or what a compiler has made of one


@dataclass
class StepCall:
    profile: Profile
    core: Core
    tokens: torch.Tensor  # or their embeddings
    positions: torch.Tensor
    pads: list[int]
    length: int  # of the cache before the step
    encoded: Encoded | None
    eager: Forward
    width: int  # of the mask, if the step needs one
    replays: bool  # whether a replay may take it
    count: int  # the tokens that a replay is given
    is_padded: bool  # see `Step`
    frozen: Frozen | None = None  # the model, if its graphs are cut at its hooks
    hidden_layers: Layers = ()
    mix: Mix | None = None

    def __post_init__(self) -> None:
        self.model, self.version, self.new = self.profile.model, self.profile.watch.latest, self.tokens.shape[1]
        self.reach = reach_for(self.length + self.count)
        self.shift = self.width - self.length - self.count if self.is_padded else 0  # columns of padding for all rows
        self.cuts: list[Cut] = []  # that its trials have met
        self.is_trial = self.has_diverged = False
        self._read_cache()

    def _read_cache(self) -> None:
        self.groups = sorted(self.core.pager.distinct(), key=attrgetter("layers"))
        self.state, self.constants = held_tensors(self.core, self.encoded, self.new - 1)

    # What a graph of it depends on.

    @property
    def facts(self) -> tuple[Any, ...]:
        """How the model computes, in the same words in every process."""
        return (
            autocast_dtype(self.model.device.type),
            self.version.training,
            self.version.numbers,
            self._hooks,
            self.extras,
        )

    @property
    def extras(self) -> tuple[Layers, tuple[Names, ...]]:
        """As a `Step` takes them."""
        return self.hidden_layers, self.mix.adapters if self.mix else ()

    @property
    def _hooks(self) -> Any:
        """A graph that is cut serves any hooks in those places. A compiler's has the very hooks in it."""
        return self.version.cuts if self.frozen else self.version.hooked and self.version.structure

    @property
    def layouts(self) -> tuple[Any, ...]:
        return tuple([(group.layers, group.layout, group.has_survivors) for group in self.groups])

    @property
    def shapes(self) -> tuple[Any, ...]:
        """All that a replay fixes, besides the model and the width."""
        tokens = len(self.tokens), self.count, self.tokens.shape[2:], self.tokens.dtype
        held = [(name, tensor.shape, tensor.dtype) for name, tensor in (self.state | self.constants).items()]
        return tokens, self.positions.shape[:-1], self.layouts, *held

    @property
    def stores_padding(self) -> bool:
        """Then only a mask can hide it."""
        return not all(all(map(ge, group.pads, self.pads)) for group in self.groups)

    # Taking it.

    def given(self, count: int) -> Tensors:
        """What changes with each step. The last token and position are repeated up to `count`."""
        return {
            "tokens" if self.tokens.ndim == 2 else "embeds": _padded(self.tokens, 1, count),
            "positions": _padded(self.positions, -1, count),
            "pads": torch.from_numpy(np.array(self.pads, np.int64) + self.shift),
            "length": torch.from_numpy(np.array(self.length + self.shift, np.int64)),
        } | ({"adapter": torch.from_numpy(np.array(self.mix.places, np.int64))} if self.mix else {})

    def inputs(self, step: Step, count: int) -> Tensors:
        device = self.model.device
        given = {name: to_device(tensor, device) for name, tensor in self.given(count).items()}
        return (
            step.inputs(given, self.width) | {name: copy_of(own) for name, own in self.state.items()} | self.constants
        )

    def run(self, step: Step, function: Function, as_captured: bool = False) -> torch.Tensor:
        writes = self.fixed_writes(step, self.new) if as_captured else self.writes(self.new, are_fixed=False)
        with ops.bound(writes):
            logits = function(self.model, inputs := self.inputs(step, self.new))
        return self.finish(writes, logits, {name: inputs[name] for name in self.state}, self.new)

    def writes(self, count: int, are_fixed: bool = True) -> list[Write]:
        pager, origin = self.core.pager, -self.shift if are_fixed else None
        return [Write(group, count, pager.undo, pager.spare, origin=origin) for group in self.groups]

    def fixed_writes(self, step: Step, count: int) -> list[Write]:
        """Through these, attention sees the cache only as tables that other steps' can be loaded into."""
        writes = self.writes(count)
        for write in writes:
            write.fix(step.reach or self.width, direct=bool(step.reach))
        return writes

    def replay_inputs(self, writes: list[Write]) -> StepInputs:
        tables = [table for write in writes for table in write.tables]
        return StepInputs(self.given(self.count), self.state, self.constants, tables)

    def finish(self, writes: list[Write], logits: torch.Tensor, state: Tensors, count: int) -> torch.Tensor:
        """Keep the real tokens among the `count` that were written, and return their logits."""
        pager, extra, held = self.core.pager, count - self.new, by_part(state)
        pager.regroup(list(pager.groups), [write.result(write.before.layers, extra) for write in writes])
        for path, part in self.core.parts().items():  # a graph runs none of their Python
            part.length = part.length and self.length + self.new
            if path in held and isinstance(part, FixedState):
                part.hold(held[path])
                past = [held[past_of(path, at)] for at in range(self.new - 1)]
                part.past = {name: [own[name] for own in past] for name in held[path] if past}
        return logits[:, :-extra] if extra else logits

    # Checking a graph against the eager step.

    @contextmanager
    def taken_back(self, only_on_error: bool = False) -> Iterator[None]:
        """Unless it is `only_on_error`, the block is a trial, which calls no hook at which a graph would be cut."""
        was_trial, self.is_trial = self.is_trial, self.is_trial or not only_on_error
        undo, undoes = self.core.layers_undo_point(), True
        self._read_cache()
        tracks = () if only_on_error else self.core.pager.tracks
        with ExitStack() as withheld:
            for page in {page for track in tracks for page in track.exact.pages[-1:]}:
                withheld.enter_context(page.withheld())
            if self.frozen and not only_on_error:
                withheld.enter_context(taken_over(around=Cutting(self.profile.watch.modules, self.cuts)))
            try:
                yield
                undoes = not only_on_error
            finally:
                self.is_trial = was_trial
                if undoes:
                    undo()
                    self._read_cache()

    def eager_logits(self) -> torch.Tensor:
        """Changes nothing. Call it outside a verdict's guard, as an error here is no graph's fault."""
        with self.taken_back():
            return self.eager().float()

    def eager_cuts(self) -> list[Cut]:
        cuts = self.cuts = list[Cut]()
        self.eager_logits()
        return cuts.copy()

    def require_near(self, logits: torch.Tensor, expected: torch.Tensor) -> None:
        """For what a compiler or a driver has built. Only its logits can be seen, with all layers' rounding in them."""
        found, expected = (t.where(expected.isfinite(), 0) for t in (logits[:, -expected.shape[1] :].float(), expected))
        error = float((found - expected).norm() / expected.norm().clamp(min=1e-20))
        kind = logits.device.type
        casts = torch.is_autocast_enabled(kind) or autocast_within(self.model.modules(), kind)
        if not error < (0.1 if casts or self.model.dtype.itemsize < 4 else 0.005):
            raise CacheError(f"its logits differ from an eager step's by {error:.1%}")


def _padded(tensor: torch.Tensor, axis: int, count: int) -> torch.Tensor:
    if not (missing := count - tensor.shape[axis]):
        return tensor
    return torch.cat([tensor, *[tensor.narrow(axis, -1, 1)] * missing], axis)
