"""Up to some dozens of rows times a weight matrix. Two kernels share the frame, and differ in their tiles."""

from collections.abc import Iterator
from typing import Any

from llvmlite import ir

from cachekit.kernels.emit import F32, I32, I64, VOID, Code, Matrix, Value, Variable, totals
from cachekit.kernels.interface import (
    ITEM_SIZES,
    LINEAR_ARGUMENTS,
    LINEAR_FIELDS,
    LINEAR_STEP,
    LinearRowsVariant,
    LinearVariant,
)

_AHEAD = 2048  # bytes to prefetch beyond the next lines of weights
_UNROLLED = 8  # inputs


def build(variant: LinearVariant | LinearRowsVariant, wide: bool) -> ir.Module:
    """`wide` is for AVX-512."""
    module = ir.Module()
    code = Code(module, "worker")
    args = code.fields(LINEAR_FIELDS)
    kind: Any = _FewRows if isinstance(variant, LinearVariant) else _ManyRows
    tiles = kind(code, variant, args, wide)
    task, each = Variable(code.take_next(code.argument)), tiles.outputs_a_task
    with code.repeat(task, (args.outputs + (each - 1)) // each) as index:
        with code.loop(index * each, (index * each + each).at_most(args.outputs), tiles.together) as first:
            tiles.multiply(first)
        task.set(code.take_next(code.argument))
    code.ir.ret_void()

    entry = Code(module, "run", I64)
    entry.copy_arguments(LINEAR_ARGUMENTS.size)
    args = entry.fields(LINEAR_FIELDS)
    memory, inputs = tiles.reorder_input(entry, args)
    entry.store(entry.argument + 8 * LINEAR_FIELDS.index("input"), inputs)
    entry.run_team(code.function, args.team, args.threads)
    entry.call("free", VOID, memory)
    entry.ir.ret(I64(0))
    return module


def _as_floats(code: Code, address: Value, dtype: str, lanes: int) -> Iterator[Value]:
    """`LINEAR_STEP` numbers in float32. Of bfloat16 it takes even and odd ones apart, which needs no shuffle."""
    for at in range(0, LINEAR_STEP, 2 * lanes if dtype == "bfloat16" else lanes):
        if dtype == "bfloat16":
            pairs = code.load(address + 2 * at, I32, lanes)
            yield from ((pairs << 16).to("bitcast", F32), (pairs & -(2**16)).to("bitcast", F32))
        else:
            yield code.read(address + at * ITEM_SIZES[dtype], dtype, lanes)


class _FewRows:
    """Runs at the speed at which the weights can be read.

    Some outputs share each load of the input. The rows take `turns`, so that their sums fit in the registers.
    """

    outputs_a_task = 64

    def __init__(self, code: Code, variant: LinearVariant, args: Any, wide: bool) -> None:
        self.code, self.variant, self.args, self.lanes = code, variant, args, 16 if wide else 8
        # Zen 3 reads these fastest as one stream, and with its own prefetch.
        self.streams = (variant.rows, variant.dtype, wide) == (1, "float32", False)
        self.together = 1 if self.streams else 2
        self.turns = -(-variant.rows * self.together // (24 if wide else 12))
        self.chains = LINEAR_STEP // self.lanes if variant.rows == 1 else 1  # of sums, or each would wait for the last

    def reorder_input(self, code: Code, args: Any) -> tuple[Value, Value]:
        """The memory to free, and in it the input in float32, in the order in which the workers read it."""
        variant, lanes = self.variant, self.lanes
        memory = code.allocate(args.inputs * (4 * variant.rows) + 64)
        inputs = (memory + 63) & -64
        with code.loop(0, args.inputs, LINEAR_STEP) as at, code.loop(0, variant.rows) as row:
            address = args.input + (row * args.inputs + at) * ITEM_SIZES[variant.dtype]
            for number, part in enumerate(_as_floats(code, address, variant.dtype, lanes)):
                code.store(inputs + (at * variant.rows + row * LINEAR_STEP + number * lanes) * 4, part)
        return memory, inputs

    def multiply(self, first: Value) -> None:
        for turn in range(self.turns):
            self._take_turn(first, turn)

    def _take_turn(self, first: Value, turn: int) -> None:
        code, variant, args, lanes = self.code, self.variant, self.args, self.lanes
        dtype, size, rows = variant.dtype, ITEM_SIZES[variant.dtype], range(turn, variant.rows, self.turns)
        outputs = [(first + offset).at_most(args.outputs - 1) for offset in range(self.together)]
        lines = [args.weight + output * args.inputs * size for output in outputs]
        sums = [[[Variable(code.zeros(lanes)) for _ in range(self.chains)] for _ in outputs] for _ in rows]
        share = -(-self.together * size // self.turns)  # so that memory is kept busy evenly
        upcoming = lines[0] + args.inputs * (self.together * size + turn * share) + _AHEAD
        with code.loop(0, args.inputs, LINEAR_STEP) as at:
            if not self.streams:
                code.prefetch(upcoming + at * share, LINEAR_STEP * share)
            parts = zip(*(_as_floats(code, line + at * size, dtype, lanes) for line in lines), strict=True)
            for number, weights in enumerate(parts):
                for row, own in zip(rows, sums, strict=True):
                    place = at * variant.rows + (row * LINEAR_STEP + number * lanes)
                    inputs = code.load(args.input + place * 4, F32, lanes)
                    for chains, weight in zip(own, weights, strict=True):
                        chains[number % self.chains].add(weight * inputs)
        for row, own in zip(rows, sums, strict=True):
            results = totals([sum((chain.get() for chain in rest), head.get()) for head, *rest in own])
            for lane, output in enumerate(outputs):
                bias = code.read(args.bias + output * size, dtype, 0) if variant.bias else 0.0
                code.write(args.output + (args.outputs * row + output) * size, dtype, results.lane(lane) + bias)


def _transposed(lines: list[Value]) -> list[Value]:
    """Interleaving the two halves, as often as it takes to halve them down to one, transposes a square."""
    size, half = len(lines), len(lines) // 2
    picks = [[start + at + side for at in range(half) for side in (0, size)] for start in (0, half)]
    for _ in range(size.bit_length() - 1):
        lines = [a.lanes(pick, b) for a, b in zip(lines[:half], lines[half:], strict=True) for pick in picks]
    return lines


class _ManyRows:
    """For a step of many requests. A tile is two vectors of rows by as many outputs as leave their sums in registers.

    A BLAS first copies the weights into an order that suits it, which pays only for hundreds of rows. Here the input is
    reordered instead: a vector holds one number of several rows, and each weight is read where it lies.
    """

    outputs_a_task = 48

    def __init__(self, code: Code, variant: LinearRowsVariant, args: Any, wide: bool) -> None:
        self.code, self.variant, self.args, self.size = code, variant, args, ITEM_SIZES[variant.dtype]
        self.lanes, self.together = (16, 12) if wide else (8, 6)
        self.results = Matrix(code, self.together, 2 * self.lanes)
        number = code.take_next(code.argument + 8 * LINEAR_FIELDS.index("next_thread"))
        self.spare = args.input - (number + 1) * args.inputs * (4 * self.together)

    def reorder_input(self, code: Code, args: Any) -> tuple[Value, Value]:
        """The memory to free, and in it the input in float32, as `[rows / lanes, inputs, lanes]`."""
        lanes, spare = self.lanes, args.threads * args.inputs * (4 * self.together)  # the workers' own comes first
        memory = code.allocate(spare + (args.rows + lanes) * args.inputs * 4 + 64)
        inputs = ((memory + 63) & -64) + spare
        with code.loop(0, args.rows, lanes) as first, code.loop(0, args.inputs, lanes) as at:
            places = [(first + row).at_most(args.rows - 1) * args.inputs + at for row in range(lanes)]
            lines = [code.read(args.input + place * self.size, self.variant.dtype, lanes) for place in places]
            for number, line in enumerate(_transposed(lines)):
                code.store(inputs + (first * args.inputs + (at + number) * lanes) * 4, line)
        return memory, inputs

    def multiply(self, first: Value) -> None:
        code, args, lanes = self.code, self.args, self.lanes
        outputs = [(first + offset).at_most(args.outputs - 1) for offset in range(self.together)]
        lines = [args.weight + output * args.inputs * self.size for output in outputs]
        upcoming = lines[-1] + args.inputs * self.size
        if self.variant.dtype != "float32":  # converted once, for all rows
            given, lines = lines, [self.spare + args.inputs * (4 * offset) for offset in range(self.together)]
            with code.loop(0, args.inputs, lanes) as at:
                for source, line in zip(given, lines, strict=True):
                    code.store(line + at * 4, code.read(source + at * self.size, self.variant.dtype, lanes))
        with code.loop(0, args.rows, 2 * lanes) as row:
            with code.ir.if_else((args.rows - row > lanes).raw) as branches:
                for vectors, branch in zip((2, 1), branches, strict=True):
                    with branch:
                        self._add_up(lines, upcoming, row, vectors)
            self._write(outputs, row)

    def _add_up(self, lines: list[Value], upcoming: Value, row: Value, vectors: int) -> None:
        code, args, lanes = self.code, self.args, self.lanes
        starts = [args.input + (row + number * lanes) * args.inputs * 4 for number in range(vectors)]
        sums = [[Variable(code.zeros(lanes)) for _ in starts] for _ in lines]
        with code.loop(0, args.inputs, _UNROLLED) as step:
            code.prefetch(upcoming + step * (self.together * self.size), _UNROLLED * self.together * self.size)
            for at in (step + offset for offset in range(_UNROLLED)):
                inputs = [code.load(start + at * (4 * lanes), F32, lanes) for start in starts]
                for line, own in zip(lines, sums, strict=True):
                    weight = code.load(line + at * 4, F32).spread(lanes)
                    for total, values in zip(own, inputs, strict=True):
                        total.add(weight * values)
        for offset, own in enumerate(sums):
            for number, total in enumerate(own):
                self.results.set(offset, total.get(), number * lanes)

    def _write(self, outputs: list[Value], first: Value) -> None:
        code, args, dtype = self.code, self.args, self.variant.dtype
        biases = [code.read(args.bias + output * self.size, dtype, 0) for output in outputs if self.variant.bias]
        with code.loop(0, (args.rows - first).at_most(2 * self.lanes)) as row:
            for offset, output in enumerate(outputs):
                result = self.results.get(offset, row, 0)
                address = args.output + ((first + row) * args.outputs + output) * self.size
                code.write(address, dtype, result + biases[offset] if biases else result)
