"""Elementwise formulas and sums over strided tensors. Sizes and strides are arguments, so few variants serve all.

Each instruction rounds to its own dtype. So the bits are the same whether several share a loop or each has its own.
"""

from contextlib import ExitStack
from typing import Any

from llvmlite import ir

from cachekit.kernels.emit import F16, F32, I1, I8, I16, I32, I64, Code, Value, Variable
from cachekit.kernels.formulas import FORMULAS, REDUCTIONS, is_true
from cachekit.kernels.interface import DTYPES, ITEM_SIZES, LOOP_FIELDS, Failure, LoopVariant

_LANES = 16
_TASKS = 4  # for each thread. Taking one costs as much as a hundred elements do.
_MOVES = ("load", "store", "copy", "number")
_WHOLE = {"int64": I64, "int32": I32, "int8": I8, "uint8": I8, "bool": I8}
_UNSIGNED = ("uint8", "bool")


def build(variant: LoopVariant, wide: bool) -> ir.Module:
    module = ir.Module()
    _Loop(worker := Code(module, "worker"), variant).run()
    worker.ir.ret_void()
    entry = Code(module, "run", I64)  # only the player calls it, on a block of arguments that may be written to
    args = entry.fields(LOOP_FIELDS)
    entry.run_team(worker.function, args.team, args.threads)
    entry.ir.ret(entry.fields(LOOP_FIELDS).failure.raw)
    return module


class _Loop:
    def __init__(self, code: Code, variant: LoopVariant) -> None:
        code.flags = []
        self.code, self.variant, self.args = code, variant, code.fields(LOOP_FIELDS)
        each = 2 + variant.outer
        places = [len(LOOP_FIELDS) + index for index in range(variant.outer + len(variant.strides) * each)]
        words = [code.load(code.argument + 8 * place, I64) for place in places]
        self.sizes = words[: variant.outer]
        self.tensors = [words[start : start + each] for start in range(variant.outer, len(words), each)]
        self.numbers = code.argument + 8 * (places[-1] + 1)

    def run(self) -> None:
        code, count = self.code, self.sizes[0]
        each = (self.args.threads < 2).pick(count, count // (self.args.threads * _TASKS) + 1)
        task = Variable(code.take_next(code.argument) * each)
        with code.repeat(task, count) as start:
            with ExitStack() as loops:
                first = loops.enter_context(code.loop(start, (start + each).at_most(count)))
                starts = [own[0] + first * own[2] for own in self.tensors]
                for axis, size in enumerate(self.sizes[1:], 3):
                    index = loops.enter_context(code.loop(0, size))
                    starts = [start + index * own[axis] for start, own in zip(starts, self.tensors, strict=True)]
                self._line(starts)
            task.set(code.take_next(code.argument) * each)

    def _line(self, starts: list[Value]) -> None:
        """Along the inner axis: in vectors where that pays, and what is left one by one."""
        code, size, instructions = self.code, self.args.size, self.variant.instructions
        reductions = {place: REDUCTIONS[own[0]] for place, own in enumerate(instructions) if own[0] in REDUCTIONS}
        names = {own[0] for own in instructions}
        # Arithmetic pays for gathering strided tensors. A sum keeps the order that `fusion.py` counts on.
        gathers = not (reductions or names.issubset(_MOVES))
        in_vectors = (gathers or None not in self.variant.strides) and names.isdisjoint(("take", "index"))
        whole = size & -_LANES if in_vectors else 0
        totals = {place: code.constant(F32, [first]) for place, (first, _) in reductions.items()}
        for start, stop, lanes in [(0, whole, _LANES)] * in_vectors + [(whole, size, 1)]:
            running = {place: Variable(total.lanes([0] * lanes)) for place, total in totals.items()}
            with code.loop(start, stop, lanes) as index:
                addresses = [start + index * own[1] for start, own in zip(starts, self.tensors, strict=True)]
                self._elements(addresses, lanes, running)
            for place, (_, combine) in reductions.items():
                total = running[place].get()
                while half := total.width // 2:
                    total = combine(total.lanes(range(half)), total.lanes(range(half, 2 * half)))
                totals[place] = total
        for place, total in totals.items():
            _, dtype, tensor, _ = instructions[place]
            _store(starts[tensor], dtype, _as(total, dtype))

    def _elements(self, addresses: list[Value], lanes: int, running: dict[int, Variable]) -> None:
        code, values = self.code, list[Any]()
        for place, (name, dtype, first, *rest) in enumerate(self.variant.instructions):
            value = None
            if name in ("load", "store") and lanes > 1 and self.variant.strides[first] is None:
                line = code.scratch(2 * lanes)
                if name == "store":
                    _store(line, dtype, values[rest[0]])
                self._move_lanes(line, addresses[first], self.tensors[first][1], dtype, inward=name == "load")
                value = _load(line, dtype, lanes) if name == "load" else None
            elif name == "load":
                count = lanes if self.variant.strides[first] else 1
                value = _load(addresses[first], dtype, count).lanes(lane % count for lane in range(lanes))
            elif name == "number":
                value = code.load(self.numbers + 8 * first, F32 if dtype in DTYPES.values() else I64).spread(lanes)
            elif name == "store":
                _store(addresses[first], dtype, values[rest[0]])
            elif name == "take":  # from that many bytes further on
                value = _load(addresses[first] + values[rest[0]].lane(0), dtype, 1)
            elif name == "index":
                value = self._index(*(values[own] for own in (first, *rest)))
            elif name in REDUCTIONS:
                running[place].set(REDUCTIONS[name][1](running[place].get(), values[rest[0]]))
            else:
                value = _as(FORMULAS[name](*(values[own] for own in (first, *rest))), dtype)
            values.append(value)

    def _move_lanes(self, line: Value, address: Value, stride: Value, dtype: str, inward: bool) -> None:
        """Between a vector's `line` of scratch memory and a strided tensor."""
        code, size = self.code, ITEM_SIZES[dtype]
        with code.loop(0, _LANES) as lane:
            ours, theirs = line + lane * size, address + lane * stride
            code.store(ours if inward else theirs, code.load(theirs if inward else ours, ir.IntType(8 * size)))

    def _index(self, index: Value, least: Value, size: Value) -> Value:
        """A negative one counts from the end. One that is out of range becomes 0, and fails the call."""
        code, is_valid = self.code, (index >= least) & (index < size)
        with code.ir.if_then(is_valid.lane(0).equals(0).raw):
            code.store(code.argument + 8 * LOOP_FIELDS.index("failure"), code.constant(I64, Failure.BAD_INDEX.value))
        return is_valid.pick((index < 0).pick(index + size, index), 0)


def _load(address: Value, dtype: str, lanes: int) -> Value:
    if dtype not in _WHOLE:
        return address.code.read(address, dtype, lanes)
    return _widened(address.code.load(address, _WHOLE[dtype], lanes), dtype)


def _store(address: Value, dtype: str, value: Value) -> None:
    """The value has been rounded already."""
    if dtype == "bfloat16":
        value = (value.to("bitcast", I32) >> 16).to("trunc", I16)
    elif dtype != "float32":
        value = value.to("fptrunc", F16) if dtype == "float16" else value.to("trunc", _WHOLE[dtype])
    address.code.store(address, value)


def _widened(value: Value, dtype: str) -> Value:
    return value.to("zext" if dtype in _UNSIGNED else "sext", I64)


def _as(value: Value, dtype: str) -> Value:
    """The nearest number that `dtype` has, held in float32 or in a 64-bit integer. No float is made whole."""
    if dtype == "bool":
        return (value if value.element == I1 else is_true(value)).to("zext", I64)
    if dtype in _WHOLE:
        return _widened(value.to("trunc", _WHOLE[dtype]), dtype)
    value = value if value.is_float else value.to("sitofp", F32)
    if dtype == "bfloat16":
        return (value.bfloat16_bits() << 16).to("bitcast", F32)
    return value.to("fptrunc", F16).to("fpext", F32) if dtype == "float16" else value
