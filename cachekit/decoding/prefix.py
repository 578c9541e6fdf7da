"""A store of prompts that have been computed, to start later ones from."""

import threading
import warnings
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import GenerationConfig

from cachekit.decoding.ledger import Ledger, snapshot_bytes
from cachekit.decoding.prefill import run_prefill
from cachekit.decoding.prompt import Prompt
from cachekit.decoding.rewind import sync_to_prompt
from cachekit.decoding.state import DecodeState
from cachekit.decoding.timeline import Timeline
from cachekit.errors import CacheError, whole_number
from cachekit.layers.cache import Snapshot
from cachekit.model.identity import settings_of
from cachekit.model.profile import Profile
from cachekit.steps.settings import Compile

# Chat templates rewrite the last few tokens of a turn, so a checkpoint is kept this far before a prompt's end.
_REWRITTEN = 32

Key = tuple[Any, ...]  # all but the prompt that a prefix depends on, beginning with the stamp


@dataclass(frozen=True, eq=False)
class _Entry:
    """One row without padding."""

    key: Key
    ledger: Ledger
    snapshot: Snapshot
    lowest_cut: int  # below this, the layers need a checkpoint to go back
    nbytes: int

    def resumes_at(self, shared: int) -> int:
        if shared >= self.lowest_cut:
            return shared
        return max((item.column for item in self.ledger.checkpoints if item.column <= shared), default=0)

    def covers(self, other: Ledger) -> bool:
        ours = self.ledger
        if ours.long != other.long or len(ours.prompt.media) != len(other.prompt.media):
            return False
        return self.resumes_at(ours.prompt.shared(0, other.prompt, 0)) == other.fed


class PrefixCache:
    """Holds at most `max_bytes` and drops what was used longest ago. Threads may share one."""

    def __init__(self, max_bytes: float) -> None:
        whole = int(max_bytes) if isinstance(max_bytes, float) and max_bytes.is_integer() else max_bytes
        self._max_bytes = whole_number("max_bytes", whole, 0)
        self._lock = threading.Lock()
        self._entries: tuple[_Entry, ...] = ()  # the last was used last; replaced, never changed
        self._scope: ContextVar[Hashable] = ContextVar("cachekit_scope", default=None)
        self.hits = self.misses = self.tokens_reused = 0

    def __repr__(self) -> str:
        return f"PrefixCache({self.nbytes} of {self._max_bytes} bytes, {self.hits} hits, {self.misses} misses)"

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self._entries)

    def clear(self) -> None:
        """Drop every prefix. The counts go on."""
        with self._lock:
            self._entries = ()

    @contextmanager
    def scope(self, name: Hashable) -> Iterator[None]:
        """Within the block, in this thread or task, share prefixes only with other blocks of this name.

        It also vouches that the model's hooks act alike in all those blocks, so the store may serve a hooked model.
        """
        if name is None or not isinstance(name, Hashable):
            raise CacheError(f"A scope's name must be a string or another hashable value, not {name!r}.")
        token = self._scope.set(name)
        try:
            yield
        finally:
            self._scope.reset(token)

    def prefill(
        self,
        model: Any,
        input_ids: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        *,
        generation_config: GenerationConfig | None = None,
        compile: Compile = None,
        **model_inputs: Any,
    ) -> DecodeState:
        """`cachekit.prefill`, starting from the longest stored prefix and storing the result."""
        if "cache" in model_inputs or "past_key_values" in model_inputs:
            raise CacheError("PrefixCache.prefill builds the cache itself. Describe it with generation_config.")

        def fill(timeline: Timeline, prompt: Prompt) -> None:
            if reason := self._why_unusable(timeline.profile, prompt.rows):
                warnings.warn(f"The prefix store was skipped: {reason}.", stacklevel=1)
                sync_to_prompt(timeline, prompt)
                with self._lock:
                    self.misses += 1
            else:
                self._fill(timeline, prompt, key := self._key(timeline))
                self._keep(timeline, key)

        return run_prefill(model, input_ids, attention_mask, None, generation_config, compile, model_inputs, fill)

    def _why_unusable(self, profile: Profile, rows: int) -> str | None:
        if reason := profile.why_random():
            return reason
        if not (reason := profile.why_foreign()) or not profile.foreign[0].can_be_vouched_for:
            return reason
        if self._scope.get() is None:
            return f"{reason}. If it acts alike in every call, say so with PrefixCache.scope"
        return f"{reason}, and on the row. The store serves such a model one row at a time" if rows > 1 else None

    def _key(self, timeline: Timeline) -> Key:
        # Room for new tokens differs from call to call and does not change what is stored.
        plan, profile = timeline.cache.plan, timeline.profile
        plan = replace(plan, _sizing=replace(plan._sizing, floor=0, headroom=0))
        return timeline.ledger.stamp, settings_of(profile.model), profile.foreign, self._scope.get(), plan

    def _fill(self, timeline: Timeline, prompt: Prompt, key: Key) -> int:
        """Returns the number of real tokens reused."""
        timeline.check_fits(prompt)
        entry = self._best(timeline, prompt, key)
        if entry is not None:
            timeline.runner.add_layers(timeline.cache, entry.snapshot)
            timeline.cache._expect(prompt.rows, prompt.length, timeline.runner.device)
            timeline.cache._restore(entry.snapshot)
            timeline.commit(entry.ledger)
            timeline.select([0] * prompt.rows)
        reused = sync_to_prompt(timeline, prompt, stop=prompt.length - min(_REWRITTEN, prompt.length // 3))
        with self._lock:
            self.hits, self.misses = self.hits + bool(reused), self.misses + (not reused)
            self.tokens_reused += reused
            if reused and entry in self._entries:
                self._entries = (*(other for other in self._entries if other is not entry), entry)
        return reused

    def _best(self, timeline: Timeline, prompt: Prompt, key: Key) -> _Entry | None:
        long = timeline.profile.is_long(max(prompt.totals))
        best, most = None, 0
        for entry in reversed(self._entries):
            if entry.key == key and entry.ledger.long == long:
                shared = min(entry.ledger.prompt.shared(0, prompt, row) for row in range(prompt.rows))
                if (usable := entry.resumes_at(shared)) > most:
                    best, most = entry, usable
        return best

    def _keep(self, timeline: Timeline, key: Key) -> None:
        ledger, cache, profile = timeline.ledger, timeline.cache, timeline.profile
        if ledger.long != profile.is_long(max(ledger.counts)) or (ledger.long and profile.dynamic_rope):
            return
        lowest = cache._lowest_cut()
        for row in (row for row, count in enumerate(ledger.counts) if count == ledger.fed):
            own = replace(ledger, pauses=()).select([row])
            if any(entry.key == key and entry.covers(own) for entry in self._entries):
                continue
            snapshot = cache._snapshot(rows=[row])
            nbytes = snapshot_bytes(snapshot) + own.prompt.nbytes + sum(item.nbytes for item in own.checkpoints)
            self._insert(_Entry(key, own, snapshot, lowest, nbytes + (0 if own.logits is None else own.logits.nbytes)))

    def _insert(self, new: _Entry) -> None:
        if new.nbytes > self._max_bytes:
            return
        with self._lock:
            kept = [
                entry
                for entry in self._entries
                if entry.key[0].model() is not None and not (entry.key == new.key and new.covers(entry.ledger))
            ]
            while sum(entry.nbytes for entry in kept) + new.nbytes > self._max_bytes:
                del kept[0]
            self._entries = (*kept, new)
