"""Copies bytes between an ordinary tensor and the pages in a table. A task is a stretch of one head of one row."""

from typing import Any

from llvmlite import ir

from cachekit.kernels.emit import I32, I64, Code, Value, Variable, add_entry
from cachekit.kernels.interface import (
    SIDE_FIELDS,
    STRETCH,
    TRANSFER_ARGUMENTS,
    TRANSFER_FIELDS,
    Direction,
    TransferVariant,
)


def build(variant: TransferVariant, wide: bool) -> ir.Module:
    module = ir.Module()
    code = Code(module, "worker")
    args = code.fields(TRANSFER_FIELDS)
    first, second = (_side(code, number).heads for number in range(2))
    task, stretches = Variable(code.take_next(code.argument)), (args.columns + (STRETCH - 1)) // STRETCH
    with code.repeat(task, args.rows * (first + second) * stretches) as index:
        row, head = index // stretches // (first + second), index // stretches % (first + second)
        side = _side(code, (head >= first).to("zext", I64))
        _copy(code, args, side, row, (head < first).pick(head, head - first), index % stretches * STRETCH)
        task.set(code.take_next(code.argument))
    code.ir.ret_void()
    add_entry(module, code, TRANSFER_FIELDS, TRANSFER_ARGUMENTS.size)
    return module


def _side(code: Code, number: Value | int) -> Any:
    return code.fields(SIDE_FIELDS, offset=number * (8 * len(SIDE_FIELDS)) + 8 * len(TRANSFER_FIELDS))


def _copy(code: Code, args: Any, side: Any, row: Value, head: Value, start: Value) -> None:
    table, stop = code.table_row(args.table, args.table_row, row), (start + STRETCH).at_most(args.columns)
    low = table.low.at_least(start).at_most(stop)
    high = table.high.at_most(stop).at_least(low)
    dense = side.dense + row * side.dense_row + head * side.dense_head
    writes = args.direction.equals(int(Direction.WRITE))
    with code.ir.if_then(args.direction.equals(int(Direction.READ_OR_ZERO)).raw):  # its tokens lie side by side
        for first, last in ((start, low), (high, stop)):
            code.call("memset", I64, dense + first * side.line, code.constant(I32, 0), (last - first) * side.line)
    position = Variable(low)
    with code.repeat(position, high) as column:
        page = code.load(table.pages + (column - table.base) // args.page_tokens * 8, I64)
        slot = (column - table.base) % args.page_tokens
        count = side.dense_token.equals(side.line).pick((args.page_tokens - slot).at_most(high - column), 1)
        ours = page + side.offset + (head * args.page_tokens + slot) * side.line
        theirs = dense + column * side.dense_token
        code.call("memcpy", I64, writes.pick(ours, theirs), writes.pick(theirs, ours), count * side.line)
        position.add(count)
