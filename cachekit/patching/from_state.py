"""The arguments with which `generate` continues a state."""

from typing import Any

import torch
from transformers import GenerationConfig

from cachekit.engine.engine import Engine
from cachekit.errors import CacheError
from cachekit.hf.encoder_decoder import outer
from cachekit.model.profile import encoder_outputs
from cachekit.patching.request import CACHE_NAMES
from cachekit.plan.options import (
    CACHE_OPTIONS,
    GENERATION_OPTIONS,
    check_rolls_as,
    merge_options,
    state_defaults,
    switched_off,
)
from cachekit.prompts.media import TOKEN_TYPES, content_names, is_media
from cachekit.prompts.prompt import EMBEDDED

_FROM_THE_STATE = frozenset(
    "inputs input_ids attention_mask inputs_embeds decoder_input_ids encoder_outputs mm_encoder_outputs".split()
)


def state_arguments(engine: Engine, options: GenerationConfig, kwargs: dict[str, Any]) -> dict[str, Any]:
    profile, cache = engine.profile, engine.cache
    media = {name for name, value in kwargs.items() if value is not None and is_media(profile, name)}
    taken = {
        *_FROM_THE_STATE,
        *CACHE_NAMES,
        *CACHE_OPTIONS,
        *(profile.encoder_inputs if profile.has_encoder else ()),
    }
    if clash := sorted(kwargs.keys() & taken | media - set(TOKEN_TYPES) | content_names(kwargs)):
        raise CacheError(f"state.generate takes its prompt and cache from the state, so it cannot take {clash[0]}.")
    check_rolls_as(cache.plan.sizing, kwargs.get("generation_config"))
    assert cache.core.contents
    prompt, model, device = cache.core.contents.prompt, engine.model, engine.device
    overrides = {name: value for name, value in kwargs.items() if name in GENERATION_OPTIONS and name != "use_cache"}
    config = merge_options(None, kwargs.get("generation_config") or state_defaults(options, None, kwargs), overrides)
    config.cache_implementation = config.cache_config = config.max_cache_len = None
    config.use_cache = kwargs.get("use_cache", config.use_cache)
    arguments = {name: value for name, value in kwargs.items() if name not in GENERATION_OPTIONS}
    # generate fills a config's empty fields with defaults, and takes None for "off" only by keyword.
    arguments |= {**switched_off(config), "generation_config": config, "cache": outer(cache)}
    mask = prompt.mask.to(device, torch.long)
    if source := prompt.source:
        arguments |= {"encoder_outputs": encoder_outputs(source.hidden, source.mask), "attention_mask": source.mask}
        arguments |= {"decoder_input_ids": prompt.tokens.to(device), "decoder_attention_mask": mask}
        return arguments if source.tokens is None else {**arguments, "input_ids": source.tokens.to(device)}
    arguments["attention_mask"] = mask
    if prompt.embeds is None:
        return {**arguments, "input_ids": prompt.tokens.to(device)}
    with torch.no_grad():
        embeds = model.get_input_embeddings()(prompt.tokens.clamp(min=0).to(device))
    embeds[(prompt.tokens == EMBEDDED) & prompt.mask] = torch.cat(prompt.embeds).to(embeds)
    return {**arguments, "inputs_embeds": embeds}
