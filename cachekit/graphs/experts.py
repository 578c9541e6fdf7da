"""Finds the steps of a mixture of experts that a captured graph would slow down.

A capture cannot wait for the host, which `grouped_mm` does on all but a few GPUs and dtypes. transformers then records
`batched_mm`, which copies an expert for each token.
"""

from typing import Any

import torch
from transformers.integrations import moe


def graph_loses(model: Any, tokens: int) -> bool:
    """Whether those copies alone take longer than an eager step, by transformers' own estimate."""
    for block in model.modules():
        for experts in block.children():
            if "_is_expert_parallel" in vars(experts) and experts.config._experts_implementation == "auto":
                return _capture_copies(experts) and _best(block, experts, tokens) == "grouped_mm"
    return False


def _capture_copies(experts: Any) -> bool:
    """The rule in `get_best_experts_implementation`, which it applies only during a capture."""
    weight = experts.down_proj
    strategies = getattr(moe, "_DEVICE_STRATEGIES", {})  # a private table, which another release may lack
    if not strategies or (strategy := strategies.get(moe.get_device_type(weight.device))) is None:
        return False
    bandwidth, has_kernel = strategy(weight.device)
    return bandwidth > 0 and weight.dtype.itemsize > 1 and not (has_kernel and weight.dtype == torch.bfloat16)


def _best(block: Any, experts: Any, tokens: int) -> str:
    # The block or its router knows how many experts a token takes. In Gemma 4 only the config does.
    counts = [own.top_k for own in block.modules() if isinstance(getattr(own, "top_k", None), int)]
    top_k = counts[0] if counts else getattr(experts.config, "top_k_experts", 1)
    choices: Any = torch.empty(tokens, top_k, device="meta")  # only its shape is read
    with torch.no_grad():
        return moe.get_best_experts_implementation(experts, choices, choices)
