"""Sequences that have been computed, by their tokens, to start later prompts from."""

import threading
import warnings
import weakref
from collections import Counter, OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from cachetools import LRUCache

from cachekit.engine.engine import Engine
from cachekit.engine.guesses import Corpus
from cachekit.engine.prefill import Prefilled, prefill_from
from cachekit.engine.regime import regimes
from cachekit.engine.resume import parting, resumed
from cachekit.engine.tree import Tree
from cachekit.errors import CacheError
from cachekit.hf.cache import Cache
from cachekit.hf.contents import Contents
from cachekit.memory.sequence import EMPTY, MAX_CHECKPOINTS, Regime, Sequence, nbytes_of, trimmed
from cachekit.model.identity import Identity
from cachekit.model.profile import Profile
from cachekit.plan.plan import CachePlan
from cachekit.prompts.prompt import Prompt, Row, rows_of
from cachekit.store.disk.shelf import Home, Shelf, name_of
from cachekit.store.disk.tier import Disk
from cachekit.store.scopes import Scopes, Unclear
from cachekit.store.turns import Shapes, Turns, can_follow

# Chat templates rewrite the last few tokens of a turn, so a checkpoint is kept this far before a prompt's end.
_REWRITTEN = 32
_NOTES, _SHAPES_A_NOTE = 4096, 8
_CORPORA = 64


class Key(NamedTuple):
    """All but the prompt that a prefix depends on."""

    identity: Identity
    memory: str  # the kind of cache
    scope: Hashable
    long_rope: bool = False
    home: Home | None = None  # the same, as the folder knows it


@dataclass(frozen=True, eq=False)
class _Entry:
    key: Key
    hashes: np.ndarray
    sequence: Sequence  # its checkpoints are entries of their own

    @property
    def own_bytes(self) -> int:
        return self.hashes.nbytes + (0 if self.sequence.logits is None else self.sequence.logits.nbytes)


class Prefixes:
    """The inside of a `PrefixCache`."""

    def __init__(self, max_bytes: int, disk: Disk | None = None) -> None:
        self.max_bytes, self.disk, self._lock = max_bytes, disk, threading.RLock()
        self.scopes = Scopes()
        self.hits = self.misses = self.tokens_reused = 0
        self.clear()

    def clear(self) -> None:
        with self._lock:
            self._trees: dict[Key, Tree[_Entry]] = {}
            self._entries: OrderedDict[_Entry, None] = OrderedDict()  # the last was used last
            self._holders: Counter[Any] = Counter()  # of each page and batch state
            self._models: Counter[Any] = Counter()  # their entries
            self._notes: LRUCache[tuple[Key, str], list[Shapes]] = LRUCache(_NOTES)  # see `turns`
            self._corpora: LRUCache[tuple[Any, Hashable], Corpus] = LRUCache(_CORPORA)  # by model and scope
            self._nbytes = 0

    def corpus_of(self, profile: Profile, scope: Hashable) -> Corpus | None:
        """The texts from which the rows of a named scope may guess."""
        if scope is None or isinstance(scope, Unclear):
            return None if scope is None else Corpus()
        with self._lock:
            return self._corpora.setdefault((weakref.ref(profile.model), scope), Corpus())

    def count(self, reused: int) -> None:
        with self._lock:
            self.hits, self.misses = self.hits + bool(reused), self.misses + (not reused)
            self.tokens_reused += reused

    def why_unusable(self, profile: Profile, rows: int, scope: Hashable) -> str | None:
        if reason := (Unclear.reason if isinstance(scope, Unclear) else profile.why_random()):
            return reason
        if not (reason := profile.why_foreign()) or not profile.foreign[0].can_be_vouched_for:
            return reason
        if scope is None:
            return f"{reason}. If it acts alike in every call, say so with PrefixCache.scope"
        if rows > 1 and profile.why_not_per_token():
            return f"{reason}, and on the row. Without per_token, the store serves such a model one row at a time"
        return None

    def warn_if_unusable(self, profile: Profile, rows: int, scope: Hashable) -> bool:
        if reason := self.why_unusable(profile, rows, scope):
            warnings.warn(f"The prefix store was skipped: {reason}.", stacklevel=1)
        return bool(reason)

    def key(self, profile: Profile, cache: Cache, identity: Identity | None, scope: Hashable) -> Key:
        """Call it while the model is as `identity` has it."""
        assert identity is not None
        memory = memory_name(cache.plan)
        home = self.disk.home(profile, cache.plan, identity, memory) if self.disk else None
        return Key(identity, memory, scope, home=home)

    def _shelf(self, key: Key) -> Shelf | None:
        return self.disk.shelf(key.home, repr(key.scope), key.long_rope) if self.disk and key.home else None

    def readings(self, profile: Profile, prompts: list[Prompt], key: Key) -> list[Prompt]:
        """`prompts` are what a call may mean. If its first images are stored, one that keeps them apart comes first."""
        if not can_follow(profile, prompt := prompts[0]):
            return prompts
        turns = Turns(profile, prompt, partial(self._noted, key), partial(self._has_media, key))
        split = turns.split()
        for stop, shapes in [*turns.followed, (turns.whole.stop, turns.shapes)]:
            self._note(key, prompt.tokens[0, :stop].numpy(), shapes)
        return [split, *prompts] if split else prompts

    def _has_media(self, key: Key, prompt: Prompt) -> bool:
        hashes = rows_of(prompt)[0].hashes[: prompt.media[-1].stop]
        with self._lock:
            shared = (self._trees.get(key) or Tree()).match(hashes).length
        if self.disk and shared < len(hashes) and (shelf := self._shelf(key)):
            with self.disk.forgiving():
                shared = shelf.shared(hashes)[0]
        return shared == len(hashes)

    def _noted(self, key: Key, tokens: np.ndarray) -> list[Shapes]:
        with self._lock:
            found = self._notes.get((key, name_of(tokens)), [])
        if self.disk and (shelf := self._shelf(key)):
            with self.disk.forgiving():
                found = found + [own for own in shelf.note(tokens) or () if own not in found]
        return found

    def _note(self, key: Key, tokens: np.ndarray, shapes: Shapes) -> None:
        latest = [shapes, *(own for own in self._noted(key, tokens) if own != shapes)][:_SHAPES_A_NOTE]
        with self._lock:
            self._notes[key, name_of(tokens)] = latest
        if self.disk and (shelf := self._shelf(key)):
            self.disk.later(partial(shelf.write_note, tokens, latest))

    def prefill(self, engine: Engine, prompt: Prompt, key: Key) -> Prefilled:
        """Compute `prompt` from the longest stored prefix of each row, and store it. Call it inside `Core.commit`."""
        rows = rows_of(prompt)
        found = [self.find(key, row, regime) for row, regime in zip(rows, regimes(engine, prompt, rows), strict=True)]
        start = Contents(prompt, tuple(sequence for sequence, _ in found), key.identity)
        marks = [marks_for(row, *own) for row, own in zip(rows, found, strict=True)]
        prefilled = prefill_from(engine, start, marks)
        self.count(min(sum(own.length for own in start.sequences), prefilled.reused))
        self.keep(engine.profile, prefilled.contents, key, rows)
        return prefilled

    def find(self, key: Key, row: Row, regime: Regime) -> tuple[Sequence, int]:
        """What `row` can start from, and how many of its tokens some stored row has."""
        sequence, shared = self._find_in_memory(key := key._replace(long_rope=regime.long_rope), row, regime)
        if self.disk and sequence.length < row.total and (shelf := self._shelf(key)):
            found, further = self.disk.find(shelf, row, regime, sequence.length)
            return found if found.length else sequence, max(shared, further)
        return sequence, shared

    def _find_in_memory(self, key: Key, row: Row, regime: Regime) -> tuple[Sequence, int]:
        with self._lock:
            if (tree := self._trees.get(key)) is None:
                return EMPTY, 0
            shared, within, beyond = tree.match(row.hashes)
            if not (entries := [*within[-MAX_CHECKPOINTS:], *filter(None, [beyond])]):
                return EMPTY, 0
            *earlier, last = (entry.sequence for entry in entries)
            sequence = resumed(replace(last, checkpoints=tuple(earlier)), row, regime, shared)
            if sequence.length:
                used = next(own for own in entries if own.sequence.length >= sequence.length)
                self._entries.move_to_end(used)
                self._write(used)  # which marks it as used there too
        return sequence, shared

    @property
    def nbytes(self) -> int:
        with self._lock:  # or it might count an entry that another thread is still making room for
            return self._nbytes

    def keep(self, profile: Profile, contents: Contents, key: Key, rows: list[Row] | None = None) -> None:
        if contents.identity is not None and contents.identity.is_pure:
            for row, sequence in zip(rows or rows_of(contents.prompt), contents.sequences, strict=True):
                self.keep_row(profile, row, sequence, key)

    def keep_row(self, profile: Profile, row: Row, sequence: Sequence, key: Key) -> None:
        if may_keep(profile, sequence):
            (sequence,) = trimmed((sequence,), share=1)
            wait_for(sequence)
            for own in filter(attrgetter("is_finite"), (*sequence.checkpoints, replace(sequence, checkpoints=()))):
                hashes, own = row.hashes[: own.length].copy(), replace(own, hidden=None) if own.hidden else own
                self._insert(_Entry(key._replace(long_rope=own.regime.long_rope), hashes, own))

    def _insert(self, entry: _Entry) -> None:
        if entry.own_bytes + sum(map(nbytes_of, entry.sequence.blocks_of_memory)) <= self.max_bytes:
            with self._lock:
                try:
                    entry = self._insert_locked(entry)
                except BaseException:
                    self.clear()  # its counts may be wrong, and everything in it can be computed again
                    raise
        self._write(entry)

    def _write(self, entry: _Entry) -> None:
        if self.disk and (shelf := self._shelf(entry.key)):
            self.disk.keep(shelf, entry.hashes, entry.sequence)

    def _insert_locked(self, entry: _Entry) -> _Entry:
        """Returns it as the store holds it."""
        shared, within, beyond = (self._trees.get(entry.key) or Tree()).match(entry.hashes)
        if within and len(within[-1].hashes) == len(entry.hashes):
            if within[-1].sequence.logits is not None or entry.sequence.logits is None:
                self._entries.move_to_end(within[-1])
                return within[-1]
            self._remove(within[-1])
        if other := beyond or (within and within[-1]):  # it may have computed the same tokens by itself
            entry = replace(entry, sequence=entry.sequence.sharing(other.sequence, shared))
        self._trees.setdefault(entry.key, Tree()).put(entry.hashes, entry)
        self._entries[entry] = None
        self._models[entry.key.identity.model] += 1
        blocks = entry.sequence.blocks_of_memory
        self._nbytes += entry.own_bytes + sum(nbytes_of(block) for block in blocks if block not in self._holders)
        self._holders.update(blocks)
        for model in [model for model in self._models if model() is None]:  # once for each model that has gone
            for dead in [own for own in self._entries if own.key.identity.model is model]:
                self._remove(dead)
        while self._nbytes > self.max_bytes:
            self._remove(next(iter(self._entries)))
        return entry

    def _remove(self, entry: _Entry) -> None:
        del self._entries[entry]
        (tree := self._trees[entry.key]).remove(entry.hashes)
        if not tree.children:
            del self._trees[entry.key]
        blocks = entry.sequence.blocks_of_memory
        self._nbytes -= entry.own_bytes + sum(nbytes_of(block) for block in blocks if _released(self._holders, block))
        _released(self._models, entry.key.identity.model)


def memory_name(plan: CachePlan) -> str:
    """A string is quick to hash. Room for new tokens differs from call to call, and does not change what is stored."""
    return repr((plan.specs, replace(plan.sizing, floor=0, headroom=0), plan.packing))


def may_keep(profile: Profile, sequence: Sequence) -> bool:
    """Whether its keys are those that any prompt with this beginning would get."""
    return sequence.length > 0 and not (sequence.compressed or (sequence.regime.long_rope and profile.dynamic_rope))


def wait_for(sequence: Sequence) -> None:
    """Its forwards may only be queued, and whoever finds it may read it on another stream."""
    records = [record for own in (sequence.state, sequence.cross) if own for record in own.batch_state.records.values()]
    devices = {tensor.device for record in records for tensor in record.tensors.values()}
    for device in devices | {track.layout.device for track in sequence.tracks.values()}:
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()


def marks_for(row: Row, found: Sequence, shared: int) -> list[int]:
    """The lengths at which a later prompt is likely to part from `row`. The others are what `find` gave for it."""
    return [*parting(found, shared), row.total - min(_REWRITTEN, row.total // 3)]


def prefixes_of(prefix_cache: Any) -> Prefixes | None:
    if isinstance(prefix_cache, Prefixes):
        return prefix_cache
    if prefix_cache is not None and not isinstance(getattr(prefix_cache, "prefixes", None), Prefixes):
        raise CacheError(f"prefix_cache must be a cachekit.PrefixCache, not {type(prefix_cache).__name__}.")
    return prefix_cache and prefix_cache.prefixes


def _released(holders: Counter[Any], item: Any) -> bool:
    """Count one holder less, and say whether it was the last."""
    holders[item] -= 1
    if last := not holders[item]:
        del holders[item]
    return last
