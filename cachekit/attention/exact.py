"""What attention computes, in torch over gathered keys and values. It is the reference for the kernels."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F


@dataclass
class Weighting:
    """What a model adds to plain dot-product attention."""

    scale: float
    mask: torch.Tensor | None = None  # [batch | 1, heads | 1, new | 1, tokens]; True or 0 where attended
    bias: torch.Tensor | None = None  # shaped like the mask, and added
    softcap: float | None = None
    sinks: torch.Tensor | None = None  # [heads], one more logit each that carries no value
    # In place of a mask. The new tokens are each row's last columns, and each sees those up to itself in its window.
    causal: bool = False
    # The stored "keys" are a latent, and the "values" a rotary key. The query meets both, and the latent is the value.
    latent: bool = False

    def to(self, device: torch.device) -> "Weighting":
        mask, bias, sinks = (t if t is None else t.to(device) for t in (self.mask, self.bias, self.sinks))
        return replace(self, mask=mask, bias=bias, sinks=sinks)

    def additive(self, dtype: torch.dtype) -> torch.Tensor | None:
        """The mask and the bias as one tensor to add to the scores."""
        mask = self.mask
        if mask is not None and mask.dtype == torch.bool:
            mask = torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, torch.finfo(dtype).min)
        if self.bias is None:
            return mask
        return self.bias if mask is None else self.bias.to(dtype) + mask


def attend_exact(
    query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, weighting: Weighting, with_weights: bool = False
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """query `[batch, heads, new, width]` -> output `[batch, new, heads, value width]`, weights `[..., new, tokens]`.

    The query heads that share a KV head become rows of one product, so each key is read once.
    """
    if weighting.latent:
        keys, values = torch.cat([keys, values], 3), keys
    batch, heads, new, width = query.shape
    kv_heads = keys.shape[1]
    group = heads // kv_heads
    rows = query.reshape(batch, kv_heads, group * new, width)
    fused = not with_weights and weighting.softcap is None and weighting.sinks is None
    mask = weighting.mask if fused and weighting.bias is None else weighting.additive(query.dtype)
    if mask is not None and mask.shape[1] != 1:
        mask = mask.expand(-1, -1, new, -1).reshape(mask.shape[0], kv_heads, group * new, -1)
    elif mask is not None and mask.shape[2] != 1:
        mask = mask.repeat(1, 1, group, 1)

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
