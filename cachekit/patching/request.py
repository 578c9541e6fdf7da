"""Reads the arguments of one `generate` call."""

import inspect
from collections.abc import Callable
from typing import Any

from cachekit.engine.engine import Engine
from cachekit.engine.probe import check_per_token
from cachekit.errors import CacheError
from cachekit.hf.cache import Cache
from cachekit.hf.encoder_decoder import inner
from cachekit.model.adapters import BASE, Adapter
from cachekit.model.profile import Profile
from cachekit.patching.outputs import FLAGS
from cachekit.patching.reasons import against_our_cache, against_our_forwards
from cachekit.patching.settings import ActivePatches
from cachekit.plan.options import GENERATION_OPTIONS, check_rolls_as, rolling_keys
from cachekit.prompts.inputs import inferred_mask
from cachekit.prompts.media import media_names

CACHE_NAMES = ("cache", "past_key_values", "cache_params")
_PLAIN = frozenset(
    [*"input_ids attention_mask inputs_embeds labels tokenizer assistant_tokenizer".split(), *CACHE_NAMES]
)


class GenerateRequest:
    """`arguments` are the call's, by name, and `passed` those that are not None.

    `reason` is why the call is left to transformers, or None while cachekit is to serve it.
    `origin` is the engine of the state that the call continues, if it came through `state.generate`.
    """

    def __init__(
        self,
        model: Any,
        generate: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        patches: ActivePatches,
        origin: Engine | None,
    ) -> None:
        self.model, self.profile, self.origin = model, Profile(model), origin
        named = [name for name in inspect.signature(generate).parameters if name not in ("self", "kwargs")]
        self.arguments = dict(zip(named, args, strict=False))
        if len(args) > len(named) or self.arguments.keys() & kwargs.keys():
            raise TypeError("generate() got too many arguments, or one of them twice")
        self.arguments |= kwargs
        self.passed = given = {name: value for name, value in self.arguments.items() if value is not None}
        self.cache = inner(next((given[name] for name in CACHE_NAMES if name in given), None))
        if self.profile.traits.uncached and self.cache is None:
            self.arguments |= {"use_cache": False}
        self.has_our_cache = isinstance(self.cache, Cache)
        self.held = self.cache.core.contents if self.has_our_cache else None  # before the call
        self.store = patches.prefix_cache if self.cache is None else None
        self.scope = self.store and self.store.scopes.name
        self.converses = patches.converses if self.cache is None else False
        self.lookahead = patches.lookahead
        store = patches.prefix_cache  # its scope also counts for a call that brings a cache
        self.corpus = store.corpus_of(self.profile, store.scopes.name) if store else None
        self.compile = patches.compile if origin is None else origin.compiling.mode
        self.defaults = self._defaults_for_it(patches.defaults) if origin is None else {}

        self.has_encoder, self.prefix = self.profile.has_encoder, self.profile.convention.prefix
        self.speculates = "assistant_model" in given or bool(self.option("prompt_lookup_num_tokens"))
        self.input_ids = (
            given.get("decoder_input_ids") if self.has_encoder else given.get("inputs", given.get("input_ids"))
        )
        inputs = {name: given[name] for name in given.keys() - _PLAIN - GENERATION_OPTIONS - set(named)}
        if self.has_encoder:
            known = {*self.profile.encoder_inputs, "encoder_outputs", "decoder_input_ids", "decoder_attention_mask"}
        else:
            known = media_names(self.profile, inputs, self.held.prompt if self.held else None)
        self.media = {} if self.has_encoder else {name: inputs[name] for name in known}

        self.output_flags = {name: value for name in FLAGS if (value := self.option(name))}
        by_row = self.profile.adapters.by_row or ()
        self.adapters = tuple(Adapter(() if name == BASE else (name,)) for name in by_row)  # for each copy of a row
        if self.output_flags or self.adapters:  # nothing is reused or kept
            self.store, self.converses = None, False

        self.reason = next(against_our_cache(self, sorted(inputs.keys() - known)), None)
        if self.reason is None:
            check_per_token(self.profile)
        self.builds_cache = self.cache is None and self.reason is None
        if self.reason is None and (reason := next(against_our_forwards(self), None)):
            # transformers' quantized cache takes other settings, so ours stands in under transformers' forwards.
            self.reason, self.builds_cache = reason, self.builds_cache and self.asks_for_quantized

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
        if self.has_encoder or "attention_mask" in self.passed:
            return self.passed.get(self.prefix + "attention_mask")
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
    def runs_callers_code(self) -> bool:
        names = "logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "streamer"
        return bool(self.profile.foreign) or any(map(self.passed.__contains__, names))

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
    def asks_for_quantized(self) -> bool:
        return self.option("cache_implementation") == "quantized" and "cache_implementation" not in self.defaults

    @property
    def asks_to_compile(self) -> bool:
        return bool(self.compile or self.option("compile_config"))

    @property
    def asks_for_chunks(self) -> bool:
        return self.option("prefill_chunk_size") is not None and "prefill_chunk_size" not in self.defaults
