"""Feeds drafts to many rows in one forward, of which each row then keeps as much as was right."""

from collections.abc import Generator
from dataclasses import replace

from cachekit.engine.advance import Advance, Goals
from cachekit.engine.runner import Runner
from cachekit.hf.cache import Cache
from cachekit.hf.contents import Sequence
from cachekit.model.profile import Profile
from cachekit.plan.plan import CachePlan
from cachekit.prompts.row import Row


def why_no_drafts(profile: Profile, plan: CachePlan) -> str | None:
    """Against taking back some tokens of a forward, and in each row another number."""
    if profile.traits.no_rollback:
        return f"{profile.name} cannot take a draft back"
    if plan.why_stock_layers:
        return f"{plan.why_stock_layers}, and those take back as much in every row"
    return profile.why_two_way or profile.why_fed_as_given()


class Verification:
    """One forward. `places` are those of its rows among the ones given, and `logits` are `[rows, count, vocab]`."""

    def __init__(self, advance: Advance, stops: Goals) -> None:
        self._advance, self.places = advance, list(stops)
        self._batch, stop, owners = advance.open(stops, is_draft=True)
        self._count, self._fillers = stop - self._batch.start, len(owners) - len(stops)
        advance.cache.activate_past_recording(recurrent_states_to_keep=self._count - 1)
        self.logits = self._batch.feed(stop, keep=self._count)[: len(stops)]

    def sequences(self, kept: list[int]) -> list[Sequence]:
        """With that many of the forward's tokens in each row."""
        held = self._batch.collect([self._count - count for count in kept] + [0] * self._fillers)
        before = [self._advance.sequences[place] for place in self.places]
        return [replace(old, held=own, logits=None) for old, own in zip(before, held, strict=False)]


def verifications(
    runner: Runner, cache: Cache, rows: list[Row], sequences: list[Sequence]
) -> Generator[Verification, None, None]:
    """Each row lacks equally many tokens. Take each one's `sequences` before the next."""
    advance = Advance(runner, cache, rows, sequences)
    try:
        for stops in list(advance.batches({index: row.total for index, row in enumerate(rows)})):
            yield Verification(advance, stops)
    finally:
        cache.core.stop_recording()
