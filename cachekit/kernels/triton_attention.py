"""Decode attention for CUDA. Programs share the used columns out among themselves, and a second kernel merges.

The length comes from a tensor, so one captured launch serves every position and reads no empty slot.
"""

# mypy: disable-error-code="no-untyped-def"
# Triton reads annotations as types of its own, so only constants carry one.

import triton
import triton.language as tl

EXACT, FIRST, PACKED = 0, 1, 2  # which tokens a launch covers
_LOWEST = tl.constexpr(-1.0e30)


@triton.jit
def _numbers(codes, plane, dtype: tl.constexpr, BITS: tl.constexpr, FLOATING: tl.constexpr):
    wide = codes.to(tl.uint16)
    if FLOATING:  # e4m3 is a half whose exponent is 8 short
        half = (((wide & 0x7F) << 7) | ((wide & 0x80) << 8)).to(tl.uint16).to(tl.float16, bitcast=True)
        numbers = (half * 256.0).to(dtype)
    else:
        level = ((wide >> (plane * BITS).to(tl.uint16)) & ((1 << BITS) - 1)).to(tl.uint16)
        # Converting integers is slow. Set into the mantissa of a power of two, a code is that power plus itself.
        if dtype == tl.float16:
            numbers = ((level | 0x6400).to(tl.uint16).to(tl.float16, bitcast=True) - 1024.0).to(dtype)
        else:
            numbers = ((level.to(tl.uint32) | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0).to(dtype)
    return numbers


@triton.jit(do_not_specialize=["stop_offset", "packed_offset", "reach", "mask_start", "slots"])
def partial_attention(
    Query, Keys, Values, KeyRanges, ValueRanges, Origins, Mask, Cursor, Sums, Logs,
    stop_offset, packed_offset, reach, mask_start, slots, scale, softcap,
    keys_batch, keys_head, values_batch, values_head, mask_batch, mask_head, mask_token,
    KV_HEADS: tl.constexpr, SHARING: tl.constexpr, NEW: tl.constexpr, ROWS: tl.constexpr,
    WIDTH: tl.constexpr, WIDTH_2: tl.constexpr, CHANNELS: tl.constexpr, CHANNELS_2: tl.constexpr,
    PARTS: tl.constexpr, PARTS_2: tl.constexpr, BLOCK: tl.constexpr, BLOCK_2: tl.constexpr,
    ROLE: tl.constexpr, FIRST: tl.constexpr, KEY_BITS: tl.constexpr, VALUE_BITS: tl.constexpr,
    FLOATING: tl.constexpr, MASK: tl.constexpr, SOFTCAP: tl.constexpr,
):  # fmt: skip
    """A name ending in `_2` is that size, rounded up to a power of two. A value is `PARTS` runs of `CHANNELS`."""
    head, split, splits = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    batch, kv_head = head // KV_HEADS, head % KV_HEADS
    stop = (tl.load(Cursor) + stop_offset).to(tl.int32)
    packed = (tl.load(Cursor + 1) + packed_offset).to(tl.int32)
    start = tl.maximum(stop - reach, 0)
    if ROLE == 0:
        low, high, origin = tl.maximum(start, packed), stop, 0
    else:
        origin = tl.minimum(tl.load(Origins + batch), packed).to(tl.int32)
        if ROLE == 1:
            low, high = tl.maximum(origin, start), tl.minimum(origin + FIRST, packed)
        else:
            low, high = start, packed
    blocks = tl.cdiv(tl.maximum(tl.cdiv(high, BLOCK) - low // BLOCK, 0), splits)
    first_block = low // BLOCK + split * blocks
    last_block = tl.minimum(first_block + blocks, tl.cdiv(high, BLOCK))

    rows, tokens, sizes = tl.program_id(2) * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK_2), tl.arange(0, WIDTH_2)
    live, in_key = rows < SHARING * NEW, sizes < WIDTH
    query_at = Query + (head * (SHARING * NEW) + rows[:, None]) * WIDTH + sizes[None, :]
    query = tl.load(query_at, live[:, None] & in_key[None, :], 0.0)
    dtype: tl.constexpr = query.dtype
    lanes = tl.arange(0, PARTS_2 * CHANNELS_2)
    channels = lanes // CHANNELS_2 * CHANNELS + lanes % CHANNELS_2
    in_value = (lanes // CHANNELS_2 < PARTS) & (lanes % CHANNELS_2 < CHANNELS)
    keys, values = (
        Keys + batch * keys_batch + kv_head * keys_head,
        Values + batch * values_batch + kv_head * values_head,
    )
    masks = Mask + batch * mask_batch + (kv_head * SHARING + rows // NEW) * mask_head + rows % NEW * mask_token

    top, total = tl.full([ROWS], _LOWEST, tl.float32), tl.zeros([ROWS], tl.float32)
    sums = tl.zeros([ROWS, PARTS_2 * CHANNELS_2], tl.float32)
    for block in range(first_block, last_block):
        columns = block * BLOCK + tokens
        valid = (tokens < BLOCK) & (columns >= low) & (columns < high)
        if ROLE == 2:
            valid = valid & ((columns < origin) | (columns >= origin + FIRST))
            slot = block % slots
            KEY_BYTES: tl.constexpr = BLOCK * KEY_BITS // 8
            at = keys + (slot * WIDTH + sizes[:, None]) * KEY_BYTES + tokens[None, :] % KEY_BYTES
            codes = _numbers(tl.load(at, in_key[:, None], 0), tokens[None, :] // KEY_BYTES, dtype, KEY_BITS, FLOATING)
            at = KeyRanges + (head * slots + slot) * (2 * WIDTH) + sizes
            scales, zeros = tl.load(at, in_key, 0.0), tl.load(at + WIDTH, in_key, 0.0)
            scores = tl.dot((query * scales[None, :]).to(dtype), codes, input_precision="ieee")
            scores += tl.sum(query.to(tl.float32) * zeros.to(tl.float32)[None, :], 1)[:, None]

            VALUE_BYTES: tl.constexpr = (CHANNELS * VALUE_BITS + 7) // 8
            part, channel = tl.arange(0, PARTS_2)[None, :, None], tl.arange(0, CHANNELS_2)[None, None, :]
            token, wanted = tokens[:, None, None], valid[:, None, None] & (part < PARTS)
            at = values + ((slot * PARTS + part) * BLOCK + token) * VALUE_BYTES + channel % VALUE_BYTES
            levels = _numbers(tl.load(at, wanted, 0), channel // VALUE_BYTES, tl.float32, VALUE_BITS, FLOATING)
            at = ValueRanges + ((head * slots + slot) * PARTS + part) * (2 * BLOCK) + token
            levels = levels * tl.load(at, wanted, 0.0).to(tl.float32) + tl.load(at + BLOCK, wanted, 0.0).to(tl.float32)
            value = tl.reshape(levels.to(dtype), [BLOCK_2, PARTS_2 * CHANNELS_2])
        else:
            places = ((columns - origin) % slots)[:, None]
            key = tl.load(keys + places * WIDTH + sizes[None, :], valid[:, None] & in_key[None, :], 0.0)
            scores = tl.dot(query, tl.trans(key), input_precision="ieee")
            value = tl.load(values + places * CHANNELS + channels[None, :], valid[:, None] & in_value[None, :], 0.0)
        scores *= scale
        if SOFTCAP:
            scores = (2.0 * tl.sigmoid(2.0 * scores / softcap) - 1.0) * softcap
        if MASK != "none":
            given = tl.load(masks[:, None] + (columns - mask_start)[None, :], live[:, None] & valid[None, :], 0)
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
