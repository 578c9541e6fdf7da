"""A thin layer over llvmlite's builder, so that the kernels read as arithmetic."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from typing import Any

from llvmlite import binding, ir

from cachekit.kernels.interface import TABLE_HEADER, Failure

F32, F16 = ir.FloatType(), ir.HalfType()
I1, I8, I16, I32, I64 = map(ir.IntType, (1, 8, 16, 32, 64))
VOID = ir.VoidType()
_TO_EXPONENT = 1.5 * 2**23 + 127  # adding it rounds to a whole number, and leaves that, biased, in the lowest bits
Operand = Any  # a Value, or a Python number that takes the other operand's type


def _binary(for_floats: str | None, for_ints: str) -> Any:
    def apply(self: "Value", other: Operand) -> "Value":
        left, right = self.aligned(other)
        if left.is_float:
            assert for_floats
            return self.wrap(getattr(self.code.ir, for_floats)(left.raw, right.raw, flags=self.code.flags))
        return self.wrap(getattr(self.code.ir, for_ints)(left.raw, right.raw))

    return apply


def _comparison(sign: str) -> Any:
    def apply(self: "Value", other: Operand) -> "Value":
        left, right = self.aligned(other)
        compare = self.code.ir.fcmp_ordered if left.is_float else self.code.ir.icmp_signed
        return self.wrap(compare(sign, left.raw, right.raw))

    return apply


class Value:
    """A scalar or a vector of any width; LLVM splits it into the processor's registers. Addresses are 64-bit ints."""

    def __init__(self, code: "Code", raw: Any) -> None:
        self.code, self.raw = code, raw
        self.width: int = getattr(raw.type, "count", 0)
        self.element = raw.type.element if self.width else raw.type
        self.is_float = self.element in (F32, F16)

    def wrap(self, raw: Any) -> "Value":
        return Value(self.code, raw)

    def aligned(self, other: Operand) -> tuple["Value", "Value"]:
        if not isinstance(other, Value):
            other = self.code.constant(self.element, other)
        width = self.width or other.width
        return self.spread(width), other.spread(width)

    __add__, __sub__, __mul__ = _binary("fadd", "add"), _binary("fsub", "sub"), _binary("fmul", "mul")
    __truediv__, __floordiv__, __mod__ = _binary("fdiv", "sdiv"), _binary(None, "sdiv"), _binary(None, "srem")
    __and__, __or__, __xor__ = _binary(None, "and_"), _binary(None, "or_"), _binary(None, "xor")
    __lshift__, __rshift__ = _binary(None, "shl"), _binary(None, "lshr")
    __lt__, __gt__, __ge__, equals = _comparison("<"), _comparison(">"), _comparison(">="), _comparison("==")

    def pick(self, if_true: "Value", if_false: Operand) -> "Value":
        first, second = if_true.spread(self.width).aligned(if_false)
        return self.wrap(self.code.ir.select(self.raw, first.raw, second.raw))

    def at_least(self, other: Operand) -> "Value":
        own, other = self.aligned(other)
        return (own < other).pick(other, own)

    def at_most(self, other: Operand) -> "Value":
        own, other = self.aligned(other)
        return (own > other).pick(other, own)

    def to(self, conversion: str, element: Any) -> "Value":
        return self.wrap(getattr(self.code.ir, conversion)(self.raw, vector(element, self.width)))

    def spread(self, width: int) -> "Value":
        if self.width or not width:
            return self
        return self.wrap(
            self.code.ir.insert_element(ir.Constant(vector(self.element, 1), None), self.raw, I32(0))
        ).lanes([0] * width)

    def lanes(self, indices: Iterable[int], following: "Value | None" = None) -> "Value":
        """The chosen lanes of this vector followed by another, or by zeros."""
        chosen = [I32(index) for index in indices]
        rest = ir.Constant(self.raw.type, None) if following is None else following.raw
        return self.wrap(self.code.ir.shuffle_vector(self.raw, rest, ir.Constant(vector(I32, len(chosen)), chosen)))

    def padded(self, width: int) -> "Value":
        """Filled up with zeros."""
        return self.lanes(min(lane, self.width) for lane in range(width))

    def lane(self, index: int) -> "Value":
        return self.wrap(self.code.ir.extract_element(self.raw, I32(index)))

    def total(self) -> "Value":
        name, zero = f"llvm.vector.reduce.fadd.v{self.width}f32", self.code.constant(F32, 0)
        return self.code.call(name, F32, zero, self, fastmath=["reassoc"])

    def largest(self) -> "Value":
        value = self
        while value.width > 1:
            half = (value.width + 1) // 2
            value = value.lanes(range(half)).at_least(value.lanes(range(value.width - half, value.width)))
        return value.lane(0)

    def any(self) -> "Value":
        return self.code.call(f"llvm.vector.reduce.or.v{self.width}i1", I1, self)

    def cast(self, element: Any) -> "Value":
        """The same bits, as integers of another size."""
        return self.wrap(
            self.code.ir.bitcast(self.raw, vector(element, self.width * self.element.width // element.width))
        )

    def rounded(self) -> "Value":
        """To the nearest 32-bit integers."""
        return self.code.call(f"llvm.lrint.v{self.width}i32.v{self.width}f32", vector(I32, self.width), self)

    def bfloat16_bits(self) -> "Value":
        """Of the nearest such numbers, with ties to even, in the low halves of 32-bit integers."""
        bits = self.to("bitcast", I32)
        return self.equals(self).pick((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)

    def pair_products(self, other: "Value") -> "Value":
        """Each 32-bit lane is two 16-bit integers. Multiplies those by the other's, and adds the two products."""
        own, other = self.aligned(other)
        if self.width > (16 if has_instructions("avx512bw") else 8):
            halves = range(self.width // 2), range(self.width // 2, self.width)
            first, second = (own.lanes(half).pair_products(other.lanes(half)) for half in halves)
            return first.lanes(range(self.width), second)
        name = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[self.width]
        return self.code.call(f"llvm.x86.{name}", self.raw.type, own.cast(I16), other.cast(I16))

    def sqrt(self) -> "Value":
        return self.code.call(f"llvm.sqrt.v{self.width}f32", self.raw.type, self)

    def exp(self) -> "Value":
        """For arguments up to 0. Splits off a power of two and takes a polynomial of the rest."""
        clamped = self.at_least(-88.0)  # where the power's bits are those of 0
        shifted = clamped * 1.4426950408889634 + _TO_EXPONENT
        whole = shifted - _TO_EXPONENT
        rest = clamped - whole * 0.693359375 + whole * 2.1219444005e-4
        series = rest * (1 / 720) + 1 / 120
        for coefficient in (1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
            series = series * rest + coefficient
        return series * (shifted.to("bitcast", I32) << 23).to("bitcast", F32)

    def rotated(self) -> "Value":
        """As `memory.codes.rotate`, which is its own inverse."""
        size, step = self.width & -self.width, 1
        value = self * size**-0.5
        while step < size:
            signs = self.code.constant(F32, [-1.0 if lane & step else 1.0 for lane in range(self.width)])
            value, step = value * signs + value.lanes(lane ^ step for lane in range(self.width)), step * 2
        return value

    def tanh(self) -> "Value":
        negative = self < 0
        decay = (negative.pick(self, self * -1) * 2).exp()
        size = (decay * -1 + 1) / (decay + 1)
        return negative.pick(size * -1, size)


class Variable:
    def __init__(self, initial: Value) -> None:
        self.code = initial.code
        with self.code.ir.goto_entry_block():
            self.slot = self.code.ir.alloca(initial.raw.type)
        self.set(initial)

    def get(self) -> Value:
        return Value(self.code, self.code.ir.load(self.slot))

    def set(self, value: Value) -> None:
        self.code.ir.store(value.raw, self.slot)

    def add(self, value: Operand) -> None:
        self.set(self.get() + value)

    def add_pairs(self, left: Value, right: Value) -> None:
        """Each of their 16 lanes is two bfloat16 numbers, whose two products are added. See `multiplies_pairs`."""
        total = self.get()
        self.set(self.code.call("llvm.x86.avx512bf16.dpbf16ps.512", total.raw.type, total, *left.aligned(right)))


class Matrix:
    """Scratch memory for `rows` vectors of `width` numbers, or for scalars if that is 0. A loop may choose the row.

    It lies on the stack, unless it is given a `start`.
    """

    def __init__(self, code: "Code", rows: int, width: int = 0, element: Any = F32, start: Value | None = None) -> None:
        self.code, self.width, self.element = code, width, element
        self.size = 4 if element == F32 else element.width // 8
        self.stride = -(-width * self.size // 64) * 64 or self.size
        self.start = start or code.scratch(-(-rows * self.stride // 4))

    def address(self, row: Operand, column: Operand = 0) -> Value:
        return self.start + row * self.stride + column * self.size

    def get(self, row: Operand, column: Operand = 0, width: int | None = None) -> Value:
        return self.code.load(self.address(row, column), self.element, self.width if width is None else width)

    def set(self, row: Operand, value: Value, column: Operand = 0) -> None:
        self.code.store(self.address(row, column), value)


class Code:
    """The body of one function, which takes an address."""

    def __init__(self, module: Any, name: str, result: Any = VOID) -> None:
        self.module = module
        self.flags = ["contract"]  # a product and a sum may become one instruction, which rounds once
        self.function = ir.Function(module, ir.FunctionType(result, [I64]), name)
        self.ir = ir.IRBuilder(self.function.append_basic_block())
        self.ir.branch(body := self.function.append_basic_block())
        self.ir.position_at_end(body)
        self.argument = Value(self, self.function.args[0])

    def constant(self, element: Any, number: float | list[Any]) -> Value:
        if isinstance(number, list):
            return Value(self, ir.Constant(vector(element, len(number)), [element(item) for item in number]))
        return Value(self, element(number))

    def zeros(self, width: int) -> Value:
        return self.constant(F32, 0).spread(width)

    def pointer(self, address: Value, kind: Any) -> Any:
        return self.ir.inttoptr(address.raw, kind.as_pointer())

    def load(self, address: Value, element: Any, width: int = 0) -> Value:
        return Value(self, self.ir.load(self.pointer(address, vector(element, width)), align=1))

    def load_where(self, address: Value, element: Any, wanted: Value) -> Value:
        """Reads only the wanted lanes, so the others may lie outside the buffer."""
        kind, suffix = vector(element, wanted.width), "f32" if element == F32 else str(element)
        pointer, zeros = Value(self, self.pointer(address, I8)), Value(self, ir.Constant(kind, None))
        return self.call(
            f"llvm.masked.load.v{wanted.width}{suffix}.p0", kind, pointer, self.constant(I32, 1), wanted, zeros
        )

    def store(self, address: Value, value: Value) -> None:
        self.ir.store(value.raw, self.pointer(address, value.raw.type), align=1)

    def read(self, address: Value, dtype: str, width: int) -> Value:
        """Load numbers of a torch type as float32."""
        if dtype == "bfloat16":
            return (self.load(address, I16, width).to("zext", I32) << 16).to("bitcast", F32)
        return self.load(address, F16, width).to("fpext", F32) if dtype == "float16" else self.load(address, F32, width)

    def write(self, address: Value, dtype: str, value: Value) -> None:
        if dtype == "bfloat16":
            value = value.bfloat16_bits().to("trunc", I16)
        self.store(address, value.to("fptrunc", F16) if dtype == "float16" else value)

    def copy_arguments(self, nbytes: int) -> None:
        """Go on with a copy of the block of arguments, as the caller's must not be written to."""
        given, self.argument = self.argument, self.scratch(-(-nbytes // 4))
        self.store(self.argument, self.load(given, I8, nbytes))

    def fields(self, ints: Sequence[str], floats: Sequence[str] = (), offset: Operand = 0) -> Any:
        """The block of arguments, by name."""
        start = self.argument + offset
        values = {name: self.load(start + 8 * index, I64) for index, name in enumerate(ints)}
        values |= {name: self.load(start + (8 * len(ints) + 4 * i), F32) for i, name in enumerate(floats)}
        return SimpleNamespace(**values)

    def table_row(self, table: Value, row_length: Value, row: Value) -> Any:
        """One row of a table of pages. `pages` is the address of their addresses."""
        start = table + row * row_length * 8
        low, high, base = (self.load(start + 8 * index, I64) for index in range(TABLE_HEADER))
        return SimpleNamespace(low=low, high=high, base=base, pages=start + 8 * TABLE_HEADER)

    def run_team(self, worker: Any, team: Value, threads: Value) -> None:
        """Run `worker` on the same arguments in each thread, through OpenMP's entry at address `team`."""
        with self.ir.if_else((threads > 1).raw) as (many, one):
            with many:
                start = self.pointer(team, ir.FunctionType(VOID, [worker.type, I64, I32, I32]))
                self.ir.call(start, [worker, self.argument.raw, threads.to("trunc", I32).raw, I32(0)])
            with one:
                self.ir.call(worker, [self.argument.raw])

    def prefetch(self, address: Value, nbytes: int, locality: int = 2) -> None:
        for offset in range(0, nbytes, 64):
            pointer = Value(self, self.pointer(address + offset, I8))
            self.call("llvm.prefetch.p0", VOID, pointer, *(self.constant(I32, n) for n in (0, locality, 1)))

    def forget_loads(self) -> None:
        """Or LLVM would keep what is read again in registers, and run out of those."""
        self.ir.asm(ir.FunctionType(VOID, []), "", "~{memory}", [], side_effect=True)

    def scratch(self, floats: int) -> Value:
        with self.ir.goto_entry_block():
            slot = self.ir.alloca(ir.ArrayType(F32, floats))
            slot.align = 64
            return Value(self, self.ir.ptrtoint(slot, I64))

    def call(self, name: str, result: Any, *arguments: Value, **options: Any) -> Value:
        kind = ir.FunctionType(result, [argument.raw.type for argument in arguments])
        function = self.module.globals.get(name) or ir.Function(self.module, kind, name)
        return Value(self, self.ir.call(function, [argument.raw for argument in arguments], **options))

    def allocate(self, nbytes: Value) -> Value:
        """From `malloc`. If that fails, the function returns."""
        memory = self.call("malloc", I64, nbytes)
        with self.ir.if_then(memory.equals(0).raw):
            self.ir.ret(I64(Failure.NO_MEMORY.value))
        return memory

    def take_next(self, counter: Value) -> Value:
        return Value(self, self.ir.atomic_rmw("add", self.pointer(counter, I64), I64(1), "monotonic"))

    @contextmanager
    def repeat(self, index: Variable, stop: Operand) -> Iterator[Value]:
        """While `index < stop`; the body moves the index."""
        test, body, after = (self.function.append_basic_block() for _ in range(3))
        self.ir.branch(test)
        self.ir.position_at_end(test)
        self.ir.cbranch((index.get() < stop).raw, body, after)
        self.ir.position_at_end(body)
        yield index.get()
        self.ir.branch(test)
        self.ir.position_at_end(after)

    @contextmanager
    def loop(self, start: Operand, stop: Operand, step: int = 1) -> Iterator[Value]:
        index = Variable(start if isinstance(start, Value) else self.constant(I64, start))
        with self.repeat(index, stop) as value:
            yield value
            index.add(step)


def add_entry(module: Any, worker: Code, fields: Sequence[str], nbytes: int) -> None:
    """Add `run`, which has a team of threads call `worker` on a copy of its arguments."""
    entry = Code(module, "run", I64)
    entry.copy_arguments(nbytes)
    args = entry.fields(fields)
    entry.run_team(worker.function, args.team, args.threads)
    entry.ir.ret(I64(0))


def totals(lines: list[Value]) -> Value:
    """Lane `i` is the sum of line `i`, of up to 4, in the same order however many they are.

    Most steps stay within groups of four lanes, which is cheap.
    """
    width, count, lines = lines[0].width, len(lines), (lines * 4)[:4]
    for picks in ((0, width, 1, width + 1), (0, 1, width, width + 1)):
        low, high = ([start + pick + shift for start in range(0, width, 4) for pick in picks] for shift in (0, 2))
        lines = [a.lanes(low, b) + a.lanes(high, b) for a, b in zip(lines[::2], lines[1::2], strict=True)]
    (total,) = lines
    while (half := total.width // 2) >= 4:
        total = total.lanes(range(half)) + total.lanes(range(half, 2 * half))
    return total.lanes(range(count))


def transposed(lines: list[Value]) -> list[Value]:
    """Interleaving the two halves, as often as it takes to halve them down to one, transposes a square."""
    size, half = len(lines), len(lines) // 2
    picks = [[start + at + side for at in range(half) for side in (0, size)] for start in (0, half)]
    for _ in range(size.bit_length() - 1):
        lines = [a.lanes(pick, b) for a, b in zip(lines[:half], lines[half:], strict=True) for pick in picks]
    return lines


def fitting(width: int, copies: int, wide: bool) -> int:
    """The widest even share of `width` of which `copies` running sums stay in the registers."""
    while width * copies > (384 if wide else 96) and width % 16 == 0:
        width //= 2
    return width


@cache
def has_instructions(feature: str) -> bool:
    return bool(binding.get_host_cpu_features().get(feature))


def multiplies_pairs() -> bool:
    """Whether bfloat16 is multiplied faster in pairs than as float32. Where there is AMX, that was not measured."""
    return has_instructions("avx512bf16") and not has_instructions("amx-bf16")


def vector(element: Any, width: int) -> Any:
    return ir.VectorType(element, width) if width else element
