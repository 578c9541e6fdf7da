"""The log-probabilities of given tokens, as decoding would have found them, in far fewer forwards."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch

from cachekit.engine.advance import Advance, Goals, gains_from_padding
from cachekit.engine.batch import Batch
from cachekit.engine.feed import fed_alone
from cachekit.engine.regime import needs_own_forwards
from cachekit.engine.rolling import rolled_row
from cachekit.engine.runner import Runner
from cachekit.errors import CacheError
from cachekit.hf.cache import Cache
from cachekit.hf.contents import EMPTY, Contents, Sequence
from cachekit.hf.factory import build_cache
from cachekit.memory.allocation import to_device
from cachekit.plan.plan import CachePlan
from cachekit.prompts.row import Row, rows_of

# Tokens in one forward, over all rows. Each has logits over the whole vocabulary.
_CPU_CHUNK = 512
_ACCELERATOR_CHUNK = 2048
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

    def note(self, logits: torch.Tensor) -> None:
        """Take `[count, vocab]`, the predictions for the next tokens."""
        targets = torch.from_numpy(self.ids[self.scored : self.scored + len(logits), None])
        own = logits.gather(1, targets := to_device(targets, logits.device))[:, 0]
        self._pieces.append(torch.stack([own - logits.logsumexp(1), logits.argmax(1) == targets[:, 0]]))
        self.scored += len(logits)

    def score(self, device: torch.device) -> Score:
        logprobs, hits = torch.cat(self._pieces, 1) if self._pieces else torch.zeros(2, 0, device=device)
        return Score(logprobs.to(device, copy=True), bool(hits.all()))


def feed_continuations(runner: Runner, cache: Cache, continuations: list[Continuation]) -> None:
    """Call it while the cache's core is running. Each sequence has all of its context, or `takes_one_forward`."""
    profile = runner.profile
    for own in continuations:
        if len(own.ids) and own.sequence.logits is not None:
            own.note(own.sequence.logits[None])
    while continuations := [own for own in continuations if own.scored < len(own.ids)]:
        together = []
        for own in continuations:
            count, fed = _next_count(runner, cache, own), own.row.total - own.context
            longer = own.row.extended(own.ids[fed : fed + count])
            own.row, own.sequence = rolled_row(profile, cache.plan.sizing, longer, own.sequence)
            own.context -= longer.total - own.row.total
            if needs_own_forwards(profile, own.row) or own.row.total - 1 == profile.rope_threshold:
                own.sequence = fed_alone(runner, cache, own.row, own.sequence)
                assert own.sequence.logits is not None
                own.note(own.sequence.logits[None])
            else:
                together.append(own)
        for group in [[own] for own in together] if profile.why_fed_as_given() else filter(None, [together]):
            for own, sequence in zip(group, _Scoring(runner, cache, group).to_the_end(), strict=True):
                own.sequence = sequence if own.scored < len(own.ids) else EMPTY


def score_rows(
    runner: Runner, plan: CachePlan, contents: Contents, tokens: torch.Tensor, mask: torch.Tensor
) -> torch.Tensor:
    """For `[batch, new]` after contents that lack nothing, and have as many rows or one."""
    runner, cache = replace(runner, stepper=None), build_cache(runner.model, plan.unreserved())
    contexts, found = rows_of(contents.prompt), []
    for first in range(0, len(tokens), ROWS_AT_A_TIME):
        continuations = []
        for index in range(first, min(first + ROWS_AT_A_TIME, len(tokens))):
            row, ids = contexts[index % len(contexts)], tokens[index][mask[index]].numpy()
            if len(ids) and not row.total:
                raise CacheError(f"Row {index} has no tokens to go on from. Extend it, or mask its continuation.")
            continuations.append(Continuation(row, contents.sequences[row.index].without_checkpoints(), ids))
        with torch.no_grad(), cache.core.running():
            feed_continuations(runner, cache, continuations)
        found += [own.score(runner.device).logprobs for own in continuations]
    values = torch.cat(found)
    return values.new_zeros(mask.shape).masked_scatter(mask.to(values.device), values)


def takes_one_forward(runner: Runner, cache: Cache) -> bool:
    """Foreign code gets a context and its continuation in one forward, as a caller without a cache would give them."""
    profile = runner.profile
    stops = cache.plan.packing or cache.plan.sizing.rolls or profile.rope_threshold or profile.why_two_way
    return bool(profile.why_fed_as_given()) and not stops


def _chunk(runner: Runner) -> int:
    return _ACCELERATOR_CHUNK if gains_from_padding(runner.device) else _CPU_CHUNK


def _next_count(runner: Runner, cache: Cache, own: Continuation) -> int:
    """How many tokens can go in one forward and still see what each would see in a step of its own."""
    profile, length = runner.profile, own.row.total
    counts = [own.context + len(own.ids) - 1 - length]
    if not takes_one_forward(runner, cache):
        counts.append(_chunk(runner))
    if profile.rope_threshold is not None and length <= profile.rope_threshold:
        counts.append(max(profile.rope_threshold - length, 1))
    if needs_own_forwards(profile, own.row):
        counts.append(1)
    if (sizing := cache.plan.sizing).rolls:
        counts.append(max(sizing.held(length + counts[0]) - length, 1))
    counts += filter(None, (track.until_packing for track in own.sequence.held.tracks.values()))
    return min(counts)


class _Scoring(Advance):
    def __init__(self, runner: Runner, cache: Cache, continuations: list[Continuation]) -> None:
        super().__init__(runner, cache, [own.row for own in continuations], [own.sequence for own in continuations])
        self.continuations = continuations

    def batches(self, stops: Goals) -> Iterator[Goals]:
        for batch in super().batches(stops):
            rows = list(batch)
            size = max(_chunk(self.runner) // (batch[rows[0]] - self.sequences[rows[0]].length), 1)
            for first in range(0, len(rows), size):
                yield {index: batch[index] for index in rows[first : first + size]}

    def _forward(self, batch: Batch, stop: int, owners: list[list[int]]) -> torch.Tensor:
        rows = [self.continuations[index] for (index,) in owners]
        due = [stop - pad - (own.context - 1) - own.scored for own, pad in zip(rows, batch.pads, strict=True)]
        logits = batch.feed(stop, keep=max(*due, 1))
        for own, count, line in zip(rows, due, logits, strict=True):
            if count > 0:
                own.note(line[-count:])
        return logits[:, -1].clone()  # so that the others are freed
