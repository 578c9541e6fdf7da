"""From a model to its cache."""

from typing import Any

from transformers import GenerationConfig

from cachekit.hf.cache import Cache
from cachekit.hf.encoder_decoder import EncoderDecoderCache, outer
from cachekit.model.wrappers import is_spread, unwrap
from cachekit.plan.plan import CachePlan
from cachekit.plan.planner import plan_cache


def prepare_cache(
    model: Any, generation_config: GenerationConfig | None = None, *, batch_size: int | None = None, **overrides: Any
) -> Cache | EncoderDecoderCache:
    """Build an empty cache for `model`. `overrides` are `GenerationConfig` fields, as in `generate`.

    `batch_size` sizes `.plan` and the check that a reservation fits. The real batch comes from the first update.
    """
    model = unwrap(model)
    plan = plan_cache(model, generation_config, batch_size=1 if batch_size is None else batch_size, **overrides)
    return outer(build_cache(model, plan))


def build_cache(model: Any, plan: CachePlan, check: bool = True) -> Cache:
    cache = Cache(plan)
    cache.core.pager.is_spread = is_spread(model)
    if check and plan.sizing.reserved:
        cache.core.room.check(plan.batch_size, plan.sizing.headroom + 1, model.device)
    return cache
