"""Packs and unpacks blocks in one launch each. Torch takes dozens, each over float32 copies."""

from collections.abc import Callable
from typing import Any

import torch

from cachekit.backends.native import ROUNDS, Native
from cachekit.kernels.interface import DTYPES, MANTISSA_BITS
from cachekit.kernels.verdicts import checked, noise_on, require_near
from cachekit.memory import transfer
from cachekit.memory.pages import Entry, Page, PageRun, Table
from cachekit.plan.paging import Paging

Pair = tuple[torch.Tensor, torch.Tensor]
Pack = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, Paging], torch.Tensor]
Unpack = Callable[[torch.Tensor, Paging], Pair]
_SIZES = (16, 32, 64, 128)  # of a block, and of a run of channels
_KEY_RUN = 64


def pack_on_cuda(
    pair: Pair, counted: torch.Tensor | None, paging: Paging, with_torch: Pack, unpack: Unpack
) -> torch.Tensor | None:
    """What `with_torch` would return, or None if the kernel cannot serve. The last two are only for its check."""
    if not (paging.packing and type(paging.packing.quantizer) is Native and _serves(pair, paging)):
        return None
    device, tokens = pair[0].device, paging.packing.block

    def check() -> None:
        noise = noise_on(device)
        keys, values = (noise(h.dtype, 2, h.number, tokens, h.width) + 1 for h in (paging.keys, paging.values))
        kept = noise(torch.bool, 2, tokens)
        found, expected = _pack((keys, values), kept, paging), with_torch(keys, values, kept, paging)
        # Sums in another order round some codes the other way, so compare how much each loses.
        results = (unpack(data[:, None], paging) for data in (found, expected))
        for given, ours, theirs in zip((keys, values), *results, strict=True):
            given, ours, theirs = (tensor.transpose(1, 2)[kept].float() for tensor in (given, ours, theirs))
            require_near(ours, given, 1.15 * float((theirs - given).norm() / given.norm()))

    return checked("packing", device, paging, check, lambda: _pack(pair, counted, paging))


def unpack_on_cuda(table: Table, member: int, pair: Pair, paging: Paging, with_torch: Unpack) -> Pair | None:
    """Fill the columns of `pair` that `table` lists, or return None if the kernel cannot serve."""
    if not _serves(pair, paging):
        return None

    def check() -> None:
        noise, shape, size = noise_on(table.device), table.shape, table.shape.tokens
        data = torch.zeros((2, 2, shape.layer_bytes), dtype=torch.uint8, device=table.device)
        for field in shape.fields.values():
            drawn = noise(torch.float32, 2, 2, *field.shape)
            is_code = field.dtype == torch.uint8  # of which a float8 must be no NaN
            field.within(data).copy_((drawn * 1000).int() & 0xFF & ~(0x40 * _is_float(paging)) if is_code else drawn)
        run = PageRun(0, size, tuple(Page(page, shape) for page in data))
        blocks = Table([Entry.of(run, 3, 2 * size, -3)], shape, table.device)
        keys, values = (noise(h.dtype, 1, h.number, 2 * size - 3, h.width) for h in (paging.keys, paging.values))
        found = _unpack(blocks, 1, (keys, values), paging)
        for ours, theirs in zip(found, with_torch(data[None, :, 1], paging), strict=True):
            require_near(ours, theirs[:, :, 3:], 1e-5 if ours.itemsize == 4 else 0.01)

    return checked("unpacking", table.device, paging, check, lambda: _unpack(table, member, pair, paging))


def _is_float(paging: Paging) -> bool:
    return bool(paging.packing and paging.packing.floating)


def _serves(pair: Pair, paging: Paging) -> bool:
    keys, values, packing = paging.keys, paging.values, paging.packing
    return (
        pair[0].device.type in transfer.TRITON_DEVICES
        and all(type(dense) is torch.Tensor and dense.stride(3) == 1 and dense.dtype == keys.dtype for dense in pair)
        and (keys.number, keys.dtype) == (values.number, values.dtype)
        and keys.dtype in DTYPES
        and packing is not None
        and packing.block in _SIZES
        and packing.channels(values.width) in _SIZES
    )


def _pack(pair: Pair, counted: torch.Tensor | None, paging: Paging) -> torch.Tensor:
    from cachekit.kernels import triton_blocks

    (keys, values), shape, (named, parts) = pair, paging.shapes["blocks"], _arguments(pair, "block", paging, 0)
    if counted is None:
        counted = keys.new_ones((), dtype=torch.bool).expand(len(keys), shape.tokens)
    # The kernel reads raw memory.
    assert (counted.shape, counted.dtype) == ((len(keys), shape.tokens), torch.bool)
    for dense, heads in ((keys, paging.keys), (values, paging.values)):
        assert dense.shape == (len(keys), heads.number, shape.tokens, heads.width)
    data = keys.new_zeros((len(keys), shape.layer_bytes), dtype=torch.uint8)  # for the gaps between fields
    with torch.cuda.device(keys.device if keys.is_cuda else -1):
        triton_blocks.pack[len(keys), paging.keys.number, parts](
            **named,
            Counted=counted,
            counted_block=counted.stride(0),
            counted_token=counted.stride(1),
            Data=data,
            data_block=shape.layer_bytes,
            KEY_FITS=ROUNDS[named["KEY_BITS"]],
            VALUE_FITS=ROUNDS[named["VALUE_BITS"]],
        )
    return data


def _unpack(table: Table, member: int, pair: Pair, paging: Paging) -> Pair:
    from cachekit.kernels import triton_blocks

    (rows, heads, columns, _), (named, parts) = pair[0].shape, _arguments(pair, "row", paging, member)
    with torch.cuda.device(table.device if pair[0].is_cuda else -1):
        triton_blocks.unpack[rows * heads * table.pages, parts](  # only the first axis may pass 65,535
            **named,
            Table=table.tensor,
            table_row=table.tensor.shape[1],
            pages=table.pages,
            columns=columns,
            HEADS=heads,
            MANTISSA=MANTISSA_BITS[paging.packing.floating if paging.packing else None],
        )
    return pair


def _arguments(pair: Pair, axis: str, paging: Paging, member: int) -> tuple[dict[str, Any], int]:
    """Those that both kernels take, and the programs for one head of one block. `axis` names the pair's first."""
    packing, shape, width = paging.packing, paging.shapes["blocks"], paging.keys.width
    assert packing is not None
    channels = packing.channels(paging.values.width)
    offsets = (member * shape.layer_bytes + field.offset for field in shape.fields.values())
    named: dict[str, Any] = dict(zip(("keys", "key_ranges", "values", "value_ranges"), offsets, strict=True))
    for side, dense in zip(("keys", "values"), pair, strict=True):
        named[side.title()] = dense
        named[f"{side}_{axis}"], named[f"{side}_head"], named[f"{side}_token"], _ = dense.stride()
    named |= {"WIDTH": width, "KEY_RUN": _KEY_RUN, "PARTS": paging.values.width // channels, "CHANNELS": channels}
    named |= {"BLOCK": packing.block, "KEY_BITS": packing.key_bits, "VALUE_BITS": packing.value_bits}
    named |= {"ROUNDS": channels.bit_length() - 1, "LARGEST": torch.finfo(paging.keys.dtype).max}
    named |= {"num_warps": 4 if max(packing.block, channels) <= 64 else 8, "enable_fp_fusion": True}
    return named, named["PARTS"] + -(-width // _KEY_RUN)
