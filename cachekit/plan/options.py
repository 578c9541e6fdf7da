"""Merges and checks generation options."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from difflib import get_close_matches
from typing import Any

from transformers import GenerationConfig

from cachekit.errors import CacheError, unknown_option, whole_number
from cachekit.plan.packing import ROLLING_KEYS, Packing, config_keys, packing_of
from cachekit.plan.sizing import Sizing
from cachekit.plan.table import OPTIONS, check_values, with_role

Memory = tuple[Sizing, Packing | None]

# The deprecated names once chose a kind of layer. Now the config does, and they mean "static".
_STATIC: tuple[str, ...] = ("static", "sliding_window", "hybrid", "hybrid_chunked")
_STATIC += ("offloaded_static", "offloaded_hybrid", "offloaded_hybrid_chunked")
_GROWING = (None, "dynamic", "offloaded")
_KEEP_FIRST = 4

CACHE_OPTIONS = with_role("cache")
GENERATION_OPTIONS = frozenset(name for name in vars(GenerationConfig()) if not name.startswith("_"))


def copy_options(options: GenerationConfig) -> GenerationConfig:
    """A deep copy that shares the `compile_config`, whose backend is known by its identity."""
    shared = getattr(options, "compile_config", None)
    return copy.deepcopy(options, {id(shared): shared})


def state_defaults(defaults: GenerationConfig, given: Any, overrides: Mapping[str, Any]) -> GenerationConfig:
    """A state's options, less the `max_new_tokens` that would outrank a `max_length` given to this call."""
    defaults = copy_options(defaults)
    if overrides.get("max_length", getattr(given, "max_length", None)) is not None:
        defaults.max_new_tokens = None
    return defaults


def merge_options(defaults: Any, given: Any, overrides: Mapping[str, Any]) -> GenerationConfig:
    """A new config with `generate`'s priorities: `overrides`, then `given`, then the model's `defaults`."""
    if given is not None and not isinstance(given, GenerationConfig):
        raise CacheError(
            f"generation_config must be a GenerationConfig, not {type(given).__name__}. "
            "Single options can be passed by keyword."
        )
    merged = copy_options(given) if given is not None else GenerationConfig()
    for name, value in vars(copy_options(defaults)).items() if defaults is not None else ():
        # `generate` drops this one too: old checkpoints were saved with it by default.
        stale = name == "cache_implementation" and value == "hybrid"
        if not name.startswith("_") and getattr(merged, name, None) is None and not stale:
            setattr(merged, name, value)
    for name, value in overrides.items():
        if name not in GENERATION_OPTIONS and name not in vars(merged):
            raise unknown_option(name, GENERATION_OPTIONS, "Options are the fields of GenerationConfig.")
        setattr(merged, name, value)
    earlier = [name for config in (defaults, given) for name in getattr(config, "_given_as_none", ())]
    merged._given_as_none = (*earlier, *(name for name, value in overrides.items() if value is None))
    check_values({name: getattr(merged, name) for name in sorted(GENERATION_OPTIONS)})
    for name, option in OPTIONS.items():
        if option.form.is_count and (value := getattr(merged, name)) is not None:
            setattr(merged, name, whole_number(name, value))
    # A checkpoint saved during training often says use_cache=False, so only the caller's word counts.
    if overrides.get("use_cache") is False:
        raise CacheError("use_cache=False asks for no cache. Drop it, or call model.generate without cachekit.")
    return merged


def switched_off(options: GenerationConfig) -> dict[str, None]:
    """The options that the caller set to None. As in `generate`, no default takes their place."""
    names = set(getattr(options, "_given_as_none", ())) - CACHE_OPTIONS
    names -= {name for name, option in OPTIONS.items() if option.needs_value}
    return dict.fromkeys(name for name in sorted(names) if getattr(options, name) is None)


def is_served(cache_implementation: str | None) -> bool:
    return cache_implementation in (*_STATIC, *_GROWING, "quantized")


def is_offloaded(cache_implementation: str | None) -> bool:
    return (cache_implementation or "").startswith("offloaded")


def memory_of(options: GenerationConfig) -> Memory:
    name = options.cache_implementation
    if name == "paged":
        raise CacheError(
            f"cachekit has no {name!r} cache. Use 'dynamic', 'static' or 'quantized', or pass this option to "
            "model.generate, which builds transformers' own."
        )
    if not is_served(name):
        raise CacheError(f"Unknown cache_implementation {name!r}. Use 'dynamic', 'static', 'quantized' or 'offloaded'.")
    _check_keys(options)
    limit, offloaded = options.max_cache_len, is_offloaded(name)
    if name not in _STATIC:
        packing = packing_of(options.cache_config) if name == "quantized" else None
        return _rolling(Sizing(reserved=bool(packing and limit), limit=limit, offloaded=offloaded), options), packing
    floor = 0 if options.max_new_tokens else options.max_length or 0
    return _rolling(Sizing(True, limit, floor, options.max_new_tokens or 0, offloaded), options), None


def generate_memory(options: GenerationConfig, tokens: int) -> Memory:
    """For a cache that `generate` builds, where `max_cache_len` is a floor and `tokens` is all that the call needs."""
    name, sizing = options.cache_implementation, Sizing(offloaded=is_offloaded(options.cache_implementation))
    packing = packing_of(options.cache_config) if name == "quantized" else None
    if name in _STATIC or (packing and options.max_cache_len):
        sizing = replace(sizing, reserved=True, floor=max(tokens, options.max_cache_len or 0))
    return _rolling(sizing, options), packing


def rolling_keys(cache_config: Any) -> dict[str, Any]:
    """Any other key may be for transformers' own caches, unless it looks like one of these misspelt."""
    given = cache_config if isinstance(cache_config, Mapping) else {}
    for key in given.keys() - set(ROLLING_KEYS):
        if meant := get_close_matches(str(key), ROLLING_KEYS, cutoff=0.8):
            raise CacheError(f"Unknown cache_config key {key!r}. Did you mean {meant[0]}?")
    return {key: given[key] for key in ROLLING_KEYS if given.get(key) is not None}


def check_rolls_as(sizing: Sizing, given: Any) -> None:
    """For a `GenerationConfig` that comes with a cache which is already built."""
    asked = rolling_keys(getattr(given, "cache_config", None))
    if asked and not asked.items() <= rolling_keys(options_of(sizing, None)["cache_config"]).items():
        raise CacheError(
            f"This call cannot honour {next(iter(asked))}, as its cache was built otherwise. Pass it to "
            "prepare_cache, or to the prefill that builds the cache."
        )


def _check_keys(options: GenerationConfig) -> None:
    if config_keys(options.cache_config).keys() - set(ROLLING_KEYS) and options.cache_implementation != "quantized":
        raise CacheError("cache_config sets up a quantized cache. Add cache_implementation='quantized', or drop it.")


def _rolling(sizing: Sizing, options: GenerationConfig) -> Sizing:
    if not (given := rolling_keys(options.cache_config)):
        return sizing
    _check_keys(options)
    if "rolling_length" not in given:
        raise CacheError("keep_first says what a rolling context keeps. Add rolling_length, or drop it.")
    length = whole_number("rolling_length", given["rolling_length"])
    first = whole_number("keep_first", given.get("keep_first", _KEEP_FIRST), 0)
    if length < first + 2:
        raise CacheError(f"rolling_length={length} leaves no room after keep_first={first}. Use {first + 2} or more.")
    if length > (sizing.limit or length):
        raise CacheError(f"rolling_length={length} is more than max_cache_len={sizing.limit}. Lower it, or drop that.")
    return replace(sizing, limit=length, rolls=True, keep_first=first)


def options_of(sizing: Sizing, packing: Packing | None) -> dict[str, Any]:
    """The options from which `memory_of` builds a cache of this kind."""
    rolling = {"rolling_length": sizing.limit, "keep_first": sizing.keep_first} if sizing.rolls else {}
    return {
        "cache_implementation": "quantized" if packing else sizing.name,
        "max_cache_len": None if sizing.rolls and not sizing.reserved else sizing.limit,
        "cache_config": ((packing.as_config() if packing else {}) | rolling) or None,
    }
