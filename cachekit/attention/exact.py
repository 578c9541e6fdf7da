"""Attention in torch, over gathered keys and values. It is the reference for the kernels."""

import torch
import torch.nn.functional as F

from cachekit.attention.weighting import Weighting, pack_rows


def attend_exact(
    query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, weighting: Weighting, with_weights: bool = False
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """query `[batch, heads, new, width]` -> output `[batch, new, heads, value width]`, weights `[..., new, tokens]`.

    The query heads that share a KV head become rows of one product, so each key is read once.
    """
    batch, heads, new, width = query.shape
    kv_heads = keys.shape[1]
    group = heads // kv_heads
    rows = query.reshape(batch, kv_heads, group * new, width)
    fused = not with_weights and weighting.softcap is None and weighting.sinks is None
    mask = weighting.mask if fused and weighting.bias is None else weighting.additive(query.dtype)
    if mask is not None:
        mask = pack_rows(mask, kv_heads, group, new)

    weights = None
    if fused:
        output = F.scaled_dot_product_attention(rows, keys, values, mask, scale=weighting.scale)
    else:
        weights = _softmax((rows * weighting.scale) @ keys.mT, mask, weighting, new).to(values.dtype)
        output = weights @ values
        weights = weights.reshape(batch, heads, new, -1)
    return output.reshape(batch, heads, new, -1).transpose(1, 2).contiguous(), weights


def _softmax(scores: torch.Tensor, mask: torch.Tensor | None, weighting: Weighting, new: int) -> torch.Tensor:
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    if weighting.softcap is not None:
        scores = torch.tanh(scores / weighting.softcap) * weighting.softcap
    if mask is not None:
        scores = scores + mask
    if weighting.sinks is None:
        return scores.softmax(-1)
    sinks = weighting.sinks.reshape(-1).repeat_interleave(new).view(1, scores.shape[1], -1, 1)
    return torch.cat([scores, sinks.expand(scores.shape[0], -1, -1, -1)], -1).softmax(-1)[..., :-1]
