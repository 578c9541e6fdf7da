"""Reads the arguments of one `generate` call, and finds any reason to leave it to transformers."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

from cachekit.engine.runner import Runner
from cachekit.errors import CacheError, one_line
from cachekit.hf.cache import Cache
from cachekit.hf.encoder_decoder import inner
from cachekit.integration.settings import Active
from cachekit.model.profile import Profile
from cachekit.plan.options import GENERATION_OPTIONS, check_rolls_as, is_offloaded, is_served, rolling_keys
from cachekit.plan.planner import make_plan
from cachekit.plan.sizing import Sizing
from cachekit.prompts.inputs import inferred_mask
from cachekit.prompts.media import has_media, media_names
from cachekit.prompts.upstream import syncs_ranks
from cachekit.steps.limits import can_replay, obstacle
from cachekit.versions import new_options

CACHE_NAMES = ("cache", "past_key_values", "cache_params")
_PLAIN = frozenset(
    [*"input_ids attention_mask inputs_embeds labels tokenizer assistant_tokenizer".split(), *CACHE_NAMES]
)
_STOCK_ONLY = (
    "output_attentions output_hidden_states is_assistant assistant_early_exit use_mtp speculation_type "
    "penalty_alpha dola_layers constraints force_words_ids"
).split()


class Request:
    """`origin` is the runner of the state that the call continues, if it came through `state.generate`."""

    def __init__(
        self,
        model: Any,
        generate: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        patches: Active,
        origin: Runner | None,
    ) -> None:
        self.model, self.profile, self.origin = model, Profile(model), origin
        named = [name for name in inspect.signature(generate).parameters if name not in ("self", "kwargs")]
        self.arguments = dict(zip(named, args, strict=False))
        if len(args) > len(named) or self.arguments.keys() & kwargs.keys():
            raise TypeError("generate() got too many arguments, or one of them twice")
        self.arguments |= kwargs
        self.given = given = {name: value for name, value in self.arguments.items() if value is not None}
        self.cache = inner(next((given[name] for name in CACHE_NAMES if name in given), None))
        if self.profile.traits.uncached and self.cache is None:
            self.arguments |= {"use_cache": False}
        self.has_our_cache = isinstance(self.cache, Cache)
        self.held = self.cache.core.contents if self.has_our_cache else None
        self.store = patches.prefix_cache if self.cache is None else None
        self.compile = patches.compile if origin is None else origin.compiling.mode
        self.defaults = self._defaults_for_it(patches.defaults) if origin is None else {}

        self.side = "decoder_" if model.config.is_encoder_decoder else ""
        self.speculates = "assistant_model" in given or bool(self.option("prompt_lookup_num_tokens"))
        self.input_ids = given.get("decoder_input_ids") if self.side else given.get("inputs", given.get("input_ids"))
        inputs = {name: given[name] for name in given.keys() - _PLAIN - GENERATION_OPTIONS - set(named)}
        if self.side:
            known = {*self.profile.encoder_inputs, "encoder_outputs", "decoder_input_ids", "decoder_attention_mask"}
        else:
            known = media_names(self.profile, inputs, self.held.prompt if self.held else None)
        self.media = {} if self.side else {name: inputs[name] for name in known}

        self.reason = next(self._against_our_cache(sorted(inputs.keys() - known)), None)
        self.builds_cache = self.cache is None and self.reason is None
        if self.reason is None and (reason := next(self._against_our_forwards(), None)):
            # transformers' quantized cache takes other settings, so ours stands in under transformers' forwards.
            self.reason, self.builds_cache = reason, self.builds_cache and self._asks_for_quantized

    def option(self, name: str) -> Any:
        """One option, with `generate`'s priorities. The patch's defaults come before the model's."""
        if name in self.arguments:
            return self.arguments[name]
        if name in self.defaults:
            return self.defaults[name]
        value = getattr(self.arguments.get("generation_config"), name, None)
        return getattr(self.model.generation_config, name, None) if value is None else value

    @property
    def copies(self) -> int:
        """Of each row, for beams or samples."""
        return max(self.option("num_beams") or 1, self.option("num_return_sequences") or 1)

    @property
    def mask(self) -> Any:
        """The decoder's mask as `generate` will use it, or None for all ones."""
        if self.side or "attention_mask" in self.given:
            return self.given.get(self.side + "attention_mask")
        return inferred_mask(self.input_ids, self.option("pad_token_id"), self.option("eos_token_id"))

    def _defaults_for_it(self, defaults: dict[str, Any]) -> dict[str, Any]:
        def is_set(name: str) -> bool:
            # A pipeline passes on the checkpoint's own settings, which the caller did not choose.
            value = getattr(self.arguments.get("generation_config"), name, None)
            return name in self.arguments or value not in (None, getattr(self.model.generation_config, name, None))

        self.defaults = open_to = {name: value for name, value in defaults.items() if not is_set(name)}
        if self.cache is not None:
            return {name: value for name, value in open_to.items() if name == "prefill_chunk_size"}
        if self.option("cache_implementation") != "quantized" and (
            rolling := rolling_keys(open_to.pop("cache_config", None))
        ):
            open_to["cache_config"] = rolling
        return open_to

    @property
    def rolls(self) -> bool:
        return self.cache.plan.sizing.rolls if self.has_our_cache else bool(rolling_keys(self.option("cache_config")))

    def check_stock_can_serve(self) -> None:
        """transformers would ignore these keys."""
        if self.has_our_cache and not self.reason and "cache_config" not in self.arguments:
            return check_rolls_as(self.cache.plan.sizing, self.arguments.get("generation_config"))
        keys = {} if "cache_config" in self.defaults else rolling_keys(self.option("cache_config"))  # a default warns
        if keys and (self.reason or self.cache is not None):
            why = f"it is left to transformers, as {self.reason}" if self.reason else "it brings a cache of its own"
            raise CacheError(f"This call cannot honour {next(iter(keys))}: {why}. Drop it, or use cachekit.prefill.")

    @property
    def _asks_for_quantized(self) -> bool:
        return self.option("cache_implementation") == "quantized" and "cache_implementation" not in self.defaults

    def _against_our_cache(self, unknown_inputs: list[str]) -> Iterator[str]:
        profile, given = self.profile, self.given
        if profile.traits.refusal:
            yield f"cachekit cannot serve {profile.name}, as {profile.traits.refusal}"
        if self.cache is not None and not self.has_our_cache:
            yield f"the call brings a {type(self.cache).__name__}"
        if self.option("use_cache") is False:
            yield "use_cache=False asks for no cache"
        if "custom_generate" in given:
            yield "custom_generate has a loop of its own"
        yield from filter(None, [profile.why_own_loop()])
        yield from (f"cachekit does not serve {name}" for name in _STOCK_ONLY if self.option(name))
        if (self.option("num_beam_groups") or 1) != 1:
            yield "cachekit does not serve num_beam_groups"
        for name, unset in new_options().items():
            if self.option(name) not in (None, unset):
                yield f"cachekit does not know transformers' option {name}"
        if self.side or has_media(given):
            yield from filter(None, [profile.why_no_media()])
        yield from (f"cachekit cannot carry the input {name}" for name in unknown_inputs)
        if not (self.input_ids is None or (isinstance(self.input_ids, torch.Tensor) and self.input_ids.ndim == 2)):
            yield "the ids are not a tensor [batch, tokens]"
        if self.side and self.option("guidance_scale"):
            yield "cachekit does not serve guidance_scale with an encoder"
        # A draft model needs these too, so they must stay among generate's own arguments.
        if self.speculates and (self.side or has_media(given) or "inputs_embeds" in given):
            yield "cachekit does not speculate with an encoder, images, audio or embeddings"
        if has_media(self.media) and (self.input_ids is None or "inputs_embeds" in given):
            yield "cachekit reads images and audio only along with input_ids"
        if not self.has_our_cache:
            yield from self._against_building()

    def _against_building(self) -> Iterator[str]:
        model, name, config = self.model, self.option("cache_implementation"), self.option("cache_config")
        if not is_served(name):
            yield f"cachekit has no {name!r} cache"
        if is_offloaded(name) and model.device.type != "cpu":
            yield "on an accelerator transformers' offloaded cache fetches ahead"
        if self.profile.call is not model:
            yield "the model's owner has compiled it"
        if isinstance(config, dict) and config.get("backend") == "hqq" and config.get("nbits") in (1, 3):
            yield "only transformers' cache packs 1 or 3 bits"
        if model.config._attn_implementation not in ("sdpa", "eager"):
            yield f"the model's attention is {model.config._attn_implementation}, not sdpa or eager"
        if not model._supports_default_dynamic_cache():
            yield f"{self.profile.name} has a cache class of its own"
        if self.speculates and self.profile.traits.no_rollback:
            yield f"{self.profile.name} cannot take a draft back"
        try:
            plan = make_plan(model, (Sizing(), None))
        except CacheError as error:
            yield one_line(error).rstrip(".")
            return
        if name not in (None, "dynamic", "hybrid", "quantized") and not self.option("disable_compile"):
            is_graph = (self._asks_to_compile or can_replay(model, plan)) and not obstacle(model, plan)
            if model.device.type != "cpu" and self.compile is not False and not is_graph:
                yield "on an accelerator transformers compiles over a static cache, and cachekit has no graph for it"

    @property
    def _asks_to_compile(self) -> bool:
        return bool(self.compile or self.option("compile_config"))

    def _against_our_forwards(self) -> Iterator[str]:
        profile = self.profile
        if syncs_ranks(self.model, self.given.get("synced_gpus")):
            yield "with synced_gpus every rank must run the same number of forwards"
        if self.option("token_healing"):
            yield "token_healing rewrites the prompt"
        if profile.why_two_way and (self.speculates or self._asks_for_chunks):
            yield f"the call splits the prompt, and {profile.why_two_way}"
        if not (reason := profile.why_foreign()):
            return
        # A state has had its prompt prepared by the model's own code.
        if any(code.per_call or (code.input_step and self.origin is None) for code in profile.foreign):
            yield reason
        if self.speculates or (has_media(self.media) and self.copies > 1):
            yield reason
        # Otherwise cachekit can give the model the forwards that transformers would. It does so only for a call that
        # needs it, as foreign code may also expect transformers' own cache.
        rows = self.copies * len(self.given.get("inputs_embeds", () if self.input_ids is None else self.input_ids))
        unusable = self.store.why_unusable(profile, max(rows, self.copies)) if self.store is not None else reason
        if unusable and not (self.has_our_cache or self._asks_for_quantized or self._asks_to_compile or self.rolls):
            yield unusable

    @property
    def _asks_for_chunks(self) -> bool:
        return self.option("prefill_chunk_size") is not None and "prefill_chunk_size" not in self.defaults
