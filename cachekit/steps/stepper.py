"""Runs a step through the best graph at hand, after checking that graph against an eager step."""

import warnings
from functools import partial

import torch

from cachekit.errors import CacheError, one_line
from cachekit.layers.cache import Cache
from cachekit.model.convention import Encoded
from cachekit.model.profile import Profile
from cachekit.model.watch import Reading
from cachekit.plan.packing import SHORT_STEP
from cachekit.steps.limits import can_replay, obstacle, width_for
from cachekit.steps.move import Forward, Move
from cachekit.steps.programs import Program, program_for
from cachekit.steps.replay import Replay
from cachekit.steps.settings import Compiling
from cachekit.steps.traced import held_tensors


def stepper_for(profile: Profile, cache: Cache, compiling: Compiling) -> "Stepper | None":
    """None where every step will be eager."""
    replays = can_replay(profile.model, cache.plan)
    if compiling.mode is False or not (compiling.mode or replays):
        return None
    if reason := profile.why_foreign() if profile.prepares_inputs else obstacle(profile.model, cache.plan):
        if compiling.mode:
            give_up(compiling, reason)
        return None
    return Stepper(profile, compiling, replays)


class Stepper:
    """Its caller reads the profile's watch before each step."""

    def __init__(self, profile: Profile, compiling: Compiling, replays: bool) -> None:
        self.model, self.compiling, self.replays = profile.model, compiling, replays
        self.convention, self.kind, self.watch = profile.convention, profile.model.device.type, profile.watch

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
        length, new, reading = cache.get_seq_length(), tokens.shape[1], self.watch.latest
        if reading.training or not max(pads) < length or new > SHORT_STEP or not cache._takes_graph(new):
            return eager()
        cache.plan._sizing.check(stop := length + new)
        replays = self.replays and not (reading.hooked or reading.foreign) and not torch.is_autocast_enabled(self.kind)
        width = width_for(self.model.config, cache.plan._sizing, stop, replays, self.compiling.config.dynamic is False)
        with torch.inference_mode(False), torch.no_grad():
            packed = cache._make_room(new, width) if replays else None
            cursor = torch.tensor([length, packed or 0], device="cpu")
            given = {"tokens": tokens, "positions": positions, "pads": cursor.new_tensor(pads), "cursor": cursor}
            move = Move(self.model, self.convention, cache, given, held_tensors(cache, encoded), width, stop, eager)
            program = self._program(move, reading) if self.compiling.mode else None
            if program is not None and not program.checked:
                return self._try_out(program, move)
            if packed is not None:
                return self._replayed(move, program, reading)
            return eager() if program is None else move.live(program)

    def _program(self, move: Move, reading: Reading) -> Program | None:
        autocast = torch.is_autocast_enabled(self.kind) and torch.get_autocast_dtype(self.kind)
        facts = reading.structure, self.model.dtype, self.model.device, autocast, torch.get_num_threads()
        program = program_for(self.model, facts, move.step, move.inputs, self.compiling)
        if program.function is None and program.failure is None:
            try:
                if self.compiling.mode == "background" and (reading.hooked or autocast):
                    raise CacheError("hooks and autocast do not reach into another process")
                program.prepare(self.model, move.step, move.inputs, self.compiling)
            except Exception as error:
                give_up(self.compiling, program.fail(error), error)
        if program.failure is not None and self.compiling.insists:
            give_up(self.compiling, program.failure)
        return program if program.function is not None else None

    def _try_out(self, program: Program, move: Move) -> torch.Tensor:
        try:
            logits = move.checked(partial(move.live, program))
        except Exception as error:  # a compiler can fail in any way
            if move.fails_eagerly:
                raise
            give_up(self.compiling, program.fail(error), error)
            return move.eager()
        program.checked = True
        return logits

    def _replayed(self, move: Move, program: Program | None, reading: Reading) -> torch.Tensor:
        cache = move.cache
        buffers = [*move.held.values(), *(t for part in cache._parts().values() for t in part.tensors.values())]
        model = reading.structure, reading.addresses
        key = model, program, move.width, move.given["positions"].shape, [(t.data_ptr(), t.shape) for t in buffers]
        if (known := cache._replays.get(move.new)) is not None and known.key != key:
            known = cache._replays[move.new] = None  # frees the graph's memory before the next is captured
        if known is not None and known.checked:
            return move.counted(partial(known, move.given))
        try:
            if known is not None:
                # The first replay is one position after the capture, where a count frozen in Python shows.
                logits = move.checked(partial(move.counted, partial(known, move.given)))
                known.checked = True
                return logits
            with move.undone():
                function = partial(move.pinned, program or move.step)
                cache._replays[move.new] = Replay(key, function, move.given, self.model.device)
        except Exception as error:
            if move.fails_eagerly:
                raise
            self.replays = False
            cache._replays.clear()
            reason = one_line(error)[:300]
            warnings.warn(f"cachekit cannot replay this model's step ({reason}). It goes on without.", stacklevel=1)
        return move.eager()


def give_up(compiling: Compiling, reason: str, cause: Exception | None = None) -> None:
    if compiling.insists:
        raise CacheError(f"Cannot compile this model's step: {reason}. Pass compile=False.") from cause
    warnings.warn(f"cachekit cannot compile this model's step: {reason}. It goes on without.", stacklevel=1)
