"""Calls the CPU attention kernel. It reads raw memory, so every shape is checked here."""

import ctypes

import torch

from cachekit.attention.scoring import Scoring
from cachekit.kernels.compiler import kernel_for, thread_team
from cachekit.kernels.interface import ATTENTION_ARGUMENTS, DTYPES, AttentionVariant, Blocks
from cachekit.storage.packed import PackedSpan
from cachekit.storage.plain import PlainSpan

_STRETCH = 512  # columns in a task
_ROWS = 4
_WIDEST = 512
_Buffer = ctypes.c_char * ATTENTION_ARGUMENTS.size
_NO_BLOCKS: tuple[int, ...] = (0,) * 9


def attend_on_cpu(query: torch.Tensor, span: PlainSpan | PackedSpan, scoring: Scoring) -> torch.Tensor | None:
    """query `[batch, heads, new, width]` -> `[batch, new, heads, value width]`, or None if the kernel cannot serve."""
    keys, values, dtype = span.keys, span.values, query.dtype
    batch, heads, new, width = query.shape
    rows, kv_heads, slots, key_width = keys.shape
    value_width = values.shape[3]
    query_strides, key_strides, value_strides = query.stride(), keys.stride(), values.stride()
    threads, team = torch.get_num_threads(), thread_team()
    if (
        not (type(query) is torch.Tensor and query.is_cpu and keys.is_cpu and dtype in DTYPES)
        or not (dtype is keys.dtype is values.dtype and not torch.is_autocast_enabled("cpu"))
        or (rows, key_width, values.shape[1], heads % kv_heads) != (batch, width, kv_heads, 0)
        or (query_strides[3], key_strides[2:], value_strides[2:]) != (1, (width, 1), (value_width, 1))
        or max(width, value_width) > _WIDEST
    ):
        return None

    stretch, blocks = _STRETCH, None
    if isinstance(span, PlainSpan):
        if threads > 1 and not team:
            return None
        start, packed = span.start, _NO_BLOCKS
    else:
        layout, held = span.layout, span.held
        start, stretch = span.start, max(_STRETCH // layout.block, 1) * layout.block
        channels = layout.channels(value_width)
        blocks = Blocks(layout.block, channels, layout.key_bits, layout.value_bits, layout.floating, layout.first)
        names = "key_codes", "key_ranges", "value_codes", "value_ranges", "origins", "first_keys", "first_values"
        packed = (span.packed, held["key_codes"].shape[2], *(held[n].data_ptr() if n in held else 0 for n in names))

    mask, kind, masking = scoring.mask, None, [0, 0, 0, 0]
    if scoring.bias is not None or (mask is not None and mask.dtype != torch.bool):
        mask = scoring.additive(torch.float32)
        assert mask is not None
        mask = mask.float()
    if mask is not None:
        mask = (mask if mask.stride(3) == 1 else mask.contiguous()).expand(batch, heads, new, -1)
        if not mask.is_cpu or mask.shape[3] != span.count:
            return None
        kind, masking = "bool" if mask.dtype == torch.bool else "additive", [mask.data_ptr(), *mask.stride()[:3]]
    sinks = (
        None if scoring.sinks is None else scoring.sinks.detach().reshape(heads).to("cpu", torch.float32).contiguous()
    )

    queries = heads // kv_heads * new
    tiles = -(-queries // _ROWS)
    softcap = scoring.softcap
    variant = AttentionVariant(
        DTYPES[dtype], width, value_width, -(-queries // tiles), kind, bool(softcap), sinks is not None, blocks
    )
    if (kernel := kernel_for(variant)) is None:
        return None
    stop = start + span.count
    stretches = (stop - 1) // stretch - start // stretch + 1
    output = query.new_empty((batch, new, heads, value_width))
    threads = min(threads if team else 1, batch * kv_heads * tiles * span.count // 256)
    ATTENTION_ARGUMENTS.pack_into(
        buffer := _Buffer(),
        0,
        *(0, 0, team, threads, output.data_ptr(), batch, kv_heads, heads // kv_heads, new),
        *(tiles, stretch, stretches, start, stop, query.data_ptr(), *query_strides[:3], *masking),
        *(0 if sinks is None else sinks.data_ptr(), slots, keys.data_ptr(), *key_strides[:2]),
        *(values.data_ptr(), *value_strides[:2], *packed, scoring.scale, softcap or 0.0),
    )
    if kernel(buffer):
        raise MemoryError("No memory for attention's partial results.")
    return output
