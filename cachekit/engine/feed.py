"""Feeds each row the tokens that it lacks. Rows share a forward where none of them needs padding for it."""

import warnings
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace

import torch

from cachekit.engine.batch import Batch
from cachekit.engine.regime import in_lockstep, regimes
from cachekit.engine.resume import WORTH_A_FORWARD
from cachekit.engine.runner import Runner
from cachekit.engine.sharing import shared_beginnings
from cachekit.hf.cache import Cache
from cachekit.hf.contents import EMPTY, Contents, Sequence, trimmed
from cachekit.prompts.limits import check_fits
from cachekit.prompts.prompt import Media
from cachekit.prompts.row import rows_of

_CHECKPOINT_SPACING = 256
UNPADDED_DEVICES = {"cpu"}
# An accelerator computes this many tokens in the time that it takes to start a forward, so it gains from padding.
_ACCELERATOR_FORWARD = 1024

Goals = dict[int, int]  # row -> the length that it is to reach


class Feed:
    """Call `run` inside `Core.commit`. `marks` are each row's lengths at which to keep a checkpoint."""

    def __init__(self, runner: Runner, cache: Cache, contents: Contents, marks: list[list[int]] | None = None) -> None:
        self.runner, self.profile, self.cache, self.contents = runner, runner.profile, cache, contents
        self.prompt, self.sequences, self.rows = contents.prompt, list(contents.sequences), rows_of(contents.prompt)
        self.regimes, self.lockstep = regimes(runner, self.prompt, self.rows), in_lockstep(runner, self.prompt)
        self.keeps_checkpoints = contents.stamp is not None and cache.plan.forgets
        self.is_opaque = cache.plan.has_stock_layers
        self.why_no_padding = self.profile.why_no_padding(self.prompt.length)
        self.takes_padding = not self.why_no_padding
        self.stores_padding = self.is_opaque and self.takes_padding and min(self.prompt.totals) < self.prompt.length
        self.marks = marks if self.keeps_checkpoints and not (self.lockstep or self.stores_padding) else None
        self.computed = self.forwards = 0  # real tokens, and batches

    def run(self) -> Contents:
        check_fits(self.profile, self.cache.plan, self.prompt)
        self._restart_rows()
        missing = [row.total - own.length for row, own in zip(self.rows, self.sequences, strict=True)]
        if max(missing) > 1 or not any(own.length for own in self.sequences):
            self._share(missing)
        self._advance(dict(enumerate(self.prompt.totals)))
        sequences = tuple(self.sequences)
        if self.forwards > 1 or not all(missing):
            sequences = trimmed(sequences)
        contents = replace(self.contents, sequences=sequences, why_no_padding=self.why_no_padding)
        if self.forwards:
            self.cache.core.reserve(contents)
        return contents

    def _restart_rows(self) -> None:
        """Empty the rows whose keys are not those that the prompt needs."""
        profile, lengths = self.profile, [own.length for own in self.sequences]
        for index, (own, regime) in enumerate(zip(self.sequences, self.regimes, strict=True)):
            grows_long = profile.dynamic_rope and own.regime == regime._replace(long_rope=False)  # as with stock
            if own.regime != regime and not grows_long:
                self.sequences[index] = EMPTY
        if self.lockstep and self.regimes[0].long_rope:
            if not (profile.dynamic_rope or profile.is_long(max(lengths) + 1)):
                self.sequences = [EMPTY] * len(lengths)
            if not (profile.is_long(min(self.prompt.totals)) or any(own.regime.long_rope for own in self.sequences)):
                warnings.warn(
                    f"This batch has rows on both sides of {profile.threshold} tokens, where the model changes its "
                    "rotary frequencies for the whole batch. Short rows will differ from running alone; "
                    "batch them apart.",
                    stacklevel=1,
                )
        if self.is_opaque and self.takes_padding and not self.prompt.media:
            # Rows of other lengths could never share a step again, which would cost more than starting anew.
            going = {
                row.index: own for row, own in zip(self.rows, self.sequences, strict=True) if own.length < row.total
            }
            if len({own.held.columns + self.rows[index].total - own.length for index, own in going.items()}) > 1:
                self.sequences = [EMPTY if index in going else own for index, own in enumerate(self.sequences)]

    def _share(self, missing: list[int]) -> None:
        """Compute once what several rows begin with, and check first that what is left will fit in memory."""
        levels = []
        if not (self.lockstep or self.stores_padding or self.prompt.source):
            levels = list(shared_beginnings(self.rows, self.sequences, self.regimes, self._is_worth_sharing))
        saved = sum(share.saved for level in levels for share in level)
        rows = self.prompt.rows
        length = self.prompt.length if self.cache.plan.sizing.reserved else max((sum(missing) - saved) // rows, 1)
        self.cache.core.room.check(rows, length, self.runner.device)
        for level in levels:
            self._advance({share.leader: share.length for share in level})
            for share in level:
                sequence = self.sequences[share.leader]
                if self.keeps_checkpoints:
                    sequence = sequence.checkpointed()
                for index in (share.leader, *share.followers):
                    self.sequences[index] = sequence

    def _is_worth_sharing(self, rows: list[int], start: int, length: int) -> bool:
        totals = {self.rows[index].total for index in rows}
        if totals == {length}:
            return True
        if self.profile.traits.cold_scan == "refuse" or not self._can_stop(rows[0], length):
            return False
        if self.runner.device.type in UNPADDED_DEVICES:
            return length - start >= WORTH_A_FORWARD
        if self.profile.traits.cold_scan:  # only a cold scan is fused
            return False
        return (length - start) * (len(rows) - 1) >= _ACCELERATOR_FORWARD * len(totals)

    # Who goes together.

    def _advance(self, goals: Goals) -> None:
        while going := {index: goal for index, goal in goals.items() if self.sequences[index].length < goal}:
            stops = {index: self._next_stop(index, goal) for index, goal in going.items()}
            if text := {index: stop for index, stop in stops.items() if stop > self.sequences[index].length}:
                for batch in list(self._batches(text)):
                    self._feed_text(batch)
            else:  # all that are left wait for images or audio
                waiting = {index: self._media_at(index) for index in going}
                media = min(filter(None, waiting.values()), key=lambda media: media.start)
                for rows in self._grouped({index: 0 for index in going if waiting[index] is media}):
                    self._feed_media(media, rows)

    def _next_stop(self, index: int, goal: int) -> int:
        row, length = self.rows[index], self.sequences[index].length
        stops = [goal, *(start for start, _, _ in row.media if start >= length)]
        if row.two_way:  # later tokens attend backwards only if each has a forward of its own
            stops.append(max(row.two_way, length + 1))
        # Some models scale what they embed themselves, so ids do not share a forward with embeddings.
        wishes = [row.embedded, *(self.marks[index] if self.marks else ())]
        return min(stops + [stop for stop in wishes if stop > length and self._can_stop(index, stop)])

    def _can_stop(self, index: int, length: int) -> bool:
        """The model picks its rotary frequencies by the last position in a forward."""
        long_enough = self.profile.is_long(length) or not self.regimes[index].long_rope
        return long_enough and self.rows[index].whole_before(length) == length

    def _media_at(self, index: int) -> Media | None:
        return next(
            (media for start, _, media in self.rows[index].media if start == self.sequences[index].length), None
        )

    def _grouped(self, keys: dict[int, int]) -> list[list[int]]:
        """The rows that have the same key, and that the model can take in one rectangle."""
        groups: dict[Hashable, list[int]] = defaultdict(list)
        for index, key in keys.items():
            held, row = self.sequences[index].held, self.rows[index]
            stored = (held.state.bundle.length, held.state.cropped) if self.is_opaque and held.state else None
            length = bool(held.length) if self.takes_padding else held.length
            groups[key, length, stored, self.regimes[index].long_rope, held.length < row.embedded].append(index)
        return list(groups.values())

    def _batches(self, stops: Goals) -> Iterator[Goals]:
        counts = {index: stop - self.sequences[index].length for index, stop in stops.items()}
        pads_freely = self.takes_padding and (self.lockstep or self.is_opaque)
        pads = pads_freely or (self.takes_padding and self.runner.device.type not in UNPADDED_DEVICES)
        # Only a row that holds nothing yet can be padded, as padding must come first.
        padded = {index for index in stops if pads and not self.sequences[index].length}
        keys = {i: 0 if i in padded or (self.lockstep and self.sequences[i].length) else n for i, n in counts.items()}
        for rows in self._grouped(keys):
            if rows[0] not in padded:
                count = min(counts[index] for index in rows)
                yield {index: self.sequences[index].length + count for index in rows}
                continue
            batch: Goals = {}
            widest = waste = real = 0
            for index in sorted(rows, key=stops.__getitem__, reverse=True):
                waste, real = waste + max(widest - stops[index], 0), real + stops[index]
                if not pads_freely and waste > max(_ACCELERATOR_FORWARD, real // 10):
                    yield dict(sorted(batch.items()))
                    batch, widest, waste, real = {}, 0, 0, stops[index]
                batch[index], widest = stops[index], max(widest, stops[index])
            yield dict(sorted(batch.items()))

    # The forwards.

    def _feed_text(self, stops: Goals) -> None:
        held = {index: self.sequences[index].held for index in stops}
        start = max(own.columns if self.is_opaque else own.length for own in held.values())
        stop = start + max(stops[index] - own.length for index, own in held.items())
        if self.stores_padding and not start and all(stops[index] == self.rows[index].total for index in stops):
            stop = self.prompt.length
        # A graph serves one batch size, so finished rows keep their places.
        keeps_places = self.lockstep or (self.runner.stepper is not None and start > 0 and stop == start + 1)
        slots = list(range(self.prompt.rows) if keeps_places else stops)
        lead = next(iter(stops))
        pads = [stop - stops.get(index, stops[lead]) for index in slots]
        batch = Batch(self.runner, self.cache, [self.rows[i] for i in slots], list(map(held.get, slots)), start, pads)
        whole = self.rows[lead].two_way > 0
        for end in [stop] if whole else self.runner.chunks(self.cache, start, stop, pads, self.regimes[lead].long_rope):
            logits = batch.feed(end)
            if end == stop or (self.keeps_checkpoints and self._is_due(lead, end - stop + stops[lead])):
                self._take(batch, logits, [[index] if index in stops else [] for index in slots])
        self.forwards += 1

    def _feed_media(self, media: Media, rows: list[int]) -> None:
        """In its original batch. Each of those rows stands for all present rows that came from it."""
        heirs = [[index for index in rows if media.rows[index] == original] for original in range(len(media.tokens))]
        slots = [(own or rows)[0] for own in heirs]
        held = [self.sequences[index].held for index in slots]
        start = max(own.columns if self.is_opaque else own.length for own in held)
        pads = [
            start - own.length + media.tokens.shape[1] - total for own, total in zip(held, media.totals, strict=True)
        ]
        live = [own if present else None for own, present in zip(held, heirs, strict=True)]
        batch = Batch(self.runner, self.cache, [self.rows[index] for index in slots], live, start, pads)
        self._take(batch, batch.feed_media(media), heirs, checkpoint=True)
        self.forwards += 2  # so that what the fillers left is trimmed

    def _take(self, batch: Batch, logits: torch.Tensor, heirs: list[list[int]], checkpoint: bool = False) -> None:
        foreign = bool(self.profile.foreign)
        for held, own_logits, rows in zip(batch.collect(), logits, heirs, strict=True):
            if rows and held.length:
                index, old = rows[0], self.sequences[rows[0]]
                new = Sequence(held, own_logits, self.regimes[index], foreign or old.foreign, old.checkpoints)
                marked = checkpoint or (self.marks and held.length in self.marks[index])
                if self.keeps_checkpoints and (marked or self._is_due(index, held.length)):
                    new = new.checkpointed()
                self.computed += held.length - old.length
                for heir in rows:
                    self.sequences[heir] = new

    def _is_due(self, index: int, length: int) -> bool:
        # A checkpoint costs a window, so at this spacing they take a quarter of what full layers would, at most.
        checkpoints = self.sequences[index].checkpoints
        since = length - (checkpoints[-1].length if checkpoints else 0)
        return since >= max(_CHECKPOINT_SPACING, 4 * self.cache.plan.widest_window)


def fed(runner: Runner, cache: Cache, contents: Contents) -> Contents:
    """`contents` with nothing missing. Call it inside `Core.commit`."""
    return Feed(runner, cache, contents).run() if needs_feeding(runner, contents) else contents


def needs_feeding(runner: Runner, contents: Contents) -> bool:
    if any(contents.missing):
        return True
    if runner.profile.threshold is None and not contents.prompt.two_way:
        return False
    wanted = regimes(runner, contents.prompt, rows_of(contents.prompt))
    return any(own.length and own.regime != regime for own, regime in zip(contents.sequences, wanted, strict=True))


def checkpointed(cache: Cache, contents: Contents) -> Contents:
    """With a checkpoint at each row's end, where a caller is likely to come back."""
    if contents.stamp is None or not cache.plan.forgets:
        return contents
    marked = {own: own.checkpointed() for own in set(contents.sequences)}
    return replace(contents, sequences=tuple(map(marked.__getitem__, contents.sequences)))
