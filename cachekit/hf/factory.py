"""From a model to its cache."""

from typing import Any

from transformers import GenerationConfig

from cachekit.hf.cache import Cache
from cachekit.hf.encoder_decoder import EncoderDecoderCache, outer
from cachekit.model.wrappers import is_spread, unwrap
from cachekit.plan.plan import CachePlan, plan_cache


def prepare_cache(
    model: Any, generation_config: GenerationConfig | None = None, *, batch_size: int | None = None, **overrides: Any
) -> Cache | EncoderDecoderCache:
    """Build an empty cache for `model`, to pass as `cache=` to `model(...)` or to `model.generate`.

    The model's config decides each layer's kind: full, sliding, recurrent or hybrid. `generation_config`, and
    `overrides` of its fields, decide how memory is held:

    - `cache_implementation`: None grows as needed, "static" reserves its memory, "quantized" packs older tokens, and
      "offloaded" rests in host memory.
    - `cache_config`: a dict, such as `{"nbits": 8}` for a quantized cache, or `{"rolling_length": 4096}`.
    - `max_cache_len`: a hard limit. A call that would pass it raises `CacheError` and changes nothing.
    - `prefill_chunk_size`, for `prefill` and the patch: how many columns of a prompt go in one forward.

    The cache takes its batch size, dtype and device from the first forward. `batch_size` only sizes `.plan` and the
    check that a static cache fits. Call `reset()` before you use it for another prompt, unless the patch is on.
    """
    model = unwrap(model)
    plan = plan_cache(model, generation_config, batch_size=1 if batch_size is None else batch_size, **overrides)
    (cache := build_cache(model, plan)).core.lend()
    return outer(cache)


def build_cache(model: Any, plan: CachePlan, check: bool = True) -> Cache:
    cache = Cache(plan)
    cache.core.pager.is_spread = is_spread(model)
    if check and plan.sizing.reserved:
        cache.core.room.check(plan.batch_size, plan.sizing.headroom + 1, model.device)
    return cache
