"""Up to some dozens of rows times weight matrices. Four kernels share the frame, and differ in their tiles.

Up to 16 rows, an output's sum takes the same order whatever the other rows and the threads are.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

from llvmlite import ir

from cachekit.kernels.emit import F32, I8, I16, I32, I64, VOID, Code, Matrix, Value, Variable, totals, transposed
from cachekit.kernels.interface import (
    ITEM_SIZES,
    JOINED,
    LINEAR_ARGUMENTS,
    LINEAR_FIELDS,
    MATRIX_FIELDS,
    REPACKED_OUTPUTS,
    LinearVariant,
)
from cachekit.kernels.weights import Pairs, weights_of

_AHEAD = 1024  # bytes of weights to prefetch
_UNROLLED = 8  # inputs
_IN_A_ROW = 8  # neighbouring outputs in a task
_LINE = 64  # bytes in a line of the processor's cache


def build(variant: LinearVariant, wide: bool) -> ir.Module:
    """`wide` is for AVX-512."""
    module = ir.Module()
    code = Code(module, "worker")
    args = code.fields(LINEAR_FIELDS)
    args.thread = code.take_next(code.argument)
    kind: Any = Transposed if variant.transposed else FewRows if variant.rows else _ManyRows
    kind = _Repacked if variant.repacked else kind
    _take_tasks(code, args, tiles := kind(code, variant, args, wide))
    code.ir.ret_void()

    entry = Code(module, "run", I64)
    entry.copy_arguments(LINEAR_ARGUMENTS.size)
    args = entry.fields(LINEAR_FIELDS)
    with team_run(entry, code, args, tiles.input_bytes(args)) as room:
        entry.store(entry.argument + 8 * LINEAR_FIELDS.index("input"), tiles.reorder_input(entry, args, room))
    return module


@contextmanager
def team_run(entry: Code, worker: Code, args: Any, nbytes: Value | int) -> Iterator[Value]:
    """Gives the block that much memory to prepare. Then the workers run, and the entry returns."""
    memory = entry.allocate((args.threads + 1) * _LINE + nbytes)
    counters = (memory + (_LINE - 1)) & -_LINE
    with entry.loop(0, args.threads) as thread:
        entry.store(counters + thread * _LINE, entry.constant(I64, 0))
    entry.store(entry.argument + 8 * LINEAR_FIELDS.index("counters"), counters)
    yield counters + args.threads * _LINE
    entry.run_team(worker.function, args.team, args.threads)
    entry.call("free", VOID, memory)
    entry.ir.ret(I64(0))


@contextmanager
def each_task(code: Code, args: Any, tasks: Value) -> Iterator[Value]:
    """A thread reads its own share of the weights as one stream, and then helps the others with what is left."""
    with code.loop(args.thread, args.thread + args.threads) as turn:
        owner = turn % args.threads
        first, counter = tasks * owner // args.threads, args.counters + owner * _LINE
        task = Variable(first + code.take_next(counter))
        with code.repeat(task, tasks * (owner + 1) // args.threads) as index:
            yield index
            task.set(first + code.take_next(counter))


def _take_tasks(code: Code, args: Any, tiles: Any) -> None:
    start, size, each = 8 * len(LINEAR_FIELDS), 8 * len(MATRIX_FIELDS), tiles.outputs_a_task
    counts = [(code.fields(MATRIX_FIELDS, (), start + size * n).outputs + (each - 1)) // each for n in range(JOINED)]
    *ends, tasks = accumulate(counts)
    with each_task(code, args, tasks) as index:
        place, own = code.constant(I64, start), index
        for number, end in enumerate(ends, 1):
            place, own = (index < end).pick(place, start + size * number), (index < end).pick(own, index - end)
        tiles.multiply(code.fields(MATRIX_FIELDS, (), place), own)


def _write(
    code: Code, dtype: str, matrix: Any, sums: Matrix, rows: Any, first: Value, count: Any, top: Any = 0
) -> None:
    """Add the bias to `count` outputs from `first` on, and store them. Their `sums` begin in row `top`."""
    count, size = (matrix.outputs - first).at_most(count).at_least(0), ITEM_SIZES[dtype]
    for start, end, lanes in ((0, count & -8, 8), (count & -8, count, 1)):
        with code.loop(start, end, lanes) as at:
            bias = Variable(code.zeros(lanes))
            with code.ir.if_then((matrix.bias > 0).raw):
                bias.set(code.read(matrix.bias + (first + at) * size, dtype, lanes))
            with code.loop(0, rows) as row:
                address = matrix.output + (matrix.outputs * row + first + at) * size
                code.write(address, dtype, sums.get(row + top, at, lanes) + bias.get())


class FewRows:
    """Runs at the speed at which the weights can be read.

    Some outputs share each load of the input. The rows take `turns`, so that their sums fit in the registers.
    """

    def __init__(self, code: Code, variant: LinearVariant, args: Any, wide: bool) -> None:
        self.code, self.variant, self.args = code, variant, args
        self.weights = weights_of(variant, wide)
        self.lanes, self.size = self.weights.lanes, ITEM_SIZES[variant.dtype]
        wide &= self.weights.uses_wide_registers
        self.together = 4 if wide or variant.rows < 4 else 3
        self.turns = -(-variant.rows * self.together // (24 if wide else 12))
        self.outputs_a_task = self.together * _IN_A_ROW
        self.sums = Matrix(code, self.together * variant.rows, _IN_A_ROW)

    def input_bytes(self, args: Any) -> Value:
        return args.inputs * (self.weights.size * self.variant.rows)

    def reorder_input(self, code: Code, args: Any, inputs: Value) -> Value:
        """In the form and the order in which the workers read it."""
        rows, step = self.variant.rows, self.variant.step
        with code.loop(0, args.inputs, step) as at, code.loop(0, rows) as row:
            for number, part in enumerate(
                self.weights.prepared(code, args.input + (row * args.inputs + at) * self.size)
            ):
                code.store(inputs + (at * rows + row * step) * self.weights.size + number * self.lanes * 4, part)
        return inputs

    def multiply(self, matrix: Any, task: Value) -> None:
        code, rows, each = self.code, self.variant.rows, self.outputs_a_task
        strip, first = (matrix.outputs + (each - 1)) // each * _IN_A_ROW, task * _IN_A_ROW
        with code.loop(0, _IN_A_ROW) as column:
            outputs = [(strip * number + first + column).at_most(matrix.outputs - 1) for number in range(self.together)]
            for turn in range(self.turns):
                self._take_turn(matrix, outputs, column, turn)
        with code.loop(0, self.together) as number:
            _write(code, self.variant.dtype, matrix, self.sums, rows, strip * number + first, _IN_A_ROW, number * rows)

    def _take_turn(self, matrix: Any, outputs: list[Value], column: Value, turn: int) -> None:
        code, variant, args, lanes = self.code, self.variant, self.args, self.lanes
        line_bytes, step_bytes = args.inputs * self.weights.bits >> 3, variant.step * self.weights.bits // 8
        rows, lines = range(turn, variant.rows, self.turns), [own * line_bytes for own in outputs]
        sums = [[Variable(code.zeros(lanes)) for _ in lines] for _ in rows]
        share = step_bytes // self.turns  # so that memory is kept busy evenly
        ahead = line_bytes * int(self.turns > 1) + args.inputs // variant.step * (share * turn) + _AHEAD
        place, passed = Variable(args.input), Variable(ahead)
        with code.loop(0, line_bytes, step_bytes) as at:
            for line in lines:
                code.prefetch(matrix.weight + line + passed.get(), share, locality=0)
            inputs = [place.get() + row * variant.step * self.weights.size for row in rows]
            self.weights.add(code, matrix, [line + at for line in lines], inputs, sums)
            place.add(variant.rows * variant.step * self.weights.size)
            passed.add(share)
        for row, own in zip(rows, sums, strict=True):
            results = totals([total.get() for total in own])
            for number, output in enumerate(outputs):
                total = self.weights.finished(code, matrix, output, results.lane(number))
                self.sums.set(number * variant.rows + row, total, column)


class Transposed:
    """For weights that are `[inputs, outputs]`, as GPT-2's are. A task is a strip of them, whose sums lie in memory."""

    def __init__(self, code: Code, variant: LinearVariant, args: Any, wide: bool) -> None:
        self.code, self.variant, self.args, self.size = code, variant, args, ITEM_SIZES[variant.dtype]
        widest = 2048 // self.size
        self.sums = Matrix(code, variant.rows, widest)
        # The widest strips of which each thread gets equally many.
        outputs = code.fields(MATRIX_FIELDS, (), 8 * len(LINEAR_FIELDS)).outputs
        strips = (outputs + (args.threads * widest - 1)) // (args.threads * widest) * args.threads
        self.outputs_a_task = ((outputs + (strips - 1)) // strips + 15) & -16

    def input_bytes(self, args: Any) -> int:
        return 0

    def reorder_input(self, code: Code, args: Any, inputs: Value) -> Value:
        return args.input

    def multiply(self, matrix: Any, task: Value) -> None:
        code, args, size, (dtype, rows, step, *_) = self.code, self.args, self.size, self.variant
        count = (matrix.outputs - (first := task * self.outputs_a_task)).at_most(self.outputs_a_task)
        with code.loop(0, rows) as row, code.loop(0, count, 16) as at:
            self.sums.set(row, code.zeros(16), at)
        line = matrix.outputs * size
        with code.loop(0, args.inputs, step) as input, code.loop(0, rows) as row:
            factors = code.read(args.input + (row * args.inputs + input) * size, dtype, step)
            lines = [matrix.weight + (input + offset) * line + first * size for offset in range(step)]
            with code.loop(0, count, 16) as at:
                total = self.sums.get(row, at, 16)
                for offset, own in enumerate(lines):
                    code.prefetch(own + line * (2 * step) + at * size, 16 * size)
                    total += code.read(own + at * size, dtype, 16) * factors.lane(offset)
                self.sums.set(row, total, at)
        _write(code, dtype, matrix, self.sums, rows, first, count)


class _Repacked:
    """For 4-bit codes that are `[outputs / 32, inputs / 2, 32]` bytes, with bfloat16 scales `[blocks, outputs]`.

    The low halves of 32 bytes are a pair of weights for each of 16 outputs, and the high halves are the next 16's.
    """

    def __init__(self, code: Code, variant: LinearVariant, args: Any, wide: bool) -> None:
        self.code, self.variant, self.args = code, variant, args
        self.together = 4 if variant.rows <= 2 else 2 if variant.rows <= 6 else 1  # so that no sum waits for itself
        self.turns, self.outputs_a_task = -(-variant.rows // 12), self.together * REPACKED_OUTPUTS
        self.sums = Matrix(code, variant.rows, self.outputs_a_task)

    def input_bytes(self, args: Any) -> int:
        return 0

    def reorder_input(self, code: Code, args: Any, inputs: Value) -> Value:
        return args.input

    def multiply(self, matrix: Any, task: Value) -> None:
        code, rows, first = self.code, self.variant.rows, task * self.outputs_a_task
        with code.loop(0, rows) as row:
            self.sums.set(row, code.zeros(self.outputs_a_task))
        firsts = [
            (first + n * REPACKED_OUTPUTS).at_most(matrix.outputs - REPACKED_OUTPUTS) for n in range(self.together)
        ]
        with code.loop(0, self.args.inputs // self.variant.block) as block:
            for turn in range(self.turns):
                self._add_block(matrix, firsts, block, range(turn, rows, self.turns))
        _write(code, "bfloat16", matrix, self.sums, rows, first, self.outputs_a_task)

    def _add_block(self, matrix: Any, firsts: list[Value], block: Value, rows: range) -> None:
        code, args, size = self.code, self.args, self.variant.block
        levels = code.constant(F32, [*self.variant.levels] * 2)  # twice, as a lookup takes five bits
        table = levels.bfloat16_bits().to("trunc", I16)
        lines = [matrix.weight + (first * args.inputs >> 1) for first in firsts]
        sums = [[Variable(code.zeros(16)) for _ in range(2 * len(lines))] for _ in rows]
        with code.loop(block * size, (block + 1) * size, 4) as step:
            for line in lines:
                code.prefetch(line + step * 16 + _AHEAD, _LINE, locality=0)
            for at in (step, step + 2):
                codes = [code.load(line + at * 16, I8, 32).to("zext", I16) for line in lines]
                places = [half for own in codes for half in (own, own >> 4)]
                weights = [code.call("llvm.x86.avx512.permvar.hi.512", table.raw.type, table, own) for own in places]
                for row, own in zip(rows, sums, strict=True):
                    pair = code.load(args.input + (args.inputs * row + at) * 2, I32)
                    for total, weight in zip(own, weights, strict=True):
                        total.add_pairs(weight.cast(I32), pair)
                code.forget_loads()
        for number, output in enumerate(first + half for first in firsts for half in (0, 16)):
            scales = code.read(matrix.scales + (block * matrix.outputs + output) * 2, "bfloat16", 16)
            for row, own in zip(rows, sums, strict=True):
                self.sums.set(row, self.sums.get(row, 16 * number, 16) + own[number].get() * scales, 16 * number)


class _ManyRows:
    """For a step of many requests. A tile is two vectors of rows by as many outputs as leave their sums in registers.

    A BLAS first copies the weights into an order that suits it, which pays only for hundreds of rows. Here the input is
    reordered instead: a vector holds one number of several rows, and each weight is read where it lies.
    """

    outputs_a_task = 48

    def __init__(self, code: Code, variant: LinearVariant, args: Any, wide: bool) -> None:
        self.code, self.variant, self.args, self.size = code, variant, args, ITEM_SIZES[variant.dtype]
        self.lanes, self.together = (16, 12) if wide else (8, 6)
        self.in_pairs = isinstance(weights_of(variant, wide), Pairs)
        self.line_bytes = args.inputs * (2 if self.in_pairs else 4)  # of a row or an output, as it is multiplied
        self.results = Matrix(code, self.together, 2 * self.lanes)
        self.spare = args.input - (args.thread + 1) * args.inputs * (4 * self.together)

    def input_bytes(self, args: Any) -> Value:
        return (args.threads * self.together + args.rows + self.lanes) * args.inputs * 4

    def reorder_input(self, code: Code, args: Any, memory: Value) -> Value:
        """In float32 or in pairs, as `[rows / lanes, inputs, lanes]`, after the workers' own memory."""
        lanes, inputs = self.lanes, memory + args.threads * args.inputs * (4 * self.together)
        dtype, size, count = (
            ("float32", 4, args.inputs >> 1) if self.in_pairs else (self.variant.dtype, self.size, args.inputs)
        )
        with code.loop(0, args.rows, lanes) as first, code.loop(0, count, lanes) as at:
            places = [(first + row).at_most(args.rows - 1) * count + at for row in range(lanes)]
            lines = [code.read(args.input + place * size, dtype, lanes) for place in places]
            for number, line in enumerate(transposed(lines)):
                code.store(inputs + (first * count + (at + number) * lanes) * 4, line)
        return inputs

    def multiply(self, matrix: Any, task: Value) -> None:
        first = task * self.outputs_a_task
        with self.code.loop(first, (first + self.outputs_a_task).at_most(matrix.outputs), self.together) as output:
            self._take_outputs(matrix, output)

    def _take_outputs(self, matrix: Any, first: Value) -> None:
        code, args, lanes = self.code, self.args, self.lanes
        outputs = [(first + offset).at_most(matrix.outputs - 1) for offset in range(self.together)]
        lines = [matrix.weight + output * args.inputs * self.size for output in outputs]
        upcoming = lines[-1] + args.inputs * self.size
        if self.variant.dtype != "float32" and not self.in_pairs:  # converted once, for all rows
            given, lines = lines, [self.spare + args.inputs * (4 * offset) for offset in range(self.together)]
            with code.loop(0, args.inputs, lanes) as at:
                for source, line in zip(given, lines, strict=True):
                    code.store(line + at * 4, code.read(source + at * self.size, self.variant.dtype, lanes))
        with code.loop(0, args.rows, 2 * lanes) as row:
            with code.ir.if_else((args.rows - row > lanes).raw) as branches:
                for vectors, branch in zip((2, 1), branches, strict=True):
                    with branch:
                        self._add_up(lines, upcoming, row, vectors)
            self._write(matrix, outputs, row)

    def _add_up(self, lines: list[Value], upcoming: Value, row: Value, vectors: int) -> None:
        code, args, lanes = self.code, self.args, self.lanes
        starts = [args.input + (row + number * lanes) * self.line_bytes for number in range(vectors)]
        sums = [[Variable(code.zeros(lanes)) for _ in starts] for _ in lines]
        element, share = (I32, self.together * 4) if self.in_pairs else (F32, self.together * self.size)
        with code.loop(0, self.line_bytes >> 2, _UNROLLED) as step:
            code.prefetch(upcoming + step * share, _UNROLLED * share)
            for at in (step + offset for offset in range(_UNROLLED)):
                inputs = [code.load(start + at * (4 * lanes), element, lanes) for start in starts]
                for line, own in zip(lines, sums, strict=True):
                    weight = code.load(line + at * 4, element).spread(lanes)
                    for total, values in zip(own, inputs, strict=True):
                        if self.in_pairs:
                            total.add_pairs(weight, values)
                        else:
                            total.add(weight * values)
        for offset, own in enumerate(sums):
            for number, total in enumerate(own):
                self.results.set(offset, total.get(), number * lanes)

    def _write(self, matrix: Any, outputs: list[Value], first: Value) -> None:
        code, dtype, biases = self.code, self.variant.dtype, [Variable(self.code.zeros(0)) for _ in outputs]
        with code.ir.if_then((matrix.bias > 0).raw):
            for bias, output in zip(biases, outputs, strict=True):
                bias.set(code.read(matrix.bias + output * self.size, dtype, 0))
        with code.loop(0, (self.args.rows - first).at_most(2 * self.lanes)) as row:
            for offset, (bias, output) in enumerate(zip(biases, outputs, strict=True)):
                address = matrix.output + ((first + row) * matrix.outputs + output) * self.size
                code.write(address, dtype, self.results.get(offset, row, 0) + bias.get())
