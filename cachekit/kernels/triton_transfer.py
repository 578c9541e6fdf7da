"""Copies between an ordinary tensor and the pages in a table, on CUDA."""

# mypy: disable-error-code="no-untyped-def"
# Triton reads annotations as types of its own, so only constants carry one.

import torch
import triton
import triton.language as tl

from cachekit.kernels.interface import Direction

_TILE = 2048  # elements that a program copies
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@triton.jit
def bounds(table):
    """A row's `low`, `high` and `base`."""
    return tl.load(table).to(tl.int32), tl.load(table + 1).to(tl.int32), tl.load(table + 2).to(tl.int32)


@triton.jit
def page_at(table, index, wanted):
    return tl.load(table + 3 + index, wanted, 0)


@triton.jit
def pointer_to(address, dtype: tl.constexpr):
    """For an address that is a multiple of 16. Saying so keeps the loads wide."""
    return tl.multiple_of(address.to(tl.pointer_type(dtype)), 16)


@triton.jit(do_not_specialize=["Table", "table_row", "columns"])
def transfer(
    Dense, Table, table_row, offset, columns, dense_row, dense_head, dense_token,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, PAGE: tl.constexpr, TOKENS: tl.constexpr, CHANNELS: tl.constexpr,
    WRITES: tl.constexpr, ZEROS: tl.constexpr,
):  # fmt: skip
    tiles = tl.cdiv(columns, TOKENS)
    line, tile = (tl.program_id(0) // tiles).to(tl.int64), (tl.program_id(0) % tiles).to(tl.int64)
    row, head, tokens = line // HEADS, line % HEADS, tile * TOKENS + tl.arange(0, TOKENS)
    channels = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    table = Table + row * table_row
    low, high, base = bounds(table)
    listed = (tokens >= low) & (tokens < high) & (tokens < columns)
    pages = pointer_to(page_at(table, (tokens - base) // PAGE, listed) + offset, Dense.dtype.element_ty)
    ours = (pages + (head * PAGE + (tokens - base) % PAGE) * WIDTH)[:, None] + channels[None, :]
    theirs = Dense + row * dense_row + head * dense_head + tokens[:, None] * dense_token + channels[None, :]
    wanted = listed[:, None] & (channels < WIDTH)[None, :]
    if WRITES:
        tl.store(ours, tl.load(theirs, wanted), wanted)
    elif ZEROS:
        tl.store(theirs, tl.load(ours, wanted, 0), (tokens < columns)[:, None] & (channels < WIDTH)[None, :])
    else:
        tl.store(theirs, tl.load(ours, wanted), wanted)


def launch(dense: torch.Tensor, table: torch.Tensor, offset: int, page_tokens: int, direction: Direction) -> None:
    dense = dense.view(_INTEGERS[dense.itemsize])
    rows, heads, columns, width = dense.shape
    channels = min(triton.next_power_of_2(width), _TILE)
    tokens = _TILE // channels
    with torch.cuda.device(dense.device if dense.is_cuda else -1):
        # Only a grid's first axis may pass 65,535, so it has all that grows with the batch or the length.
        transfer[rows * heads * -(-columns // tokens), -(-width // channels)](
            *(dense, table, table.shape[1], offset, columns, *dense.stride()[:3]),
            HEADS=heads,
            WIDTH=width,
            PAGE=page_tokens,
            TOKENS=tokens,
            CHANNELS=channels,
            WRITES=direction == Direction.WRITE,
            ZEROS=direction == Direction.READ_OR_ZERO,
            enable_fp_fusion=True,  # Triton 3.9 warns unless it is told
        )
