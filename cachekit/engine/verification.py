"""A forward that has guessed or drafted tokens behind the real ones, and each row as it was after any of them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from cachekit.engine.runner import Batch, Runner
from cachekit.memory.parts import BatchState, Record, RowState
from cachekit.memory.sequence import Hidden, Sequence
from cachekit.model.profile import Profile
from cachekit.plan.plan import CachePlan


class Verification:
    """Making one feeds the columns of a `batch` up to `stop`. Its `logits` are `[rows, count, vocab]`."""

    def __init__(self, runner: Runner, batch: Batch, stop: int) -> None:
        core, self.count = runner.cache.core, stop - batch.start
        try:
            runner.cache.activate_past_recording(recurrent_states_to_keep=self.count - 1)
            self.logits = runner.forward(batch, stop, keep=self.count)
            self._hidden, self._layers = batch.hidden, runner.hidden_layers
            self._pasts = {name: part.last_states(self.count - 1) for name, part in core.parts().items() if part.rows}
            self.longest = core.collect(batch.sequences, batch.stored_pads)
        finally:
            core.stop_recording()

    @cached_property
    def is_finite(self) -> list[bool]:
        """For each row. A token that overflows spoils the tokens before it too."""
        return (self.logits.amax((1, 2)) < torch.inf).tolist()

    def sequence(self, row: int, kept: int, earlier: Sequence) -> Sequence:
        """With that many of the forward's tokens. It has the checkpoints of the `earlier` one that it goes on from."""
        longest, undone = self.longest[row], self.count - kept
        assert longest is not None
        length, state = longest.length - undone, longest.state
        if state and undone:
            whole = state.batch_state
            records = {n: Record(own.length - undone, self._pasts[n][-undone]) for n, own in whole.records.items()}
            state = RowState(BatchState(records, whole.rows), row)
        tracks = {layers: track.cut(length) for layers, track in longest.tracks.items()}
        logits = self.logits[row, kept - 1]
        hidden = None if self._hidden is None else Hidden(self._layers, self._hidden[row, kept - 1])
        results: Any = {"logits": logits, "hidden": hidden}
        return replace(longest, length=length, tracks=tracks, state=state, checkpoints=earlier.checkpoints, **results)


@dataclass(frozen=True)
class Answers:
    """What a forward has computed beyond a row's sequence. It must have one holder, as `give_up` frees its slots."""

    forward: Verification
    row: int
    tokens: list[int]  # that were guessed, and are yet to be asked for

    def next(self, earlier: Sequence) -> tuple[Sequence, "Answers | None"]:
        """The sequence with the first of the tokens, and what is left."""
        sequence = self.forward.sequence(self.row, self.forward.count - len(self.tokens) + 1, earlier)
        return sequence, Answers(self.forward, self.row, self.tokens[1:]) if self.tokens[1:] else None

    def give_up(self) -> None:
        """The next step then writes over those tokens, and copies no page."""
        for track in longest.tracks.values() if (longest := self.forward.longest[self.row]) else ():
            track.free_last(len(self.tokens))


def why_no_drafts(profile: Profile, plan: CachePlan) -> str | None:
    """Against taking back some tokens of a forward, and in each row another number."""
    if profile.traits.no_rollback:
        return f"{profile.name} cannot take a draft back"
    if plan.why_stock_layers:
        return f"{plan.why_stock_layers}, and those take back as much in every row"
    return profile.why_two_way or profile.why_fed_as_given()
