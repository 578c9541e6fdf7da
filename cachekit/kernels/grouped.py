"""Rows times a stack of matrices, as for experts. It reads only the matrices that have rows, and each of those once.

A task is some outputs of one matrix, which stay in the processor's cache while its rows take turns. The tiles are the
linear kernel's, so a row's bits do not depend on the other rows.
"""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from llvmlite import ir

from cachekit.kernels.emit import I32, I64, Code, Value, Variable
from cachekit.kernels.interface import GROUPED_ARGUMENTS, GROUPED_FIELDS, ITEM_SIZES, GroupedVariant, LinearVariant
from cachekit.kernels.linear import FewRows, Transposed, each_task, team_run

_ROWS = 3  # in a turn. Up to here, the tiles cut a matrix into the same tasks.
_BUSY = 24  # bytes for each matrix that has rows: its address, its first row, and the row after its last


def build(variant: GroupedVariant, wide: bool) -> ir.Module:
    module = ir.Module()
    _work(worker := Code(module, "worker"), variant.one_row, wide)
    _prepare(Code(module, "run", I64), worker, variant.one_row, wide)
    return module


def _tiles(code: Code, variant: LinearVariant, args: Any, wide: bool, first: Value | int, size: int) -> Any:
    """For the rows from `first` on, of an input whose numbers have that `size`."""
    own = vars(args) | {"input": args.input + args.inputs * first * size, "threads": code.constant(I64, 1)}
    return (Transposed if variant.transposed else FewRows)(code, variant, SimpleNamespace(**own), wide)


def _turns(
    code: Code, variant: LinearVariant, args: Any, wide: bool, start: Value, stop: Value, size: int
) -> Iterator[tuple[Value, Any]]:
    """The first row and the tiles of each turn. The caller's loop emits one branch for each number of rows."""
    with code.loop(start, stop, _ROWS) as first:
        for rows in range(1, _ROWS + 1):
            with code.ir.if_then((stop - first).at_most(_ROWS).equals(rows).raw):
                yield first, _tiles(code, variant._replace(rows=rows), args, wide, first, size)


def _work(code: Code, variant: LinearVariant, wide: bool) -> None:
    args, size = code.fields(GROUPED_FIELDS), ITEM_SIZES[variant.dtype]
    args.thread = code.take_next(code.argument)
    each = _tiles(code, variant, args, wide, 0, 0).outputs_a_task
    tasks = (args.outputs + (each - 1)) // each
    with each_task(code, args, args.busy_count * tasks) as index:
        weight, start, stop = (code.load(args.busy + index // tasks * _BUSY + at, I64) for at in (0, 8, 16))
        for first, tiles in _turns(code, variant, args, wide, start, stop, size if variant.transposed else 4):
            output = args.output + first * args.outputs * size
            tiles.multiply(SimpleNamespace(**vars(args) | {"weight": weight, "output": output}), index % tasks)
    code.ir.ret_void()


def _prepare(code: Code, worker: Code, variant: LinearVariant, wide: bool) -> None:
    """Lists the matrices that have rows, and reorders those rows."""
    code.copy_arguments(GROUPED_ARGUMENTS.size)
    args, size = code.fields(GROUPED_FIELDS), ITEM_SIZES[variant.dtype]
    with team_run(code, worker, args, args.rows * args.inputs * 4 + args.matrices * _BUSY) as inputs:
        busy, count, done = inputs + args.rows * args.inputs * 4, *(Variable(code.constant(I64, 0)) for _ in range(2))
        with code.loop(0, args.matrices) as matrix:
            start = done.get()
            stop = code.load(args.ends + matrix * 4, I32).to("sext", I64).at_most(args.rows)
            with code.ir.if_then((stop > start).raw):
                for at, value in enumerate((args.weight + matrix * args.spacing, start, stop)):
                    code.store(busy + count.get() * _BUSY + 8 * at, value)
                for first, tiles in _turns(code, variant, args, wide, start, stop, size):
                    tiles.reorder_input(code, tiles.args, inputs + first * args.inputs * 4)
                count.add(1)
                done.set(stop)
        line = args.outputs * size  # the rows that no matrix takes become 0
        code.call(
            "memset", I64, args.output + done.get() * line, code.constant(I32, 0), (args.rows - done.get()) * line
        )
        found = {"input": args.input if variant.transposed else inputs, "busy": busy, "busy_count": count.get()}
        for name, value in found.items():
            code.store(code.argument + 8 * GROUPED_FIELDS.index(name), value)
