"""Calls the CPU attention kernel."""

import torch

from cachekit.attention.scoring import Scoring, fits_a_kernel
from cachekit.kernels import compiler
from cachekit.kernels.interface import ATTENTION_ARGUMENTS, DTYPES, MANTISSA_BITS, STRETCH, AttentionVariant, Blocks
from cachekit.memory.span import Span
from cachekit.memory.table import Table

_ROWS = 4
_WIDEST = 512
_NO_BLOCKS = [0] * 12


def attend_on_cpu(query: torch.Tensor, span: Span, scoring: Scoring) -> torch.Tensor | None:
    """query `[batch, heads, new, width]` -> `[batch, new, heads, value width]`, or None if the kernel cannot serve."""
    if not (query.is_cpu and fits_a_kernel(query, span, _WIDEST) and query.stride(3) == 1):
        return None
    if torch.is_autocast_enabled("cpu"):
        return None
    columns, (batch, heads, new, width) = span.columns, query.shape
    if scoring.causal and new > 1:
        return None
    span.store()
    (kv_heads, value_width, dtype), packing = columns.paging.values, columns.paging.packing
    stretch, blocks, packed, covered = STRETCH, None, _NO_BLOCKS, span.count
    if packing and columns.has_blocks:
        bits = packing.key_bits, packing.value_bits, MANTISSA_BITS[packing.floating]
        blocks = Blocks(packing.block, packing.channels(value_width), *bits)
        packed = _described(columns.sinks, span.lane) + _described(columns.blocks, span.lane)
        stretch, covered = STRETCH // packing.block * packing.block, span.count + packing.block - 1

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
    if (kernel := compiler.kernel_for(variant)) is None:
        return None
    output, team = query.new_empty((batch, new, heads, value_width)), compiler.thread_team()
    threads = min(torch.get_num_threads() if team else 1, batch * kv_heads * tiles * span.count // 256)
    arguments = ATTENTION_ARGUMENTS.pack(
        *(0, 0, team, threads, output.data_ptr(), batch, kv_heads, heads // kv_heads, new),
        *(tiles, stretch, -(-covered // stretch), span.count, query.data_ptr(), *query.stride()[:3], *masking),
        *(0 if sinks is None else sinks.data_ptr(), *_described(columns.exact, span.lane), *packed),
        *(scoring.scale, softcap or 0.0),
    )
    compiler.launch(kernel, arguments)
    return output


def _described(table: Table, lane: int) -> list[int]:
    start = lane * table.shape.layer_bytes
    return [*table.place, *[start + field.offset for field in table.shape.fields.values()]]
