"""Blocks of tokens to their packed tensors and back."""

import torch

from cachekit.plan.packing import Packing
from cachekit.storage.backends import Backend
from cachekit.storage.codes import decode, encode, rotate
from cachekit.storage.part import Tensors

BLOCK_NAMES = ("key_codes", "key_ranges", "value_codes", "value_ranges")
# Rotated values may outgrow float16, and lie around 0, where bfloat16's few digits are enough.
_VALUE_RANGES = torch.bfloat16


def empty_blocks(keys: torch.Tensor, values: torch.Tensor, layout: Packing) -> Tensors:
    """No blocks, in the shapes that these keys and values `[batch, heads, tokens, width]` pack into."""
    block, width, channels = layout.block, keys.shape[3], layout.channels(values.shape[3])
    key_axes, value_axes = (*keys.shape[:2], 0), (*values.shape[:2], 0, values.shape[3] // channels)
    return {
        "key_codes": keys.new_empty(*key_axes, width, block * layout.key_bits // 8, dtype=torch.uint8),
        "key_ranges": keys.new_empty(*key_axes, 2, width),
        "value_codes": values.new_empty(*value_axes, block, -(-channels * layout.value_bits // 8), dtype=torch.uint8),
        "value_ranges": values.new_empty(*value_axes, 2, block, dtype=_VALUE_RANGES),
    }


def pack(keys: torch.Tensor, values: torch.Tensor, counts: torch.Tensor, layout: Packing, backend: Backend) -> Tensors:
    """Pack whole blocks. A token that does not count, by `[batch, tokens]`, widens no range and is not kept."""
    counts = counts[:, None].unflatten(2, (-1, layout.block))[..., None]
    lines = keys.detach().float().unflatten(2, (-1, layout.block))
    mean = (lines.where(counts, 0) / counts.sum(3, keepdim=True).clamp(min=1)).sum(3, keepdim=True)
    key_codes, key_ranges = encode(lines.where(counts, mean).mT, layout.key_bits, backend, keys.dtype)
    lines = values.detach().float().unflatten(2, (-1, layout.block)).where(counts, 0)
    lines = rotate(lines.unflatten(4, (-1, layout.channels(values.shape[3]))).transpose(3, 4))
    value_codes, value_ranges = encode(lines, layout.value_bits, backend, _VALUE_RANGES)
    return {"key_codes": key_codes, "key_ranges": key_ranges, "value_codes": value_codes, "value_ranges": value_ranges}


def unpack(blocks: Tensors, value_width: int, layout: Packing) -> tuple[torch.Tensor, torch.Tensor]:
    """float32 keys and values `[batch, heads, tokens, width]`."""
    keys = decode(blocks["key_codes"], blocks["key_ranges"], layout.key_bits, layout.block, layout.floating)
    channels = layout.channels(value_width)
    values = decode(blocks["value_codes"], blocks["value_ranges"], layout.value_bits, channels, layout.floating)
    return keys.mT.flatten(2, 3), rotate(values).transpose(3, 4).flatten(4).flatten(2, 3)
