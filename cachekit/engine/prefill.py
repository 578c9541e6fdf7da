"""Prefills a cache with a whole prompt, from whatever it or a store already holds of it."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from itertools import cycle
from typing import Any, NamedTuple

from cachekit.engine.engine import Engine
from cachekit.engine.resume import matched
from cachekit.errors import CacheError
from cachekit.hf.cache import Cache
from cachekit.hf.contents import Contents
from cachekit.memory.sequence import EMPTY
from cachekit.model.identity import Identity
from cachekit.plan.plan import make_plan
from cachekit.prompts.media import WrongMedia, refusing_mismatch
from cachekit.prompts.prompt import Prompt


class Prefilled(NamedTuple):
    contents: Contents
    reused: int  # real tokens that were not computed


def prefill_cache(engine: Engine, held: Contents, prompt: Prompt) -> Prefilled:
    """Call it inside `Core.commit`."""
    start, marks = matched(engine, held, prompt)
    if any(old > new for old, new in zip(cycle(held.compressed), start.compressed)):
        warnings.warn(
            "This prompt cannot go on from the cache's compressed tokens, so it is computed anew and held whole. To "
            "keep them, add the new ids to the old ones, and do not tokenize the whole text again.",
            stacklevel=1,
        )
    return prefill_from(engine, start, marks)


def prefill_from(engine: Engine, start: Contents, marks: list[list[int]]) -> Prefilled:
    if start.identity is not None and start.identity.mixed_code and start.is_empty:
        start = replace(start, identity=replace(start.identity, mixed_code=False))  # none of those keys is left
    before, contents = engine.cache.core.computed, engine.complete(start, marks)
    if contents.identity is not None:  # another thread may have changed the model meanwhile
        contents = contents.made_also_by(engine.profile.watch.identify(contents.identity, can_wait=False))
    return Prefilled(contents, sum(contents.prompt.totals) - (engine.cache.core.computed - before))


def first_that_fits(prompts: list[Prompt], held: Contents, attempt: Callable[[Prompt], Prefilled]) -> Prefilled:
    """Of the things that a call may mean, take the first whose media the model accepts."""
    if not prompts[0].media:
        return attempt(prompts[0])
    try:
        with refusing_mismatch(warm=not held.is_empty):
            return attempt(prompts[0])
    except WrongMedia:
        if len(prompts) == 1:
            raise
    return first_that_fits(prompts[1:], held, attempt)


def lined_up(engine: Engine, contents: Contents) -> Contents:
    """With nothing missing, and if possible as one rectangle, for which stock layers are computed again."""
    contents = engine.complete(contents)
    prompt = contents.prompt
    if engine.cache.core.can_show(contents) or prompt.media or engine.profile.why_no_padding(prompt.length):
        return contents
    return engine.complete(replace(contents, sequences=(EMPTY,) * prompt.rows))


def check_shown(cache: Cache) -> None:
    if (contents := cache.core.contents) and not cache.core.can_show(contents):
        raise CacheError(
            "The rows ended at different columns, and this model's own cache layers cannot line them up. "
            "Take the rows apart with state.select."
        )


def usable_contents(
    model: Any, cache: Cache, prompt: Prompt, identity: Identity | None, is_live: bool = False
) -> Contents:
    """What a cache holds, if it is empty or its tokens are known. Without an identity it is for one use.

    The cache of a state that `is_live` goes on under a model that has changed, as that state would.
    """
    check_owner(model, cache)
    if (contents := cache.core.contents) is None and (cache.get_seq_length() or cache.batch_size > 0):
        raise CacheError(
            "This cache already holds tokens, and cachekit did not see which. Call cache.reset(), or pass a new one."
        )
    if contents is None or contents.is_empty:
        return Contents.unfed(prompt, identity)
    what = contents.identity.difference(identity) if contents.identity and identity else "identity"
    if identity is None or (what and not is_live):
        raise CacheError(
            f"This cache was filled by another model, or before the {what} changed. Call cache.reset(), or pass a "
            "new one."
        )
    return contents.made_also_by(identity)


def check_owner(model: Any, cache: Any) -> None:
    if not isinstance(cache, Cache):
        raise CacheError(f"cache is a {type(cache).__name__}. Build one with cachekit.prepare_cache(model).")
    ours, theirs = make_plan(model, (cache.plan.sizing, None)), cache.plan
    if (ours.model_type, ours.specs, ours.hidden_size) != (theirs.model_type, theirs.specs, theirs.hidden_size):
        raise CacheError(
            f"This cache was made for another model: a {theirs.model_type} of {len(theirs.specs)} layers, whose kinds "
            f"or sizes differ from this {ours.model_type} of {len(ours.specs)}. Call prepare_cache with this model."
        )
