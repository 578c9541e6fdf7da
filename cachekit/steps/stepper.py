"""Runs a step through the best graph at hand, after checking that graph against an eager step."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import torch

from cachekit.errors import CacheError, one_line
from cachekit.layers.cache import Cache
from cachekit.plan.packing import SHORT_STEP
from cachekit.steps import ops, replay
from cachekit.steps.convention import Convention, Encoded
from cachekit.steps.limits import can_replay, obstacle, width_for
from cachekit.steps.programs import Function, Program, program_for, start
from cachekit.steps.settings import Compiling
from cachekit.steps.traced import Step, held_tensors
from cachekit.steps.watch import Reading, Watch
from cachekit.storage.part import Tensors

Forward = Callable[[], torch.Tensor]


def stepper_for(model: Any, cache: Cache, compiling: Compiling) -> "Stepper | None":
    """None where every step will be eager."""
    replays = can_replay(model, cache.plan)
    if compiling.mode is False or not (compiling.mode or replays):
        return None
    if reason := obstacle(model, cache.plan):
        if compiling.mode:
            _give_up(compiling, reason)
        return None
    return Stepper(model, compiling, replays)


class Stepper:
    def __init__(self, model: Any, compiling: Compiling, replays: bool) -> None:
        self.model, self.compiling, self.replays = model, compiling, replays
        self.convention, self.device, self.watch = Convention.of(model), model.device, Watch(model)

    def run(
        self,
        cache: Cache,
        tokens: torch.Tensor,
        positions: torch.Tensor,
        pads: list[int],
        encoded: Encoded | None,
        eager: Forward,
    ) -> torch.Tensor:
        """Feed `[batch, new]` real tokens and return their logits. `eager` does the same without a graph."""
        length, new, reading = cache.get_seq_length(), tokens.shape[1], self.watch.read()
        if reading.training or not max(pads) < length or new > SHORT_STEP or not cache._takes_graph(new):
            return eager()
        cache.plan._sizing.check(length + new)
        replays = self.replays and not reading.hooked and not torch.is_autocast_enabled(self.device.type)
        width = width_for(
            self.model.config, cache.plan._sizing, length + new, replays, self.compiling.config.dynamic is False
        )
        with torch.inference_mode(False), torch.no_grad():
            packed = cache._make_room(new, width) if replays else 0
            given = {"tokens": tokens, "positions": positions, "pads": torch.tensor(pads)}
            given["cursor"] = torch.tensor([length, packed])
            held = held_tensors(cache)
            held |= {
                name: t for name, t in zip(("encoded", "encoded_mask"), encoded or (), strict=False) if t is not None
            }
            move = _Move(self, cache, given, held, width, eager)
            program = self._program(move, reading) if self.compiling.mode else None
            if program is not None and not program.checked:
                return self._try_out(program, move)
            if replays and packed is not None:
                return self._replayed(move, program, reading)
            return eager() if program is None else move.live(program)

    def _program(self, move: "_Move", reading: Reading) -> Program | None:
        kind = self.device.type
        autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        facts = reading.structure, self.model.dtype, self.model.device, autocast, torch.get_num_threads()
        program = program_for(self.model, facts, move.step, move.inputs, self.compiling)
        if program.function is None and program.failure is None:
            with self._attempt(program):
                if self.compiling.mode == "background" and (reading.hooked or autocast):
                    raise CacheError("hooks and autocast do not reach into another process")
                start(program, self.model, move.step, move.inputs, self.compiling)
                program.poll()
        if program.failure is not None and self.compiling.insists:
            _give_up(self.compiling, program.failure)
        return program if program.function is not None else None

    def _try_out(self, program: Program, move: "_Move") -> torch.Tensor:
        with self._attempt(program):
            logits = move.checked(partial(move.live, program))
            program.checked = True
            return logits
        return move.eager()

    @contextmanager
    def _attempt(self, program: Program) -> Iterator[None]:
        try:
            yield
        except _EagerFailure as failure:
            raise failure.error from failure.error.__cause__
        except Exception as error:  # a compiler can fail in any way
            program.function, program.build, program.failure = None, None, one_line(error)[:300]
            _give_up(self.compiling, program.failure, error)

    def _replayed(self, move: "_Move", program: Program | None, reading: Reading) -> torch.Tensor:
        cache, new = move.cache, move.new
        buffers = [*move.held.values(), *(t for part in cache._parts().values() for t in part.tensors.values())]
        key = reading, program, move.width, move.given["positions"].shape, [(t.data_ptr(), t.shape) for t in buffers]
        known = cache._replays.get(new)
        try:
            if known is None or known.key != key:
                cache._replays.pop(new, None)
                with move.undone():
                    function = partial(move.pinned, program or move.step)
                    cache._replays[new] = replay.Replay(key, function, move.given, self.model.device)
            else:
                # The first replay is one position after the capture, where a count frozen in Python shows.
                run = partial(move.counted, partial(known, move.given))
                logits = run() if known.checked else move.checked(run)
                known.checked = True
                return logits
        except _EagerFailure as failure:
            raise failure.error from failure.error.__cause__
        except Exception as error:
            if known is not None and known.key == key and known.checked:
                raise
            self.replays = False
            cache._replays.clear()
            warnings.warn(
                f"cachekit cannot replay this model's step ({one_line(error)[:300]}). It goes on without.", stacklevel=1
            )
        return move.eager()


class _EagerFailure(Exception):
    """The step fails without a graph too, so the fault is not the graph's."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class _Move:
    """One step on one cache, and the ways to take it."""

    def __init__(
        self, stepper: Stepper, cache: Cache, given: Tensors, held: Tensors, width: int, eager: Forward
    ) -> None:
        self.model, self.convention, self.cache, self.eager = stepper.model, stepper.convention, cache, eager
        self.given, self.held, self.width, self.new = given, held, width, given["tokens"].shape[1]
        self.length = cache.get_seq_length()

    @cached_property
    def step(self) -> Step:
        return Step.of(self.convention, self.cache)

    @cached_property
    def inputs(self) -> Tensors:
        # Fresh copies have the strides, and the freedom from inference mode, that the graph was traced with.
        fresh = {"copy": True, "memory_format": torch.contiguous_format}
        return self._inputs({name: t.to(self.model.device, torch.long, **fresh) for name, t in self.given.items()})

    def _inputs(self, given: Tensors) -> Tensors:
        columns, length = torch.arange(self.width, device=given["pads"].device), given["cursor"][0].clone()
        mask = ((columns >= given["pads"][:, None]) & (columns < length + self.new)).long()
        return {"tokens": given["tokens"], "positions": given["positions"], "mask": mask, "length": length, **self.held}

    def live(self, function: Function) -> torch.Tensor:
        with ops.bound(self.cache):
            return self.counted(partial(function, self.model, self.inputs))

    def pinned(self, function: Function, given: Tensors) -> torch.Tensor:
        with ops.bound(self.cache, given["cursor"]):
            return function(self.model, self._inputs(given))

    def counted(self, forward: Forward) -> torch.Tensor:
        logits = forward()
        self.cache._count_to(self.length + self.new)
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
        try:
            with self.undone():
                expected = self.eager()[:, -1].float()
        except Exception as error:
            raise _EagerFailure(error) from None
        with self.undone(only_on_failure=True):
            logits = forward()
            found = logits[:, -1].float().where(expected.isfinite(), 0)
            expected = expected.where(expected.isfinite(), 0)
            error = float((found - expected).norm() / expected.norm().clamp(min=1e-20))
            exact = self.model.dtype.itemsize >= 4 and not torch.is_autocast_enabled(logits.device.type)
            if not error < (0.005 if exact else 0.1):
                raise CacheError(f"its logits differ from an eager step's by {error:.1%}")
            return logits


def _give_up(compiling: Compiling, reason: str, cause: Exception | None = None) -> None:
    if compiling.insists:
        raise CacheError(f"Cannot compile this model's step: {reason}. Pass compile=False.") from cause
    warnings.warn(f"cachekit cannot compile this model's step: {reason}. It goes on without.", stacklevel=1)
