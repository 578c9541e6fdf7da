"""What a model adds to plain dot-product attention."""

from dataclasses import dataclass, replace

import torch


@dataclass
class Weighting:
    scale: float
    mask: torch.Tensor | None = None  # [batch | 1, heads | 1, new | 1, tokens]; True or 0 where attended
    bias: torch.Tensor | None = None  # shaped like the mask, and added
    softcap: float | None = None
    sinks: torch.Tensor | None = None  # [heads], one more logit each that carries no value
    # In place of a mask. The new tokens are each row's last columns, and each sees those up to itself in its window.
    causal: bool = False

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


def pack_rows(tensor: torch.Tensor, kv_heads: int, group: int, new: int) -> torch.Tensor:
    """`[batch, heads | 1, new | 1, n]` with the `group` query heads of each KV head laid out as rows."""
    if tensor.shape[1] == 1:
        return tensor if tensor.shape[2] == 1 else tensor.repeat(1, 1, group, 1)
    return tensor.expand(-1, -1, new, -1).reshape(tensor.shape[0], kv_heads, group * new, -1)
