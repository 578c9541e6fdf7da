"""Turns a model or config and its options into a plan."""

import warnings
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedConfig

from cachekit.errors import CacheError, whole_number
from cachekit.model.architectures import traits_of
from cachekit.model.kinds import context_of, decoder_of, layer_specs, mask_ignores_window
from cachekit.model.wrappers import unwrap
from cachekit.plan.options import Memory, memory_of, merge_options
from cachekit.plan.plan import CachePlan
from cachekit.plan.shapes import Shapes
from cachekit.versions import check_transformers

# For models whose context has no limit, such as Mamba and BLOOM.
_DEFAULT_CONTEXT = 2048


def plan_cache(
    model_or_config: Any,
    generation_config: GenerationConfig | None = None,
    *,
    batch_size: int = 1,
    length: int | None = None,
    dtype: torch.dtype | str | None = None,
    **overrides: Any,
) -> CachePlan:
    """Return the layers and bytes of the cache that `prepare_cache` would build. It needs only a config.

    The size is for `batch_size` rows of `length` tokens in `dtype`, by default the model's. `length` defaults to
    `max_cache_len`, else to the model's context. Beams and return sequences multiply the batch. `generation_config` and
    `overrides` are as for `prepare_cache`. Print the result to see a table.
    """
    if isinstance(model_or_config, str):
        raise CacheError("Expected a transformers model or config, not a name. Pass AutoConfig.from_pretrained(name).")
    options = merge_options(getattr(model_or_config, "generation_config", None), generation_config, overrides)
    rows = whole_number("batch_size", batch_size) * max(options.num_beams or 1, options.num_return_sequences or 1)
    return make_plan(model_or_config, memory_of(options), rows, length, dtype)


def make_plan(
    source: Any, memory: Memory, rows: int = 1, length: int | None = None, dtype: torch.dtype | str | None = None
) -> CachePlan:
    check_transformers()
    model = None if isinstance(source, PreTrainedConfig) else unwrap(source)
    config = source if model is None else model.config
    specs, decoder = layer_specs(config), decoder_of(config)
    sizing, packing = memory
    if length is None:
        length = sizing.limit or context_of(config) or _DEFAULT_CONTEXT
    sizing.check(length := sizing.held(whole_number("length", length)))
    if mask_ignores_window(config, specs):
        warnings.warn(
            f"This {config.model_type} config names a window that the model's own mask ignores. The cache slides, as "
            "transformers' does, so past the window results differ from a forward without a cache. "
            "To keep every token, set the config's sliding_window to None.",
            stacklevel=1,  # one location, so Python shows it once
        )
    dtype = _dtype(dtype or (config.dtype if model is None else model.dtype) or torch.float32)
    shapes = Shapes(config, None if model is None else type(model), dtype, specs)
    width = getattr(decoder, "hidden_size", 0)
    facts = traits_of(config), width, bool(config.is_encoder_decoder), shapes
    return CachePlan(config.model_type, rows, length, dtype, specs, sizing, packing, *facts)


def _dtype(given: torch.dtype | str) -> torch.dtype:
    dtype = getattr(torch, given, None) if isinstance(given, str) else given
    if dtype not in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
        raise CacheError(f"dtype must be float32, bfloat16, float16 or float64, not {given!r}.")
    assert isinstance(dtype, torch.dtype)
    return dtype
