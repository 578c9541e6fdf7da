"""Packs blocks as `memory.blocks.pack` does with the native backend. A task is one head of one block.

Each lane of a vector holds one line, so that a line's sums never have to cross lanes.
"""

from math import gcd
from typing import Any

import torch
from llvmlite import ir

from cachekit.kernels.emit import F32, I8, I32, Code, Matrix, Value, Variable, add_entry
from cachekit.kernels.interface import ITEM_SIZES, PACK_ARGUMENTS, PACK_FIELDS, PackVariant

_ROUNDER = 1.5 * 2**23  # adding it rounds to a whole number, and leaves that in the lowest bits


def build(variant: PackVariant, wide: bool) -> ir.Module:
    module = ir.Module()
    code = Code(module, "worker")
    args = code.fields(PACK_FIELDS)
    task = Variable(code.take_next(code.argument))
    with code.repeat(task, args.blocks * args.heads) as index:
        for side in (_keys, _values):
            side(code, variant, args, index // args.heads, index % args.heads, 32 if wide else 16)
        task.set(code.take_next(code.argument))
    code.ir.ret_void()
    add_entry(module, code, PACK_FIELDS, PACK_ARGUMENTS.size)
    return module


def _counts(code: Code, args: Any, block: Value, token: Value) -> Value:
    return code.load(args.counted + block * args.counted_block + token, I8) > 0


def _keys(code: Code, variant: PackVariant, args: Any, block: Value, head: Value, lanes: int) -> None:
    """A line is one channel. Tokens that do not count take the mean of the others."""
    tokens, width, size = variant.blocks.tokens, variant.key_width, ITEM_SIZES[variant.dtype]
    lines = _Lines(code, width, tokens, gcd(width, lanes), variant.blocks.key_bits, variant.dtype)
    start, output = args.keys + block * args.keys_block + head * args.keys_head, args.output + block * args.output_block
    with code.loop(0, width, lines.lanes) as first:
        mean, count = Variable(code.zeros(lines.lanes)), Variable(code.zeros(0))
        with code.loop(0, tokens) as token, code.ir.if_then(_counts(code, args, block, token).raw):
            keys = code.read(start + token * args.keys_token + first * size, variant.dtype, lines.lanes)
            lines.numbers.set(token, keys)
            mean.add(keys * (1 / tokens))
            count.add(1 / tokens)
        with code.loop(0, tokens) as token, code.ir.if_then(_counts(code, args, block, token).equals(0).raw):
            lines.numbers.set(token, mean.get() / count.get().at_least(1 / tokens))
        lines.encode(variant.key_rounds, output + args.key_codes, output + args.key_ranges, head, first)


def _values(code: Code, variant: PackVariant, args: Any, block: Value, head: Value, lanes: int) -> None:
    """A line is one group of a token's channels, rotated. Tokens that do not count are zeros."""
    tokens, channels, size = variant.blocks.tokens, variant.blocks.channels, ITEM_SIZES[variant.dtype]
    lines = _Lines(code, tokens, channels, gcd(tokens, lanes), variant.blocks.value_bits, "bfloat16")
    start, parts = args.values + block * args.values_block + head * args.values_head, variant.value_width // channels
    output, rotated = args.output + block * args.output_block, Matrix(code, lines.lanes, channels)
    with code.loop(0, parts) as part, code.loop(0, tokens, lines.lanes) as first:
        with code.loop(0, lines.lanes) as lane:
            address = start + (first + lane) * args.values_token + part * (channels * size)
            values = code.read(address, variant.dtype, channels)
            rotated.set(lane, _counts(code, args, block, first + lane).pick(values, 0).rotated())
        with code.loop(0, channels) as channel:
            for own in range(lines.lanes):
                lines.numbers.set(channel, rotated.get(own, channel, 0), own)
        matrix = head * parts + part
        lines.encode(variant.value_rounds, output + args.value_codes, output + args.value_ranges, matrix, first)


class _Lines:
    """`lanes` of a matrix's `count` lines, each of `width` numbers. Their ranges are kept in `dtype`."""

    def __init__(self, code: Code, count: int, width: int, lanes: int, bits: int, dtype: str) -> None:
        self.code, self.count, self.width, self.lanes, self.bits, self.dtype = code, count, width, lanes, bits, dtype
        self.numbers, self.top = Matrix(code, width, lanes), 2**bits - 1

    def encode(self, rounds: int, codes: Value, ranges: Value, matrix: Value, first: Value) -> None:
        """As `memory.codes.encode`, for lines `first` and on of a matrix. `codes` and `ranges` are of matrix 0."""
        code, size, planes = self.code, ITEM_SIZES[self.dtype], 8 // self.bits
        line_bytes, largest = -(-self.width // planes), torch.finfo(getattr(torch, self.dtype)).max
        places = [ranges + ((matrix * 2 + side) * self.count + first) * size for side in range(2)]
        for place, numbers in zip(places, self._ranges(rounds), strict=True):
            code.write(place, self.dtype, numbers.at_least(-largest).at_most(largest))
        scale, zero = (code.read(place, self.dtype, self.lanes) for place in places)
        scale = (scale > 0).pick(scale, float("inf"))
        with code.loop(0, line_bytes) as byte:
            packed = code.constant(I32, 0).spread(self.lanes)
            for plane in range(planes):
                at = byte + plane * line_bytes
                steps = self._shifted((self.numbers.get(at.at_most(self.width - 1)) - zero) / scale)
                mask = (at < self.width).pick(code.constant(I32, self.top), 0)
                packed |= (steps.to("bitcast", I32) & mask) << self.bits * plane
            for lane in range(self.lanes):
                address = codes + (matrix * self.count + first + lane) * line_bytes + byte
                code.store(address, packed.lane(lane).to("trunc", I8))

    def _shifted(self, steps: Value) -> Value:
        return steps.at_least(0).at_most(self.top) + _ROUNDER

    def _sums(self, count: int) -> list[Variable]:
        return [Variable(self.code.zeros(self.lanes)) for _ in range(count)]

    def _ranges(self, rounds: int) -> tuple[Value, Value]:
        """As `backends.base.on_unit_range`."""
        code, numbers, unit = self.code, self.numbers, Matrix(self.code, self.width, self.lanes)
        low, high, (total,) = Variable(numbers.get(0)), Variable(numbers.get(0)), self._sums(1)
        with code.loop(1, self.width) as at:
            low.set(low.get().at_most(numbers.get(at)))
            high.set(high.get().at_least(numbers.get(at)))
        half_span = high.get() * 0.5 - low.get() * 0.5
        with code.loop(0, self.width) as at:
            unit.set(at, (numbers.get(at) * 0.5 - low.get() * 0.5) / half_span.at_least(1e-30))
            total.add(unit.get(at))
        scale, zero = self._least_squares(unit, total.get() / self.width, rounds)
        return scale * 2 * half_span, low.get() + zero * 2 * half_span

    def _least_squares(self, unit: Matrix, mean: Value, rounds: int) -> tuple[Value, Value]:
        """As `backends.native._least_squares`."""
        code = self.code
        scale, zero = Variable(mean * 0 + 1 / self.top), Variable(mean * 0)  # NaN, if any number is
        with code.loop(0, rounds) as turn:
            total, squares, products, variance = self._sums(4)
            inverse = code.constant(F32, 1) / scale.get()
            with code.loop(0, self.width) as at:
                codes = self._shifted((unit.get(at) - zero.get()) * inverse) - _ROUNDER
                centred = unit.get(at) - mean
                total.add(codes)
                squares.add(codes * codes)
                products.add(codes * centred)
                variance.add(centred * centred)
            middle = total.get() / self.width
            spread = squares.get() - total.get() * middle
            fitted = (turn < rounds - 1).pick(products.get() / spread, (variance.get() / spread).sqrt())
            scale.set((spread > 0).pick(fitted, scale.get()))
            zero.set(mean - scale.get() * middle)
        return scale.get(), zero.get()
