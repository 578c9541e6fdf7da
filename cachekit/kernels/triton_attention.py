"""Decode attention for CUDA. Programs share the used columns out among themselves, and a second kernel merges.

Lengths and addresses come from tables, so one captured launch serves every position of every state.
"""

# mypy: disable-error-code="no-untyped-def"
# Triton reads annotations as types of its own, so only constants carry one.

import triton
import triton.language as tl

from cachekit.kernels.triton_transfer import pointer_to

_LOWEST = tl.constexpr(-1.0e30)


@triton.jit
def _numbers(codes, plane, dtype: tl.constexpr, BITS: tl.constexpr, MANTISSA: tl.constexpr):
    wide = codes.to(tl.uint16)
    if MANTISSA > 0:  # read as a half, which leaves out a power of two
        half = (((wide & 0x7F) << (10 - MANTISSA)) | ((wide & 0x80) << 8)).to(tl.uint16).to(tl.float16, bitcast=True)
        numbers = (half * (2.0 ** (16 - 2 ** (6 - MANTISSA)))).to(dtype)
    else:
        level = ((wide >> (plane * BITS).to(tl.uint16)) & ((1 << BITS) - 1)).to(tl.uint16)
        # Converting integers is slow. Set into the mantissa of a power of two, a code is that power plus itself.
        if dtype == tl.float16:
            numbers = ((level | 0x6400).to(tl.uint16).to(tl.float16, bitcast=True) - 1024.0).to(dtype)
        else:
            numbers = ((level.to(tl.uint32) | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0).to(dtype)
    return numbers


@triton.jit(do_not_specialize=["table_row", "first_row"])
def partial_attention(
    Query, Table, First, Mask, Sums, Logs, Bytes, Halves,
    table_row, first_row, keys, values, key_ranges, value_ranges, scale, softcap, mask_batch, mask_head, mask_token,
    KV_HEADS: tl.constexpr, SHARING: tl.constexpr, NEW: tl.constexpr, ROWS: tl.constexpr,
    WIDTH: tl.constexpr, WIDTH_2: tl.constexpr, CHANNELS: tl.constexpr, CHANNELS_2: tl.constexpr,
    PARTS: tl.constexpr, PARTS_2: tl.constexpr, BLOCK: tl.constexpr, BLOCK_2: tl.constexpr,
    IS_PACKED: tl.constexpr, PAGE: tl.constexpr, KEY_BITS: tl.constexpr, VALUE_BITS: tl.constexpr,
    MANTISSA: tl.constexpr, MASK: tl.constexpr, SOFTCAP: tl.constexpr,
):  # fmt: skip
    """Covers the pages in `Table`, in which the layer's fields lie at the offsets `keys` to `value_ranges`.

    `First` lists the tokens that packed blocks leave out. `Bytes` and `Halves` only lend their types to addresses.
    A name ending in `_2` is that size, rounded up to a power of two. A value is `PARTS` runs of `CHANNELS`.
    """
    head, split, splits = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    batch, kv_head = head // KV_HEADS, head % KV_HEADS
    table = Table + batch * table_row
    low, high, base = tl.load(table).to(tl.int32), tl.load(table + 1).to(tl.int32), tl.load(table + 2).to(tl.int32)
    first_low, first_high = tl.load(First + batch * first_row), tl.load(First + batch * first_row + 1)
    blocks = tl.cdiv(tl.cdiv(high - base, BLOCK), splits)
    first_block = split * blocks
    last_block = tl.minimum(first_block + blocks, tl.cdiv(high - base, BLOCK))

    rows, tokens, sizes = tl.program_id(2) * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK_2), tl.arange(0, WIDTH_2)
    live, in_key = rows < SHARING * NEW, sizes < WIDTH
    query_at = Query + (head * (SHARING * NEW) + rows[:, None]) * WIDTH + sizes[None, :]
    query = tl.load(query_at, live[:, None] & in_key[None, :], 0.0)
    dtype: tl.constexpr = query.dtype
    lanes = tl.arange(0, PARTS_2 * CHANNELS_2)
    channels = lanes // CHANNELS_2 * CHANNELS + lanes % CHANNELS_2
    in_value = (lanes // CHANNELS_2 < PARTS) & (lanes % CHANNELS_2 < CHANNELS)
    masks = Mask + batch * mask_batch + (kv_head * SHARING + rows // NEW) * mask_head + rows % NEW * mask_token

    top, total = tl.full([ROWS], _LOWEST, tl.float32), tl.zeros([ROWS], tl.float32)
    sums = tl.zeros([ROWS, PARTS_2 * CHANNELS_2], tl.float32)
    for block in range(first_block, last_block):
        columns = base + block * BLOCK + tokens
        valid = (tokens < BLOCK) & (columns >= low) & (columns < high)
        if IS_PACKED:
            valid = valid & ((columns < first_low) | (columns >= first_high))
            page = tl.load(table + 3 + block)
            KEY_BYTES: tl.constexpr = BLOCK * KEY_BITS // 8
            at = pointer_to(Bytes, page + keys) + (kv_head * WIDTH + sizes[:, None]) * KEY_BYTES
            at += tokens[None, :] % KEY_BYTES
            codes = _numbers(tl.load(at, in_key[:, None], 0), tokens[None, :] // KEY_BYTES, dtype, KEY_BITS, MANTISSA)
            at = pointer_to(Query, page + key_ranges) + kv_head * (2 * WIDTH) + sizes
            scales, zeros = tl.load(at, in_key, 0.0), tl.load(at + WIDTH, in_key, 0.0)
            scores = tl.dot((query * scales[None, :]).to(dtype), codes, input_precision="ieee")
            scores += tl.sum(query.to(tl.float32) * zeros.to(tl.float32)[None, :], 1)[:, None]

            VALUE_BYTES: tl.constexpr = (CHANNELS * VALUE_BITS + 7) // 8
            part, channel = tl.arange(0, PARTS_2)[None, :, None], tl.arange(0, CHANNELS_2)[None, None, :]
            token, wanted = tokens[:, None, None], valid[:, None, None] & (part < PARTS)
            at = pointer_to(Bytes, page + values) + ((kv_head * PARTS + part) * BLOCK + token) * VALUE_BYTES
            at += channel % VALUE_BYTES
            levels = _numbers(tl.load(at, wanted, 0), channel // VALUE_BYTES, tl.float32, VALUE_BITS, MANTISSA)
            at = pointer_to(Halves, page + value_ranges) + (kv_head * PARTS + part) * (2 * BLOCK) + token
            levels = levels * tl.load(at, wanted, 0.0).to(tl.float32) + tl.load(at + BLOCK, wanted, 0.0).to(tl.float32)
            value = tl.reshape(levels.to(dtype), [BLOCK_2, PARTS_2 * CHANNELS_2])
        else:
            pages = tl.load(table + 3 + (columns - base) // PAGE, valid, 0)
            lines = kv_head * PAGE + (columns - base) % PAGE
            at = (pointer_to(Query, pages + keys) + lines * WIDTH)[:, None] + sizes[None, :]
            key = tl.load(at, valid[:, None] & in_key[None, :], 0.0)
            scores = tl.dot(query, tl.trans(key), input_precision="ieee")
            at = (pointer_to(Query, pages + values) + lines * CHANNELS)[:, None] + channels[None, :]
            value = tl.load(at, valid[:, None] & in_value[None, :], 0.0)
        scores *= scale
        if SOFTCAP:
            scores = (2.0 * tl.sigmoid(2.0 * scores / softcap) - 1.0) * softcap
        if MASK != "none":
            given = tl.load(masks[:, None] + columns[None, :], live[:, None] & valid[None, :], 0)
            if MASK == "bool":
                scores = tl.where(given != 0, scores, _LOWEST)
            else:
                scores = scores + tl.where(given.to(tl.float32) < _LOWEST, _LOWEST, given.to(tl.float32))
        scores = tl.where(valid[None, :], scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        top, total = new_top, total * fade + tl.sum(weights, 1)
        sums = tl.dot(weights.to(dtype), value, sums * fade[:, None], input_precision="ieee")

    own = (split * tl.num_programs(0) + head) * (SHARING * NEW) + rows
    divisor = tl.where(total == 0, 1.0, total)
    at_sums = Sums + own[:, None] * (PARTS * CHANNELS) + channels[None, :]
    tl.store(at_sums, sums / divisor[:, None], live[:, None] & in_value[None, :])
    tl.store(Logs + own, top + tl.log(divisor), live)


@triton.jit
def merge(
    Sums, Logs, Sinks, Output, splits,
    HEADS: tl.constexpr, NEW: tl.constexpr, SPLITS_2: tl.constexpr,
    WIDTH: tl.constexpr, WIDTH_2: tl.constexpr, SINKS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    batch, head, token = row // (HEADS * NEW), row // NEW % HEADS, row % NEW
    parts, channels = tl.arange(0, SPLITS_2), tl.arange(0, WIDTH_2)
    own, wanted = parts.to(tl.int64) * tl.num_programs(0) + row, parts < splits
    logs = tl.load(Logs + own, wanted, float("-inf"))
    top = tl.max(logs, 0)
    if SINKS:
        sink = tl.load(Sinks + head).to(tl.float32)
        top = tl.maximum(top, sink)
    weights = tl.exp(logs - top)
    total = tl.sum(weights, 0)
    if SINKS:
        total += tl.exp(sink - top)
    sums = tl.load(Sums + own[:, None] * WIDTH + channels[None, :], wanted[:, None] & (channels < WIDTH)[None, :], 0.0)
    at = Output + ((batch * NEW + token) * HEADS + head) * WIDTH + channels
    tl.store(at, tl.sum(sums * weights[:, None], 0) / total, channels < WIDTH)
