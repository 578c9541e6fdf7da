"""Plans the forwards for all that is more than a plain step. Rows share one where none needs padding for it."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Protocol

import torch
import torch.nn.functional as F

from cachekit.engine.chunks import (
    chunk_ends,
    gains_from_padding,
    rows_in_a_chunk,
    scored_tokens,
    tokens_worth_a_forward,
)
from cachekit.engine.regime import can_stop, check_one_regime, in_lockstep, regime_of, regimes, restarted
from cachekit.engine.runner import Batch, Runner
from cachekit.engine.tree import Tree
from cachekit.hf.cache import Cache
from cachekit.memory.sequence import EMPTY, Sequence, trimmed
from cachekit.plan.packing import SHORT_STEP
from cachekit.prompts.media import TOKEN_TYPES
from cachekit.prompts.prompt import Media, Prompt, Row

_CHECKPOINT_SPACING = 256

Owners = list[list[int]]  # for each row of a forward, the rows that get its result: none for a filler
Goals = dict[int, int]  # a row's place among the rows -> the length that it is to reach


class Scorer(Protocol):
    """Wants more of a row's logits than the last."""

    def due(self, length: int) -> int:
        """How many of those up to `length` it has yet to see."""

    def note(self, logits: torch.Tensor) -> None: ...


def checkpoint_is_due(cache: Cache, sequence: Sequence, length: int) -> bool:
    # A checkpoint costs a window, so at this spacing they take a quarter of what full layers would, at most.
    since = length - (sequence.checkpoints[-1].length if sequence.checkpoints else 0)
    return since >= max(_CHECKPOINT_SPACING, 4 * cache.plan.widest_window)


class ForwardPlanner:
    """Extends each row's sequence to a goal, in as few forwards as it can. Each row comes out as if it ran alone.

    `_reach` is the loop: it finds where each row must stop next, groups the rows into `batches`, and feeds each batch.
    Rows of one `prompt` compute a common beginning once. With `marks`, rows keep checkpoints, also at those lengths.
    """

    def __init__(
        self,
        runner: Runner,
        rows: list[Row],
        sequences: list[Sequence],
        prompt: Prompt | None = None,
        marks: list[list[int]] | None = None,
        scorers: list[Scorer] | None = None,
    ) -> None:
        self.runner, self.profile, self.cache = runner, runner.profile, runner.cache
        self.rows, self.prompt, self.scorers, profile = rows, prompt, scorers, runner.profile
        self.has_stock_layers, self.forwards = self.cache.plan.has_stock_layers, 0
        self.lockstep = bool(prompt and in_lockstep(runner, prompt))  # whether every forward must have all rows
        self.regimes = regimes(runner, prompt, rows) if prompt else [regime_of(profile, row) for row in rows]
        self.sequences = [restarted(profile, *own) for own in zip(sequences, self.regimes, strict=True)]
        width = prompt.length if prompt else max(row.total for row in rows)
        self.takes_padding = not (profile.why_no_padding(width) or (self.has_stock_layers and prompt is None))
        # transformers' own layers are to store a prompt's padding too.
        stores_padding = self.has_stock_layers and self.takes_padding and any(row.total < width for row in rows)
        # Hooks and hidden states are to have the columns in which all rows are padded.
        is_watched = self.lockstep and bool(profile.foreign or runner.output_flags)
        is_watched &= width - max(row.total for row in rows) < (runner.chunk or width)  # no chunk is all padding
        self.padded_length = width if stores_padding or (is_watched and self.takes_padding) else 0
        self.keeps_checkpoints, self.marks = marks is not None, None if self.lockstep or stores_padding else marks
        if prompt:
            self._restart_together(prompt, max(own.length for own in sequences))

    def run(self, goals: Goals) -> list[Sequence]:
        if self.prompt:
            self._share(self.prompt)
        self._reach(goals)
        return list(trimmed(self.sequences)) if self.prompt and self.forwards > 1 else self.sequences

    # The rows of one prompt.

    def _restart_together(self, prompt: Prompt, longest: int) -> None:
        """Empty the rows that can go on only if all begin anew. `longest` is the most that one of them held."""
        profile, sequences = self.profile, self.sequences
        if self.lockstep and self.regimes[0].long_rope and not (profile.dynamic_rope or profile.is_long(longest + 1)):
            sequences[:] = [EMPTY] * len(sequences)
        going = [row for row, own in zip(self.rows, sequences, strict=True) if own.length < row.total]
        ends = {sequences[row.index].columns + row.total - sequences[row.index].length for row in going}
        if self.has_stock_layers and self.takes_padding and not prompt.media and len(ends) > 1:
            for row in going:  # they could never share a step again, which would cost more than starting anew
                sequences[row.index] = EMPTY
        if self.lockstep and going:
            check_one_regime(profile, prompt, min(row.total for row in going))

    def _share(self, prompt: Prompt) -> None:
        """Compute once what several rows begin with, and check first that what is left will fit in memory."""
        lengths = [own.length for own in self.sequences]
        if any(lengths) and all(row.total - length <= 1 for row, length in zip(self.rows, lengths, strict=True)):
            return
        levels: dict[int, list[tuple[int, list[int]]]] = defaultdict(list)
        missing = sum(prompt.totals) - sum(lengths)
        for depth, length, rows in () if self.lockstep or self.padded_length or prompt.source else self._forks():
            behind = sorted((index for index in rows if lengths[index] < length), key=lengths.__getitem__)
            if len(behind) > 1 and self._is_worth_sharing(behind, lengths[behind[-1]], length):
                levels[depth].append((length, behind))  # the last of them has come furthest, and computes it
                missing -= sum(length - lengths[index] for index in behind[:-1])
                for index in behind:
                    lengths[index] = length
        length = prompt.length if self.cache.plan.sizing.reserved else max(missing // prompt.rows, 1)
        self.cache.core.room.check(prompt.rows, length, self.runner.device)
        for level in levels.values():
            self._reach({rows[-1]: length for length, rows in level})
            for _, rows in level:
                sequence = self.sequences[rows[-1]]
                sequence = sequence.checkpointed() if self.keeps_checkpoints else sequence
                for index in rows:
                    self.sequences[index] = sequence

    def _forks(self) -> list[tuple[int, int, list[int]]]:
        """Each beginning that rows have: its depth in their tree, its length and those rows. Shallow ones first."""
        trees: dict[Hashable, Tree[bool]] = defaultdict(Tree)
        going = {
            row: trees[regime, own.compressed]
            for row, own, regime in zip(self.rows, self.sequences, self.regimes, strict=True)
            if own.length < row.total and not own.foreign and len(self.rows) > 1
        }
        for row, tree in going.items():
            tree.put(row.hashes, True)
        forks: dict[Tree[bool], tuple[int, int, list[int]]] = {}
        for row, tree in going.items():
            for depth, (length, node) in enumerate(tree.path(row.hashes)):
                forks.setdefault(node, (depth, length, []))[2].append(row.index)
        return sorted(forks.values(), key=lambda fork: fork[0])

    def _is_worth_sharing(self, rows: list[int], start: int, length: int) -> bool:
        totals = {self.rows[index].total for index in rows}
        if totals == {length}:
            return True
        if self.profile.traits.cold_scan == "refuse" or not self._can_stop(rows[0], length):
            return False
        worth = tokens_worth_a_forward(self.runner.device)
        if not gains_from_padding(self.runner.device):
            return length - start >= worth
        if self.profile.traits.cold_scan:  # only a cold scan is fused
            return False
        return (length - start) * (len(rows) - 1) >= worth * len(totals)

    # Who goes together.

    def _reach(self, goals: Goals) -> None:
        while going := {index: goal for index, goal in goals.items() if self.sequences[index].length < goal}:
            stops = {index: self._next_stop(index, goal) for index, goal in going.items()}
            if text := {index: stop for index, stop in stops.items() if stop > self.sequences[index].length}:
                for batch in [part for whole in self.batches(text) for part in self._parts(whole)]:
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
        wishes = [row.end_of_run(length), *(self.marks[index] if self.marks else ())]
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
            held, row = self.sequences[index], self.rows[index]
            stored = (
                (held.state.batch_state.length, held.state.cropped) if self.has_stock_layers and held.state else None
            )
            length = bool(held.length) if self.takes_padding else held.length
            source = row.prompt.source and row.prompt.source.form
            # Each adapter in a forward is computed for all its tokens.
            adapter = key > SHORT_STEP and not self.lockstep and row.adapter and row.adapter.names
            kind = self.regimes[index].long_rope, row.is_embedded(held.length), adapter
            groups[key, length, stored, source, *kind].append(index)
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
                if not pads_freely and waste > max(tokens_worth_a_forward(self.runner.device), real // 10):
                    yield dict(sorted(batch.items()))
                    batch, widest, waste, real = {}, 0, 0, stops[index]
                batch[index], widest = stops[index], max(widest, stops[index])
            yield dict(sorted(batch.items()))

    def _parts(self, stops: Goals) -> list[Goals]:
        """Of a batch whose forwards should take fewer rows."""
        rows = list(stops)
        count, size = stops[rows[0]] - self.sequences[rows[0]].length, len(rows)
        if self.scorers:  # each scored token has logits over the whole vocabulary
            size = max(scored_tokens(self.runner.device) // count, 1)
        elif not (self.lockstep or self.padded_length or self.has_stock_layers):
            size = rows_in_a_chunk(self.runner, size, count)
        return [{index: stops[index] for index in rows[at : at + size]} for at in range(0, len(rows), size)]

    # The forwards.

    def _columns(self, sequence: Sequence) -> int:
        return sequence.columns if self.has_stock_layers else sequence.length

    def open(self, stops: Goals, is_draft: bool = False) -> tuple[Batch, int, Owners]:
        """One of `batches`, ready for its forwards, with the column at which they end."""
        held = {index: self.sequences[index] for index in stops}
        start = max(map(self._columns, held.values()))
        stop = start + max(stops[index] - own.length for index, own in held.items())
        if self.padded_length and not start and all(stops[index] == self.rows[index].total for index in stops):
            stop = self.padded_length
        lead, places = next(iter(stops)), list[int | None](range(len(self.rows)) if self.lockstep else stops)
        if not self.lockstep and (is_draft or (start > 0 and stop == start + 1)):
            places = self.runner.places(list(stops), len(self.rows) if self.prompt else None)
        rows = [self.rows[lead if index is None else index] for index in places]
        owners = [[index] if index in stops else [] for index in places]
        pads = [stop - stops[own[0] if own else lead] for own in owners]
        batch = Batch(rows, [held[own[0]] if own else None for own in owners], start, pads)
        return self.runner.show(batch), stop, owners

    def _feed_text(self, stops: Goals) -> None:
        (batch, stop, owners), lead = self.open(stops), next(iter(stops))
        scorers = self.scorers and [self.scorers[index] for (index,) in owners]
        ends = chunk_ends(self.runner, batch.start, stop, batch.pads, self.regimes[lead].long_rope)
        for end in [stop] if self.rows[lead].two_way else ends:
            logits = self._scored(scorers, batch, end) if scorers else self.runner.forward(batch, end)[:, -1]
            if end == stop or (self.keeps_checkpoints and self._is_due(lead, end - stop + stops[lead])):
                self._take(batch, logits, owners)
        self.forwards += 1

    def _scored(self, scorers: list[Scorer], batch: Batch, stop: int) -> torch.Tensor:
        """The last logits, once the scorers have seen the others."""
        due = [scorer.due(stop - pad) for scorer, pad in zip(scorers, batch.pads, strict=True)]
        logits = self.runner.forward(batch, stop, keep=max(*due, 1))
        for scorer, count, line in zip(scorers, due, logits, strict=True):
            if count > 0:
                scorer.note(line[-count:])
        return logits[:, -1].clone()  # so that the others are freed

    def _feed_media(self, media: Media, rows: list[int]) -> None:
        """In its original batch. Each of those rows stands for all present rows that came from it."""
        origins = {index: media.rows[self.rows[index].index] for index in rows}
        owners = [[index for index in rows if origins[index] == original] for original in range(len(media.tokens))]
        leads = [(own or rows)[0] for own in owners]
        held = [self.sequences[index] for index in leads]
        start = max(map(self._columns, held))
        stop, inputs = start + media.tokens.shape[1], {"input_ids": media.tokens, **media.inputs}
        pads = [stop - own.length - total for own, total in zip(held, media.totals, strict=True)]
        live = [own if present else None for own, present in zip(held, owners, strict=True)]
        for name in inputs.keys() & set(TOKEN_TYPES) if self.profile.traits.types_cover_cache else ():
            inputs[name] = F.pad(inputs[name], (start, 0))
        batch = self.runner.show(Batch([self.rows[index] for index in leads], live, start, pads))
        self._take(batch, self.runner.forward(batch, stop, 1, inputs, media.positions)[:, -1], owners, checkpoint=True)
        self.forwards += 2  # so that what the fillers left is trimmed

    def _take(self, batch: Batch, logits: torch.Tensor, owners: Owners, checkpoint: bool = False) -> None:
        """Make what the batch has computed its owners' new sequences."""
        core, foreign = self.cache.core, bool(self.profile.foreign)
        earlier = [self.sequences[rows[0]] if rows else None for rows in owners]
        collected = core.collect(earlier, batch.stored_pads, logits.unbind(), self.runner.hidden_of(batch))
        for new, rows in zip(collected, owners, strict=True):
            if new and new.length:
                if new.regime != self.regimes[index := rows[0]] or foreign > new.foreign:
                    new = replace(new, regime=self.regimes[index], foreign=foreign or new.foreign)
                marked = checkpoint or (self.marks and new.length in self.marks[index])
                if self.keeps_checkpoints and (marked or self._is_due(index, new.length)):
                    new = new.checkpointed()
                core.computed += new.length - self.sequences[index].length
                for owner in rows:
                    self.sequences[owner] = new

    def _is_due(self, index: int, length: int) -> bool:
        return checkpoint_is_due(self.cache, self.sequences[index], length)
