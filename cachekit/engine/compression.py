"""Keeps the keys and values that score highest, over all heads, and frees the rest."""

from dataclasses import replace
from numbers import Real
from typing import Any

import torch

from cachekit.engine.feed import fed_alone
from cachekit.engine.reread import FIRST, Rereading, Scores, why_unreadable
from cachekit.engine.runner import Runner
from cachekit.errors import CacheError, Compressed
from cachekit.hf.cache import Cache
from cachekit.hf.contents import EMPTY, Contents, Sequence, trimmed
from cachekit.hf.factory import build_cache
from cachekit.memory.held import Held
from cachekit.memory.span import Columns, Pair, Span
from cachekit.memory.track import Track
from cachekit.model.profile import Profile
from cachekit.plan.plan import CachePlan
from cachekit.plan.sizing import Sizing
from cachekit.prompts.row import Row, rows_of

LAST = 16  # tokens that every head keeps, as it does the `FIRST`


def check_share(keep: Any) -> None:
    if isinstance(keep, bool) or not isinstance(keep, Real) or not 0 < float(keep) <= 1:
        raise CacheError(f"keep is the share of keys and values to keep, above 0 and up to 1, not {keep!r}. Try 0.3.")


def compressed(runner: Runner, plan: CachePlan, contents: Contents, keep: float, rereading: Rereading) -> Contents:
    """For contents that lack nothing. Each row is compressed by itself, and rows that were one stay so."""
    _refuse(why_not_compressed(runner.profile, plan) or _why_not_these(runner.profile, contents))
    assert contents.identity is not None
    contents.identity.check(runner.profile.watch.identify())
    work, done = _Compression(runner, plan, keep, rereading), dict[Sequence, Sequence]()
    with torch.inference_mode(False), torch.no_grad():
        for row, sequence in zip(rows_of(contents.prompt), contents.sequences, strict=True):
            if row.total and sequence not in done:
                done[sequence] = work.run(row, sequence)
    return replace(contents, sequences=tuple(done.get(own, own) for own in contents.sequences), after_prompt=True)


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
    def __init__(self, runner: Runner, plan: CachePlan, keep: float, rereading: Rereading) -> None:
        self.runner, self.keep, self.rereading = replace(runner, stepper=None), keep, rereading
        plan = replace(plan, sizing=Sizing(offloaded=plan.sizing.offloaded))  # a repeated chunk may pass any limit
        self.cache, self.exact_cache = (build_cache(runner.model, own) for own in (plan, replace(plan, packing=None)))

    def run(self, row: Row, sequence: Sequence) -> Sequence:
        if sequence.compressed is not None:  # a share is of all entries, so those that were dropped must come back
            sequence = self._fed(self.cache, row, EMPTY)
        sequence = sequence.without_checkpoints()
        full = {layers: track for layers, track in sequence.held.tracks.items() if not track.layout.paging.window}
        with self.cache.core.running():
            _refuse(why_unreadable(self.runner, self.cache, row, sequence, [n for layers in full for n in layers]))
        if self.keep == 1:
            return sequence
        exact = self._fed(self.exact_cache, row, EMPTY) if self.cache.plan.packing else sequence
        with self.exact_cache.core.running():
            scores, queries = self.rereading.run(self.runner, self.exact_cache, row, exact)
        kept = highest(scores, self.keep)
        tracks = {layers: _compressed_track(own, layers, kept, queries, exact.held) for layers, own in full.items()}
        held = replace(sequence.held, tracks=sequence.held.tracks | tracks)
        (result,) = trimmed((replace(sequence, held=held),), share=1)
        result = replace(result, compressed=result)
        try:
            self._fed(self.cache, row.extended(row.ids[-1:]), result)
        except Compressed:
            _refuse("the model reads its cached keys outside its attention")
        return result

    def _fed(self, cache: Cache, row: Row, sequence: Sequence) -> Sequence:
        with cache.core.running():
            return fed_alone(self.runner, cache, row, sequence)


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
    track: Track, layers: tuple[int, ...], kept: Scores, queries: dict[int, torch.Tensor], exact: Held
) -> Track:
    def read(lane: int) -> Pair:
        group, own = next((group, own) for group, own in exact.tracks.items() if layers[lane] in group)
        keys, values = Span(Columns([own], [0], 0, own.length), group.index(layers[lane])).ordered()
        return keys[0], values[0]

    chosen, moments = (torch.stack([own[layer] for layer in layers]) for own in (kept, queries))
    return Track.of_survivors(track.layout, chosen, read, moments)
