"""A rolling context: a full row drops its older tokens, and is computed again from those that it keeps."""

from dataclasses import replace

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from cachekit.engine.regime import regime_of
from cachekit.engine.resume import resumed
from cachekit.errors import CacheError
from cachekit.hf.contents import Contents
from cachekit.memory.sequence import EMPTY, Sequence, trimmed
from cachekit.model.profile import Profile
from cachekit.plan.sizing import Sizing
from cachekit.prompts.prompt import Prompt, Row, rows_of


def check_can_roll(sizing: Sizing, prompt: Prompt, new: int = 0, options: GenerationConfig | None = None) -> None:
    """For a prompt that may grow by `new` tokens."""
    if options is not None and options.guidance_scale not in (None, 1) and sizing.dropped(prompt.length + new):
        raise CacheError("guidance_scale keeps a second context, which cannot roll. Drop it, or raise rolling_length.")
    if not (stop := _read_whole(prompt)):
        return
    for total, needed in zip(prompt.totals, prompt.counts(stop), strict=True):
        if sizing.dropped(total + new) and needed > sizing.keep_first:
            what = "hold images or audio" if prompt.media else "attend to each other both ways"
            raise CacheError(
                f"The text would pass rolling_length={sizing.limit}, and its first {needed} tokens {what}, so none of "
                f"them can be dropped. Set keep_first to {needed} or more, or raise rolling_length."
            )


def rolled_prompt(sizing: Sizing, prompt: Prompt) -> Prompt:
    """What its rows keep, padded on the left. It is the same prompt if that fits."""
    if not sizing.dropped(prompt.length):
        return prompt
    check_can_roll(sizing, prompt)
    first, fixed, rows, embeds = sizing.keep_first, _read_whole(prompt), [], []
    for row, before in zip(rows_of(prompt), prompt.counts(fixed), strict=True):
        stop, ids = first + sizing.dropped(row.total), prompt.real(row.index)
        rows.append(torch.cat([ids[:first], ids[stop:]])[before:])
        if prompt.embeds:
            embeds.append(prompt.embeds[row.index][torch.from_numpy((row.embedded < first) | (row.embedded >= stop))])
    tokens, mask = (
        torch.cat([old[:, :fixed], pad_sequence(new, True, padding_side="left")], 1)
        for old, new in ((prompt.tokens, rows), (prompt.mask, [torch.ones_like(own, dtype=torch.bool) for own in rows]))
    )
    return replace(prompt, tokens=tokens, mask=mask, embeds=tuple(embeds) if any(map(len, embeds)) else None)


def rolled(profile: Profile, sizing: Sizing, contents: Contents) -> Contents:
    """Of a row that drops tokens, only the first ones stay computed. The rest are fed when they are needed."""
    if (prompt := rolled_prompt(sizing, contents.prompt)) is contents.prompt:
        return contents
    sequences = tuple(
        sequence if row.total == total else _start_of(profile, sizing, row, sequence)
        for row, total, sequence in zip(rows_of(prompt), contents.prompt.totals, contents.sequences, strict=True)
    )
    return replace(contents, prompt=prompt, sequences=trimmed(sequences))


def rolled_row(profile: Profile, sizing: Sizing, row: Row, sequence: Sequence) -> tuple[Row, Sequence]:
    """The same for one row by itself."""
    if not sizing.dropped(row.total):
        return row, sequence
    (row,) = rows_of(rolled_prompt(sizing, row.as_prompt()))
    return row, _start_of(profile, sizing, row, sequence)


def _start_of(profile: Profile, sizing: Sizing, row: Row, sequence: Sequence) -> Sequence:
    if profile.foreign or sequence.foreign or profile.dynamic_rope:  # these get a prompt in one forward
        return EMPTY
    return resumed(sequence, row, regime_of(profile, row), sizing.keep_first)


def _read_whole(prompt: Prompt) -> int:
    """The leading columns that cannot be read in part."""
    return max([prompt.two_way, *(media.stop for media in prompt.media)])
