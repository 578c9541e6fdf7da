"""A chunk of a prompt against its history, on a CPU."""

import torch

_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu


def attend_chunk(
    query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, mask: torch.Tensor, scale: float | None
) -> torch.Tensor | None:
    """query `[batch, heads, new, width]` -> `[batch, new, heads, width]`, or None unless the mask is plainly causal.

    A mask makes SDPA half as slow again. History needs none, and the chunk itself only the causal flag.
    """
    (batch, heads, new, width), (_, kv_heads, count, _) = query.shape, keys.shape
    if not (
        query.is_cpu
        and not (query.requires_grad or torch.is_autocast_enabled("cpu"))
        and query.dtype == keys.dtype == values.dtype
        and keys.shape == values.shape == (batch, kv_heads, count, width)
        and (count > new and heads % kv_heads == 0 and mask.shape[2:] == (new, count))
        and _is_causal(mask)
    ):
        return None
    held, rows = count - new, query.reshape(batch, kv_heads, -1, width)
    past, past_logs = _flash(rows, keys[:, :, :held], values[:, :, :held], scale=scale)
    newest = (t[:, :, held:].repeat_interleave(heads // kv_heads, 1) for t in (keys, values))
    own, own_logs = _flash(query.contiguous(), *newest, is_causal=True, scale=scale)
    share = (past_logs.reshape(own_logs.shape) - own_logs).sigmoid()[..., None]
    output = own.to(share.dtype).lerp(past.reshape(own.shape).to(share.dtype), share)
    return output.to(query.dtype).transpose(1, 2).contiguous()


def _is_causal(mask: torch.Tensor) -> bool:
    if mask.dtype != torch.bool:
        return False
    new, count = mask.shape[2:]
    own = mask[..., count - new :].equal(mask.new_ones(new, new).tril().expand(*mask.shape[:3], new))
    return own and bool(mask[..., : count - new].view(torch.uint8).amin())
