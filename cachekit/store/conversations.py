"""What the patch keeps when it has no store: each call's sequence, for the call that goes on from it.

Reuse ends only where a kept reply or prompt does, or just before the prompt's end. So a caller who times calls cannot
find out another's text token by token.
"""

import atexit
import os
import threading
import time
import weakref
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from cachekit.engine.costs import has_experts
from cachekit.engine.engine import Engine
from cachekit.engine.prefill import Prefilled, prefill_from
from cachekit.engine.regime import can_stop, regime_of
from cachekit.engine.resume import resumed
from cachekit.graphs.autocast import autocast_dtype
from cachekit.hf.contents import Contents
from cachekit.memory.allocation import free_memory
from cachekit.memory.sequence import EMPTY, Sequence, bytes_held, nbytes_of, trimmed
from cachekit.model.identity import Identity
from cachekit.model.profile import Profile
from cachekit.model.wrappers import is_sharded
from cachekit.prompts.prompt import Prompt, Row, rows_of
from cachekit.store.prefixes import may_keep, memory_name, wait_for

MOST_BYTES, _SHARE_OF_FREE, _MOST_CALLS = 1 << 30, 0.1, 32
IDLE_SECONDS = 600
_REWRITTEN = 8  # tokens at a prompt's end, which a chat template may write otherwise in the next turn
# Fewer tokens are computed as quickly as all weights are read twice. Experts and accelerators need more.
LEAST_TOKENS, _LEAST_WHERE_QUICK = 32, 256


@dataclass(eq=False)
class _Kept:
    model: "weakref.ref[Any]"
    identity: Identity
    memory: str
    hashes: np.ndarray
    sequences: tuple[Sequence, ...]
    used_at: float = field(default_factory=time.monotonic)


class Conversations:
    """A process has one. `epoch` tells a call that it has been cleared since that began."""

    def __init__(self) -> None:
        self.epoch = 0
        self._begin()

    def _begin(self) -> None:
        self._lock, self._kept = threading.RLock(), tuple[_Kept, ...]()  # newest first
        self._timer: threading.Timer | None = None

    @property
    def nbytes(self) -> int:
        return bytes_held(sequence for own in self._kept for sequence in own.sequences)

    def clear(self) -> None:
        with self._lock:
            self._kept, self.epoch = (), self.epoch + 1
            self.let_go()

    def beginnings(self, model: Any, memory: str, row: Row) -> list[tuple[_Kept, Sequence]]:
        """The sequences that `row` begins with, longest first. The weights may have changed since."""
        found = [
            (own, sequence)
            for own in self._kept
            if own.model() is model and own.memory == memory
            for sequence in own.sequences
            if np.array_equal(own.hashes[: sequence.length], row.hashes[: sequence.length])
        ]
        return sorted(found, key=lambda pair: (-pair[1].length, pair[1].logits is None))

    def model_is(self, identity: Identity) -> None:
        """Let go of what it computed when it was otherwise."""
        with self._lock:
            self._kept = tuple(
                own for own in self._kept if own.identity.model != identity.model or own.identity == identity
            )

    def keep(self, new: _Kept, device: torch.device, epoch: int) -> None:
        with self._lock:
            if epoch == self.epoch:
                self.model_is(new.identity)
                self._kept = _that_fit([new, *self._kept], self._room(device))
                self.let_go()

    def _room(self, device: torch.device) -> float:
        return min(MOST_BYTES, _SHARE_OF_FREE * (free_memory(device) + self.nbytes))

    def let_go(self, *_: Any) -> None:
        """Of what has been idle or has lost its model. It runs again when the next may be due."""
        with self._lock:
            now = time.monotonic()
            self._kept = tuple(
                own for own in self._kept if own.model() is not None and now - own.used_at < IDLE_SECONDS
            )
            if self._timer is not None:
                self._timer.cancel()
            self._timer = None
            if self._kept:
                self._timer = threading.Timer(min(own.used_at for own in self._kept) + IDLE_SECONDS - now, self.let_go)
                self._timer.daemon = True
                with suppress(RuntimeError):  # Python is exiting
                    self._timer.start()


def _that_fit(newest_first: list[_Kept], room: float) -> tuple[_Kept, ...]:
    fitting, held = list[_Kept](), set[Any]()
    for own in newest_first:
        added = {block for sequence in own.sequences for block in sequence.blocks_of_memory} - held
        logits = sum(sequence.logits.nbytes for sequence in own.sequences if sequence.logits is not None)
        if (nbytes := sum(map(nbytes_of, added)) + logits + own.hashes.nbytes) <= room:
            fitting, held, room = [*fitting, own], held | added, room - nbytes
    return tuple(fitting[:_MOST_CALLS])


CONVERSATIONS = Conversations()
atexit.register(CONVERSATIONS.clear)  # later, when the models go, `let_go` could no longer run
if hasattr(os, "register_at_fork"):  # a child has no timer, and another thread may have held the lock
    os.register_at_fork(after_in_child=CONVERSATIONS._begin)


def can_converse(engine: Engine, prompt: Prompt, reply: int, wish: bool | None) -> bool:
    """For a call with one sequence and no cache of its own, which may make `reply` tokens."""
    profile, version = engine.profile, engine.profile.watch.latest
    if wish is None:  # a device's memory is precious, and packed keys would give another reply than a new prefill
        wish = profile.device.type == "cpu" and not engine.cache.plan.packing
    if not wish:
        return False
    is_plain = not (version.foreign or version.training or profile.has_encoder or engine.cache.plan.sizing.rolls)
    is_worth_it = prompt.rows == 1 and prompt.totals[0] + reply >= _least_tokens(profile)
    return is_plain and is_worth_it and not is_sharded(profile.model)  # or one rank might hit where another misses


def _least_tokens(profile: Profile) -> int:
    return _LEAST_WHERE_QUICK if profile.device.type != "cpu" or has_experts(profile) else LEAST_TOKENS


class Exchange:
    """One call: a prompt and its reply. Reading the weights takes as long as a step, so it does that once if it can.

    That is before a hit, or else before it keeps anything. If the caller's code runs in between, it is both.
    """

    def __init__(self, engine: Engine, runs_callers_code: bool, identity: Identity | None) -> None:
        self.engine, self.profile, self.watch = engine, engine.profile, engine.profile.watch
        self.runs_callers_code, self.memory = runs_callers_code, memory_name(engine.cache.plan)
        self._identity = identity or (self.watch.identify() if runs_callers_code else None)
        self._epoch, self._first_version = CONVERSATIONS.epoch, self.watch.latest
        self._autocast = autocast_dtype(engine.device.type)
        self._least = _least_tokens(self.profile)
        self._is_pure = True  # whether the model has stayed as it was
        self._of_prompt: list[Sequence] = []

    def prefill(self, start: Contents, prompt: Prompt) -> Prefilled:
        """`start` is the cache's empty contents. Call it inside `Core.commit`."""
        (row,), engine = rows_of(prompt), self.engine
        sequence, early = self._beginning(row), row.total - _REWRITTEN
        reused = sequence.length
        wants_early = early >= self._least and not row.two_way
        wants_early &= can_stop(self.profile, row, regime_of(self.profile, row), early)
        if wants_early and sequence.length < early and _has_state(engine) and self.profile.traits.cold_scan != "refuse":
            (sequence,) = engine.extend([row], [sequence], {0: early}, prompt=prompt)  # that cannot be cut later
        contents, _ = prefill_from(engine, Contents(prompt, (sequence,), start.identity), [[]])
        self._of_prompt = [whole := contents.sequences[0]]
        if wants_early:
            shorter = sequence if sequence.length == early else resumed(whole, row, whole.regime, early)
            self._of_prompt += [shorter] * (shorter.length == early)
        return Prefilled(contents, reused)

    def _beginning(self, row: Row) -> Sequence:
        if not (found := CONVERSATIONS.beginnings(self.engine.model, self.memory, row)):
            return EMPTY
        self._identity = self._identity or self.watch.identify()
        CONVERSATIONS.model_is(self._identity)
        for kept, sequence in found:
            if kept.identity == self._identity:
                kept.used_at = time.monotonic()
                return resumed(sequence, row, regime_of(self.profile, row), sequence.length)
        return EMPTY

    def check_model(self) -> None:
        """Call it once the watch has been read."""
        is_same = not self.watch.has_changed(self._first_version) and self._autocast == autocast_dtype(
            self.engine.device.type
        )
        self._is_pure &= is_same

    def keep(self, contents: Contents, now: Identity | None) -> None:
        """With the cache's `contents` at the end of the call, and the model's identity if that has just been read."""
        least, profile = self._least, self.profile
        sequences = [
            own.without_checkpoints()
            for own in dict.fromkeys([*contents.sequences, *self._of_prompt])
            if own.length >= least and own.is_finite and may_keep(profile, own)
        ]
        if not sequences:
            return
        identity = now or self.watch.identify(None if self.runs_callers_code else self._identity)
        self.check_model()
        if self._is_pure and identity.is_pure and (self._identity or identity).made_as(identity):
            wait_for(sequences[0])
            model, hashes = weakref.ref(profile.model, CONVERSATIONS.let_go), rows_of(contents.prompt)[0].hashes
            kept = _Kept(model, identity, self.memory, hashes, trimmed(sequences, share=1))
            CONVERSATIONS.keep(kept, profile.device, self._epoch)


def _has_state(engine: Engine) -> bool:
    return bool(engine.cache.core.parts()) and not engine.cache.plan.has_stock_layers
