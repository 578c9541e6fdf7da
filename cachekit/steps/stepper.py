"""Runs a step through the best graph at hand, after checking that graph against an eager step."""

import warnings
from functools import partial

import torch

from cachekit.errors import CacheError, one_line
from cachekit.hf.cache import Cache
from cachekit.model.convention import Encoded
from cachekit.model.profile import Profile
from cachekit.model.watch import Reading
from cachekit.plan.packing import SHORT_STEP
from cachekit.steps.call import Forward, StepCall
from cachekit.steps.limits import can_replay, obstacle, width_for
from cachekit.steps.programs import Program, program_for
from cachekit.steps.replay import replays_of
from cachekit.steps.settings import Compiling
from cachekit.steps.traced import held_tensors

_KEPT_REPLAYS = 8  # for each model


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
        if reading.training or not max(pads) < length or new > SHORT_STEP or not _takes_graph(cache, new):
            return eager()
        core, stop = cache.core, length + new
        core.admit(0, length, new, None)
        core.pager.flush()
        replays = self.replays and not (reading.hooked or reading.foreign) and not torch.is_autocast_enabled(self.kind)
        width = width_for(self.model.config, cache.plan.sizing, stop, replays, self.compiling.config.dynamic is False)
        with torch.inference_mode(False), torch.no_grad():
            numbers = {"pads": torch.tensor(pads, device="cpu"), "length": torch.tensor(length, device="cpu")}
            given = {"tokens": tokens, "positions": positions, **numbers}
            call = StepCall(self.model, self.convention, core, given, encoded, width, stop, eager)
            program = self._program(call, reading) if self.compiling.mode else None
            if program is not None and not program.checked:
                return self._try_out(program, call)
            if replays and not any(track.length and track.fills_sinks for track in core.pager.tracks):
                return self._replayed(call, program, reading)
            return eager() if program is None else call.run(program)

    def _program(self, call: StepCall, reading: Reading) -> Program | None:
        autocast = torch.is_autocast_enabled(self.kind) and torch.get_autocast_dtype(self.kind)
        facts = reading.structure, self.model.dtype, self.model.device, autocast, torch.get_num_threads()
        program = program_for(self.model, facts, call.step, call.inputs, self.compiling)
        if program.function is None and program.failure is None:
            try:
                if self.compiling.mode == "background" and (reading.hooked or autocast):
                    raise CacheError("hooks and autocast do not reach into another process")
                program.prepare(self.model, call.step, call.inputs, self.compiling)
            except Exception as error:
                give_up(self.compiling, program.fail(error), error)
        if program.failure is not None and self.compiling.insists:
            give_up(self.compiling, program.failure)
        return program if program.function is not None else None

    def _try_out(self, program: Program, call: StepCall) -> torch.Tensor:
        try:
            logits = call.checked(partial(call.run, program))
        except Exception as error:  # a compiler can fail in any way
            if call.fails_eagerly:
                raise
            give_up(self.compiling, program.fail(error), error)
            return call.eager()
        program.checked = True
        return logits

    def _replayed(self, call: StepCall, program: Program | None, reading: Reading) -> torch.Tensor:
        groups = sorted((group.layers, group.layout) for group in call.core.pager.distinct())
        state, constants = held_tensors(call.core, call.encoded)
        shapes = tuple((name, tensor.shape, tensor.dtype) for name, tensor in (call.given | state | constants).items())
        model, known = (reading.structure, reading.addresses), replays_of(self.model)
        key = model, program, call.width, tuple(groups), shapes
        if (replay := known.pop(key, None)) is not None:
            known[key] = replay
            if replay.checked:
                return call.replay(replay)
        try:
            if replay is not None:
                # The first replay is at another position than the capture, where a count frozen in Python shows.
                logits = call.checked(partial(call.replay, replay))
                replay.checked = replay.length != int(call.given["length"])
                return logits
            others = list(known)
            for old in [other for other in others if other[0] != model] or others[: 1 - _KEPT_REPLAYS]:
                known.pop(old, None)  # frees the graph's memory before the next is captured
            known[key] = call.capture(program or call.step)
        except Exception as error:
            if call.fails_eagerly:
                raise
            self.replays = False
            known.pop(key, None)
            reason = one_line(error)[:300]
            warnings.warn(f"cachekit cannot replay this model's step ({reason}). It goes on without.", stacklevel=1)
        return call.eager()


def _takes_graph(cache: Cache, new: int) -> bool:
    """A graph leaves only the last recurrent state, so it cannot serve a step that may be taken back."""
    return all(new == 1 and not getattr(part, "depth", 0) for part in cache.core.parts().values())


def give_up(compiling: Compiling, reason: str, cause: Exception | None = None) -> None:
    if compiling.insists:
        raise CacheError(f"Cannot compile this model's step: {reason}. Pass compile=False.") from cause
    warnings.warn(f"cachekit cannot compile this model's step: {reason}. It goes on without.", stacklevel=1)
