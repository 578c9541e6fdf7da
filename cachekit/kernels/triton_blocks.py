"""Packs and unpacks blocks on CUDA, as memory/blocks.py does in torch.

A program takes one head of one block: `KEY_RUN` channels of its keys, or one of the `PARTS` runs of `CHANNELS` of its
values. `keys` to `value_ranges` are the offsets of a block's fields, and `LARGEST` bounds the model's dtype.
"""

# mypy: disable-error-code="no-untyped-def"
# Triton reads annotations as types of its own, so only constants carry one.

import triton
import triton.language as tl

from cachekit.kernels.triton_transfer import bounds, page_at, pointer_to

_LARGEST_BFLOAT16 = tl.constexpr(3.3895313892515355e38)


@triton.jit
def _clamped(given, low, high):
    """Unlike `tl.clamp`, it keeps a NaN on every GPU."""
    return tl.where(given < low, low, tl.where(given > high, high, given))


@triton.jit
def _levels(steps, BITS: tl.constexpr):
    """Rounded half to even, as a sum this large has no fraction."""
    return (_clamped(steps, 0.0, 2.0**BITS - 1) + 8388608.0) - 8388608.0


@triton.jit
def _fitted(lines, BITS: tl.constexpr, FITS: tl.constexpr):
    """Each line's scale and zero, as backends/native.py finds them."""
    low, high = tl.min(lines, 1)[:, None], tl.max(lines, 1)[:, None]
    half_span = high / 2 - low / 2
    unit = (lines / 2 - low / 2) / tl.maximum(half_span, 1e-30)
    mean = tl.sum(unit, 1)[:, None] / lines.shape[1]
    scale, zero = tl.full(mean.shape, 1 / (2**BITS - 1), tl.float32), mean * 0  # which keeps a NaN that `min` skips
    for fit in tl.static_range(FITS):
        codes = _levels((unit - zero) / scale, BITS)
        middle = tl.sum(codes, 1)[:, None] / lines.shape[1]
        codes -= middle
        spread = tl.sum(codes * codes, 1)[:, None]
        divisor = tl.where(spread > 0, spread, 1.0)
        if fit < FITS - 1:
            slope = tl.sum(codes * unit, 1)[:, None] / divisor
        else:
            slope = tl.sqrt(tl.sum((unit - mean) * (unit - mean), 1)[:, None] / divisor)
        scale = tl.where(spread > 0, slope, scale)
        zero = mean - scale * middle
    return scale * 2 * half_span, low + zero * 2 * half_span


@triton.jit
def _encode(lines, codes_at, scales_at, zeros_at, wanted, largest, BITS: tl.constexpr, FITS: tl.constexpr):
    """Store `[count, size]` at addresses `[count, 1]`."""
    PLANES: tl.constexpr = 8 // BITS
    BYTES: tl.constexpr = lines.shape[1] // PLANES
    scale, zero = _fitted(lines, BITS, FITS)
    scale = _clamped(scale, -largest, largest).to(scales_at.dtype.element_ty)
    zero = _clamped(zero, -largest, largest).to(scales_at.dtype.element_ty)
    tl.store(scales_at, scale, wanted)
    tl.store(zeros_at, zero, wanted)
    steps = (lines - zero.to(tl.float32)) / tl.where(scale > 0, scale.to(tl.float32), float("inf"))
    levels = tl.reshape(_levels(steps, BITS).to(tl.int32), [lines.shape[0], PLANES, BYTES])
    codes = tl.sum(levels << (tl.arange(0, PLANES) * BITS)[None, :, None], 1)
    tl.store(codes_at + tl.arange(0, BYTES)[None, :], codes.to(tl.uint8), wanted)


@triton.jit(do_not_specialize=["Counted", "counted_block", "counted_token"])
def pack(
    Keys, keys_block, keys_head, keys_token, Values, values_block, values_head, values_token,
    Counted, counted_block, counted_token, Data, data_block, keys, key_ranges, values, value_ranges,
    WIDTH: tl.constexpr, KEY_RUN: tl.constexpr, PARTS: tl.constexpr, CHANNELS: tl.constexpr, ROUNDS: tl.constexpr,
    BLOCK: tl.constexpr, KEY_BITS: tl.constexpr, VALUE_BITS: tl.constexpr, LARGEST: tl.constexpr,
    KEY_FITS: tl.constexpr, VALUE_FITS: tl.constexpr,
):  # fmt: skip
    block, head, part = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64), tl.program_id(2)
    tokens, data = tl.arange(0, BLOCK)[:, None], (Data + block * data_block).to(tl.int64)
    counted = tl.load(Counted + block * counted_block + tokens * counted_token) != 0
    if part < PARTS:
        at = Values + block * values_block + head * values_head + tokens * values_token + part * CHANNELS
        value = tl.load(at + tl.arange(0, CHANNELS)[None, :], counted, 0.0).to(tl.float32)
        line = (head * PARTS + part) * BLOCK
        codes = pointer_to(data + values, tl.uint8) + (line + tokens) * (CHANNELS * VALUE_BITS // 8)
        ranges = pointer_to(data + value_ranges, tl.bfloat16) + 2 * line + tokens
        value = rotated(value, BLOCK * CHANNELS, ROUNDS)
        _encode(value, codes, ranges, ranges + BLOCK, tokens < BLOCK, _LARGEST_BFLOAT16, VALUE_BITS, VALUE_FITS)
    else:
        sizes = (part - PARTS) * KEY_RUN + tl.arange(0, KEY_RUN)
        key_at = Keys + block * keys_block + head * keys_head + tokens * keys_token + sizes[None, :]
        key = tl.load(key_at, counted & (sizes < WIDTH)[None, :], 0.0).to(tl.float32)
        mean = tl.sum(key / tl.maximum(tl.sum(counted.to(tl.float32)), 1.0), 0)
        key, own = tl.trans(tl.where(counted, key, mean[None, :])), sizes[:, None]
        key_codes = pointer_to(data + keys, tl.uint8) + (head * WIDTH + own) * (BLOCK * KEY_BITS // 8)
        scales = pointer_to(data + key_ranges, Keys.dtype.element_ty) + head * (2 * WIDTH) + own
        _encode(key, key_codes, scales, scales + WIDTH, own < WIDTH, LARGEST, KEY_BITS, KEY_FITS)


@triton.jit
def _decoded(
    codes_at, scales_at, zeros_at, wanted, SIZE: tl.constexpr, BITS: tl.constexpr, MANTISSA: tl.constexpr
):  # fmt: skip
    """float32 `[count, SIZE]`, from addresses `[count, 1]`."""
    BYTES: tl.constexpr = SIZE * BITS // 8
    places = tl.arange(0, SIZE)[None, :]
    steps = numbers(tl.load(codes_at + places % BYTES, wanted, 0), places // BYTES, tl.float32, BITS, MANTISSA)
    return steps * tl.load(scales_at, wanted, 0.0).to(tl.float32) + tl.load(zeros_at, wanted, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["Table", "table_row", "pages", "columns"])
def unpack(
    Keys, keys_row, keys_head, keys_token, Values, values_row, values_head, values_token,
    Table, table_row, pages, columns, keys, key_ranges, values, value_ranges,
    WIDTH: tl.constexpr, KEY_RUN: tl.constexpr, PARTS: tl.constexpr, CHANNELS: tl.constexpr, ROUNDS: tl.constexpr,
    BLOCK: tl.constexpr, KEY_BITS: tl.constexpr, VALUE_BITS: tl.constexpr, LARGEST: tl.constexpr,
    HEADS: tl.constexpr, MANTISSA: tl.constexpr,
):  # fmt: skip
    block, row_head, part = tl.program_id(0) % pages, (tl.program_id(0) // pages).to(tl.int64), tl.program_id(1)
    row, head = row_head // HEADS, row_head % HEADS
    table, tokens = Table + row * table_row, tl.arange(0, BLOCK)[:, None]
    low, high, base = bounds(table)
    if base + block * BLOCK < high:
        page, places = page_at(table, block, True), (base + block * BLOCK + tokens).to(tl.int64)
        listed = (places >= low) & (places < high) & (places < columns)
        if part < PARTS:
            line = (head * PARTS + part) * BLOCK
            codes = pointer_to(page + values, tl.uint8) + (line + tokens) * (CHANNELS * VALUE_BITS // 8)
            ranges = pointer_to(page + value_ranges, tl.bfloat16) + 2 * line + tokens
            value = _decoded(codes, ranges, ranges + BLOCK, listed, CHANNELS, VALUE_BITS, MANTISSA)
            value = _clamped(rotated(value, BLOCK * CHANNELS, ROUNDS), -LARGEST, LARGEST)
            at = Values + row * values_row + head * values_head + places * values_token + part * CHANNELS
            tl.store(at + tl.arange(0, CHANNELS)[None, :], value, listed)
        else:
            sizes = (part - PARTS) * KEY_RUN + tl.arange(0, KEY_RUN)
            own = sizes[:, None]
            key_codes = pointer_to(page + keys, tl.uint8) + (head * WIDTH + own) * (BLOCK * KEY_BITS // 8)
            scales = pointer_to(page + key_ranges, Keys.dtype.element_ty) + head * (2 * WIDTH) + own
            key = tl.trans(_decoded(key_codes, scales, scales + WIDTH, own < WIDTH, BLOCK, KEY_BITS, MANTISSA))
            key_at = Keys + row * keys_row + head * keys_head + places * keys_token + sizes[None, :]
            tl.store(key_at, _clamped(key, -LARGEST, LARGEST), listed & (sizes < WIDTH)[None, :])


# From packed codes to numbers, also for attention. memory/codes.py defines them.


@triton.jit
def quarters(pairs, dtype: tl.constexpr, PTX: tl.constexpr):
    """Lines of 4-bit codes, read two bytes at a time -> the even and odd codes of their first half, then their second.

    Shared memory hands a product whole tiles of such pairs, but single bytes only one by one.
    """
    if PTX:
        even, odd = tl.inline_asm_elementwise(
            "{ .reg .b32 a; prmt.b32 a, $2, $3, 0x6420; prmt.b32 $1, $2, $3, 0x7531; mov.b32 $0, a; }",
            "=r,=r,r,r", [pairs], (tl.uint8, tl.uint8), True, 4,
        )  # fmt: skip
    else:
        even, odd = pairs & 255, pairs >> 8
    early_even, late_even = _nibbles(even, dtype, PTX)
    early_odd, late_odd = _nibbles(odd, dtype, PTX)
    return early_even, early_odd, late_even, late_odd


@triton.jit
def in_order(early_even, early_odd, late_even, late_odd):
    """Four `[lines, n]`, as `quarters` parts them -> `[lines, 4 * n]`."""
    joined = tl.join(tl.join(early_even, early_odd), tl.join(late_even, late_odd))
    return tl.reshape(tl.permute(joined, (0, 3, 1, 2)), [early_even.shape[0], 4 * early_even.shape[1]])


@triton.jit
def _nibbles(codes, dtype: tl.constexpr, PTX: tl.constexpr):
    """Each byte's low and high half."""
    if PTX:
        # Converting integers is the bottleneck. As bfloat16 bits, 0x4300 | code is 128 + code.
        low, high = tl.inline_asm_elementwise(
            """{ .reg .b32 a, b, c, d, one, bias;
            mov.b32 one, 0x3f803f80; mov.b32 bias, 0xc300c300;
            prmt.b32 a, $4, 0, 0x4140; prmt.b32 b, $4, 0, 0x4342; shr.b32 c, a, 4; shr.b32 d, b, 4;
            lop3.b32 a, a, 0x000f000f, 0x43004300, 0xea; fma.rn.bf16x2 $0, a, one, bias;
            lop3.b32 b, b, 0x000f000f, 0x43004300, 0xea; fma.rn.bf16x2 $1, b, one, bias;
            lop3.b32 c, c, 0x000f000f, 0x43004300, 0xea; fma.rn.bf16x2 $2, c, one, bias;
            lop3.b32 d, d, 0x000f000f, 0x43004300, 0xea; fma.rn.bf16x2 $3, d, one, bias; }""",
            "=r,=r,=r,=r,r", [codes], (tl.bfloat16, tl.bfloat16), True, 4,
        )  # fmt: skip
    else:
        low, high = _whole(codes & 15, dtype), _whole(codes >> 4, dtype)
    return low, high


@triton.jit
def numbers(codes, plane, dtype: tl.constexpr, BITS: tl.constexpr, MANTISSA: tl.constexpr):
    """Each byte's code number `plane`, counted from its low bits."""
    wide = codes.to(tl.uint16)
    if MANTISSA > 0:  # read as a half, which leaves out a power of two
        half = (((wide & 0x7F) << (10 - MANTISSA)) | ((wide & 0x80) << 8)).to(tl.uint16).to(tl.float16, bitcast=True)
        found = (half * (2.0 ** (16 - 2 ** (6 - MANTISSA)))).to(dtype)
    else:
        found = _whole((wide >> (plane * BITS).to(tl.uint16)) & ((1 << BITS) - 1), dtype)
    return found


@triton.jit
def _whole(level, dtype: tl.constexpr):
    """Converting integers is slow. Set into the mantissa of a power of two, a code is that power plus itself."""
    if dtype == tl.float16:
        found = (level.to(tl.uint16) | 0x6400).to(tl.uint16).to(tl.float16, bitcast=True) - 1024.0
    else:
        found = (level.to(tl.uint32) | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0
    return found.to(dtype)


@triton.jit
def rotated(lines, SIZE: tl.constexpr, ROUNDS: tl.constexpr):
    """The Hadamard rotation of each run of `2 ** ROUNDS` among the `SIZE` numbers in `lines`, by butterflies."""
    is_second = tl.arange(0, 2)[None, :, None] == 1
    turned = lines
    for level in tl.static_range(ROUNDS):
        pairs = tl.reshape(turned, [SIZE // (2 << level), 2, 1 << level])
        turned = tl.sum(pairs, 1)[:, None, :] - tl.where(is_second, 2 * pairs, 0.0)
    return tl.reshape(turned, lines.shape) * (0.5 ** (ROUNDS / 2))
