"""A few rows times a packed matrix, for attention. Line `i` is `codes[i] * scale[i] + zero[i]`, and is never formed."""

from math import gcd
from typing import NamedTuple

from cachekit.kernels.emit import F16, F32, I8, I16, I32, Code, Matrix, Value, Variable, fitting, has_instructions
from cachekit.kernels.interface import ITEM_SIZES, half_exponent_gap

_PIECE = 32  # bytes of a line that integer products take at a time; shorter lines are faster as floats
_TINY = 0x10000000  # the bits of a float that is far too small to matter, and safe to divide by


class Place(NamedTuple):
    """Of a block's matrices: their page, with the next one to prefetch, and two offsets in it."""

    pages: list[Value]
    codes: Value
    ranges: Value


class Product:
    """For matrices of `lines` by `width` codes.

    Codes of 4 bits or fewer are multiplied as integers, two lines in one instruction. For that each row's factors are
    rounded to 16 bits, which errs about a thousandth as much as the codes do.
    """

    def __init__(self, code: Code, rows: int, lines: int, width: int, bits: int, mantissa: int, wide: bool) -> None:
        self.code, self.rows, self.lines, self.width = code, rows, lines, width
        self.bits, self.mantissa, self.wide, self.planes = bits, mantissa, wide, 8 // bits
        self.line_bytes = -(-width // self.planes)
        self.in_integers = bits <= 4 and lines % 4 == width % (_PIECE * self.planes) == 0 and has_instructions("avx2")
        self.turns = 2 if wide else 4  # each takes every second or fourth byte of a piece
        self.factors = Matrix(code, rows, lines, I16 if self.in_integers else F32)
        self.units, self.offsets = Matrix(code, rows), Matrix(code, rows)
        self.sums = Matrix(code, rows, self.line_bytes * self.planes)

    def run(self, left: Matrix, place: Place, matrix: Value, dtype: str) -> None:
        pages, codes, ranges = place
        code, lines, range_bytes = self.code, self.lines, self.lines * ITEM_SIZES[dtype]
        codes, next_codes = (page + codes + matrix * (lines * self.line_bytes) for page in pages)
        ranges, next_ranges = (page + ranges + matrix * (2 * range_bytes) for page in pages)
        with code.loop(0, self.rows) as row:
            share = -(-2 * range_bytes // (64 * self.rows)) * 64
            code.prefetch(next_ranges + row * share, share)
            scale, zero = code.read(ranges, dtype, lines), code.read(ranges + range_bytes, dtype, lines)
            factors = left.get(row) * (scale * half_exponent_gap(self.mantissa) if self.mantissa else scale)
            offsets = left.get(row) * zero
            if self.in_integers:
                factors, offsets = self._rounded(row, factors, offsets)
            self.factors.set(row, factors)
            self.offsets.set(row, offsets.total())
        (self._integer_sums if self.in_integers else self._float_sums)(codes, next_codes)

    def result(self, row: Value) -> Value:
        """Its lanes are not yet `in_order`, which a sum of many results needs only once."""
        return self.sums.get(row, 0, self.width) + self.offsets.get(row)

    def in_order(self, result: Value) -> Value:
        if not self.in_integers:
            return result
        places = [byte % self.turns * (_PIECE // self.turns) + byte // self.turns for byte in range(_PIECE)]
        return result.lanes(start + place for start in range(0, self.width, _PIECE) for place in places)

    def _rounded(self, row: Value, factors: Value, offsets: Value) -> tuple[Value, Value]:
        """What rounding takes from a factor goes to its offset, as if the line's codes were all the middle one."""
        limit = min(2**15 - 1, 2**31 // (256 * self.lines))  # so that no sum overflows
        # Compared as integers, so that a NaN is the largest and reaches the result.
        largest = (factors.to("bitcast", I32) & 0x7FFFFFFF).largest().at_least(_TINY).to("bitcast", F32)
        self.units.set(row, unit := largest * (1 / limit))
        steps = factors * (self.code.constant(F32, limit) / largest)
        whole = steps.rounded()
        offsets += (steps - whole.to("sitofp", F32)) * (unit * ((2**self.bits - 1) / 2))
        # Clamping first makes the cut one instruction.
        return whole.at_least(-(2**15)).at_most(2**15 - 1).to("trunc", I16), offsets

    def _integer_sums(self, codes: Value, next_codes: Value) -> None:
        code, count = self.code, _PIECE // self.turns
        masks = [(2**self.bits - 1 << shift) * 0x10001 for shift in range(0, 8, self.bits)]
        together = 2 if self.wide and self.rows * self.planes <= 8 else 1  # turns whose sums fit in the registers
        with code.loop(0, self.line_bytes, _PIECE) as byte, code.loop(0, self.turns, together) as turn:
            zeros, place = code.constant(I32, 0).spread(count), byte + turn * count
            sums = [[[Variable(zeros) for _ in masks] for _ in range(self.rows)] for _ in range(together)]
            with code.loop(0, self.lines, 4) as first:
                code.prefetch(next_codes + place * self.lines + first * (count * together), 4 * count * together)
                for line in (first, first + 2):
                    pairs = self._pairs(codes + line * self.line_bytes + byte + turn)
                    for later, own_sums in enumerate(sums):
                        planes = [(pairs >> 8 * later) & mask for mask in masks]
                        for row, own in enumerate(own_sums):
                            factors = code.load(self.factors.address(row, line), I32)
                            for total, plane in zip(own, planes, strict=True):
                                total.add(plane.pair_products(factors))
            for later, own_sums in enumerate(sums):
                for row, own in enumerate(own_sums):
                    totals = [total.get().to("sitofp", F32) for total in own]
                    self._keep(row, totals, place + later * count, self.units.get(row))

    def _pairs(self, start: Value) -> Value:
        """32-bit lanes whose halves begin with a byte of one line, and with the same byte of the next.

        It reads up to 3 bytes past a line. A page has room for that, as ranges follow the codes.
        """
        code, words = self.code, _PIECE // 2
        if not self.wide:  # one blend, where interleaving would have to cross the halves of a register
            first, second = code.load(start, I16, words), code.load(start + (self.line_bytes - 2), I16, words)
            return first.lanes((i + i % 2 * words for i in range(words)), second).cast(I32)
        if self.line_bytes == _PIECE:
            both = code.load(start, I16, 2 * words)
        else:
            both = code.load(start, I16, words).lanes(range(2 * words), code.load(start + self.line_bytes, I16, words))
        return both.lanes(i // 2 + i % 2 * words for i in range(2 * words)).cast(I32)

    def _float_sums(self, codes: Value, next_codes: Value) -> None:
        code = self.code
        # Unpacking takes registers too, which 16 of them cannot spare.
        piece = fitting(self.line_bytes, self.rows * self.planes * (1 if self.wide else 2), self.wide)
        with code.loop(0, self.line_bytes, piece) as byte:
            sums = [[Variable(code.zeros(piece)) for _ in range(self.planes)] for _ in range(self.rows)]
            with code.loop(0, self.lines) as line:
                code.prefetch(next_codes + byte * self.lines + line * piece, piece)
                planes = _numbers(code.load(codes + line * self.line_bytes + byte, I8, piece), self.bits, self.mantissa)
                for row, own in enumerate(sums):
                    for total, plane in zip(own, planes, strict=True):
                        total.add(plane * self.factors.get(row, line, 0))
            for row, own in enumerate(sums):
                self._keep(row, [total.get() for total in own], byte, code.constant(F32, 1))

    def _keep(self, row: int, planes: list[Value], place: Value, unit: Value) -> None:
        for number, plane in enumerate(planes):
            self.sums.set(row, plane * (unit * 0.5 ** (self.bits * number)), place + number * self.line_bytes)


class Dots:
    """The product with a packed matrix's transpose: each row with each of its lines."""

    def __init__(self, code: Code, rows: int, bits: int, mantissa: int) -> None:
        self.code, self.rows, self.bits, self.mantissa = code, rows, bits, mantissa

    def add(self, totals: Matrix, left: Matrix, place: Place, matrix: Value, dtype: str) -> None:
        """To `totals`, which have a column for each line."""
        code, lines, planes, size = self.code, totals.width, 8 // self.bits, ITEM_SIZES[dtype]
        nbytes, gap = -(-left.width // planes), half_exponent_gap(self.mantissa) if self.mantissa else 1
        codes = place.pages[0] + place.codes + matrix * (lines * nbytes)
        ranges = place.pages[0] + place.ranges + matrix * (2 * lines * size)
        factors, sums = Matrix(code, self.rows, nbytes * planes), Matrix(code, self.rows, lines)
        shifts = code.constant(F32, [0.5 ** (lane // nbytes * self.bits) for lane in range(factors.width)])
        with code.loop(0, self.rows) as row:
            factors.set(row, left.get(row).padded(factors.width) * shifts)
        with code.loop(0, lines) as line:
            found = _numbers(code.load(codes + line * nbytes, I8, nbytes), self.bits, self.mantissa)
            for number in range(self.rows):
                products = [own * factors.get(number, plane * nbytes, nbytes) for plane, own in enumerate(found)]
                sums.set(number, sum(products[1:], products[0]).total(), line)
        with code.loop(0, self.rows) as row, code.loop(0, lines, piece := gcd(lines, 64)) as line:
            scale, zero = (code.read(ranges + (line + start) * size, dtype, piece) for start in (0, lines))
            added = sums.get(row, line, piece) * gap * scale + zero * left.get(row).total()
            totals.set(row, totals.get(row, line, piece) + added, line)


def _numbers(codes: Value, bits: int, mantissa: int) -> list[Value]:
    """Each plane of some bytes. Higher planes are masked and not shifted, so they are too large by a power of two."""
    if mantissa:  # read as a half, which leaves out a power of two
        wide = codes.to("zext", I16)
        return [(((wide & 0x7F) << 10 - mantissa) | ((wide & 0x80) << 8)).to("bitcast", F16).to("fpext", F32)]
    return [(codes.to("zext", I32) & (2**bits - 1 << shift)).to("sitofp", F32) for shift in range(0, 8, bits)]
