"""The decode step of a state, a patched call and a batcher: one token for each row, in one forward.

It needs no plan and reads no earlier token. Whatever `can_step` turns down goes through `Advance`.
"""

import torch
import torch.nn.functional as F

from cachekit.engine.batch import show_rows, source_of
from cachekit.engine.runner import Runner
from cachekit.hf.cache import Cache
from cachekit.hf.contents import Regime, Sequence
from cachekit.prompts.row import Row


def can_step(runner: Runner, cache: Cache, rows: list[Row], sequences: list[Sequence]) -> bool:
    """Whether a token of text after each of these sequences can share a forward, whatever those tokens are."""
    profile, lengths = runner.profile, [own.length for own in sequences]
    if profile.rope_threshold or profile.why_fed_as_given() or runner.output_flags or cache.plan.has_stock_layers:
        return False
    for row, own, length in zip(rows, sequences, lengths, strict=True):
        is_text = length >= row.embedded and all(stop <= length for _, stop, _ in row.media)
        if not (length and is_text) or row.two_way or own.regime != Regime():
            return False
    if len({row.prompt.source and row.prompt.source.form for row in rows}) != 1:
        return False
    return min(lengths) == max(lengths) or not profile.why_no_padding(max(lengths) + 1)


def step(
    runner: Runner, cache: Cache, rows: list[Row], sequences: list[Sequence | None], tokens: torch.Tensor
) -> list[Sequence]:
    """Each sequence with its row of `tokens`, `[rows, 1]`, which may be on the device alone.

    A graph serves one batch size, so a None stands for a filler that only keeps its place. Those at the end need no
    token, and none has a result. Use it inside `Core.commit` or `Core.running`.
    """
    lead = next(filter(None, sequences))
    lengths = [(own or lead).length for own in sequences]
    start, source = max(lengths), source_of(rows)
    pads = [start - length for length in lengths]
    stored_pads = show_rows(runner, cache, [own.held if own else None for own in sequences], start, pads, source)
    positions = [
        [length + row.offset(length, runner.first_position)] for row, length in zip(rows, lengths, strict=True)
    ]
    inputs = {"input_ids": F.pad(tokens, (0, 0, 0, spare)) if (spare := len(rows) - len(tokens)) else tokens}
    logits = runner.forward(cache, inputs, start, start + 1, pads, torch.tensor(positions, device="cpu"), source)
    return [
        Sequence(held, own_logits, old.regime, old.foreign, old.checkpoints, old.compressed)
        for old, held, own_logits in zip(sequences, cache.core.collect(stored_pads), logits[:, 0], strict=True)
        if old
    ]
