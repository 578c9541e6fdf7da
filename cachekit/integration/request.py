"""Reads the arguments of one `generate` call and decides how much of it cachekit serves."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from transformers import GenerationConfig, GenerationMixin
from transformers.modeling_outputs import BaseModelOutput

from cachekit.decoding.inputs import has_media, is_media, placeholders
from cachekit.decoding.prompt import EMBEDDED
from cachekit.decoding.timeline import Timeline
from cachekit.errors import CacheError
from cachekit.layers.cache import Cache
from cachekit.layers.encoder_decoder import inner, outer
from cachekit.model.architectures import traits_of
from cachekit.model.wrappers import uncompiled
from cachekit.plan.options import CACHE_OPTIONS, GENERATION_OPTIONS, copy_options, is_offloaded, is_served, yielding
from cachekit.plan.planner import make_plan
from cachekit.plan.sizing import Sizing
from cachekit.steps.limits import can_replay, obstacle
from cachekit.steps.settings import Compile

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
_PLAIN = frozenset({"input_ids", "attention_mask", "inputs_embeds", "tokenizer", "assistant_tokenizer", *_CACHE_NAMES})
# A model that replaces one of these has a loop of its own, with its own expectations of the cache.
_OWN_LOOP = ("_sample", "_beam_search", "_prefill", "_prepare_cache_for_generation")
_STOCK_ONLY = (
    "output_attentions output_hidden_states is_assistant assistant_early_exit use_mtp speculation_type "
    "penalty_alpha dola_layers constraints force_words_ids"
).split()


class Request:
    def __init__(
        self,
        model: Any,
        generate: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        has_store: bool,
        compile: Compile,
    ) -> None:
        self.model, self.compile, self.traits = model, compile, traits_of(model.config)
        named = [name for name in inspect.signature(generate).parameters if name not in ("self", "kwargs")]
        self.arguments = dict(zip(named, args, strict=False))
        if len(args) > len(named) or self.arguments.keys() & kwargs.keys():
            raise TypeError("generate() got too many arguments, or one of them twice")
        self.arguments |= kwargs
        given = {name: value for name, value in self.arguments.items() if value is not None}
        self.cache = inner(next((given[name] for name in _CACHE_NAMES if name in given), None))
        if self.traits.uncached and self.cache is None:
            self.arguments |= {"use_cache": False}
        self.has_our_cache = isinstance(self.cache, Cache)
        self.side = "decoder_" if model.config.is_encoder_decoder else ""
        self.speculates = "assistant_model" in given or bool(self.option("prompt_lookup_num_tokens"))
        others = given.keys() - _PLAIN - GENERATION_OPTIONS - set(named)
        if self.side:
            others -= {model.main_input_name, "encoder_outputs", "decoder_input_ids", "decoder_attention_mask"}
        self.media = {name: given[name] for name in others if is_media(name)} if has_media(given) else {}
        if not self.media:
            others -= {"mm_token_type_ids"}
        self.input_ids = given.get("decoder_input_ids") if self.side else given.get("inputs", given.get("input_ids"))
        self.served = (
            (self.cache is None or self.has_our_cache)
            and others <= self.media.keys()
            and "custom_generate" not in given
            and not ("inputs_embeds" in given and not self.side and (self.input_ids is not None or self.speculates))
            and self._has_plain_loop()
            and (not (self.media or self.side) or self.traits.inputs_tested or has_store or self.has_our_cache)
            and (not self.media or self._takes_media())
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
            (bool(self.side) or model.main_input_name == "input_ids")
            and not (self.side and (self.speculates or self.option("guidance_scale")))
            and (self.input_ids is None or (isinstance(self.input_ids, torch.Tensor) and self.input_ids.ndim == 2))
            and all(getattr(cls, name) is getattr(GenerationMixin, name) for name in _OWN_LOOP)
            and (cls.generate is GenerationMixin.generate or self.traits.inputs_tested)
            and not hasattr(model, "_reorder_cache")
            and not any(map(self.option, _STOCK_ONLY))
            and (self.option("num_beam_groups") or 1) == 1
            and self.option("use_cache") is not False
        )

    def _takes_media(self) -> bool:
        mask = self.arguments.get("attention_mask")
        if mask is not None and (mask[:, :-1] > mask[:, 1:]).any():
            return False  # padding after a token
        # A draft model needs the images too, so they must stay among generate's own arguments.
        return (
            not (self.speculates or self.side)
            and self.input_ids is not None
            and bool(placeholders(self.model.config, self.input_ids).any())
        )

    def _builds_cache(self) -> bool:
        model, name = self.model, self.option("cache_implementation")
        # transformers' offloaded cache fetches ahead, and a model that its owner compiled is best left as traced.
        if not is_served(name) or (is_offloaded(name) and model.device.type != "cpu") or uncompiled(model) is not model:
            return False
        config = self.option("cache_config")
        if isinstance(config, dict) and config.get("backend") == "hqq" and config.get("nbits") in (1, 3):
            return False  # widths that only transformers' own cache packs
        try:
            plan = make_plan(model, (Sizing(), None))
        except CacheError:
            return False
        # On an accelerator transformers compiles over a static cache, which beats a step of ours that is no graph.
        if name not in (None, "dynamic", "hybrid", "quantized") and not self.option("disable_compile"):
            asked = self.compile or self.option("compile_config")
            is_graph = (asked or can_replay(model, plan)) and not obstacle(model, plan)
            if model.device.type != "cpu" and self.compile is not False and not is_graph:
                return False
        return (
            model._supports_default_dynamic_cache()
            and model.config._attn_implementation in ("sdpa", "eager")
            and not (self.speculates and self.traits.no_rollback)
        )


def state_arguments(timeline: Timeline, options: GenerationConfig, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments with which `generate` continues a state."""
    if clash := sorted(
        kwargs.keys()
        & {"inputs", "decoder_input_ids", "encoder_outputs", *_PLAIN, *CACHE_OPTIONS}
        - {"tokenizer", "assistant_tokenizer"}
    ):
        raise CacheError(f"state.generate takes its prompt and cache from the state, so it cannot take {clash[0]}.")
    prompt, model = timeline.prompt, timeline.runner.model
    config = copy_options(kwargs.get("generation_config") or yielding(options, None, kwargs))
    config.cache_implementation = config.cache_config = config.max_cache_len = None
    arguments = {"generation_config": config, "cache": outer(timeline.cache)}
    for name, value in kwargs.items():
        if name in GENERATION_OPTIONS:
            setattr(config, name, value)
        elif name != "generation_config":
            arguments[name] = value
    mask = prompt.mask.to(model.device, torch.long)
    if source := prompt.source:
        arguments |= {
            "encoder_outputs": BaseModelOutput(last_hidden_state=source.hidden),
            "attention_mask": source.mask,
        }
        arguments |= {"decoder_input_ids": prompt.tokens.to(model.device), "decoder_attention_mask": mask}
        return arguments if source.tokens is None else {**arguments, "input_ids": source.tokens.to(model.device)}
    arguments["attention_mask"] = mask
    if prompt.embeds is None:
        return {**arguments, "input_ids": prompt.tokens.to(model.device)}
    with torch.no_grad():
        embeds = model.get_input_embeddings()(prompt.tokens.clamp(min=0).to(model.device))
    embeds[(prompt.tokens == EMBEDDED) & prompt.mask] = torch.cat(prompt.embeds).to(embeds)
    return {**arguments, "inputs_embeds": embeds}
