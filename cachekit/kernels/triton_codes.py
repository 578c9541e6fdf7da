"""Packed codes to numbers, in Triton. memory/codes.py defines them."""

# mypy: disable-error-code="no-untyped-def"
# Triton reads annotations as types of its own, so only constants carry one.

import triton
import triton.language as tl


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
