"""The log-probabilities of continuations, for many contexts at once."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from cachekit.engine.engine import Engine
from cachekit.engine.prefill import prefill_cache
from cachekit.engine.probe import check_per_token
from cachekit.engine.rolling import rolled_prompt
from cachekit.engine.scoring import ROWS_AT_A_TIME, Continuation, Score, feed_continuations, takes_one_forward
from cachekit.errors import CacheError, unknown_option
from cachekit.hf.contents import Contents
from cachekit.hf.factory import build_cache
from cachekit.model.profile import Profile
from cachekit.plan.options import CACHE_OPTIONS, memory_of, merge_options
from cachekit.plan.plan import make_plan
from cachekit.prompts.checks import as_tensor, token_row
from cachekit.prompts.inputs import whole_prompts
from cachekit.prompts.prompt import Prompt, common_length, rows_of
from cachekit.prompts.source import encoded_prompt, encoder_vocab
from cachekit.store.prefixes import Prefixes, prefixes_of

_TOKENS = 8192  # that the pairs of one window hold beside its first


class _Pair(NamedTuple):
    place: int
    context: np.ndarray
    continuation: np.ndarray


def score(model: Any, pairs: Iterable[tuple[Any, Any]], *, prefix_cache: Any = None, **overrides: Any) -> list[Score]:
    """Return how likely `model` finds each continuation after its context.

    >>> (result,) = cachekit.score(model, [(tokenizer.encode("Roses are"), tokenizer.encode(" red"))])

    `pairs` are the ids of a context and of a continuation. Each result, in the same order, has `.logprobs`, a tensor
    with a value for each token of the continuation, and `.greedy`, which is whether each was the likeliest. Contexts
    that begin alike are computed once, and with a `PrefixCache` as `prefix_cache` across calls too.

    `overrides` choose the cache, as for `prepare_cache`. With an encoder, the context is the encoder's input.
    """
    profile, store = Profile.for_state(model), prefixes_of(prefix_cache)
    known = {*CACHE_OPTIONS, "decoder_start_token_id"}
    for name in sorted(overrides.keys() - known):
        raise unknown_option(name, known, f"score takes {', '.join(sorted(known))}.")
    options = merge_options(profile.model.generation_config, None, overrides)
    check_per_token(profile)
    cache = build_cache(profile.model, make_plan(profile.model, memory_of(options)).unreserved())
    engine = Engine.of(profile, cache, chunk=options.prefill_chunk_size)
    checked = [_checked(engine, place, pair) for place, pair in enumerate(pairs)]
    if store is not None and store.warn_if_unusable(profile, 1, store.scopes.name):
        store = None
    with torch.no_grad(), cache.core.running():
        scores = dict(_scores(engine, options, store, checked))
    return [scores[place] for place in range(len(checked))]


def _checked(engine: Engine, place: int, pair: Any) -> _Pair:
    profile = engine.profile
    try:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise CacheError("It must be a pair of the context's ids and the continuation's.")
        context = token_row("The context", pair[0], encoder_vocab(profile) if profile.has_encoder else profile.vocab)
        continuation = np.empty(0, np.int64)
        if isinstance(pair[1], str) or as_tensor("The continuation", pair[1]).numel():
            continuation = token_row("The continuation", pair[1], profile.vocab).numpy()
        engine.cache.plan.sizing.check((1 if profile.has_encoder else len(context)) + len(continuation))
    except CacheError as error:
        raise CacheError(f"pairs[{place}]: {error}") from None
    return _Pair(place, context.numpy(), continuation)


def _scores(
    engine: Engine, options: GenerationConfig, store: Prefixes | None, pairs: list[_Pair]
) -> Iterator[tuple[int, Score]]:
    profile, cache, last = engine.profile, engine.cache, None
    # Any identity makes a feed keep checkpoints. Only a store needs the true one, which reads every weight.
    identity = profile.watch.unnamed() if store is None else profile.watch.identify()
    key = store.key(profile, cache, identity, store.scopes.name) if store else None
    is_untested = profile.has_encoder and profile.foreign  # per_token's test runs no encoder
    alone = bool(profile.why_fed_as_given() or is_untested or profile.why_two_way or profile.dynamic_rope)
    for window in _windows(pairs, 1 if alone else ROWS_AT_A_TIME):
        prompt = rolled_prompt(cache.plan.sizing, _prompt(engine, options, [pair.context for pair in window]))
        contents = Contents.unfed(prompt, identity)
        if store is not None and key is not None:
            contents = store.prefill(engine, prompt, key).contents
        elif not takes_one_forward(engine):
            contents = prefill_cache(
                engine, contents if last is None or profile.why_random() else last, prompt
            ).contents
        last = contents.select([prompt.rows - 1])
        continuations = [
            Continuation(row, sequence.without_checkpoints(), pair.continuation)
            for row, sequence, pair in zip(rows_of(prompt), contents.sequences, window, strict=True)
        ]
        del contents
        feed_continuations(engine, continuations)
        yield from [(pair.place, own.score(engine.device)) for pair, own in zip(window, continuations, strict=True)]
        del continuations


def _windows(pairs: list[_Pair], size: int) -> Iterator[list[_Pair]]:
    """In sorted order, no context shares more with any earlier one than with the one just before it."""
    window, tokens = list[_Pair](), 0
    for pair in sorted(pairs, key=lambda pair: pair.context.tobytes()):
        shared = common_length(window[-1].context, pair.context) if window else 0
        tokens += len(pair.context) - shared + len(pair.continuation) if window else 0
        if len(window) == size or tokens > _TOKENS:
            yield window
            window, tokens = [], 0
        window.append(pair)
    yield from filter(None, [window])


def _prompt(engine: Engine, options: GenerationConfig, contexts: list[np.ndarray]) -> Prompt:
    distinct = {context.tobytes(): torch.from_numpy(context) for context in contexts}
    has_encoder, rows = engine.profile.has_encoder, list(distinct.values())
    side = "right" if has_encoder else "left"
    ids, mask = (pad_sequence(own, True, padding_side=side) for own in (rows, list(map(torch.ones_like, rows))))
    if has_encoder:
        prompt = encoded_prompt(engine.profile, options, ids, mask, {})
    else:
        prompt = whole_prompts(engine.profile, ids, mask, {}, None)[0]
    places = {key: place for place, key in enumerate(distinct)}
    return prompt.select([places[context.tobytes()] for context in contexts])
