"""Dozens of rows times a weight matrix, as in a step of many requests.

A BLAS first copies the weights into an order that suits it, which pays only for hundreds of rows. Here the input is
reordered instead: a vector holds one number of several rows, and each weight is read where it lies.
"""

from typing import Any

from llvmlite import ir

from cachekit.kernels.emit import F32, I64, VOID, Code, Matrix, Value, Variable
from cachekit.kernels.interface import ITEM_SIZES, LINEAR_ARGUMENTS, LINEAR_FIELDS, LinearRowsVariant

_TASK = 48  # outputs
_UNROLLED = 8  # inputs


def build(variant: LinearRowsVariant, wide: bool) -> ir.Module:
    """`wide` is for AVX-512."""
    module = ir.Module()
    code = Code(module, "worker")
    args = code.fields(LINEAR_FIELDS)
    tiles, task = _Tiles(code, variant, args, wide), Variable(code.take_next(code.argument))
    with code.repeat(task, (args.outputs + (_TASK - 1)) // _TASK) as index:
        with code.loop(index * _TASK, (index * _TASK + _TASK).at_most(args.outputs), tiles.together) as first:
            tiles.multiply(first)
        task.set(code.take_next(code.argument))
    code.ir.ret_void()
    _entry(Code(module, "run", I64), variant, code.function, tiles)
    return module


def _entry(code: Code, variant: LinearRowsVariant, worker: Any, tiles: "_Tiles") -> None:
    """The workers get the input in float32, as `[rows / lanes, inputs, lanes]`, and some memory of their own."""
    code.copy_arguments(LINEAR_ARGUMENTS.size)
    args, lanes = code.fields(LINEAR_FIELDS), tiles.lanes
    spare = args.threads * args.inputs * (4 * tiles.together)
    memory = code.call("malloc", I64, spare + (args.rows + lanes) * args.inputs * 4 + 64)
    with code.ir.if_then(memory.equals(0).raw):
        code.ir.ret(I64(1))
    inputs = ((memory + 63) & -64) + spare
    with code.loop(0, args.rows, lanes) as first, code.loop(0, args.inputs, lanes) as at:
        places = [(first + row).at_most(args.rows - 1) * args.inputs + at for row in range(lanes)]
        lines = [code.read(args.input + place * ITEM_SIZES[variant.dtype], variant.dtype, lanes) for place in places]
        for number, line in enumerate(_transposed(lines)):
            code.store(inputs + (first * args.inputs + (at + number) * lanes) * 4, line)
    code.store(code.argument + 8 * LINEAR_FIELDS.index("input"), inputs)
    code.run_team(worker, args.team, args.threads)
    code.call("free", VOID, memory)
    code.ir.ret(I64(0))


def _transposed(lines: list[Value]) -> list[Value]:
    """Interleaving the two halves, as often as it takes to halve them down to one, transposes a square."""
    size, half = len(lines), len(lines) // 2
    picks = [[start + at + side for at in range(half) for side in (0, size)] for start in (0, half)]
    for _ in range(size.bit_length() - 1):
        lines = [a.lanes(pick, b) for a, b in zip(lines[:half], lines[half:], strict=True) for pick in picks]
    return lines


class _Tiles:
    """A tile is two vectors of rows by as many outputs as leave their sums in the registers."""

    def __init__(self, code: Code, variant: LinearRowsVariant, args: Any, wide: bool) -> None:
        self.code, self.variant, self.args, self.size = code, variant, args, ITEM_SIZES[variant.dtype]
        self.lanes, self.together = (16, 12) if wide else (8, 6)
        self.results = Matrix(code, self.together, 2 * self.lanes)
        number = code.take_next(code.argument + 8 * LINEAR_FIELDS.index("next_thread"))
        self.spare = args.input - (number + 1) * args.inputs * (4 * self.together)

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
