"""Runs a prompt once and hands over the state."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from transformers import GenerationConfig

from cachekit.decoding.inputs import inferred_mask, whole_prompts
from cachekit.decoding.ledger import Ledger, ledger_of
from cachekit.decoding.media import WrongMedia, refusing_mismatch
from cachekit.decoding.prompt import Prompt
from cachekit.decoding.rewind import only_appends, restored_on_failure, starts_anew, sync_to_prompt
from cachekit.decoding.runner import Runner, state_runner
from cachekit.decoding.source import encoded_prompt
from cachekit.decoding.state import DecodeState
from cachekit.decoding.timeline import Timeline
from cachekit.errors import CacheError
from cachekit.factory import build_cache
from cachekit.layers.cache import Cache
from cachekit.layers.encoder_decoder import inner
from cachekit.model.identity import Stamp, stamp_of
from cachekit.plan.options import CACHE_OPTIONS, GENERATION_OPTIONS, memory_of, merge_options
from cachekit.plan.planner import make_plan
from cachekit.steps.settings import Compile, compiling_of
from cachekit.steps.stepper import stepper_for


def prefill(
    model: Any,
    input_ids: torch.Tensor | None = None,
    attention_mask: torch.Tensor | None = None,
    *,
    cache: Any = None,
    generation_config: GenerationConfig | None = None,
    compile: Compile = None,
    **model_inputs: Any,
) -> DecodeState:
    """Run the prompt `[batch, length]` in chunks, keeping only the last logits.

    `model_inputs` are `inputs_embeds`, a processor's images or audio, and fields of `GenerationConfig`.
    """
    return run_prefill(model, input_ids, attention_mask, cache, generation_config, compile, model_inputs, fill)


def fill(timeline: Timeline, prompt: Prompt) -> int:
    anew = starts_anew(timeline, prompt)
    with restored_on_failure(timeline.cache, not anew and only_appends(timeline, prompt)):
        if anew:
            timeline.forget()
        return sync_to_prompt(timeline, prompt)


def run_prefill(
    model: Any,
    input_ids: Any,
    attention_mask: Any,
    cache: Any,
    generation_config: GenerationConfig | None,
    compile: Compile,
    model_inputs: dict[str, Any],
    filler: Callable[[Timeline, Prompt], object],
) -> DecodeState:
    inputs = dict(model_inputs)
    cache = inner(inputs.pop("past_key_values", None) if cache is None else cache)
    overrides = {name: inputs.pop(name) for name in list(inputs) if name in GENERATION_OPTIONS}
    extras = {name: overrides.pop(name) for name in overrides.keys() & {"output_attentions", "output_hidden_states"}}
    runner = state_runner(model)
    profile, options = runner.profile, merge_options(runner.model.generation_config, generation_config, overrides)
    # Whoever compiled the model wants a compiled step, and only ours is one graph over this cache.
    implied = compile is None and runner.call is not model
    runner.chunk, compiling = options.prefill_chunk_size, compiling_of(implied or compile, options, lenient=implied)
    if profile.convention.side:
        prompts = [encoded_prompt(profile, options, input_ids, attention_mask, inputs)]
    else:
        known = ledger_of(cache) if isinstance(cache, Cache) else None
        prompts = whole_prompts(profile, input_ids, attention_mask, inputs, known.prompt if known else None)
        if attention_mask is None:
            _warn_of_padding(prompts[0], options)
    prompt = prompts[0]
    if runner.chunk is not None and runner.chunk < prompt.two_way:
        raise CacheError(f"The prompt cannot go in chunks: {profile.why_two_way}. Pass prefill_chunk_size=None.")
    if cache is None:
        cache = build_cache(runner.model, make_plan(runner.model, memory_of(options), prompt.rows))
    elif clash := sorted(CACHE_OPTIONS.intersection(overrides) - {"prefill_chunk_size"}):
        raise CacheError(f"{clash[0]} builds a cache, and this call was given one. Pass it to prepare_cache instead.")
    timeline = open_timeline(runner, cache, prompt, stamp_of(runner.model))
    stepper = stepper_for(profile, cache, compiling)  # may refuse, which must come before any forward
    runner.extras = extras
    try:
        fill_first_that_fits(timeline, prompts, filler)
    finally:
        runner.extras, runner.progress = {}, None
    runner.compiling, runner.stepper = compiling, stepper
    return DecodeState(timeline, options)


def fill_first_that_fits(timeline: Timeline, prompts: list[Prompt], filler: Callable[[Timeline, Prompt], Any]) -> Any:
    """Fill with the first prompt whose media the model takes. `filler` must put the cache back when it fails."""
    if not prompts[0].media:
        return filler(timeline, prompts[0])
    before = timeline.ledger
    try:
        with refusing_mismatch(warm=bool(before.fed)):
            return filler(timeline, prompts[0])
    except WrongMedia:
        if len(prompts) == 1:
            raise
    timeline.commit(before)
    return fill_first_that_fits(timeline, prompts[1:], filler)


def _warn_of_padding(prompt: Prompt, options: GenerationConfig) -> None:
    if inferred_mask(prompt.tokens, options.pad_token_id, options.eos_token_id) is not None:
        warnings.warn(
            f"input_ids hold the pad token ({options.pad_token_id}) and came with no attention_mask. prefill reads "
            "it as a token, where generate would take it for padding. Pass attention_mask.",
            stacklevel=1,
        )


def open_timeline(runner: Runner, cache: Cache, prompt: Prompt, stamp: Stamp | None) -> Timeline:
    """A timeline over an empty cache, or over one whose tokens are known. Without a stamp it is for one use."""
    check_owner(runner.model, cache)
    if not cache.get_seq_length() and cache.batch_size < 0:
        cache._clear()
        return Timeline(runner, cache, Ledger(prompt, (0,) * prompt.rows, stamp=stamp), rewindable=stamp is not None)
    if (ledger := ledger_of(cache)) is None:
        raise CacheError(
            "This cache already holds tokens, and cachekit did not see which. Call cache.reset(), or pass a new one."
        )
    if ledger.stamp != stamp:
        raise CacheError(
            "This cache was filled by another model, or before the weights, adapter or autocast changed. "
            "Call cache.reset(), or pass a new one."
        )
    return Timeline(runner, cache, ledger)


def check_owner(model: Any, cache: Any) -> None:
    if not isinstance(cache, Cache):
        raise CacheError(f"cache is a {type(cache).__name__}. Build one with cachekit.prepare_cache(model).")
    ours, theirs = make_plan(model, (cache.plan._sizing, None)), cache.plan
    if (ours.model_type, ours._specs, ours._width) != (theirs.model_type, theirs._specs, theirs._width):
        raise CacheError(
            f"This cache was made for another model: a {theirs.model_type} of {len(theirs._specs)} layers, whose kinds "
            f"or sizes differ from this {ours.model_type} of {len(ours._specs)}. Call prepare_cache with this model."
        )
