"""Feeds each row of a prompt the tokens that it lacks, and computes once what rows begin with alike."""

from dataclasses import replace

import torch

from cachekit.engine.advance import Advance, Goals, checkpoint_is_due, gains_from_padding, tokens_worth_a_forward
from cachekit.engine.regime import in_lockstep, regimes
from cachekit.engine.runner import Runner
from cachekit.engine.sharing import shared_beginnings
from cachekit.engine.step import can_step, step
from cachekit.errors import CacheError
from cachekit.hf.cache import Cache
from cachekit.hf.contents import EMPTY, Contents, Sequence, trimmed
from cachekit.prompts.limits import check_fits
from cachekit.prompts.row import Row, rows_of


class Feed(Advance):
    """`Advance` for the rows of one prompt, which may share prefixes and checkpoints. `run` it in `Core.commit`."""

    def __init__(self, runner: Runner, cache: Cache, contents: Contents, marks: list[list[int]] | None = None) -> None:
        super().__init__(runner, cache, rows_of(contents.prompt), list(contents.sequences))
        self.contents, self.prompt, self.sequences = contents, contents.prompt, list(contents.sequences)
        self.regimes, self.lockstep = regimes(runner, self.prompt, self.rows), in_lockstep(runner, self.prompt)
        self.keeps_checkpoints = contents.identity is not None and cache.plan.forgets
        self.why_no_padding = self.profile.why_no_padding(self.prompt.length)
        self.takes_padding = not self.why_no_padding
        if self.has_stock_layers and self.takes_padding and min(self.prompt.totals) < self.prompt.length:
            self.padded_length = self.prompt.length
        self.marks = marks if self.keeps_checkpoints and not (self.lockstep or self.padded_length) else None

    def run(self) -> Contents:
        check_fits(self.profile, self.cache.plan, self.prompt)
        if self.profile.dynamic_rope and not self.lockstep and self.profile.is_long(max(self.prompt.totals)):
            return self._row_by_row()
        self._restart_rows()
        self._check_one_regime()
        missing = [row.total - own.length for row, own in zip(self.rows, self.sequences, strict=True)]
        if max(missing) > 1 or not any(own.length for own in self.sequences):
            self._share(missing)
        sequences = tuple(self.to_the_end())
        if self.forwards > 1 or not all(missing):
            sequences = trimmed(sequences)
        contents = replace(self.contents, sequences=sequences, why_no_padding=self.why_no_padding)
        if self.forwards:
            self.cache.core.reserve(contents)
        return contents

    def _row_by_row(self) -> Contents:
        """The model picks its rotary frequencies for a whole batch, by the longest row."""
        runner, sequences = replace(self.runner, resets_rotary=True), []
        for row, sequence in zip(self.rows, self.sequences, strict=True):
            feed = Feed(runner, self.cache, Contents(row.as_prompt(), (sequence,), None))
            sequences.append(feed.run().sequences[0] if row.total else sequence)
            self.computed += feed.computed
        return replace(self.contents, sequences=tuple(sequences))

    def _check_one_regime(self) -> None:
        """Rows that must share their forwards all get the longest one's rotary frequencies."""
        going = [row.total for row, own in zip(self.rows, self.sequences, strict=True) if own.length < row.total]
        if self.lockstep and going and self.profile.rotates_otherwise(min(going), max(self.prompt.totals)):
            raise CacheError(
                f"Past {self.profile.rope_threshold} tokens the model changes its rotary frequencies for a whole "
                "batch, and beside images or foreign code the shorter rows would get them too. Run those apart."
            )

    def _restart_rows(self) -> None:
        """Empty the rows whose keys are not those that the prompt needs."""
        profile, lengths = self.profile, [own.length for own in self.sequences]
        for index, (own, regime) in enumerate(zip(self.sequences, self.regimes, strict=True)):
            grows_long = profile.dynamic_rope and own.regime == regime._replace(long_rope=False)  # as with stock
            if own.regime != regime and not grows_long:
                self.sequences[index] = EMPTY
        was_long = profile.dynamic_rope or profile.is_long(max(lengths) + 1)
        if self.lockstep and self.regimes[0].long_rope and not was_long:
            self.sequences = [EMPTY] * len(lengths)
        if self.has_stock_layers and self.takes_padding and not self.prompt.media:
            # Rows of other lengths could never share a step again, which would cost more than starting anew.
            going = {
                row.index: own for row, own in zip(self.rows, self.sequences, strict=True) if own.length < row.total
            }
            if len({own.held.columns + self.rows[index].total - own.length for index, own in going.items()}) > 1:
                self.sequences = [EMPTY if index in going else own for index, own in enumerate(self.sequences)]

    def _share(self, missing: list[int]) -> None:
        """Compute once what several rows begin with, and check first that what is left will fit in memory."""
        levels = []
        if not (self.lockstep or self.padded_length or self.prompt.source):
            levels = list(shared_beginnings(self.rows, self.sequences, self.regimes, self._is_worth_sharing))
        saved = sum(share.saved for level in levels for share in level)
        rows = self.prompt.rows
        length = self.prompt.length if self.cache.plan.sizing.reserved else max((sum(missing) - saved) // rows, 1)
        self.cache.core.room.check(rows, length, self.runner.device)
        for level in levels:
            self.advance({share.leader: share.length for share in level})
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
        worth = tokens_worth_a_forward(self.runner.device)
        if not gains_from_padding(self.runner.device):
            return length - start >= worth
        if self.profile.traits.cold_scan:  # only a cold scan is fused
            return False
        return (length - start) * (len(rows) - 1) >= worth * len(totals)

    def _forward_rows(self, stops: Goals, is_step: bool) -> list[int | None]:
        # A graph serves one batch size, so finished rows keep their places.
        return list(range(self.prompt.rows) if self.lockstep or (self.runner.stepper and is_step) else stops)


def fed(runner: Runner, cache: Cache, contents: Contents, arriving: torch.Tensor | None = None) -> Contents:
    """`contents` with nothing missing. Call it inside `Core.commit`.

    Tokens that are `arriving`, `[rows, 1]` on the device, take the place of the last column. See `can_feed_ahead`.
    """
    if not needs_feeding(runner, contents):
        return contents
    prompt, missing, rows = contents.prompt, contents.missing, rows_of(contents.prompt)
    going = {index: contents.sequences[index] for index, count in enumerate(missing) if count}
    lacks_last_column = prompt.mask[:, -1].tolist() == missing
    if not (lacks_last_column and can_step(runner, cache, [rows[index] for index in going], list(going.values()))):
        assert arriving is None
        return Feed(runner, cache, contents).run()

    check_fits(runner.profile, cache.plan, prompt)
    places = list(range(prompt.rows) if runner.stepper else going)  # in a graph, finished rows keep their places
    tokens = prompt.tokens[:, -1:].contiguous() if arriving is None else arriving
    if arriving is not None or len(going) < len(places):
        tokens = tokens.clamp(0, runner.profile.vocab - 1)  # a pad token may be any number
    tokens = tokens if len(places) == prompt.rows else tokens[places]
    longer = step(runner, cache, [rows[index] for index in places], list(map(going.get, places)), tokens)
    return _after_step(runner, cache, contents, dict(zip(going, longer, strict=True)))


def _after_step(runner: Runner, cache: Cache, contents: Contents, longer: dict[int, Sequence]) -> Contents:
    if contents.identity is not None and cache.plan.forgets:
        longer |= {i: own.checkpointed() for i, own in longer.items() if checkpoint_is_due(cache, own, own.length)}
    sequences = tuple(longer.get(index, own) for index, own in enumerate(contents.sequences))
    sequences = sequences if len(longer) == len(sequences) else trimmed(sequences)
    why_no_padding = runner.profile.why_no_padding(contents.prompt.length)
    cache.core.reserve(contents := replace(contents, sequences=sequences, why_no_padding=why_no_padding))
    return contents


def fed_alone(runner: Runner, cache: Cache, row: Row, sequence: Sequence) -> Sequence:
    """All that `row` lacks, in the forwards that a state of that one row would take."""
    return fed(runner, cache, Contents(row.as_prompt(), (sequence,), None)).sequences[0]


def needs_feeding(runner: Runner, contents: Contents) -> bool:
    """Whether a row lacks tokens, or holds keys of another regime than its prompt now needs."""
    if any(contents.missing):
        return True
    if runner.profile.rope_threshold is None and not contents.prompt.two_way:
        return False
    wanted = regimes(runner, contents.prompt, rows_of(contents.prompt))
    return any(own.length and own.regime != regime for own, regime in zip(contents.sequences, wanted, strict=True))


def checkpointed(cache: Cache, contents: Contents) -> Contents:
    """With a checkpoint at each row's end, where a caller is likely to come back."""
    if contents.identity is None or not cache.plan.forgets:
        return contents
    marked = {own: own.checkpointed() for own in set(contents.sequences)}
    return replace(contents, sequences=tuple(map(marked.__getitem__, contents.sequences)))
