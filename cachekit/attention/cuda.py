"""Calls the Triton kernel, once it has matched torch on data like the caller's."""

import warnings
from functools import cache
from typing import Any, NamedTuple

import torch

from cachekit.attention.exact import attend_exact
from cachekit.attention.scoring import Scoring
from cachekit.errors import one_line
from cachekit.kernels.compiler import switched_off
from cachekit.kernels.interface import DTYPES
from cachekit.plan.packing import Packing
from cachekit.plan.sizing import Sizing
from cachekit.storage.codes import rotate
from cachekit.storage.packed import PackedSpan, PackedStore
from cachekit.storage.pinned import PinnedSpan
from cachekit.storage.plain import PlainSpan, PlainStore

Span = PlainSpan | PackedSpan | PinnedSpan
DEVICES = {"cuda"}
_PROGRAMS = 1024  # in one launch, which is enough to fill a large GPU
_WIDEST, _LONGEST_BLOCK, _TILE = 256, 128, 64


class _Variant(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    heads: int
    kv_heads: int
    new: int
    widths: tuple[int, int]
    layout: Packing | None
    mask: torch.dtype | None
    softcap: bool
    sinks: bool


def attend_on_cuda(query: torch.Tensor, span: Span, scoring: Scoring) -> torch.Tensor | None:
    """query `[batch, heads, new, width]` -> `[batch, new, heads, value width]`, or None if the kernel cannot serve."""
    keys, values, layout = span.keys, span.values, getattr(span, "layout", None)
    (batch, heads, new, width), value_width = query.shape, values.shape[3]
    mask = scoring.mask if scoring.bias is None else scoring.additive(torch.float32)
    if (
        not (type(query) is torch.Tensor and query.dtype in DTYPES and query.dtype is keys.dtype is values.dtype)
        or (keys.shape[0], keys.shape[3], values.shape[1], heads % keys.shape[1]) != (batch, width, keys.shape[1], 0)
        or (keys.stride()[2:], values.stride()[2:]) != ((width, 1), (value_width, 1))
        or max(width, value_width) > _WIDEST
        or (layout is not None and layout.block > _LONGEST_BLOCK)
        or (mask is not None and (mask.shape[3] != span.count or mask.device != query.device))
    ):
        return None
    extras = None if mask is None else mask.dtype, bool(scoring.softcap), scoring.sinks is not None
    variant = _Variant(query.device, query.dtype, heads, keys.shape[1], new, (width, value_width), layout, *extras)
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
    random, layout, new = torch.Generator().manual_seed(0), variant.layout, variant.new

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=random, device="cpu").to(variant.device, variant.dtype)

    store = PackedStore(Sizing().slots, None, layout) if layout else PlainStore(Sizing().slots, 100)
    try:
        for count in (layout.recent + 2 * layout.block + 5 if layout else 150, 1, new):
            span = store.add(*(noise(2, variant.kv_heads, count, width) for width in variant.widths))
        query = noise(2, variant.heads, new, variant.widths[0])
        mask = None if variant.mask is None else noise(2, 1, new, span.count)
        mask = None if mask is None else mask > -1 if variant.mask == torch.bool else mask.to(variant.mask)
        sinks = noise(variant.heads) if variant.sinks else None
        scoring = Scoring(variant.widths[0] ** -0.5, mask, None, 2.0 if variant.softcap else None, sinks)
        found = launch(query, span, scoring).float()
        keys, values = (tensor.float() for tensor in span.ordered())
        scoring.mask = None if (added := scoring.additive(torch.float32)) is None else added.float()
        expected = attend_exact(query.float(), PlainSpan(keys, values, 0, span.count), scoring)[0]
        if (error := float((found - expected).norm() / expected.norm())) < (0.003 if query.itemsize == 4 else 0.03):
            return True
        reason = f"it is off by {error:.1%}"
    except Exception as failure:  # Triton may be missing, or refuse this shape on this GPU
        reason = one_line(failure)[:200]
    warnings.warn(f"cachekit's CUDA attention is not available ({reason}). It uses torch's.", stacklevel=1)
    return False


@cache
def _no_cursor(device: torch.device) -> torch.Tensor:
    return torch.zeros(2, dtype=torch.long, device=device)


def _power(size: int) -> int:
    return 1 << (size - 1).bit_length()


def launch(query: torch.Tensor, span: Span, scoring: Scoring) -> torch.Tensor:
    from cachekit.kernels import triton_attention as kernels

    (batch, heads, new, width), kv_heads, value_width = query.shape, span.keys.shape[1], span.values.shape[3]
    layout: Packing | None = getattr(span, "layout", None)
    held = getattr(span, "held", {})
    if isinstance(span, PinnedSpan):
        cursor, reach = span.cursor, span.reach
        # The cursor counts packed tokens for the layers that have any.
        offsets = new, 0 if layout else -(1 << 30), reach, 0
    else:
        cursor, reach = _no_cursor(query.device), span.count
        offsets = span.start + reach, getattr(span, "packed", 0), reach, span.start
    splits = min(_power(max(_PROGRAMS // (batch * kv_heads), 1)), _power(-(-reach // _TILE)), 64)
    runs = [(kernels.EXACT, span.keys, span.values, 1 if layout else splits)]
    if layout:
        runs += [(kernels.FIRST, held["first_keys"], held["first_values"], 1)] * bool(layout.first)
        runs += [(kernels.PACKED, held["key_codes"], held["value_codes"], splits)]
    total = sum(run[3] for run in runs)
    sums = query.new_empty((total, batch * heads * new, value_width), dtype=torch.float32)
    logs, output = sums.new_empty(sums.shape[:2]), query.new_empty((batch, new, heads, value_width))

    query, mask, kind, mask_strides = query.contiguous(), cursor, "none", [0, 0, 0]
    if scoring.mask is not None:
        mask = scoring.mask.contiguous().expand(batch, heads, new, -1)
        kind, mask_strides = "bool" if mask.dtype == torch.bool else "additive", list(mask.stride()[:3])
    queries = heads // kv_heads * new
    rows = min(max(_power(queries), 16), 64)
    small = max(width, value_width) * query.itemsize <= 256  # two tiles of keys and values must fit in shared memory
    with torch.cuda.device(query.device if query.is_cuda else -1):
        done = 0
        for role, keys, values, count in runs:
            packed = layout if role == kernels.PACKED else None
            channels = packed.channels(value_width) if packed else value_width
            block = packed.block if packed else _TILE if small else _TILE // 2
            constants: dict[str, Any] = {"WIDTH": width, "CHANNELS": channels, "BLOCK": block}
            constants |= {f"{name}_2": max(_power(size), 16) for name, size in constants.items()}
            kernels.partial_attention[batch * kv_heads, count, -(-queries // rows)](
                *(query, keys, values, *(held.get(name, cursor) for name in ("key_ranges", "value_ranges", "origins"))),
                *(
                    mask,
                    cursor,
                    sums[done:],
                    logs[done:],
                    *offsets,
                    keys.shape[2],
                    scoring.scale,
                    scoring.softcap or 1.0,
                ),
                *(*keys.stride()[:2], *values.stride()[:2], *mask_strides),
                KV_HEADS=kv_heads,
                SHARING=heads // kv_heads,
                NEW=new,
                ROWS=rows,
                PARTS=value_width // channels,
                PARTS_2=_power(value_width // channels),
                ROLE=role,
                FIRST=layout.first if layout else 0,
                KEY_BITS=packed.key_bits if packed else 0,
                VALUE_BITS=packed.value_bits if packed else 0,
                FLOATING=bool(packed and packed.floating),
                MASK=kind,
                SOFTCAP=bool(scoring.softcap),
                num_warps=2 if small and rows == 16 and not packed else 4,
                num_stages=2,
                **constants,
            )
            if packed:
                sums[done:] = rotate(sums[done:].unflatten(2, (-1, channels))).flatten(2)
            done += count
        sinks = cursor if scoring.sinks is None else scoring.sinks.detach().reshape(heads).contiguous()
        sizes = heads, new, _power(total), value_width, _power(value_width), scoring.sinks is not None
        kernels.merge[(batch * heads * new,)](sums, logs, sinks, output, total, *sizes)
    return output
