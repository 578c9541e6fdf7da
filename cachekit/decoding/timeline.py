"""Keeps a cache in step with a prompt: feeds what is missing, and undoes a feed that fails."""

import copy
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F

from cachekit.decoding.ledger import Checkpoint, Ledger, Pause
from cachekit.decoding.limits import check_fits
from cachekit.decoding.media import TOKEN_TYPES
from cachekit.decoding.prompt import EMBEDDED, Media, Prompt
from cachekit.decoding.runner import Runner
from cachekit.errors import CacheError
from cachekit.layers.cache import Cache

_CHECKPOINT_SPACING = 256


class Timeline:
    """Windows and recurrences count columns, so the cache must hold each row without gaps.

    A prompt may have padding anywhere. A row that runs out of tokens is paused, and moved up to the batch's end when
    it is next needed.
    """

    def __init__(self, runner: Runner, cache: Cache, ledger: Ledger, rewindable: bool = True) -> None:
        self.runner, self.profile, self.cache, self.rewindable = runner, runner.profile, cache, rewindable
        self.commit(ledger)

    @property
    def prompt(self) -> Prompt:
        return self.ledger.prompt

    def commit(self, ledger: Ledger) -> None:
        self.ledger = self.cache._ledger = replace(ledger, edits=self.cache._edits)

    def check_untouched(self) -> None:
        ledger, cache = self.ledger, self.cache
        if cache._ledger is not ledger or cache._edits != ledger.edits or cache.get_seq_length() != ledger.fed:
            raise CacheError(
                "This state's cache was changed from outside, so the state no longer knows what it holds. "
                "Lend out state.fork().cache instead, or prefill again."
            )

    def check_fits(self, prompt: Prompt) -> None:
        check_fits(self.profile, self.cache, prompt)

    def forget(self) -> None:
        """Empty the cache. The prompt stays, and is computed again when it is next needed."""
        self.cache._clear()
        self.commit(self.ledger.emptied())

    @contextmanager
    def rearranging(self) -> Iterator[None]:
        """For changes that have no cheap undo. If one is interrupted, the prompt is still there to start from."""
        try:
            yield
        except BaseException:
            self.forget()
            raise

    def logits(self) -> torch.Tensor:
        self.feed()
        assert self.ledger.logits is not None
        return self.ledger.logits.clone()  # forks share the ledger

    def settle(self) -> None:
        """Feed what is pending and resume paused rows, so that the cache is the left-padded prompt."""
        self.feed()
        self.resume()
        self.feed()

    def resume(self) -> None:
        if self.ledger.pauses and not self.cache._can_realign:
            self.forget()
        elif self.ledger.pauses:
            with self.rearranging():
                for pause in self.ledger.pauses:
                    self.cache._realign(pause.snapshot, pause.rows)
                self.commit(replace(self.ledger, pauses=()))

    def select(self, rows: list[int]) -> None:
        self.resume()
        ledger = self.ledger.select(rows)
        if self.ledger.fed:
            self.cache._check_rows(len(rows))
            with self.rearranging():
                self.cache._select(rows)
        self.commit(ledger)
        if ledger.long and not self.profile.is_long(max(ledger.counts)):
            self.forget()

    def fork(self) -> "Timeline":
        self.settle()
        return Timeline(self.runner, copy.deepcopy(self.cache), self.ledger, self.rewindable)

    def mark(self) -> None:
        """Keep a checkpoint here, where a caller is likely to come back."""
        self.commit(self._checkpointed(self.ledger))

    def feed(self, prompt: Prompt | None = None) -> None:
        """Bring the cache up to `prompt`, which continues the present one. On failure the present one stays."""
        prompt = prompt or self.prompt
        if self.ledger.fed == prompt.length:
            if prompt is not self.prompt:
                self.commit(replace(self.ledger, prompt=prompt))
            return
        self.check_fits(prompt)
        if prompt.length - self.ledger.fed > 1 or not self.ledger.fed:
            self.cache._expect(prompt.rows, prompt.length, self.runner.device)
        if any(prompt.totals[row] > self.ledger.counts[row] for row in self.ledger.paused):
            self.resume()
        if self.restarts(prompt):
            self.forget()
            self.cache._expect(prompt.rows, prompt.length, self.runner.device)
        present = self.prompt
        try:
            for column in prompt.boundaries:
                if column > self.ledger.fed:
                    self._advance(prompt.cut(column))
                if column == self.ledger.fed and column != prompt.two_way:
                    self.resume()
            self._advance(prompt)
        except BaseException:
            self.commit(replace(self.ledger, prompt=present))
            raise

    def feed_as(self, model: Any) -> None:
        """Feed what is pending through `model`, a twin of this timeline's own."""
        own, self.runner = self.runner, copy.copy(self.runner)
        self.runner.call, self.runner.stepper = model, None
        try:
            self.feed()
        finally:
            self.runner = own

    def _advance(self, prompt: Prompt) -> None:
        before = self.ledger
        snapshot = self.cache._snapshot(ahead=prompt.length - before.fed)
        try:
            self.commit(self._run(replace(before, prompt=prompt)))
        except BaseException:
            self.cache._restore(snapshot)
            self.commit(before)
            raise

    def restarts(self, prompt: Prompt) -> bool:
        """Whether reaching `prompt` means computing all of it again."""
        ledger, profile = self.ledger, self.profile
        long = profile.is_long(max(prompt.totals))
        if long and not ledger.long and not profile.is_long(min(prompt.totals)):
            warnings.warn(
                f"This batch has rows on both sides of {profile.threshold} tokens, where the model changes its rotary "
                "frequencies for the whole batch. Short rows will differ from running alone; batch them apart.",
                stacklevel=1,
            )
        if not ledger.fed:
            return False
        if not profile.dynamic_rope and (long != ledger.long or long != profile.is_long(max(ledger.counts))):
            return True
        return 0 in ledger.counts or prompt.two_way > ledger.fed

    def _run(self, ledger: Ledger) -> Ledger:
        prompt = ledger.prompt
        ledger = replace(ledger, long=ledger.long or self.profile.is_long(max(prompt.totals)))
        ledger = replace(ledger, foreign=ledger.foreign or bool(self.profile.foreign))
        for media in prompt.media:
            if media.start == ledger.fed:
                ledger = self._run_media(ledger, media)
        start = ledger.fed
        if start == 0 and not self.profile.why_no_padding(prompt.length):
            pads = [prompt.length - total for total in prompt.totals]
            tokens, mask = prompt.left_padded()
            tokens = tokens * (mask | ((tokens >= 0) & (tokens < self.profile.vocab)))  # padding may be any number
        else:
            pads, tokens = ledger.pads, _pending(ledger)
        ends = [pad + total for pad, total in zip(pads, prompt.totals, strict=True)]
        done = ledger.paused
        for end in sorted({*(end for end in ends if end >= start), prompt.length}):
            for stop in self._stops(ledger, end, pads):
                inputs = self._inputs(prompt, tokens[:, ledger.fed - start : stop - start], ledger.fed, pads)
                positions = self._positions(prompt, ledger.fed, stop, pads)
                ids = self._history(prompt, stop, pads)
                logits = self.runner.forward(self.cache, inputs, ledger.fed, stop, pads, positions, prompt.source, ids)
                if done and ledger.logits is not None:
                    logits[list(done)] = ledger.logits[list(done)]
                counts = tuple(max(min(stop - pad, n), 0) for pad, n in zip(pads, prompt.totals, strict=True))
                ledger = self._spaced(replace(ledger, fed=stop, counts=counts, logits=logits))
            if end < prompt.length and (rows := [r for r, own in enumerate(ends) if own == end and r not in done]):
                snapshot = self.cache._snapshot(math.inf, rows) if self.cache._can_realign else {}
                ledger = replace(ledger, pauses=(*ledger.pauses, Pause(rows, end, snapshot)))
                done |= set(rows)
        return ledger

    def _stops(self, ledger: Ledger, end: int, pads: list[int]) -> Iterator[int]:
        start, prompt = ledger.fed, ledger.prompt
        if prompt.two_way:
            # Later tokens attend backwards only if each has a forward of its own.
            yield from range(max(start + 1, prompt.two_way), end + 1)
            return
        if prompt.embeds and not ledger.long:
            # Some models scale what they embed themselves, so ids do not share a forward with embeddings.
            last = max(pad + len(embeds) for pad, embeds in zip(pads, prompt.embeds, strict=True))
            if start < last < end:
                yield from self.runner.chunks(self.cache, start, last, pads, prompt.totals)
                start = last
        yield from self.runner.chunks(self.cache, start, end, pads, prompt.totals)

    def _run_media(self, ledger: Ledger, media: Media) -> Ledger:
        start, stop = media.start, media.start + media.tokens.shape[1]
        rows, originals = list(media.rows), range(len(media.tokens))
        # An original row that has gone since borrows the history of another, and is dropped again.
        lenders = [rows.index(row) if row in rows else 0 for row in originals]
        pads = [ledger.pads[row] for row in lenders] if start else (~media.mask).sum(1).tolist()
        inputs = {"input_ids": media.tokens, **media.inputs}
        for name in inputs.keys() & set(TOKEN_TYPES) if self.profile.traits.types_cover_cache else ():
            inputs[name] = F.pad(inputs[name], (start, 0))
        history = self._history(ledger.prompt.select(lenders), stop, pads)
        if (regrouped := rows != list(originals)) and start:
            self.cache._select(lenders)
        try:
            logits = self.runner.forward(self.cache, inputs, start, stop, pads, media.positions, history=history)
        finally:
            if regrouped:
                self.cache._select(rows)
        counts = tuple(stop - pads[row] for row in rows)
        return self._checkpointed(replace(ledger, fed=stop, counts=counts, logits=logits[rows]))

    def _history(self, prompt: Prompt, stop: int, pads: list[int]) -> torch.Tensor | None:
        """The ids up to `stop` as the cache holds them, if the model wants to see them. Embeddings have none."""
        if not self.runner.prepares_inputs:
            return None
        ids = prompt.tokens.new_zeros(prompt.rows, stop)
        for row, pad in enumerate(pads):
            real = prompt.real(row)[: max(stop - pad, 0)]
            ids[row, pad : pad + len(real)] = real
        return ids[:, ~(ids == EMBEDDED).any(0)]

    def _inputs(self, prompt: Prompt, tokens: torch.Tensor, start: int, pads: list[int]) -> dict[str, Any]:
        if prompt.embeds is None or not (embedded := tokens == EMBEDDED).any():
            return {"input_ids": tokens}
        with torch.no_grad():
            embeds = self.runner.model.get_input_embeddings()(tokens.clamp(min=0).to(self.runner.device))
        for row, given in enumerate(prompt.embeds):
            columns = embedded[row].nonzero()[:, 0]
            embeds[row, columns] = given[columns + start - pads[row]].to(embeds)
        return {"inputs_embeds": embeds}

    def _positions(self, prompt: Prompt, start: int, stop: int, pads: list[int]) -> torch.Tensor:
        # A paused row stays at its last position, which keeps it inside the model's context and rotary regime.
        pad, total = torch.tensor([pads, prompt.totals], device="cpu")[..., None]
        index = torch.arange(start, stop, device="cpu") - pad
        return torch.minimum(index, total - 1).clamp(min=0) + self.offsets(prompt)

    def offsets(self, prompt: Prompt) -> torch.Tensor | int:
        """A text token's position less the number of real tokens before it."""
        return torch.tensor(prompt.offsets, device="cpu")[:, None] if prompt.media else self.runner.first_position

    def _spaced(self, ledger: Ledger) -> Ledger:
        # A checkpoint costs a window, so at this spacing they take a quarter of what full layers would, at most.
        last = ledger.checkpoints[-1].column if ledger.checkpoints else 0
        if ledger.fed - last < _CHECKPOINT_SPACING or ledger.fed - last < 4 * self.cache.plan._widest_window:
            return ledger
        return self._checkpointed(ledger)

    def _checkpointed(self, ledger: Ledger) -> Ledger:
        known = ledger.checkpoints and ledger.checkpoints[-1].column == ledger.fed
        if not self.rewindable or known or ledger.pauses or not self.cache.plan._forgets or self.cache._complete:
            return ledger
        if ledger.counts != ledger.prompt.counts(ledger.fed):
            return ledger  # part-way through rows with gaps, the cache matches no column of the prompt
        logits = None if ledger.logits is None else ledger.logits.clone()
        return ledger.with_checkpoint(Checkpoint(ledger.fed, self.cache._snapshot(math.inf), logits))


def _pending(ledger: Ledger) -> torch.Tensor:
    """Each row's unfed tokens, followed by zeros: `[batch, length - fed]`."""
    prompt, width = ledger.prompt, ledger.prompt.length - ledger.fed
    missing = [total - count for total, count in zip(prompt.totals, ledger.counts, strict=True)]
    if min(missing) == width and prompt.mask[:, ledger.fed :].all():
        return prompt.tokens[:, ledger.fed :]
    tokens = prompt.tokens.new_zeros(prompt.rows, width)
    for row, count in enumerate(missing):
        if count:
            tokens[row, :count] = prompt.real(row)[-count:]
    return tokens
