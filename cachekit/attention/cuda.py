"""Calls the Triton kernel, once it has matched torch on data like the caller's."""

import warnings
from typing import Any, NamedTuple

import torch

from cachekit.attention.exact import attend_exact
from cachekit.attention.scoring import Scoring, fits_a_kernel
from cachekit.errors import one_line
from cachekit.kernels.compiler import switched_off
from cachekit.kernels.interface import MANTISSA_BITS
from cachekit.memory.codes import rotate
from cachekit.memory.group import Group, Write
from cachekit.memory.pages import Layout, Spare
from cachekit.memory.span import Span
from cachekit.memory.track import Track
from cachekit.plan.paging import Paging

_PROGRAMS = 1024  # in one launch, which is enough to fill a large GPU
_WIDEST, _LONGEST_BLOCK, _TILE = 256, 128, 64


class _Variant(NamedTuple):
    device: torch.device
    paging: Paging
    heads: int
    new: int
    mask: torch.dtype | None
    softcap: bool
    sinks: bool


def attend_on_cuda(query: torch.Tensor, span: Span, scoring: Scoring) -> torch.Tensor | None:
    """query `[batch, heads, new, width]` -> `[batch, new, heads, value width]`, or None if the kernel cannot serve."""
    paging, (_, heads, new, _) = span.columns.paging, query.shape
    mask = scoring.mask if scoring.bias is None else scoring.additive(torch.float32)
    if not fits_a_kernel(query, span, _WIDEST) or (paging.packing and paging.packing.block > _LONGEST_BLOCK):
        return None
    if mask is not None and (mask.shape[3] != span.count or mask.device != query.device):
        return None
    if scoring.causal and new > 1:
        return None
    span.store()
    extras = None if mask is None else mask.dtype, bool(scoring.softcap), scoring.sinks is not None
    variant = _Variant(query.device, paging, heads, new, *extras)
    if variant not in _verdicts:
        if query.is_cuda and torch.cuda.is_current_stream_capturing():
            return None  # a check reads its result back
        _verdicts[variant] = not switched_off() and _passes(variant)
    return (
        launch(query, span, Scoring(scoring.scale, mask, None, scoring.softcap, scoring.sinks))
        if _verdicts[variant]
        else None
    )


_verdicts: dict[_Variant, bool] = {}


def _passes(variant: _Variant) -> bool:
    random, paging, new = torch.Generator().manual_seed(0), variant.paging, variant.new

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=random, device="cpu").to(variant.device, paging.keys.dtype)

    group = Group((0, 1), 0, (Track.empty(Layout(paging, 2, variant.device)),) * 2, (0, 0))
    try:
        for count in (paging.packing.recent + 2 * paging.packing.block + 5 if paging.packing else 150, new):
            write = Write(group, count, 0, Spare())
            for layer in group.layers:
                span = write.add(layer, *(noise(2, h.number, count, h.width) for h in (paging.keys, paging.values)))
            group = write.result(group.layers)
        query = noise(2, variant.heads, new, paging.keys.width)
        mask = None if variant.mask is None else noise(2, 1, new, span.count)
        mask = None if mask is None else mask > -1 if variant.mask == torch.bool else mask.to(variant.mask)
        sinks = noise(variant.heads) if variant.sinks else None
        scoring = Scoring(paging.keys.width**-0.5, mask, None, 2.0 if variant.softcap else None, sinks)
        found = launch(query, span, scoring).float()
        keys, values = (tensor.float() for tensor in span.ordered())
        scoring.mask = None if (added := scoring.additive(torch.float32)) is None else added.float()
        expected = attend_exact(query.float(), keys, values, scoring)[0]
        if (error := float((found - expected).norm() / expected.norm())) < (0.003 if query.itemsize == 4 else 0.03):
            return True
        reason = f"it is off by {error:.1%}"
    except Exception as failure:  # Triton may be missing, or refuse this shape on this GPU
        reason = one_line(failure)[:200]
    warnings.warn(f"cachekit's CUDA attention is not available ({reason}). It uses torch's.", stacklevel=1)
    return False


def _power(size: int) -> int:
    return 1 << (size - 1).bit_length()


def launch(query: torch.Tensor, span: Span, scoring: Scoring) -> torch.Tensor:
    from cachekit.kernels import triton_attention as kernels

    columns, (batch, heads, new, width) = span.columns, query.shape
    (kv_heads, value_width, _), window, packing = columns.paging.values, columns.paging.window, columns.paging.packing
    attended = min(span.count, window + new) if window else span.count
    splits = min(_power(max(_PROGRAMS // (batch * kv_heads), 1)), _power(-(-attended // _TILE)), 64)
    runs: list[tuple[Any, Any, int]] = [(columns.exact, None, 1 if packing else splits)]
    if packing and columns.has_blocks:
        runs += [(columns.sinks, None, 1)] * bool(packing.sinks) + [(columns.blocks, packing, splits)]
    total, anything = sum(run[2] for run in runs), columns.exact.tensor
    sums = query.new_empty((total, batch * heads * new, value_width), dtype=torch.float32)
    logs, output = sums.new_empty(sums.shape[:2]), query.new_empty((batch, new, heads, value_width))

    query, mask, kind, mask_strides = query.contiguous(), anything, "none", [0, 0, 0]
    query = query.clone() if query.data_ptr() % 16 else query  # the kernel counts addresses from it
    if scoring.mask is not None:
        mask = scoring.mask.contiguous().expand(batch, heads, new, -1)
        kind, mask_strides = "bool" if mask.dtype == torch.bool else "additive", list(mask.stride()[:3])
    queries = heads // kv_heads * new
    rows = min(max(_power(queries), 16), 64)
    small = max(width, value_width) * query.itemsize <= 256  # two tiles of keys and values must fit in shared memory
    with torch.cuda.device(query.device if query.is_cuda else -1):
        done = 0
        for table, packed, count in runs:
            first = columns.sinks.tensor if packed else anything
            at = {
                name: span.lane * table.shape.layer_bytes + field.offset for name, field in table.shape.fields.items()
            }
            channels = packed.channels(value_width) if packed else value_width
            block = packed.block if packed else _TILE if small else _TILE // 2
            constants: dict[str, Any] = {"WIDTH": width, "CHANNELS": channels, "BLOCK": block}
            constants |= {f"{name}_2": max(_power(size), 16) for name, size in constants.items()}
            kernels.partial_attention[batch * kv_heads, count, -(-queries // rows)](
                *(query, table.tensor, first, mask, sums[done:], logs[done:]),
                Bytes=anything.view(torch.uint8),
                Halves=anything.view(torch.bfloat16),
                table_row=table.tensor.shape[1],
                first_row=first.shape[1],
                keys=at["key_codes" if packed else "keys"],
                values=at["value_codes" if packed else "values"],
                key_ranges=at.get("key_ranges", 0),
                value_ranges=at.get("value_ranges", 0),
                scale=scoring.scale,
                softcap=scoring.softcap or 1.0,
                **dict(zip(("mask_batch", "mask_head", "mask_token"), mask_strides, strict=True)),
                KV_HEADS=kv_heads,
                SHARING=heads // kv_heads,
                NEW=new,
                ROWS=rows,
                PARTS=value_width // channels,
                PARTS_2=_power(value_width // channels),
                IS_PACKED=bool(packed),
                PAGE=table.shape.tokens,
                KEY_BITS=packed.key_bits if packed else 0,
                VALUE_BITS=packed.value_bits if packed else 0,
                MANTISSA=MANTISSA_BITS[packed and packed.floating],
                MASK=kind,
                SOFTCAP=bool(scoring.softcap),
                num_warps=2 if small and rows == 16 and not packed else 4,
                num_stages=2,
                **constants,
            )
            if packed:
                sums[done:] = rotate(sums[done:].unflatten(2, (-1, channels))).flatten(2)
            done += count
        sinks = anything if scoring.sinks is None else scoring.sinks.detach().reshape(heads).contiguous()
        sizes = heads, new, _power(total), value_width, _power(value_width), scoring.sinks is not None
        kernels.merge[(batch * heads * new,)](sums, logs, sinks, output, total, *sizes)
    return output
