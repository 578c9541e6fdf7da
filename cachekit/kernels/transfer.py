"""Copies bytes between an ordinary tensor and the pages in a table. A task is a stretch of one head of one row."""

from typing import Any

from llvmlite import ir

from cachekit.kernels.emit import I32, I64, Code, Value, Variable
from cachekit.kernels.interface import STRETCH, TRANSFER_FIELDS, Direction, TransferVariant


def build(variant: TransferVariant, wide: bool) -> ir.Module:
    module = ir.Module()
    code = Code(module, "worker")
    args = code.fields(TRANSFER_FIELDS)
    task, stretches = Variable(code.take_next(code.argument)), (args.columns + (STRETCH - 1)) // STRETCH
    with code.repeat(task, args.rows * args.heads * stretches) as index:
        start = index % stretches * STRETCH
        _copy(code, args, index // stretches // args.heads, index // stretches % args.heads, start)
        task.set(code.take_next(code.argument))
    code.ir.ret_void()

    entry = Code(module, "run", I64)
    args = entry.fields(TRANSFER_FIELDS)
    entry.run_team(code.function, args.team, args.threads)
    entry.ir.ret(I64(0))
    return module


def _copy(code: Code, args: Any, row: Value, head: Value, start: Value) -> None:
    table, stop = code.table_row(args.table, args.table_row, row), (start + STRETCH).at_most(args.columns)
    low = table.low.at_least(start).at_most(stop)
    high = table.high.at_most(stop).at_least(low)
    dense, writes = (
        args.dense + row * args.dense_row + head * args.dense_head,
        args.direction.equals(int(Direction.WRITE)),
    )
    with code.ir.if_then(args.direction.equals(int(Direction.READ_OR_ZERO)).raw):  # its tokens lie side by side
        for first, last in ((start, low), (high, stop)):
            code.call("memset", I64, dense + first * args.line, code.constant(I32, 0), (last - first) * args.line)
    position = Variable(low)
    with code.repeat(position, high) as column:
        page = code.load(table.pages + (column - table.base) // args.page_tokens * 8, I64)
        slot = (column - table.base) % args.page_tokens
        count = args.dense_token.equals(args.line).pick((args.page_tokens - slot).at_most(high - column), 1)
        ours, theirs = (
            page + args.offset + (head * args.page_tokens + slot) * args.line,
            dense + column * args.dense_token,
        )
        code.call("memcpy", I64, writes.pick(ours, theirs), writes.pick(theirs, ours), count * args.line)
        position.add(count)
