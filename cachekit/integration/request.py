"""Reads the arguments of one `generate` call and decides how much of it cachekit serves."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch
from transformers import GenerationConfig, GenerationMixin

from cachekit.architectures import traits_of
from cachekit.decoding.inputs import has_media, is_media, placeholders
from cachekit.decoding.prompt import EMBEDDED
from cachekit.decoding.timeline import Timeline
from cachekit.errors import CacheError
from cachekit.layers.cache import Cache
from cachekit.layers.encoder_decoder import EncoderDecoderCache
from cachekit.plan.kinds import layer_specs
from cachekit.plan.options import CACHE_OPTIONS, GENERATION_OPTIONS, is_served

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
_PLAIN = frozenset({"input_ids", "attention_mask", "inputs_embeds", "tokenizer", "assistant_tokenizer", *_CACHE_NAMES})
# A model that replaces one of these has a loop of its own, with its own expectations of the cache.
_OWN_LOOP = ("generate", "_sample", "_beam_search", "_prefill", "_prepare_cache_for_generation")
_STOCK_ONLY = (
    "output_attentions output_hidden_states is_assistant assistant_early_exit use_mtp speculation_type "
    "penalty_alpha dola_layers constraints force_words_ids"
).split()


class Request:
    def __init__(
        self, model: Any, generate: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], wants_media: bool
    ) -> None:
        self.model = model
        named = [name for name in inspect.signature(generate).parameters if name not in ("self", "kwargs")]
        self.arguments = dict(zip(named, args, strict=False))
        if len(args) > len(named) or self.arguments.keys() & kwargs.keys():
            raise TypeError("generate() got too many arguments, or one of them twice")
        self.arguments |= kwargs
        given = {name: value for name, value in self.arguments.items() if value is not None}
        self.cache = next((given[name] for name in _CACHE_NAMES if name in given), None)
        self.has_our_cache = isinstance(self.cache, Cache | EncoderDecoderCache)
        self.speculates = "assistant_model" in given or bool(self.option("prompt_lookup_num_tokens"))
        others = given.keys() - _PLAIN - GENERATION_OPTIONS - set(named)
        self.media = {name: given[name] for name in others if is_media(name)} if has_media(given) else {}
        if not self.media:
            others -= {"mm_token_type_ids"}
        self.input_ids = given.get("inputs", given.get("input_ids"))
        self.served = (
            (self.cache is None or isinstance(self.cache, Cache))
            and others <= self.media.keys()
            and "custom_generate" not in given
            and not ("inputs_embeds" in given and (self.input_ids is not None or self.speculates))
            and self._has_plain_loop()
            and (not self.media or ((wants_media or self.has_our_cache) and self._takes_media()))
            and (self.has_our_cache or self._builds_cache())
        )

    def option(self, name: str) -> Any:
        """One option, with `generate`'s priorities."""
        if name in self.arguments:
            return self.arguments[name]
        value = getattr(self.arguments.get("generation_config"), name, None)
        return getattr(self.model.generation_config, name, None) if value is None else value

    def _has_plain_loop(self) -> bool:
        model, cls = self.model, type(self.model)
        return (
            not model.config.is_encoder_decoder
            and model.main_input_name == "input_ids"
            and (self.input_ids is None or (isinstance(self.input_ids, torch.Tensor) and self.input_ids.ndim == 2))
            and all(getattr(cls, name) is getattr(GenerationMixin, name) for name in _OWN_LOOP)
            and not hasattr(model, "_reorder_cache")
            and not any(map(self.option, _STOCK_ONLY))
            and (self.option("num_beam_groups") or 1) == 1
            and self.option("use_cache") is not False
        )

    def _takes_media(self) -> bool:
        # A draft model needs the images too, so they must stay among generate's own arguments.
        return (
            not self.speculates
            and self.input_ids is not None
            and bool(placeholders(self.model.config, self.input_ids).any())
        )

    def _builds_cache(self) -> bool:
        model, name = self.model, self.option("cache_implementation")
        # transformers compiles over a static cache on an accelerator, which beats our eager step.
        compiles = name not in (None, "dynamic", "hybrid", "quantized") and not self.option("disable_compile")
        if not is_served(name) or (compiles and (model.device.type != "cpu" or self.option("compile_config"))):
            return False
        config = self.option("cache_config")
        if isinstance(config, dict) and config.get("backend") == "hqq" and config.get("nbits") in (1, 3):
            return False  # widths that only transformers' own cache packs
        try:
            layer_specs(model.config)
        except CacheError:
            return False
        return (
            model._supports_default_dynamic_cache()
            and model.config._attn_implementation in ("sdpa", "eager")
            and not (self.speculates and traits_of(model.config).no_rollback)
        )


def state_arguments(timeline: Timeline, options: GenerationConfig, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments with which `generate` continues a state."""
    if clash := sorted(kwargs.keys() & {"inputs", *_PLAIN, *CACHE_OPTIONS} - {"tokenizer", "assistant_tokenizer"}):
        raise CacheError(f"state.generate takes its prompt and cache from the state, so it cannot take {clash[0]}.")
    prompt, model = timeline.prompt, timeline.runner.model
    config = copy.deepcopy(kwargs.get("generation_config") or options)
    config.cache_implementation = config.cache_config = config.max_cache_len = None
    arguments = {"generation_config": config, "cache": timeline.cache}
    for name, value in kwargs.items():
        if name in GENERATION_OPTIONS:
            setattr(config, name, value)
        elif name != "generation_config":
            arguments[name] = value
    arguments["attention_mask"] = prompt.mask.to(model.device, torch.long)
    if prompt.embeds is None:
        return {**arguments, "input_ids": prompt.tokens.to(model.device)}
    with torch.no_grad():
        embeds = model.get_input_embeddings()(prompt.tokens.clamp(min=0).to(model.device))
    embeds[(prompt.tokens == EMBEDDED) & prompt.mask] = torch.cat(prompt.embeds).to(embeds)
    return {**arguments, "inputs_embeds": embeds}
