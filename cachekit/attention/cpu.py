"""Calls the CPU attention kernel."""

from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from cachekit.attention.exact import Weighting
from cachekit.kernels import compiler
from cachekit.kernels.interface import (
    DTYPES,
    FORWARD_ARGUMENTS,
    LAYER_ARGUMENTS,
    MANTISSA_BITS,
    STRETCH,
    AttentionVariant,
    Blocks,
)
from cachekit.memory.pages import Table
from cachekit.memory.span import Columns, Span
from cachekit.memory.transfer import is_plain

_ROWS = 4
WIDEST = 512
_NO_BLOCKS = (0,) * 14
_NO_SURVIVORS = (0,) * 8
_NO_MASK = (0,) * 4
_NOTHING_TO_STORE = (0,) * 10


class _Launch(NamedTuple):
    """What the layers of a group have in common in one forward."""

    made_for: tuple[Any, ...]
    kernel: Callable[[bytes], int]
    arguments: bytes
    has_team: bool
    output_shape: tuple[int, ...]
    new_tokens: tuple[Any, ...]  # the shapes and dtypes of the keys and values that the kernel can store


_launches: WeakKeyDictionary[Columns, _Launch] = WeakKeyDictionary()


def attend_on_cpu(query: torch.Tensor, span: Span, weighting: Weighting) -> torch.Tensor | None:
    """query `[batch, heads, new, width]` -> `[batch, new, heads, value width]`, or None if the kernel cannot serve."""
    if type(query) is not torch.Tensor or torch.is_autocast_enabled("cpu"):
        return None
    if weighting.mask is weighting.bias is weighting.sinks is None:
        mask = sinks = None
    elif not query.is_cpu:
        return None
    else:
        mask, sinks = _mask(query, weighting), _sinks(query, weighting)
        if mask is not None and not (mask.is_cpu and mask.shape[3] == span.count):
            return None
    with torch._C.DisableTorchFunction():  # `fast_products` would be called for each attribute of a tensor
        return _attend(query, span, weighting, mask, sinks)


def _attend(
    query: torch.Tensor, span: Span, weighting: Weighting, mask: torch.Tensor | None, sinks: torch.Tensor | None
) -> torch.Tensor | None:
    columns, (batch_stride, head_stride, token_stride, channel_stride) = span.columns, query.stride()
    if channel_stride != 1 or not query.is_cpu:
        return None
    kind = None if mask is None else "bool" if mask.dtype is torch.bool else "additive"
    sparse = weighting.latent and kind == "bool" and mask is not None and not (mask.stride(1) or weighting.causal)
    options = kind, weighting.causal, bool(weighting.softcap), sinks is not None, weighting.latent, sparse
    # A graph's tables move when they are fixed.
    blocks = (columns.sinks.place, columns.blocks.place) if columns.has_blocks else None
    call = query.shape, query.dtype, options, span.count, columns.exact.place, blocks
    if (launch := _launches.get(columns)) is None or launch.made_for != call:
        if (launch := _prepare(query, span, call, *options)) is None:
            return None
        _launches[columns] = launch

    storing: tuple[int, ...] = _NOTHING_TO_STORE
    stored: tuple[torch.Tensor, ...] = ()
    if span.unstored is not None:
        keys, values, target = span.unstored
        if (keys.shape, values.shape, keys.dtype, values.dtype) == launch.new_tokens and (
            is_plain(keys) and is_plain(values)
        ):
            stored = keys, values
            storing = *target.place[:2], keys.data_ptr(), *keys.stride()[:3], values.data_ptr(), *values.stride()[:3]
        else:
            span.store()
    output = query.new_empty(launch.output_shape)
    arguments = LAYER_ARGUMENTS.pack(
        torch.get_num_threads() if launch.has_team else 1,
        span.member,
        output.data_ptr(),
        query.data_ptr(),
        batch_stride,
        head_stride,
        token_stride,
        *(_NO_MASK if mask is None else (mask.data_ptr(), *mask.stride()[:3])),
        0 if sinks is None else sinks.data_ptr(),
        *storing,
        weighting.scale,
        weighting.softcap or 0.0,
    )
    compiler.launch(launch.kernel, launch.arguments + arguments, output, query, mask, sinks, *stored)
    span.unstored = None
    return output


def _mask(query: torch.Tensor, weighting: Weighting) -> torch.Tensor | None:
    """`[batch, heads, new, columns]`, bool or float32, with the bias in it."""
    mask = weighting.mask
    if weighting.bias is not None or (mask is not None and mask.dtype != torch.bool):
        mask = weighting.additive(torch.float32)
        assert mask is not None
        mask = mask.float()
    return None if mask is None else (mask if mask.stride(3) == 1 else mask.contiguous()).expand(*query.shape[:3], -1)


def _sinks(query: torch.Tensor, weighting: Weighting) -> torch.Tensor | None:
    sinks = weighting.sinks
    return None if sinks is None else sinks.detach().reshape(query.shape[1]).to("cpu", torch.float32).contiguous()


def _prepare(
    query: torch.Tensor,
    span: Span,
    call: tuple[Any, ...],
    mask: str | None,
    causal: bool,
    softcap: bool,
    sinks: bool,
    latent: bool,
    sparse: bool,
) -> _Launch | None:
    if not span.columns.fit_a_kernel(query, WIDEST, latent):
        return None
    columns, (batch, heads, new, _), width = span.columns, query.shape, span.columns.paging.keys.width
    (kv_heads, value_width, dtype), packing = columns.paging.values, columns.paging.packing
    stretch, blocks, window = STRETCH, None, columns.paging.window or 0
    packed: tuple[int, ...] = _NO_BLOCKS
    if packing and columns.has_blocks:
        bits = packing.key_bits, packing.value_bits, MANTISSA_BITS[packing.floating]
        blocks = Blocks(packing.block, packing.channels(value_width), *bits)
        packed = _described(columns.sinks) + _described(columns.blocks)
        stretch = STRETCH // packing.block * packing.block
    causal = causal and (new > 1 or window > 0)  # else it hides nothing
    by_token = new > 1 and (sparse or (causal and window > 0))
    tiles, rows = tiles_for(heads // kv_heads * (1 if by_token else new))
    variant = AttentionVariant(
        DTYPES[dtype], width, value_width, rows, mask, causal, softcap, sinks, blocks, columns.has_survivors, by_token
    )._replace(latent=latent, sparse=sparse)
    if (kernel := compiler.kernel_for(variant)) is None:
        return None
    team = compiler.thread_team()
    sizes = batch, kv_heads, heads // kv_heads, new, tiles * (new if by_token else 1), stretch, span.count, window
    survivors = ((_described(columns.survivors) if columns.has_survivors else ()) + _NO_SURVIVORS)[: len(_NO_SURVIVORS)]
    arguments = FORWARD_ARGUMENTS.pack(0, 0, 0, team, *sizes, *_described(columns.exact), *packed, *survivors)
    new_tokens = (batch, kv_heads, new, width), (batch, kv_heads, new, value_width), dtype, dtype
    return _Launch(call, kernel, arguments, bool(team), (batch, new, heads, variant.output_width), new_tokens)


def tiles_for(queries: int) -> tuple[int, int]:
    """Into how many tasks the queries of one KV head are split, and how many each has."""
    tiles = -(-queries // _ROWS)
    return tiles, -(-queries // tiles)


def _described(table: Table) -> tuple[int, ...]:
    return *table.place, table.shape.layer_bytes, *[field.offset for field in table.shape.fields.values()]
