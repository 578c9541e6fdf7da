"""A few rows times a weight matrix, at the speed at which the weights can be read."""

from collections.abc import Iterator
from typing import Any

from llvmlite import ir

from cachekit.kernels.emit import F32, I32, I64, VOID, Code, Value, Variable, totals
from cachekit.kernels.interface import ITEM_SIZES, LINEAR_ARGUMENTS, LINEAR_FIELDS, LINEAR_STEP, LinearVariant

_TASK = 64  # outputs
_AHEAD = 2048  # bytes to prefetch beyond the next lines of weights


def build(variant: LinearVariant, wide: bool) -> ir.Module:
    """`wide` is for AVX-512."""
    module = ir.Module()
    code = Code(module, "worker")
    args = code.fields(LINEAR_FIELDS)
    tiles, task = _Tiles(code, variant, args, wide), Variable(code.take_next(code.argument))
    with code.repeat(task, (args.outputs + (_TASK - 1)) // _TASK) as index:
        with code.loop(index * _TASK, (index * _TASK + _TASK).at_most(args.outputs), tiles.together) as first:
            for turn in range(tiles.turns):
                tiles.multiply(first, turn)
        task.set(code.take_next(code.argument))
    code.ir.ret_void()
    _entry(Code(module, "run", I64), variant, code.function, tiles.lanes)
    return module


def _entry(code: Code, variant: LinearVariant, worker: Any, lanes: int) -> None:
    """The workers get the input in float32, in the order in which they read it."""
    code.copy_arguments(LINEAR_ARGUMENTS.size)
    args = code.fields(LINEAR_FIELDS)
    memory = code.call("malloc", I64, args.inputs * (4 * variant.rows) + 64)
    with code.ir.if_then(memory.equals(0).raw):
        code.ir.ret(I64(1))
    inputs = (memory + 63) & -64
    with code.loop(0, args.inputs, LINEAR_STEP) as at, code.loop(0, variant.rows) as row:
        address = args.input + (row * args.inputs + at) * ITEM_SIZES[variant.dtype]
        for number, part in enumerate(_parts(code, address, variant.dtype, lanes)):
            code.store(inputs + (at * variant.rows + row * LINEAR_STEP + number * lanes) * 4, part)
    code.store(code.argument + 8 * LINEAR_FIELDS.index("input"), inputs)
    code.run_team(worker, args.team, args.threads)
    code.call("free", VOID, memory)
    code.ir.ret(I64(0))


def _parts(code: Code, address: Value, dtype: str, lanes: int) -> Iterator[Value]:
    """`LINEAR_STEP` numbers in float32. Of bfloat16 it takes even and odd ones apart, which needs no shuffle."""
    for at in range(0, LINEAR_STEP, 2 * lanes if dtype == "bfloat16" else lanes):
        if dtype == "bfloat16":
            pairs = code.load(address + 2 * at, I32, lanes)
            yield from ((pairs << 16).to("bitcast", F32), (pairs & -(2**16)).to("bitcast", F32))
        else:
            yield code.read(address + at * ITEM_SIZES[dtype], dtype, lanes)


class _Tiles:
    """Some outputs share each load of the input. The rows take `turns`, so that their sums fit in the registers."""

    def __init__(self, code: Code, variant: LinearVariant, args: Any, wide: bool) -> None:
        self.code, self.variant, self.args, self.lanes = code, variant, args, 16 if wide else 8
        # Zen 3 reads these fastest as one stream, and with its own prefetch.
        self.streams = (variant.rows, variant.dtype, wide) == (1, "float32", False)
        self.together = 1 if self.streams else 2
        self.turns = -(-variant.rows * self.together // (24 if wide else 12))
        self.chains = LINEAR_STEP // self.lanes if variant.rows == 1 else 1  # of sums, or each would wait for the last

    def multiply(self, first: Value, turn: int) -> None:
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
            parts = zip(*(_parts(code, line + at * size, dtype, lanes) for line in lines), strict=True)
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
