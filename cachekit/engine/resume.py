"""Finds what a row can go on from: after a rewind, on a warm cache, and in the store. It runs no forward."""

from dataclasses import replace
from operator import lt

from cachekit.engine.chunks import WORTH_A_FORWARD
from cachekit.engine.regime import regimes
from cachekit.engine.runner import Runner
from cachekit.errors import CacheError
from cachekit.hf.contents import Contents
from cachekit.memory.sequence import EMPTY, Regime, Sequence
from cachekit.prompts.prompt import Prompt, Row, common_length, rows_of


def resumed(sequence: Sequence, row: Row, regime: Regime, limit: int) -> Sequence:
    """The longest start for `row` that can be had from `sequence`, whose first `limit` tokens are the row's."""
    best, length = EMPTY, 0
    earlier = (*filter(None, [sequence.compressed]), *sequence.checkpoints)
    for candidate in (*earlier, sequence) if sequence.regime == regime else ():
        reach = candidate.length
        if reach > limit or (reach == row.total and candidate.logits is None):
            reach = max(min(limit, row.total - 1), 0)  # the last token is fed again, for its logits
            while (shorter := row.whole_before(candidate.reach(reach))) < reach:
                reach = shorter
        if (reach > length or reach == length == candidate.length) and candidate.is_finite:
            best, length = candidate, reach
    if not length:
        return EMPTY
    if best is sequence and length == best.length:
        return best
    if length < best.length:
        best = best.cut(length)
    checkpoints = tuple(own for own in sequence.checkpoints if own.length <= length)
    return replace(best, checkpoints=checkpoints, compressed=sequence.compressed)


def before_hidden(sequence: Sequence, row: Row, layers: tuple[int, ...]) -> Sequence:
    """One that has all of the row and lacks those hidden states goes back, so that its last token is fed again."""
    if sequence.length < row.total or sequence.has_hidden(layers):
        return sequence
    earlier = tuple(own for own in sequence.checkpoints if own.length < row.total)
    return resumed(replace(sequence, logits=None, checkpoints=earlier), row, sequence.regime, row.total)


def rewound(runner: Runner, contents: Contents, length: int) -> Contents:
    """Back at the first `length` columns. What has to be computed again is fed when it is next needed."""
    if media := contents.prompt.media_around(length):
        before = f"{media.start}, " if media.start else ""
        raise CacheError(
            f"Columns {media.start} to {media.stop} hold images or audio and were read as one piece. "
            f"Rewind to {before}{media.stop} or more, or prefill the shorter prompt."
        )
    rows = rows_of(prompt := contents.prompt.cut(length))
    if any(map(lt, prompt.totals, contents.compressed)):
        counts = contents.prompt.mask.cumsum(1)
        least = max(int((own < count).sum()) + 1 for own, count in zip(counts, contents.compressed, strict=True))
        raise CacheError(
            f"The first {least} columns are compressed, and cannot be cut. Rewind to {least} or more, or prefill the "
            "shorter prompt."
        )
    if not any(prompt.totals):
        raise CacheError(f"The first {length} columns are padding in every row. Rewind to a length that keeps a token.")
    given = zip(contents.sequences, rows, regimes(runner, prompt, rows), strict=True)
    sequences = tuple(resumed(sequence, row, regime, row.total) for sequence, row, regime in given)
    changed = [own.length for own in sequences] != [own.length for own in contents.sequences]
    if changed and runner.profile.dynamic_rope and any(own.regime.long_rope for own in contents.sequences):
        sequences = (EMPTY,) * prompt.rows  # each key has the frequencies of the length at which it was fed
    return replace(contents, prompt=prompt, sequences=sequences)


def matched(runner: Runner, held: Contents, prompt: Prompt) -> tuple[Contents, list[list[int]]]:
    """`prompt` with what `held` has computed of it, and for each row the lengths that deserve a checkpoint."""
    if held.is_empty or held.prompt.rows not in (1, prompt.rows) or _starts_anew(runner, held, prompt):
        return Contents.unfed(prompt, held.identity), [[]] * prompt.rows
    rows, old, sequences, marks = rows_of(prompt), rows_of(held.prompt), [], []
    for row, regime in zip(rows, regimes(runner, prompt, rows), strict=True):
        shared = common_length(row.hashes, old[row.index % len(old)].hashes)
        sequence = held.sequences[row.index % len(old)]
        sequences.append(resumed(sequence, row, regime, shared))
        marks.append(parting(sequences[-1], min(shared, sequence.length)))
    return Contents(prompt, tuple(sequences), held.identity), marks


def parting(sequence: Sequence, shared: int) -> list[int]:
    """Prompts that part after `shared` tokens once are likely to do so again."""
    return [shared] if shared - sequence.length >= WORTH_A_FORWARD else []


def _starts_anew(runner: Runner, held: Contents, prompt: Prompt) -> bool:
    profile = runner.profile
    if profile.dynamic_rope and profile.is_long(max(prompt.totals)):
        return True
    # Keys that foreign code has met, or will, serve only a prompt that continues them, as in transformers.
    if profile.foreign or any(own.foreign for own in held.sequences):
        return prompt.length <= held.columns or held.prompt.agreeing_columns(prompt) < held.columns
    return False
