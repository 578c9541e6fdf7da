"""Blocks of tokens to their packed bytes and back."""

import torch

from cachekit.memory.codes import decode, encode, rotate
from cachekit.plan.paging import Paging


def pack(keys: torch.Tensor, values: torch.Tensor, counted: torch.Tensor, paging: Paging) -> torch.Tensor:
    """`[blocks, heads, block, width]` -> uint8 `[blocks, layer bytes]`.

    A token that is not `counted`, by `[blocks, block]`, widens no range and is not kept.
    """
    packing, shape = paging.packing, paging.shapes["blocks"]
    assert packing is not None
    counted, backend, found = counted[:, None, :, None], packing.quantizer, {}
    lines = keys.detach().float()
    mean = (lines.where(counted, 0) / counted.sum(2, keepdim=True).clamp(min=1)).sum(2, keepdim=True)
    found["key_codes"], found["key_ranges"] = encode(
        lines.where(counted, mean).mT, packing.key_bits, backend, keys.dtype
    )
    lines = values.detach().float().where(counted, 0)
    lines = rotate(lines.unflatten(3, (-1, packing.channels(values.shape[3]))).transpose(2, 3))
    dtype = shape.fields["value_ranges"].dtype
    found["value_codes"], found["value_ranges"] = encode(lines, packing.value_bits, backend, dtype)
    return joined(found, paging)


def joined(fields: dict[str, torch.Tensor], paging: Paging) -> torch.Tensor:
    """Each field's `[blocks, heads, ...]` -> uint8 `[blocks, layer bytes]`."""
    shape, codes = paging.shapes["blocks"], fields["key_codes"]
    data = codes.new_zeros(len(codes), shape.layer_bytes)
    for name, field in shape.fields.items():
        field.within(data).copy_(fields[name])
    return data


def unpack(data: torch.Tensor, paging: Paging) -> tuple[torch.Tensor, torch.Tensor]:
    """uint8 `[batch, blocks, layer bytes]` -> keys and values `[batch, heads, tokens, width]`, in float32."""
    packing = paging.packing
    assert packing is not None
    held = {name: field.within(data).transpose(1, 2) for name, field in paging.shapes["blocks"].fields.items()}
    keys = decode(held["key_codes"], held["key_ranges"], packing.key_bits, packing.block, packing.floating)
    channels = packing.channels(paging.values.width)
    values = decode(held["value_codes"], held["value_ranges"], packing.value_bits, channels, packing.floating)
    keys, values = keys.mT.flatten(2, 3), rotate(values).transpose(3, 4).flatten(4).flatten(2, 3)
    for tensor, heads in ((keys, paging.keys), (values, paging.values)):
        if heads.dtype.itemsize < 4:
            tensor.clamp_(torch.finfo(heads.dtype).min, torch.finfo(heads.dtype).max)
    return keys, values
