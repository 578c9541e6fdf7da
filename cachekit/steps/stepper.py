"""Runs a step through the best graph at hand, after checking that graph against an eager step."""

import warnings
from contextlib import nullcontext
from dataclasses import replace
from functools import lru_cache, partial
from itertools import takewhile
from operator import ge, is_not
from typing import Any

import torch

from cachekit.errors import CacheError, one_line
from cachekit.hf.cache import Cache
from cachekit.hf.core import Core
from cachekit.model.convention import Encoded
from cachekit.model.profile import Profile
from cachekit.model.storage import require_storage
from cachekit.model.walk import Version
from cachekit.plan.packing import SHORT_STEP
from cachekit.steps.autocast import autocast_within
from cachekit.steps.call import Forward, StepCall
from cachekit.steps.experts import graph_loses
from cachekit.steps.failures import is_out_of_memory
from cachekit.steps.limits import can_replay, obstacle, padded_count, reach_for, width_for
from cachekit.steps.programs import Program, program_for
from cachekit.steps.replay import replays_of
from cachekit.steps.settings import Compiling
from cachekit.steps.traced import Step, step_for
from cachekit.steps.trials import is_steady, passes, runs_direct, verdict_on

_KEPT_REPLAYS = 64  # for each model
_SETS_OF_CONSTANTS = 4  # in one state or call


def stepper_for(profile: Profile, cache: Cache, compiling: Compiling) -> "Stepper | None":
    """None where every step will be eager."""
    replays = can_replay(profile.model, cache.plan)
    if compiling.mode is False or not (compiling.mode or replays):
        return None
    if reason := obstacle(profile.model, cache.plan):
        if compiling.mode:
            give_up(compiling, reason)
        return None
    return Stepper(profile, compiling, replays)


class Stepper:
    """Its caller reads the profile's watch before each step."""

    def __init__(self, profile: Profile, compiling: Compiling, replays: bool) -> None:
        self.profile, self.model, self.compiling, self.replays = profile, profile.model, compiling, replays
        self.kind, self.watch = profile.model.device.type, profile.watch
        self.has_replayed = False  # whether the last step was a replay that needed no check
        self._outer_modules = [*takewhile(partial(is_not, self.model), profile.given.modules()), self.model]
        self._has_warned = False
        self._constants: set[tuple[str, int]] = set()
        self._steps: dict[tuple[int, int | None], Step] = {}
        self._random: dict[int, bool] = {}
        self._loses = lru_cache(None)(partial(graph_loses, self.model))  # by the tokens in a step

    def run(
        self,
        cache: Cache,
        tokens: torch.Tensor,
        positions: torch.Tensor,
        pads: list[int],
        encoded: Encoded | None,
        eager: Forward,
    ) -> torch.Tensor:
        """Feed `[batch, new]` real tokens, or their embeddings, and return their logits.

        `eager` does the same without a graph.
        """
        length, new, version = cache.get_seq_length(), tokens.shape[1], self.watch.latest
        self.has_replayed = False
        if not max(pads) < length or new > SHORT_STEP or not _takes_graph(cache, new) or self._has_dropout(version):
            return eager()
        if self._keeps_changing(version):
            return eager()
        core, stop = cache.core, length + new
        core.admit(0, length, new, None)
        core.pager.flush()
        replays = self.replays and not _runs_other_code(version) and not self._loses(len(pads) * padded_count(new))
        if not (replays or self.compiling.mode):
            return eager()
        if version.why_freed:
            raise CacheError(version.why_freed)
        require_storage(tokens, positions)
        room = length + padded_count(new) if replays else stop
        width = width_for(self.model.config, cache.plan.sizing, room, replays, self.compiling.config.dynamic is False)
        if room > stop and room > min(filter(None, (cache.plan.sizing.limit, self.profile.context)), default=room):
            replays, room = False, stop
        # A graph calls the model and not its wrappers, so it takes on their autocast.
        casts = autocast_within(self._outer_modules, self.kind) or nullcontext()
        with torch.inference_mode(False), torch.no_grad(), casts:
            given = {"tokens" if tokens.ndim == 2 else "embeds": tokens, "positions": positions}
            given |= {"pads": torch.tensor(pads, device="cpu"), "length": torch.tensor(length, device="cpu")}
            masked = StepCall(self.model, self._step(core, None), core, given, encoded, width, stop, eager)
            direct = replace(masked, step=self._step(core, reach_for(room)), width=reach_for(room))
            autocast = torch.is_autocast_enabled(self.kind) and torch.get_autocast_dtype(self.kind)
            facts = autocast, version.training, version.numbers
            if version.training and (_runs_other_code(version) or not passes(is_steady, masked, self.watch, facts)):
                return eager()
            calls = [direct, masked] if self._is_direct(direct.padded(room - length), pads, facts) else [masked]
            call, program = calls[0], None
            if self.compiling.mode:
                call, program, logits = self._compiled(calls, facts)
                if logits is not None:
                    return logits
            replays = replays and not any(track.length and track.fills_sinks for track in core.pager.tracks)
            if replays and (logits := self._replayed(call.padded(room - length), program, facts)) is not None:
                return logits
            return eager() if program is None else call.run(program)

    def _step(self, core: Core, reach: int | None) -> Step:
        if (key := (len(core.layers), reach)) not in self._steps:
            self._steps[key] = step_for(self.profile.convention, tuple(layer.spec for layer in core.own_layers), reach)
        return self._steps[key]

    def _has_dropout(self, version: Version) -> bool:
        if version.training not in self._random:
            self._random[version.training] = bool(self.profile.why_random())
        return self._random[version.training]

    def _keeps_changing(self, version: Version) -> bool:
        """Each set of constants takes a graph of its own, which a few steps do not pay for."""
        if len(self._constants) <= _SETS_OF_CONSTANTS:
            self._constants.add((version.numbers, version.objects))
        if len(self._constants) > _SETS_OF_CONSTANTS:
            self.do_without("an attribute of one of its modules keeps changing")
        return len(self._constants) > _SETS_OF_CONSTANTS

    def do_without(self, reason: str) -> None:
        """For a step that no graph can take. Raises or warns once if compiling was asked for."""
        if self.compiling.mode and not self._has_warned:
            give_up(self.compiling, reason)
            self._has_warned = True

    def _is_direct(self, call: StepCall, pads: list[int], facts: tuple[Any, ...]) -> bool:
        version, groups = self.watch.latest, call.core.pager.distinct()
        if _runs_other_code(version) or version.compiled or not all(all(map(ge, group.pads, pads)) for group in groups):
            return False
        return passes(runs_direct, call, self.watch, (*facts, call.layouts, padded_count(call.new), *call.given))

    def _compiled(
        self, calls: list[StepCall], facts: tuple[Any, ...]
    ) -> tuple[StepCall, Program | None, torch.Tensor | None]:
        """The first of `calls` that compiles, and its program. A program's check takes the step, and gives logits."""
        version, autocast = self.watch.latest, facts[0]
        facts = *facts, version.structure, version.objects, self.model.dtype, self.model.device, torch.get_num_threads()
        failures = replays_of(self.model).failures
        for call in calls:
            program = program_for(self.model, facts, call.step, call.input_shapes, self.compiling)
            if not self.compiling.insists and failures.skips(program):
                return call, None, None
            error = None
            try:
                if program.function is None and program.failure is None:
                    if self.compiling.mode == "background" and (version.hooked or autocast):
                        raise CacheError("hooks and autocast do not reach into another process")
                    if self.compiling.mode == "background" and (reason := call.core.plan.why_not_exported):
                        raise CacheError(reason)
                    program.prepare(self.model, call.step, call.inputs, self.compiling)
                if program.function is not None and not program.checked:
                    logits = call.checked(partial(call.run, program))
                    program.checked = True
                    return call, program, logits
            except Exception as caught:  # a compiler can fail in any way
                if call.fails_eagerly or (is_out_of_memory(caught) and self.compiling.insists):
                    raise
                if is_out_of_memory(caught):
                    failures.note(program, caught)
                    return call, None, None
                program.fail(error := caught)
            if program.failure is None:
                return call, program if program.function is not None else None, None
            if program.is_hopeless:
                break
        assert program.failure is not None
        if error is not None or self.compiling.insists:
            give_up(self.compiling, program.failure, error)
        return calls[0], None, None

    def _replayed(self, call: StepCall, program: Program | None, facts: tuple[Any, ...]) -> torch.Tensor | None:
        """None if the step is yet to be taken, as no replay is ready."""
        version, known = self.watch.latest, replays_of(self.model)
        model, sized = _graph_version(version), (*facts, call.width, call.shapes)
        key = model, program, sized
        if (replay := known.pop(key, None)) is not None:
            known[key] = replay
        if replay is not None and replay.checked:
            self.has_replayed = True
            return call.replay(replay)
        # What fails for one batch size or length would fail for the next, and wherever the weights lie.
        form = self.model.dtype, call.layouts, call.new, bool(call.step.reach)
        kind = version.structure, version.objects, program, facts, form
        if replay is None and known.failures.skips(kind):
            return None
        try:
            if replay is not None:
                # The first replay is at another position than the capture, where a count frozen in Python shows.
                logits = call.checked(partial(call.replay, replay))
                replay.checked = replay.length != int(call.given["length"])
                if replay.checked and replay.verdict is not None:
                    replay.verdict.keep()
                known.failures.forget(kind)
                return logits
            others = list(known)
            for old in [other for other in others if other[0] != model] or others[: 1 - _KEPT_REPLAYS]:
                known.pop(old, None)  # frees the graph's memory before the next is captured
            known[key] = replay = call.capture(program or call.step)
            replay.verdict = verdict_on(self.watch, "replays", sized) if program is None else None
            replay.checked = replay.verdict is not None and replay.verdict.passed
        except Exception as error:
            if call.fails_eagerly:
                raise
            known.pop(key, None)
            if known.failures.note(kind, error):
                then = "It will try again later" if is_out_of_memory(error) else "It goes on without"
                warnings.warn(
                    f"cachekit cannot replay this model's step ({one_line(error)[:300]}). {then}.", stacklevel=1
                )
            return None
        if not replay.checked:
            return call.eager()
        known.failures.forget(kind)
        self.has_replayed = True
        return call.replay(replay)


def _graph_version(version: Version) -> tuple[int, ...]:
    """Changes when a module, a tensor or another object of the model is replaced."""
    return version.structure, version.addresses, version.objects


def _runs_other_code(version: Version) -> bool:
    """Within a forward. Code that only makes its inputs has run by then."""
    return version.hooked or any(code.input_step is None for code in version.foreign)


def _takes_graph(cache: Cache, new: int) -> bool:
    """A graph leaves only the last recurrent state, so it cannot serve a step that may be taken back."""
    return all(new == 1 and not getattr(part, "depth", 0) for part in cache.core.parts().values())


def give_up(compiling: Compiling, reason: str, cause: Exception | None = None) -> None:
    if compiling.insists:
        raise CacheError(f"Cannot compile this model's step: {reason}. Pass compile=False.") from cause
    warnings.warn(f"cachekit cannot compile this model's step: {reason}. It goes on without.", stacklevel=1)
