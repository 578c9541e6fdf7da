"""Takes a timeline back: to an earlier length, or to what it shares with another prompt."""

import math
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from cachekit.decoding.ledger import Checkpoint, Ledger
from cachekit.decoding.prompt import Prompt
from cachekit.decoding.timeline import Timeline
from cachekit.errors import CacheError
from cachekit.layers.cache import Cache


def rewind(timeline: Timeline, length: int) -> None:
    """Runs no forward: what has to be computed again is fed when it is next needed."""
    prompt = timeline.prompt
    if media := prompt.media_around(length):
        before = f"{media.start}, " if media.start else ""
        raise CacheError(
            f"Columns {media.start} to {media.stop} hold images or audio and were read as one piece. "
            f"Rewind to {before}{media.stop} or more, or prefill the shorter prompt."
        )
    shorter = prompt.cut(length)
    _retreat(timeline, min(length, timeline.ledger.fed), shorter)
    timeline.commit(replace(timeline.ledger, prompt=shorter))


def sync_to_prompt(timeline: Timeline, prompt: Prompt, stop: int | None = None) -> int:
    """Make the timeline hold `prompt`, keeping what matches. Returns the number of real tokens kept.

    With `stop`, a checkpoint is kept at that column on the way. A failure leaves the timeline unusable.
    """
    old, profile = timeline.prompt, timeline.profile
    timeline.check_fits(prompt)
    if timeline.ledger.fed:
        shared = [old.shared(row, prompt, row) for row in range(prompt.rows)] if old.rows == prompt.rows else [0]
        if min(shared) == 0 or (profile.dynamic_rope and profile.is_long(max(prompt.totals))):
            timeline.forget()
        else:
            unread = [media for media in prompt.media if any(map(operator.lt, shared, prompt.counts(media.stop)))]
            limit = min([_last_usable_column(timeline.ledger, prompt, shared), *(media.start for media in unread)])
            _retreat(timeline, limit, prompt)
    ledger = timeline.ledger
    if ledger.fed:
        agree = _columns_padded_alike(old, prompt)
        kept = tuple(checkpoint for checkpoint in ledger.checkpoints if checkpoint.column <= agree)
        timeline.commit(replace(ledger, prompt=prompt, checkpoints=kept))
        # Prompts that part here once are likely to do so again.
        stops = [limit, stop] if agree >= limit else []
    else:
        timeline.commit(replace(ledger, prompt=prompt).emptied())
        stops = [stop]
    reused = 0 if timeline.restarts(prompt) else sum(timeline.ledger.counts)
    in_one_forward = profile.why_fed_as_given() or profile.is_long(max(prompt.totals))
    if timeline.cache.plan._forgets and timeline.rewindable and not in_one_forward:
        first = max([1, prompt.two_way, *(media.stop for media in prompt.media)])
        for column in sorted(filter(None, stops)):
            if max(timeline.ledger.fed, first) <= column < prompt.length and prompt.mask[:, column - 1].all():
                timeline.feed(prompt.cut(column))
                timeline.mark()
    timeline.feed(prompt)
    return reused


def _columns_padded_alike(old: Prompt, new: Prompt) -> int:
    width = min(old.length, new.length)
    return int((old.mask[:, :width] == new.mask[:, :width]).all(0).long().cumprod(0).sum())


def _last_usable_column(ledger: Ledger, prompt: Prompt, shared: list[int]) -> int:
    """The last column at which the cache holds only shared tokens and leaves room for the rest of each row."""
    counts = ledger.prompt.mask[:, : ledger.fed].long().cumsum(1)
    columns = torch.arange(1, ledger.fed + 1, device="cpu")
    missing = counts.new_tensor(prompt.totals)[:, None] - counts
    usable = ((counts <= counts.new_tensor(shared)[:, None]) & (columns + missing <= prompt.length)).all(0)
    return int((columns * usable).max())


def _retreat(timeline: Timeline, limit: int, goal: Prompt) -> None:
    """Take the cache back to the latest column up to `limit` from which `goal` and its logits can be reached."""
    ledger, cache, profile = timeline.ledger, timeline.cache, timeline.profile
    prompt = ledger.prompt
    # Without logits for a column, every row must have a token left to feed.
    counts = prompt.mask[:, :limit].long().cumsum(1)
    blind_limit = int((counts < counts.new_tensor(goal.totals)[:, None]).all(0).sum())
    if ledger.long and (limit < ledger.fed if profile.dynamic_rope else not profile.is_long(max(goal.totals))):
        return timeline.forget()
    if limit == ledger.fed and (ledger.logits is not None or blind_limit == limit):
        return None

    def shifts(column: int) -> list[int]:
        return [column - count - pad for count, pad in zip(prompt.counts(column), ledger.pads, strict=True)]

    can_slide = cache._can_realign
    column = blind_limit if can_slide and cache._complete else min([blind_limit, *(p.at for p in ledger.pauses)])
    column = cache._reach(column)
    if any(shifts(column)) and not (can_slide and cache._complete):
        column = 0
    checkpoint: Checkpoint | None = None
    for candidate in ledger.checkpoints:
        reachable = candidate.column <= (blind_limit if candidate.logits is None else limit)
        if reachable and candidate.column >= column and (can_slide or not any(shifts(candidate.column))):
            checkpoint, column = candidate, candidate.column
    if column < max(prompt.two_way, 1):
        return timeline.forget()
    if media := prompt.media_around(column):
        return _retreat(timeline, media.start, goal) if media.start else timeline.forget()

    with timeline.rearranging():
        if any(moves := shifts(column)):
            cache._slide(moves)
        if checkpoint is None:
            cache.crop(column - ledger.fed)
        else:
            cache._restore(checkpoint.snapshot)
        timeline.commit(
            replace(
                ledger,
                fed=column,
                counts=prompt.counts(column),
                logits=None if checkpoint is None or checkpoint.logits is None else checkpoint.logits.clone(),
                pauses=(),
                checkpoints=tuple(item for item in ledger.checkpoints if item.column <= column),
            )
        )


@contextmanager
def restored_on_failure(cache: Cache, only_appends: bool) -> Iterator[None]:
    """Put a caller's cache back as it was if the block fails.

    The block may repeat each row in place. Unless it otherwise `only_appends`, the whole cache is copied first.
    """
    ledger, rows = cache._ledger, cache.batch_size
    known = ledger is not None and ledger.edits == cache._edits
    snapshot = cache._snapshot(math.inf if only_appends else None)
    try:
        yield
    except BaseException:
        if not only_appends or rows < 0:
            cache._clear()
        elif cache.batch_size != rows:
            cache._select(list(range(0, cache.batch_size, cache.batch_size // rows)))
        cache._restore(snapshot)
        cache._ledger = replace(ledger, edits=cache._edits) if known else None
        raise


def only_appends(timeline: Timeline, prompt: Prompt) -> bool:
    """Whether `sync_to_prompt` will leave all that the cache holds where it is."""
    ledger = timeline.ledger
    if not ledger.fed:
        return True
    if ledger.pauses or ledger.prompt.rows != prompt.rows or timeline.profile.threshold is not None:
        return False
    rest = prompt.length - ledger.fed
    return (rest > 0 or (rest == 0 and ledger.logits is not None)) and all(
        count > 0 and total - count == rest and ledger.prompt.shared(row, prompt, row) >= count
        for row, (count, total) in enumerate(zip(ledger.counts, prompt.totals, strict=True))
    )


def starts_anew(timeline: Timeline, prompt: Prompt) -> bool:
    """Keys that foreign code has met, or will, serve only a prompt that continues them, as in transformers."""
    ledger = timeline.ledger
    if not (ledger.fed and (ledger.foreign or timeline.profile.foreign)):
        return False
    return prompt.length <= ledger.fed or ledger.prompt.agreeing_columns(prompt) < ledger.fed
