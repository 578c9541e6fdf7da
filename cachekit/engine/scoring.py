"""The log-probabilities of given tokens, as decoding would have found them, in far fewer forwards."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from cachekit.engine.chunks import scored_tokens
from cachekit.engine.engine import Engine
from cachekit.engine.regime import goes_token_by_token, room_in_regime
from cachekit.engine.rolling import rolled_row
from cachekit.errors import CacheError
from cachekit.hf.contents import Contents
from cachekit.hf.factory import build_cache
from cachekit.memory.allocation import to_device
from cachekit.memory.sequence import EMPTY, Sequence
from cachekit.prompts.prompt import Row, rows_of

ROWS_AT_A_TIME = 128  # each holds a page and a recurrent state of its own


@dataclass(frozen=True, eq=False)
class Score:
    """What `cachekit.score` returns for one continuation: its `logprobs`, and whether it is `greedy`."""

    logprobs: torch.Tensor  # one for each token
    greedy: bool  # whether each token was the likeliest


class Continuation:
    """`ids` after a context. `row` and `sequence` go on through them, and have no use for the last."""

    def __init__(self, row: Row, sequence: Sequence, ids: np.ndarray) -> None:
        self.row, self.sequence, self.ids, self.context = row, sequence, ids, row.total
        self.scored = 0
        self._pieces: list[torch.Tensor] = []

    def due(self, length: int) -> int:
        return length - (self.context - 1) - self.scored

    def note(self, logits: torch.Tensor) -> None:
        """Take `[count, vocab]`, the predictions for the next tokens."""
        targets = torch.from_numpy(self.ids[self.scored : self.scored + len(logits), None])
        own = logits.gather(1, targets := to_device(targets, logits.device))[:, 0]
        self._pieces.append(torch.stack([own - logits.logsumexp(1), logits.argmax(1) == targets[:, 0]]))
        self.scored += len(logits)

    def score(self, device: torch.device) -> Score:
        logprobs, hits = torch.cat(self._pieces, 1) if self._pieces else torch.zeros(2, 0, device=device)
        return Score(logprobs.to(device, copy=True), bool(hits.all()))


def feed_continuations(engine: Engine, continuations: list[Continuation]) -> None:
    """Call it while the cache's core is running. Each sequence has all of its context, or `takes_one_forward`."""
    for own in continuations:
        if len(own.ids) and own.sequence.logits is not None:
            own.note(own.sequence.logits[None])
    while continuations := [own for own in continuations if own.scored < len(own.ids)]:
        for own in continuations:
            count, fed = _next_count(engine, own), own.row.total - own.context
            longer = own.row.extended(own.ids[fed : fed + count])
            own.row, own.sequence = rolled_row(engine.profile, engine.cache.plan.sizing, longer, own.sequence)
            own.context -= longer.total - own.row.total
        for places in engine.apart([own.row for own in continuations]):
            group = [continuations[place] for place in places]
            sequences = engine.extend([own.row for own in group], [own.sequence for own in group], scorers=[*group])
            for own, sequence in zip(group, sequences, strict=True):
                own.sequence = sequence if own.scored < len(own.ids) else EMPTY


def score_rows(engine: Engine, contents: Contents, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """For `[batch, new]` after contents that lack nothing, and have as many rows or one."""
    engine = replace(engine, cache=build_cache(engine.model, engine.cache.plan.unreserved()), stepper=None)
    contexts, found = rows_of(contents.prompt), []
    for first in range(0, len(tokens), ROWS_AT_A_TIME):
        continuations = []
        for index in range(first, min(first + ROWS_AT_A_TIME, len(tokens))):
            row, ids = contexts[index % len(contexts)], tokens[index][mask[index]].numpy()
            if len(ids) and not row.total:
                raise CacheError(f"Row {index} has no tokens to go on from. Extend it, or mask its continuation.")
            continuations.append(Continuation(row, contents.sequences[row.index].without_checkpoints(), ids))
        with torch.no_grad(), engine.cache.core.running():
            feed_continuations(engine, continuations)
        found += [own.score(engine.device).logprobs for own in continuations]
    values = torch.cat(found)
    return values.new_zeros(mask.shape).masked_scatter(mask.to(values.device), values)


def takes_one_forward(engine: Engine) -> bool:
    """Foreign code gets a context and its continuation in one forward, as a caller without a cache would give them."""
    profile, plan = engine.profile, engine.cache.plan
    stops = plan.packing or plan.sizing.rolls or profile.rope_threshold or profile.why_two_way
    return bool(profile.why_fed_as_given()) and not stops


def _next_count(engine: Engine, own: Continuation) -> int:
    """How many tokens can go in one forward and still see what each would see in a step of its own."""
    profile, length = engine.profile, own.row.total
    left = own.context + len(own.ids) - 1 - length
    counts = [int(min(max(room_in_regime(profile, length), 1), left))]
    if not takes_one_forward(engine):
        counts.append(scored_tokens(engine.device))
    if goes_token_by_token(profile, own.row):
        counts.append(1)
    if (sizing := engine.cache.plan.sizing).rolls:
        counts.append(max(sizing.held(length + left) - length, 1))
    counts += filter(None, (track.until_packing for track in own.sequence.tracks.values()))
    return min(counts)
