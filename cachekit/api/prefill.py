"""Runs a prompt once and hands over the state."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from transformers import GenerationConfig

from cachekit.api.state import DecodeState
from cachekit.engine.engine import Engine
from cachekit.engine.lookahead import lookahead_for
from cachekit.engine.prefill import Prefilled, first_that_fits, prefill_cache, usable_contents
from cachekit.engine.probe import check_per_token
from cachekit.engine.rolling import rolled_prompt
from cachekit.engine.runner import compiling_for
from cachekit.engine.state import InnerState
from cachekit.errors import CacheError
from cachekit.graphs.settings import Compile
from cachekit.hf.cache import Cache
from cachekit.hf.contents import Contents
from cachekit.hf.encoder_decoder import inner
from cachekit.hf.factory import build_cache
from cachekit.model.profile import Profile
from cachekit.plan.options import CACHE_OPTIONS, GENERATION_OPTIONS, check_rolls_as, memory_of, merge_options
from cachekit.plan.plan import make_plan
from cachekit.prompts.inputs import checked_layers, inferred_mask, whole_prompts
from cachekit.prompts.prompt import Prompt
from cachekit.prompts.source import encoded_prompt
from cachekit.store.prefixes import Prefixes


def prefill(
    model: Any,
    input_ids: torch.Tensor | None = None,
    attention_mask: torch.Tensor | None = None,
    *,
    cache: Any = None,
    generation_config: GenerationConfig | None = None,
    compile: Compile = None,
    lookahead: bool | None = None,
    hidden_layers: Sequence[int] | None = None,
    **model_inputs: Any,
) -> DecodeState:
    """Run a prompt through `model` once, and return a `DecodeState` to go on from.

    >>> state = cachekit.prefill(model, **tokenizer("Once upon", return_tensors="pt"))

    `input_ids` and `attention_mask` are `[batch, length]`, padded on either side. With no mask, every id is a token.
    With an encoder they are the encoder's, and the decoder starts from `decoder_input_ids` or its start token.

    - `model_inputs`: `inputs_embeds`, a processor's images or audio, and fields of `GenerationConfig`. Those choose the
      cache, as for `prepare_cache`, and are the state's defaults for `decode`.
    - `cache`: an empty cachekit cache, or one that cachekit has filled. What it holds of this prompt is kept.
    - `compile`: True compiles the decode step at its first use, "background" does so in a child process, and False
      keeps it eager, with no replay.
    - `lookahead`: a step also feeds a guess at the next tokens, which then need no forward if it was right. By default
      it does so where steps are replayed on a CPU.
    - `hidden_layers`: indices into transformers' `hidden_states`, for the state's `hidden_states`.

    A model that cachekit cannot serve raises `CacheError` with the reason.
    """
    given = (
        input_ids,
        attention_mask,
        cache,
        generation_config,
        compile,
        model_inputs | {"hidden_layers": hidden_layers},
    )
    return run_prefill(model, *given, lookahead=lookahead)[0]


def run_prefill(
    model: Any,
    input_ids: Any,
    attention_mask: Any,
    cache: Any,
    generation_config: GenerationConfig | None,
    compile: Compile,
    model_inputs: dict[str, Any],
    store: Prefixes | None = None,
    progress: Callable[[int], None] | None = None,
    lookahead: bool | None = None,
) -> tuple[DecodeState, int]:
    """Also returns the number of tokens that it did not have to compute."""
    inputs = dict(model_inputs)
    cache = inner(inputs.pop("past_key_values", None) if cache is None else cache)
    layers = checked_layers(inputs.pop("hidden_layers", None))
    overrides = {name: inputs.pop(name) for name in list(inputs) if name in GENERATION_OPTIONS}
    output_flags = {
        name: overrides.pop(name) for name in overrides.keys() & {"output_attentions", "output_hidden_states"}
    }
    profile = Profile.for_state(model)
    options = merge_options(profile.model.generation_config, generation_config, overrides)
    chunk, compiling = options.prefill_chunk_size, compiling_for(profile, compile, options)
    if profile.has_encoder:
        prompts = [encoded_prompt(profile, options, input_ids, attention_mask, inputs)]
    else:
        known = cache.core.contents if isinstance(cache, Cache) else None
        prompts = whole_prompts(profile, input_ids, attention_mask, inputs, known.prompt if known else None)
        if attention_mask is None:
            _warn_of_padding(prompts[0], options)
    prompt = prompts[0]
    if chunk is not None and chunk < prompt.two_way:
        raise CacheError(f"The prompt cannot go in chunks: {profile.why_two_way}. Pass prefill_chunk_size=None.")
    check_per_token(profile)
    was_built = cache is not None
    if cache is None:
        cache = build_cache(profile.model, make_plan(profile.model, memory_of(options), prompt.rows))
    elif clash := sorted(CACHE_OPTIONS.intersection(overrides) - {"prefill_chunk_size"}):
        raise CacheError(f"{clash[0]} builds a cache, and this call was given one. Pass it to prepare_cache instead.")
    held = usable_contents(profile.model, cache, prompt, profile.watch.identify())
    if was_built:
        cache.core.lend()
        check_rolls_as(cache.plan.sizing, generation_config)
    engine, scope = Engine.of(profile, cache, chunk=chunk, hidden_layers=layers), store and store.scopes.name
    ahead = lookahead_for(profile, cache.plan, lookahead, store.corpus_of(profile, scope) if store else None)
    decoding = replace(engine, lookahead=ahead).compiled(compiling)
    prefilling = replace(engine, output_flags=output_flags, progress=progress)
    if store is not None and store.warn_if_unusable(profile, prompt.rows, scope):
        store.count(reused=0)
        store = None
    prompts = [rolled_prompt(cache.plan.sizing, prompt) for prompt in prompts]
    reused, key = 0, store and store.key(profile, cache, held.identity, scope)
    prompts = store.readings(profile, prompts, key) if store and key else prompts

    def attempt(prompt: Prompt) -> Prefilled:
        return store.prefill(prefilling, prompt, key) if store and key else prefill_cache(prefilling, held, prompt)

    def compute() -> Contents:
        nonlocal reused
        contents, reused = first_that_fits(prompts, held, attempt)
        return contents

    return DecodeState(InnerState(decoding, options, compute)), reused


def _warn_of_padding(prompt: Prompt, options: GenerationConfig) -> None:
    if inferred_mask(prompt.tokens, options.pad_token_id, options.eos_token_id) is not None:
        warnings.warn(
            f"input_ids hold the pad token ({options.pad_token_id}) and came with no attention_mask. prefill reads "
            "it as a token, where generate would take it for padding. Pass attention_mask.",
            stacklevel=1,
        )
