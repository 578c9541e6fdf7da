"""How the linear kernel multiplies a step of the input by weights that are floats, or a quantizer's codes.

A step of a row is first `prepared`, into `size` bytes a number. `add` then adds its products to a sum for each
row and line of weights.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import product
from operator import add
from typing import Any

from cachekit.kernels.emit import F32, I8, I16, I32, Code, Value, Variable, multiplies_pairs
from cachekit.kernels.interface import CODES_STEP, ITEM_SIZES, LinearVariant

_LARGEST = 32767  # of 16-bit integers
Sums = list[list[Variable]]


class Floats:
    size, uses_wide_registers = 4, True

    def __init__(self, variant: LinearVariant, wide: bool) -> None:
        self.variant, self.lanes = variant, min(16 if wide else 8, variant.step)
        self.bits = 8 * ITEM_SIZES[variant.dtype]

    def prepared(self, code: Code, address: Value) -> Iterator[Value]:
        """In float32. Of bfloat16 it takes even and odd numbers apart, which needs no shuffle."""
        dtype, step, lanes = self.variant.dtype, self.variant.step, self.lanes
        in_pairs = dtype == "bfloat16" and step > lanes
        for at in range(0, step, lanes * (1 + in_pairs)):
            if in_pairs:
                yield (code.load(address + 2 * at, I32, lanes) << 16).to("bitcast", F32)
                yield (code.load(address + 2 * at, I32, lanes) & -(2**16)).to("bitcast", F32)
            else:
                yield code.read(address + at * ITEM_SIZES[dtype], dtype, lanes)

    def add(self, code: Code, matrix: Any, lines: list[Value], rows: list[Value], sums: Sums) -> None:
        """The step's weights begin `lines` bytes into the matrix, and its prepared input lies at `rows`."""
        parts = zip(*(self.prepared(code, matrix.weight + line) for line in lines), strict=True)
        for number, weights in enumerate(parts):
            for row, own in zip(rows, sums, strict=True):
                inputs = code.load(row + number * self.lanes * 4, F32, self.lanes)
                for total, weight in zip(own, weights, strict=True):
                    total.add(weight * inputs)
            code.forget_loads()

    def finished(self, code: Code, matrix: Any, output: Value, total: Value) -> Value:
        return total


class Pairs(Floats):
    """Multiplies bfloat16 as it is, which takes half the instructions that float32 does."""

    size = 2

    def __init__(self, variant: LinearVariant, wide: bool) -> None:
        self.variant, self.lanes, self.bits = variant, 16, variant.bits or 16

    def prepared(self, code: Code, address: Value) -> Iterator[Value]:
        return (code.load(address + 2 * at, I32, 16) for at in range(0, self.variant.step, 32))

    def add(self, code: Code, matrix: Any, lines: list[Value], rows: list[Value], sums: Sums) -> None:
        for at in range(0, self.variant.step, 32):
            weights = [self.decoded(code, matrix.weight + line + at * self.bits // 8) for line in lines]
            for row, own in zip(rows, sums, strict=True):
                inputs = code.load(row + 2 * at, I32, 16)
                for total, weight in zip(own, weights, strict=True):
                    total.add_pairs(weight, inputs)
            code.forget_loads()

    def decoded(self, code: Code, address: Value) -> Value:
        """The 32 weights that begin there."""
        return code.load(address, I32, 16)


class _Codes(Floats):
    """Multiplies 16-bit integers, which takes half the instructions that floats do. It needs AVX2.

    Each step of the input gets a scale of its own, and so keeps 15 bits of its largest number.
    """

    uses_wide_registers = False
    order: Sequence[int]  # in which `decoded` gives a step's weights

    def __init__(self, variant: LinearVariant, wide: bool) -> None:
        self.variant, self.lanes, self.bits = variant, 8, variant.bits

    def prepared(self, code: Code, address: Value) -> Iterator[Value]:
        numbers = code.read(address, self.variant.dtype, CODES_STEP).lanes(self.order)
        largest = numbers.at_least(numbers * -1).largest().at_least(1e-30)
        whole = (numbers * (code.constant(F32, _LARGEST) / largest)).rounded().to("trunc", I16)
        yield from (whole.lanes(range(at, at + 16)) for at in range(0, CODES_STEP, 16))
        yield (largest / _LARGEST + (numbers * 0).total()).spread(8)  # NaN if any number is not finite

    def add(self, code: Code, matrix: Any, lines: list[Value], rows: list[Value], sums: Sums) -> None:
        for place, line in enumerate(lines):
            weights = [own.cast(I32) for own in self.decoded(code, code.load(matrix.weight + line, I8, 8 * self.bits))]
            for row, own in zip(rows, sums, strict=True):
                products = [part.pair_products(code.load(row + 32 * n, I32, 8)) for n, part in enumerate(weights)]
                own[place].add(self.summed(code, matrix, line, products) * code.load(row + 2 * CODES_STEP, F32, 8))
            code.forget_loads()

    def decoded(self, code: Code, codes: Value) -> Iterator[Value]:
        raise NotImplementedError

    def summed(self, code: Code, matrix: Any, line: Value, products: list[Value]) -> Value:
        raise NotImplementedError


class _Bytes(_Codes):
    """int8, with a scale for each output."""

    order = range(CODES_STEP)

    def decoded(self, code: Code, codes: Value) -> Iterator[Value]:
        return (codes.lanes(range(at, at + 16)).to("sext", I16) for at in range(0, CODES_STEP, 16))

    def summed(self, code: Code, matrix: Any, line: Value, products: list[Value]) -> Value:
        return reduce(add, products).to("sitofp", F32)

    def finished(self, code: Code, matrix: Any, output: Value, total: Value) -> Value:
        dtype = self.variant.dtype
        return total * code.read(matrix.scales + output * ITEM_SIZES[dtype], dtype, 0)


class _Nibbles(_Codes):
    """Places in a table of 16 levels, with a float32 scale for each block. Two shuffles look up a level's two bytes."""

    _HALVES = tuple([start + half + n for start in (0, 16) for n in range(8)] for half in (0, 8))  # as AVX2 unpacks
    order = tuple(2 * place + nibble for nibble, places in product(range(2), _HALVES) for place in places)

    def decoded(self, code: Code, codes: Value) -> Iterator[Value]:
        levels = [round(_LARGEST * level) for level in self.variant.levels]
        tables = [code.constant(I8, [(own >> shift) & 255 for own in levels] * 2) for shift in (0, 8)]
        for nibbles in (codes >> 4, codes & 15):
            low, high = (code.call("llvm.x86.avx2.pshuf.b", codes.raw.type, table, nibbles) for table in tables)
            yield from (low.lanes((at + side for at in places for side in (0, 32)), high) for places in self._HALVES)

    def summed(self, code: Code, matrix: Any, line: Value, products: list[Value]) -> Value:
        scale = code.load(matrix.scales + line // (self.variant.block // 2) * 4, F32)
        return reduce(add, [own.to("sitofp", F32) for own in products]) * scale  # as integers they would overflow

    def finished(self, code: Code, matrix: Any, output: Value, total: Value) -> Value:
        return total / _LARGEST


class _BytePairs(Pairs):
    """int8 as bfloat16, which holds each such number exactly."""

    finished = _Bytes.finished

    def decoded(self, code: Code, address: Value) -> Value:
        numbers = code.load(address, I8, 32).to("sitofp", F32)
        return numbers.to("bitcast", I32).cast(I16).lanes(range(1, 64, 2)).cast(I32)


def weights_of(variant: LinearVariant, wide: bool) -> Floats:
    if wide and multiplies_pairs() and variant.dtype == "bfloat16" and variant.step >= 32 and variant.bits != 4:
        return (_BytePairs if variant.bits else Pairs)(variant, wide)
    return {0: Floats, 8: _Bytes, 4: _Nibbles}[variant.bits](variant, wide)
