"""Keeps the keys and values that score highest, over all heads, and frees the rest."""

from dataclasses import replace
from numbers import Real
from typing import Any

import torch

from cachekit.engine.engine import Engine
from cachekit.engine.reread import FIRST, Rereading, Scores, why_unreadable
from cachekit.errors import CacheError, Compressed
from cachekit.hf.contents import Contents
from cachekit.hf.factory import build_cache
from cachekit.memory.sequence import EMPTY, Sequence, trimmed
from cachekit.memory.span import Columns, Pair, Span
from cachekit.memory.track import Track
from cachekit.model.profile import Profile
from cachekit.plan.plan import CachePlan
from cachekit.plan.sizing import Sizing
from cachekit.prompts.prompt import Row, rows_of

LAST = 16  # tokens that every head keeps, as it does the `FIRST`


def check_share(keep: Any) -> None:
    if isinstance(keep, bool) or not isinstance(keep, Real) or not 0 < float(keep) <= 1:
        raise CacheError(f"keep is the share of keys and values to keep, above 0 and up to 1, not {keep!r}. Try 0.3.")


def compressed(engine: Engine, contents: Contents, keep: float, rereading: Rereading) -> Contents:
    """For contents that lack nothing. Each row is compressed by itself, and rows that were one stay so."""
    _refuse(why_not_compressed(engine.profile, engine.cache.plan) or _why_not_these(engine.profile, contents))
    assert contents.identity is not None
    contents.identity.check(engine.profile.watch.identify())
    work, done = _Compression(engine, keep, rereading), dict[Sequence, Sequence]()
    with torch.inference_mode(False), torch.no_grad():
        for row, sequence in zip(rows_of(contents.prompt), contents.sequences, strict=True):
            if row.total and sequence not in done:
                done[sequence] = work.run(row, sequence)
    return replace(contents, sequences=tuple(done.get(own, own) for own in contents.sequences), ends_with_prompt=True)


def why_not_compressed(profile: Profile, plan: CachePlan) -> str | None:
    if plan.sizing.rolls:
        return "a rolling context computes its tokens again, which would undo it"
    if profile.has_encoder:
        return "the text that an encoder has read is not in the decoder's keys and values"
    if plan.why_stock_layers:
        return plan.why_stock_layers
    if any(spec.streams or spec.kind == "indexed" for spec in plan.specs):
        return "the model's indexer picks tokens by their position"
    if not any(spec.attends and spec.window is None for spec in plan.specs):
        return "no layer keeps every token, so its memory is bounded already"
    if profile.dynamic_rope:
        return "the model's rotary frequencies change with the length"
    return profile.why_two_way or profile.why_fed_as_given()


def _why_not_these(profile: Profile, contents: Contents) -> str | None:
    if contents.prompt.media or contents.prompt.embeds:
        return "it has images, audio or embeddings, which the model cannot repeat"
    if any(own.foreign for own in contents.sequences):
        return "some tokens were fed beside hooks or other foreign code"
    if profile.rope_threshold is not None and not all(map(profile.is_long, filter(None, contents.prompt.totals))):
        return f"once a row passes {profile.rope_threshold} tokens, this model must read all of it again"
    return None


def _refuse(reason: str | None) -> None:
    if reason:
        raise CacheError(f"Cannot compress this state: {reason}. Go on without; a quantized cache may save memory.")


class _Compression:
    def __init__(self, engine: Engine, keep: float, rereading: Rereading) -> None:
        self.keep, self.rereading, plan = keep, rereading, engine.cache.plan
        plan = replace(plan, sizing=Sizing(offloaded=plan.sizing.offloaded))  # a repeated chunk may pass any limit
        caches = (build_cache(engine.model, own) for own in (plan, replace(plan, packing=None)))
        self.engine, self.exact_engine = (replace(engine, cache=cache, stepper=None) for cache in caches)

    def run(self, row: Row, sequence: Sequence) -> Sequence:
        if sequence.compressed is not None:  # a share is of all entries, so those that were dropped must come back
            sequence = _fed(self.engine, row, EMPTY)
        sequence = sequence.without_checkpoints()
        full = {layers: track for layers, track in sequence.tracks.items() if not track.layout.paging.window}
        with self.engine.cache.core.running():
            _refuse(why_unreadable(self.engine, row, sequence, [layer for layers in full for layer in layers]))
        if self.keep == 1:
            return sequence
        exact = _fed(self.exact_engine, row, EMPTY) if self.engine.cache.plan.packing else sequence
        with self.exact_engine.cache.core.running():
            scores, queries = self.rereading.run(self.exact_engine, row, exact)
        kept = highest(scores, self.keep)
        tracks = {layers: _compressed_track(own, layers, kept, queries, exact) for layers, own in full.items()}
        (result,) = trimmed([replace(sequence, tracks=sequence.tracks | tracks)], share=1)
        result = replace(result, compressed=result)
        try:
            _fed(self.engine, row.extended(row.ids[-1:]), result)
        except Compressed:
            _refuse("the model reads its cached keys outside its attention")
        return result


def _fed(engine: Engine, row: Row, sequence: Sequence) -> Sequence:
    with engine.cache.core.running():
        return engine.extend([row], [sequence])[0]


def highest(scores: Scores, keep: float) -> Scores:
    """Which entries stay. One threshold for all heads, as a few heads do most of the looking back."""
    together = torch.cat(list(scores.values()))
    if together.isnan().any():
        raise CacheError("The model's attention is NaN, so nothing can be scored. Load it in float32 or bfloat16.")
    together[:, :FIRST] = together[:, -LAST:] = torch.inf
    kept = together == torch.inf
    kept.view(-1)[together.flatten().topk(round(keep * together.numel()), sorted=False).indices] = True
    return dict(zip(scores, kept.split([len(own) for own in scores.values()]), strict=True))


def _compressed_track(
    track: Track, layers: tuple[int, ...], kept: Scores, queries: dict[int, torch.Tensor], exact: Sequence
) -> Track:
    def read(member: int) -> Pair:
        group, own = next((group, own) for group, own in exact.tracks.items() if layers[member] in group)
        keys, values = Span(Columns([own], [0], 0, own.length), group.index(layers[member])).ordered()
        return keys[0], values[0]

    chosen, moments = (torch.stack([own[layer] for layer in layers]) for own in (kept, queries))
    return Track.of_survivors(track.layout, chosen, read, moments)
