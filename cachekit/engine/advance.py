"""Takes rows through the model, of one prompt or of many. They share a forward where none needs padding for it."""

from collections import defaultdict
from collections.abc import Hashable, Iterator

import torch

from cachekit.engine.batch import Batch
from cachekit.engine.chunks import chunk_ends
from cachekit.engine.regime import can_stop, regime_of
from cachekit.engine.resume import WORTH_A_FORWARD
from cachekit.engine.runner import Runner
from cachekit.hf.cache import Cache
from cachekit.hf.contents import EMPTY, Sequence
from cachekit.prompts.prompt import Media
from cachekit.prompts.row import Row
from cachekit.steps.limits import padded_rows

_CHECKPOINT_SPACING = 256
UNPADDED_DEVICES = {"cpu"}
# An accelerator computes this many tokens in the time that it takes to start a forward, so it gains from padding.
ACCELERATOR_FORWARD = 1024

Owners = list[list[int]]  # for each row of a forward, the rows that get its result: none for a filler
Goals = dict[int, int]  # a row's place among the rows -> the length that it is to reach


def gains_from_padding(device: torch.device) -> bool:
    return device.type not in UNPADDED_DEVICES


def tokens_worth_a_forward(device: torch.device) -> int:
    """The work that must be saved for one more forward to pay."""
    return ACCELERATOR_FORWARD if gains_from_padding(device) else WORTH_A_FORWARD


def graph_rows(runner: Runner, rows: int) -> int:
    """A graph serves one batch size, so fillers bring a step up to one of a few."""
    return padded_rows(rows, bool(runner.stepper.compiling.mode)) if runner.stepper else rows


def checkpoint_is_due(cache: Cache, sequence: Sequence, length: int) -> bool:
    # A checkpoint costs a window, so at this spacing they take a quarter of what full layers would, at most.
    since = length - (sequence.checkpoints[-1].length if sequence.checkpoints else 0)
    return since >= max(_CHECKPOINT_SPACING, 4 * cache.plan.widest_window)


class Advance:
    """Extends each row's sequence to a goal, in as few forwards as it can. Each row comes out as if it ran alone.

    `advance` is the loop: it finds where each row must stop next, groups the rows into `batches`, and feeds each batch.
    Use it inside `Core.commit` or `Core.running`. Rows that `in_lockstep` names are for the subclass, `Feed`.
    """

    # `Feed` sets these.
    lockstep = False  # whether every forward must have all rows
    keeps_checkpoints = False
    padded_length = 0  # where transformers' own layers are to store a prompt's padding too
    marks: list[list[int]] | None = None  # each row's lengths at which to keep a checkpoint

    def __init__(self, runner: Runner, cache: Cache, rows: list[Row], sequences: list[Sequence]) -> None:
        self.runner, self.profile, self.cache, self.rows = runner, runner.profile, cache, rows
        self.regimes = [regime_of(self.profile, row) for row in rows]
        self.sequences = [s if s.regime == regime else EMPTY for s, regime in zip(sequences, self.regimes, strict=True)]
        self.has_stock_layers = cache.plan.has_stock_layers
        self.takes_padding = not (self.has_stock_layers or self.profile.why_no_padding(max(row.total for row in rows)))
        self.computed = self.forwards = 0  # real tokens, and batches

    def to_the_end(self) -> list[Sequence]:
        self.advance({index: row.total for index, row in enumerate(self.rows)})
        return self.sequences

    # Who goes together.

    def advance(self, goals: Goals) -> None:
        while going := {index: goal for index, goal in goals.items() if self.sequences[index].length < goal}:
            stops = {index: self._next_stop(index, goal) for index, goal in going.items()}
            if text := {index: stop for index, stop in stops.items() if stop > self.sequences[index].length}:
                for batch in list(self.batches(text)):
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
        return can_stop(self.profile, self.rows[index], self.regimes[index], length)

    def _media_at(self, index: int) -> Media | None:
        return next(
            (media for start, _, media in self.rows[index].media if start == self.sequences[index].length), None
        )

    def _grouped(self, keys: dict[int, int]) -> list[list[int]]:
        """The rows that have the same key, and that the model can take in one rectangle."""
        groups: dict[Hashable, list[int]] = defaultdict(list)
        for index, key in keys.items():
            held, row = self.sequences[index].held, self.rows[index]
            stored = (held.state.bundle.length, held.state.cropped) if self.has_stock_layers and held.state else None
            length = bool(held.length) if self.takes_padding else held.length
            source = row.prompt.source and row.prompt.source.form
            groups[key, length, stored, source, self.regimes[index].long_rope, held.length < row.embedded].append(index)
        return list(groups.values())

    def batches(self, stops: Goals) -> Iterator[Goals]:
        counts = {index: stop - self.sequences[index].length for index, stop in stops.items()}
        pads_freely = self.takes_padding and (self.lockstep or self.has_stock_layers)
        pads = pads_freely or (self.takes_padding and gains_from_padding(self.runner.device))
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
                if not pads_freely and waste > max(ACCELERATOR_FORWARD, real // 10):
                    yield dict(sorted(batch.items()))
                    batch, widest, waste, real = {}, 0, 0, stops[index]
                batch[index], widest = stops[index], max(widest, stops[index])
            yield dict(sorted(batch.items()))

    # The forwards.

    def _forward_rows(self, stops: Goals, is_step: bool) -> list[int | None]:
        """With None for each filler."""
        size = graph_rows(self.runner, len(stops)) if is_step else len(stops)
        return [*stops, *[None] * (size - len(stops))]

    def open(self, stops: Goals, is_draft: bool = False) -> tuple[Batch, int, Owners]:
        """One of `batches`, ready for its forwards, with the column at which they end."""
        held = {index: self.sequences[index].held for index in stops}
        start = max(own.columns if self.has_stock_layers else own.length for own in held.values())
        stop = start + max(stops[index] - own.length for index, own in held.items())
        if self.padded_length and not start and all(stops[index] == self.rows[index].total for index in stops):
            stop = self.padded_length
        lead = next(iter(stops))  # fillers copy it
        given = self._forward_rows(stops, is_step=is_draft or (start > 0 and stop == start + 1))
        rows = [self.rows[lead if index is None else index] for index in given]
        owners = [[index] if index in stops else [] for index in given]
        pads = [stop - stops[own[0] if own else lead] for own in owners]
        batch = Batch(self.runner, self.cache, rows, [held[own[0]] if own else None for own in owners], start, pads)
        return batch, stop, owners

    def _feed_text(self, stops: Goals) -> None:
        (batch, stop, owners), lead = self.open(stops), next(iter(stops))
        ends = chunk_ends(self.runner, self.cache, batch.start, stop, batch.pads, self.regimes[lead].long_rope)
        for end in [stop] if self.rows[lead].two_way else ends:
            logits = self._forward(batch, end, owners)
            if end == stop or (self.keeps_checkpoints and self._is_due(lead, end - stop + stops[lead])):
                self._take(batch, logits, owners)
        self.forwards += 1

    def _forward(self, batch: Batch, stop: int, owners: Owners) -> torch.Tensor:
        """The last logits. Scoring overrides this, to see all of them."""
        return batch.feed(stop)[:, -1]

    def _feed_media(self, media: Media, rows: list[int]) -> None:
        """In its original batch. Each of those rows stands for all present rows that came from it."""
        origins = {index: media.rows[self.rows[index].index] for index in rows}
        owners = [[index for index in rows if origins[index] == original] for original in range(len(media.tokens))]
        leads = [(own or rows)[0] for own in owners]
        held = [self.sequences[index].held for index in leads]
        start = max(own.columns if self.has_stock_layers else own.length for own in held)
        pads = [
            start - own.length + media.tokens.shape[1] - total for own, total in zip(held, media.totals, strict=True)
        ]
        live = [own if present else None for own, present in zip(held, owners, strict=True)]
        batch = Batch(self.runner, self.cache, [self.rows[index] for index in leads], live, start, pads)
        self._take(batch, batch.feed_media(media)[:, -1], owners, checkpoint=True)
        self.forwards += 2  # so that what the fillers left is trimmed

    def _take(self, batch: Batch, logits: torch.Tensor, owners: Owners, checkpoint: bool = False) -> None:
        """Make what the batch has computed its owners' new sequences."""
        foreign = bool(self.profile.foreign)
        for held, own_logits, rows in zip(batch.collect(), logits, owners, strict=True):
            if rows and held.length:
                index, old = rows[0], self.sequences[rows[0]]
                is_foreign = foreign or old.foreign
                new = Sequence(held, own_logits, self.regimes[index], is_foreign, old.checkpoints, old.compressed)
                marked = checkpoint or (self.marks and held.length in self.marks[index])
                if self.keeps_checkpoints and (marked or self._is_due(index, held.length)):
                    new = new.checkpointed()
                self.computed += held.length - old.length
                for owner in rows:
                    self.sequences[owner] = new

    def _is_due(self, index: int, length: int) -> bool:
        return checkpoint_is_due(self.cache, self.sequences[index], length)
