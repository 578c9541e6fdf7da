"""Which steps can be graphs, and how wide their masks are."""

from typing import Any

from cachekit.layers.cache import Cache
from cachekit.plan.kinds import decoder_of, mask_ignores_window, rotary_threshold
from cachekit.plan.planner import context_of
from cachekit.plan.sizing import round_up


def obstacle(model: Any, cache: Cache) -> str | None:
    """Why this model's step cannot be a graph over this cache."""
    config, plan = model.config, cache.plan
    reasons = {
        plan._traits.no_graph: plan._traits.no_graph,
        "some of its cache layers are transformers' own, which grow": plan._has_stock_layers,
        "its rotary frequencies change with each token": rotary_threshold(decoder_of(config))[1],
        "its mask ignores the window that its cache applies": mask_ignores_window(config, plan._specs),
        "its attention is neither sdpa nor eager": config._attn_implementation not in ("sdpa", "eager"),
        "it or its cache lies on several devices": cache._spread or plan._sizing.offloaded or is_sharded(model),
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def is_sharded(model: Any) -> bool:
    return (getattr(model, "_tp_size", None) or 1) > 1


def width_for(config: Any, cache: Cache, stop: int, replayed: bool, fixed: bool) -> int:
    """Columns of the mask for a step that ends at `stop`. A replay, or a graph of `fixed` shapes, serves one width."""
    sizing = cache.plan._sizing
    if sizing.reserved and (replayed or fixed):
        width = sizing.slots(stop)
    else:
        width = round_up(stop, 256, 1) if fixed else round_up(stop, 512, 4) if replayed else round_up(stop, 64, 16)
    # Some models slice tables as long as their context by the mask's width.
    return min([width, *(limit for limit in (sizing.limit, context_of(config)) if limit and limit >= stop)])
