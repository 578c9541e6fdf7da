"""What a router does to each line of scores or choices: it sorts, counts and scatters. Those lines are short."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from cachekit.kernels.emit import F32, I64, Code, Value, Variable
from cachekit.kernels.interface import ITEM_SIZES, LINE_FIELDS, Failure, LineVariant


def build(variant: LineVariant, wide: bool) -> ir.Module:
    """Numbers are float32 or 64-bit integers."""
    module = ir.Module()
    code = Code(module, "run", I64)
    args = code.fields(LINE_FIELDS)
    with code.loop(0, args.lines) as line:
        given = _Line(code, args.input, line * args.length, variant.dtype)
        output = _Line(code, args.output, line * args.count, variant.output_dtype)
        places = _Line(code, args.places, line * (args.length if variant.name == "put" else args.count), "int64")
        _OPERATORS[variant.name](code, args, given, output, places)
        if variant.refuses_ties:
            _refuse_ties(code, args, given, output)
    code.ir.ret(I64(0))
    return module


class _Line:
    def __init__(self, code: Code, address: Value, first: Value, dtype: str) -> None:
        self.code, self.size, self.element = code, ITEM_SIZES[dtype], F32 if dtype == "float32" else I64
        self.start = address + first * self.size

    def __getitem__(self, index: Value) -> Value:
        return self.code.load(self.start + index * self.size, self.element)

    def __setitem__(self, index: Value, value: Value) -> None:
        self.code.store(self.start + index * self.size, value)


def _exceeds(x: Value, y: Value) -> Value:
    """NaN is the greatest, as in torch."""
    return (x > y) | (x.equals(x).equals(0) & y.equals(y))


def _sorting(precedes: Callable[[Value, Value], Value]) -> Any:
    """The first `count` in that order, with their places. Of equal ones, the earlier comes first."""

    def insert_each(code: Code, args: Any, given: _Line, output: _Line, places: _Line) -> None:
        with code.loop(0, args.length) as index:
            last = index.at_most(args.count)
            slot, passed = Variable(last), Variable(code.constant(I64, 0))
            with code.repeat(passed, last):
                here = slot.get()
                moves = precedes(given[index], output[here - 1])
                with code.ir.if_then((moves & (here < args.count)).raw):
                    output[here], places[here] = output[here - 1], places[here - 1]
                slot.set(moves.pick(here - 1, here))
                passed.set(moves.pick(passed.get() + 1, last))
            with code.ir.if_then((slot.get() < args.count).raw):
                output[slot.get()], places[slot.get()] = given[index], index

    return insert_each


def _refuse_ties(code: Code, args: Any, given: _Line, output: _Line) -> None:
    """Fails if a chosen number equals another in its line."""
    ties = Variable(code.constant(I64, -1))  # the last that was chosen equals itself
    with code.loop(0, args.length) as index:
        ties.add(given[index].equals(output[args.count - 1]).to("zext", I64))
    with code.loop(1, args.count) as index:
        ties.add(output[index].equals(output[index - 1]).to("zext", I64))
    with code.ir.if_then((ties.get() > 0).raw):
        code.ir.ret(I64(Failure.TIE.value))


def _cumsum(code: Code, args: Any, given: _Line, output: _Line, places: _Line) -> None:
    total = Variable(code.constant(output.element, 0))
    with code.loop(0, args.length) as index:
        total.add(given[index] if given.element == output.element else _whole(given[index]))
        output[index] = total.get()


def _histc(code: Code, args: Any, given: _Line, output: _Line, places: _Line) -> None:
    """With equal bins from 0 to `count - 1`, so that each whole number has its own."""
    with code.loop(0, args.count) as index:
        output[index] = code.constant(F32, 0)
    bins = args.count.to("sitofp", F32)
    with code.loop(0, args.length) as index, code.ir.if_then(((given[index] >= 0) & (bins - 1 >= given[index])).raw):
        place = _whole(given[index] * bins / (bins - 1)).at_most(args.count - 1)
        output[place] += 1


def _put(code: Code, args: Any, given: _Line, output: _Line, places: _Line) -> None:
    """The places have been checked."""
    with code.loop(0, args.length) as index:
        output[places[index]] = given[index]


def _whole(x: Value) -> Value:
    return x.code.call("llvm.fptosi.sat.i64.f32", I64, x)


_OPERATORS = {
    "largest": _sorting(_exceeds),
    "smallest": _sorting(lambda x, y: _exceeds(y, x)),
    "cumsum": _cumsum,
    "histc": _histc,
    "put": _put,
}
