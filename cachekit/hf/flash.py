"""Models that were loaded with flash attention. Their prompts go through it, and their steps through our kernels."""

from functools import partial
from typing import Any

import torch
from transformers.integrations.flash_attention import flash_attention_forward, get_target_dtype
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from cachekit.attention.exact import Weighting

_PACKED_ROWS = ("cu_seq_lens_q", "cu_seq_lens_k", "block_table")


def is_flash(function: Any) -> bool:
    """transformers binds a kernel from the hub to its own wrapper."""
    return (function.func if type(function) is partial else function) is flash_attention_forward


def has_flash(config: Any) -> bool:
    """The same wrapper also takes kernels that only approximate attention, under other names."""
    name = config._attn_implementation or ""
    return "flash" in name and is_flash(ALL_ATTENTION_FUNCTIONS.get(name))


def has_known_attention(config: Any) -> bool:
    return config._attn_implementation in ("sdpa", "eager") or has_flash(config)


def flash_weighting(
    module: Any, query: torch.Tensor, window: int | None, mask: Any, kwargs: dict[str, Any]
) -> Weighting | None:
    """What it would compute over a layer with that `window`, or None if we cannot be sure.

    It takes its window and its causality from the arguments. `mask` is `[batch, columns]`, or None for no padding.
    """
    is_causal = module.is_causal if kwargs.get("is_causal") is None else kwargs["is_causal"]
    if not is_causal or kwargs.get("sliding_window") != window or "flash" not in module.config._attn_implementation:
        return None
    if any(kwargs.get(name) is not None for name in _PACKED_ROWS) or (mask is not None and query.shape[2] > 1):
        return None
    if query.dtype is torch.float32 and get_target_dtype(query, module) is not torch.float32:
        return None  # it would cast its inputs
    return Weighting(
        scale=kwargs.get("scaling") or query.shape[3] ** -0.5,
        mask=None if mask is None else mask[:, None, None].bool(),
        causal=mask is None,
        softcap=kwargs.get("softcap"),
        sinks=kwargs.get("s_aux"),
    )
