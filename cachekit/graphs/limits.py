"""Which steps can be graphs or would lose by one, and how wide their masks are."""

from typing import Any

import torch
from transformers.integrations import moe

from cachekit.graphs.capture import CAPTURERS
from cachekit.graphs.native.graph import is_available
from cachekit.hf.flash import has_known_attention
from cachekit.model.experts import experts_of
from cachekit.model.foreign import is_modeling
from cachekit.model.kinds import decoder_of, mask_ignores_window, rotary_threshold
from cachekit.model.walk import Version
from cachekit.model.wrappers import is_spread
from cachekit.plan.packing import SHORT_STEP
from cachekit.plan.plan import CachePlan
from cachekit.plan.sizing import Sizing, round_up


def obstacle(model: Any, plan: CachePlan, is_native: bool = False) -> str | None:
    """Why this model's step cannot be a graph."""
    config = model.config
    reasons = {
        plan.traits.no_graph: plan.traits.no_graph and not (is_native and plan.traits.replays_padded),
        f"{plan.why_stock_layers}, and those grow": plan.has_stock_layers,
        "its rotary frequencies change with each token": rotary_threshold(decoder_of(config))[1],
        "its mask ignores the window that its cache applies": mask_ignores_window(config, plan.specs),
        "its attention is not sdpa, eager or flash attention": not has_known_attention(config),
        "it or its cache lies on several devices": plan.sizing.offloaded or is_spread(model),
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def can_replay(model: Any, plan: CachePlan) -> bool:
    if (kind := model.device.type) in CAPTURERS:
        has_graphs = getattr(getattr(model, "hf_quantizer", None), "is_compileable", True)
        has_graphs &= not plan.traits.no_capture
    else:
        has_graphs = kind == "cpu" and is_available() and (plan.traits.replays_padded or not plan.traits.no_capture)
    # One check cannot show that unknown code is right at every length, and nobody asked for a graph.
    return has_graphs and is_modeling(type(model).forward.__module__)


def runs_other_code(version: Version) -> bool:
    """Within a forward. Code that only makes its inputs has run by then."""
    return version.hooked or any(code.input_step is None for code in version.foreign)


def reach_for(stop: int) -> int:
    """The columns that a direct step's tables have room for. Spare room costs a few bytes a page, and no time."""
    return round_up(stop, 1 << 17, 1)


def padded_count(new: int) -> int:
    """A replay serves one number of tokens, so on a device a step that checks drafts is padded to one of a few."""
    return 1 if new == 1 else 4 if new <= 4 else SHORT_STEP


def padded_rows(rows: int, compiled: bool) -> int:
    """For a batch whose rows come and go. Each size takes a capture, or a compilation, which costs far more."""
    return round_up(rows, 1, 1 if compiled else 2)


def width_for(context: int | None, sizing: Sizing, stop: int, replayed: bool, on_device: bool, fixed: bool) -> int:
    """Columns of the mask for a step that ends at `stop`. A replay, or a graph of `fixed` shapes, serves one width."""
    if sizing.reserved and ((replayed and on_device) or fixed):
        width = sizing.slots(stop)
    elif replayed and not fixed:
        width = round_up(stop, 512 if on_device else 128, 4)  # a CPU pays for each empty column
    else:
        width = round_up(stop, 256, 1) if fixed else round_up(stop, 64, 16)
    # Some models slice tables as long as their context by the mask's width.
    return min([width, *(limit for limit in (sizing.limit, context) if limit and limit >= stop)])


def graph_loses(model: Any, tokens: int) -> bool:
    """Whether a captured step of a mixture of experts would be slower than an eager one, by transformers' estimate.

    A capture cannot wait for the host, which `grouped_mm` does on all but a few GPUs and dtypes. transformers then
    records `batched_mm`, which copies an expert for each token.
    """
    for experts, top_k in experts_of(model):
        if experts.config._experts_implementation == "auto":
            return _capture_copies(experts) and _best(experts, tokens, top_k) == "grouped_mm"
    return False


def _capture_copies(experts: Any) -> bool:
    """The rule in `get_best_experts_implementation`, which it applies only during a capture."""
    weight = experts.down_proj
    strategies = getattr(moe, "_DEVICE_STRATEGIES", {})  # a private table, which another release may lack
    if not strategies or (strategy := strategies.get(moe.get_device_type(weight.device))) is None:
        return False
    bandwidth, has_kernel = strategy(weight.device)
    return bandwidth > 0 and weight.dtype.itemsize > 1 and not (has_kernel and weight.dtype == torch.bfloat16)


def _best(experts: Any, tokens: int, top_k: int) -> str:
    choices: Any = torch.empty(tokens, top_k, device="meta")  # only its shape is read
    with torch.no_grad():
        return moe.get_best_experts_implementation(experts, choices, choices)
