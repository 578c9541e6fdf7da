"""Attention in torch for rows with compressed tokens. It takes long steps, and is the reference for the kernels."""

from collections import defaultdict
from dataclasses import replace

import torch

from cachekit.attention.exact import Weighting, attend_exact
from cachekit.errors import CacheError
from cachekit.memory.span import SIDES, Columns, Pair, Span
from cachekit.memory.track import Track

_SCORES = 1 << 24  # computed at a time


def attend_compressed(query: torch.Tensor, span: Span, weighting: Weighting) -> torch.Tensor:
    """query `[batch, heads, new, width]` -> `[batch, new, heads, value width]`"""
    columns, alike = span.columns, defaultdict(list)
    if columns.exact.entries is None:
        raise CacheError("without cachekit's kernels a graph cannot read compressed tokens")
    span.store()
    for row, track in enumerate(columns.tracks):
        alike[track.survivors.pages].append(row)
    output = query.new_empty(len(query), query.shape[2], query.shape[1], columns.paging.values.width)
    for rows in alike.values():
        output[rows] = _attend_rows(query[rows], span, weighting, rows).to(query.dtype)  # whatever autocast made it
    return output


def check_shows_compressed(mask: torch.Tensor, columns: Columns) -> None:
    """A mask goes by column, and an entry that survived no longer has one."""
    if columns.checked_mask is mask:  # like layers share their columns
        return
    for row, (track, pad) in enumerate(zip(columns.tracks, columns.pads, strict=True)):
        own = mask[row % len(mask), ..., pad - columns.origin :][..., : track.compressed]
        if not (own if own.dtype == torch.bool else own == 0).all():
            raise CacheError("The mask hides or weighs tokens that have been compressed. Show all of those.")
    columns.checked_mask = mask


def _attend_rows(query: torch.Tensor, span: Span, weighting: Weighting, rows: list[int]) -> torch.Tensor:
    """For rows that have the same survivors, or none."""
    columns, (batch, heads, new, _) = span.columns, query.shape
    tracks, pads = [columns.tracks[row] for row in rows], [columns.pads[row] for row in rows]
    firsts = [pad + tracks[0].compressed for pad in pads]  # the columns after the compressed tokens
    start = max(min(*firsts, columns.stop), columns.origin)
    newest = span.newest and (span.newest[0][rows], span.newest[1][rows])
    later = Span(Columns(tracks, pads, start, columns.stop), span.member, newest).from_pages()
    places = torch.arange(start, start + later[0].shape[2], device=query.device)
    real = places >= torch.tensor(firsts, device="cpu").to(query.device)[:, None, None, None]
    given = None if weighting.mask is None else weighting.additive(query.dtype)
    if given is not None:
        given = given.expand(columns.rows, -1, new, -1)[rows, :, :, start - columns.origin :]
    sharing, outputs = heads // later[0].shape[1], []
    for kv_head in range(later[0].shape[1]):
        earlier, own = _entries(tracks[0], span.member, kv_head), slice(kv_head * sharing, (kv_head + 1) * sharing)
        keys, values = (
            torch.cat([old.expand(batch, 1, -1, -1), rest[:, kv_head, None]], 2).to(query.dtype)
            for old, rest in zip(earlier, later, strict=True)
        )
        sinks, pieces = None if weighting.sinks is None else weighting.sinks.reshape(-1)[own], []
        step = max(_SCORES // (batch * sharing * keys.shape[2]), 1)
        for first in range(0, new, step):
            some = slice(first, first + step)
            seen = real & (places <= places[-new:][some, None]) if weighting.causal else real
            mask = query.new_zeros(()) if given is None else given[:, own if given.shape[1] > 1 else slice(None), some]
            mask = mask.where(seen, torch.finfo(query.dtype).min)
            mask = torch.cat([mask.new_zeros(*mask.shape[:3], len(earlier[0])), mask], 3)
            rule = replace(weighting, mask=mask, sinks=sinks, causal=False)
            pieces.append(attend_exact(query[:, own, some], keys, values, rule)[0])
        outputs.append(torch.cat(pieces, 1))
    return torch.cat(outputs, 2)


def _entries(track: Track, member: int, head: int) -> Pair:
    """What one head has of the compressed tokens, `[entries, width]`."""
    paging, device = track.layout.paging, track.layout.device
    if (survivors := track.surviving) is None:
        keys, values = (
            torch.empty(0, own.width, dtype=own.dtype, device=device) for own in (paging.keys, paging.values)
        )
        return keys, values
    keys, values = survivors.read(member, head)
    for sinks in track.sinks.pages:
        first = [sinks.view(name, member)[head, : track.compressed] for name in SIDES]
        keys, values = torch.cat([first[0], keys]), torch.cat([first[1], values])
    return keys, values
