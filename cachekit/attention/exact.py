"""Attention in torch, over gathered keys and values. It is the reference for the kernels."""

import torch
import torch.nn.functional as F

from cachekit.attention.scoring import Scoring, pack_rows


def attend_exact(
    query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scoring: Scoring, with_weights: bool = False
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """query `[batch, heads, new, width]` -> output `[batch, new, heads, value width]`, weights `[..., new, tokens]`.

    The query heads that share a KV head become rows of one product, so each key is read once.
    """
    batch, heads, new, width = query.shape
    kv_heads = keys.shape[1]
    group = heads // kv_heads
    rows = query.reshape(batch, kv_heads, group * new, width)
    fused = not with_weights and scoring.softcap is None and scoring.sinks is None
    mask = scoring.mask if fused and scoring.bias is None else scoring.additive(query.dtype)
    if mask is not None:
        mask = pack_rows(mask, kv_heads, group, new)

    weights = None
    if fused:
        output = F.scaled_dot_product_attention(rows, keys, values, mask, scale=scoring.scale)
    else:
        weights = _softmax((rows * scoring.scale) @ keys.mT, mask, scoring, new).to(values.dtype)
        output = weights @ values
        weights = weights.reshape(batch, heads, new, -1)
    return output.reshape(batch, heads, new, -1).transpose(1, 2).contiguous(), weights


def _softmax(scores: torch.Tensor, mask: torch.Tensor | None, scoring: Scoring, new: int) -> torch.Tensor:
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    if scoring.softcap is not None:
        scores = torch.tanh(scores / scoring.softcap) * scoring.softcap
    if mask is not None:
        scores = scores + mask
    if scoring.sinks is None:
        return scores.softmax(-1)
    sinks = scoring.sinks.reshape(-1).repeat_interleave(new).view(1, scores.shape[1], -1, 1)
    return torch.cat([scores, sinks.expand(scores.shape[0], -1, -1, -1)], -1).softmax(-1)[..., :-1]
