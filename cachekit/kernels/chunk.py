"""Causal attention for a chunk of a prompt, in float32. It skips the keys that none of a task's queries sees.

A task is three vectors of one KV head's queries. Each query has a lane of its own, so nothing is summed across lanes.
"""

from itertools import product
from typing import Any

from llvmlite import ir

from cachekit.kernels.emit import F32, I32, I64, VOID, Code, Matrix, Value, Variable, transposed
from cachekit.kernels.interface import CHUNK_ARGUMENTS, CHUNK_FIELDS, ITEM_SIZES, ChunkVariant

_VECTORS = 3  # of queries in a task
_CHANNEL = 64 * _VECTORS  # bytes that one channel of them takes, at most
_KEYS = 32  # between two updates of the softmax
_LOWEST = -3.0e38


def build(variant: ChunkVariant, wide: bool) -> ir.Module:
    module = ir.Module()
    code = Code(module, "worker")
    args = code.fields(CHUNK_FIELDS, ["scale"])
    lanes = 16 if wide else 8
    parts = (args.new * args.sharing + (_VECTORS * lanes - 1)) // (_VECTORS * lanes)
    room_bytes = variant.width * (2 * _CHANNEL + 4 * _KEYS)  # for a thread, whose stack may be too small
    args.room = args.rooms + code.take_next(code.argument + 8) * room_bytes
    task = Variable(code.take_next(code.argument))
    with code.repeat(task, args.batch * args.kv_heads * parts) as index:
        # The last queries have the most keys. Taking them first leaves short tasks to even out the threads.
        _Task(code, variant, args, lanes, index // parts, parts - 1 - index % parts).run()
        task.set(code.take_next(code.argument))
    code.ir.ret_void()

    entry = Code(module, "run", I64)
    entry.copy_arguments(CHUNK_ARGUMENTS.size)
    args = entry.fields(CHUNK_FIELDS)
    memory = entry.allocate(args.threads * room_bytes + 64)
    entry.store(entry.argument + 8 * CHUNK_FIELDS.index("rooms"), (memory + 63) & -64)
    entry.run_team(code.function, args.team, args.threads)
    entry.call("free", VOID, memory)
    entry.ir.ret(I64(0))
    return module


class _Task:
    def __init__(self, code: Code, variant: ChunkVariant, args: Any, lanes: int, group: Value, part: Value) -> None:
        self.code, self.variant, self.args, self.lanes = code, variant, args, lanes
        self.size, self.count = ITEM_SIZES[variant.dtype], _VECTORS * lanes
        self.together = lanes // 2  # keys or channels, whose sums fit in the registers
        self.vectors = range(0, self.count, lanes)  # the first lane of each
        self.tile = list(product(range(self.together), self.vectors))
        self.batch, self.kv_head, self.first = group // args.kv_heads, group % args.kv_heads, part * self.count
        starts = [args.room + number * variant.width * _CHANNEL for number in range(3)]
        self.queries, self.outputs = (Matrix(code, variant.width, self.count, start=own) for own in starts[:2])
        self.scores, self.lines = Matrix(code, _KEYS, self.count), Matrix(code, _KEYS, variant.width, start=starts[2])
        self.columns = Matrix(code, 1, self.count, I32)  # each query's own
        self.places = Matrix(code, self.count, 0, I64)  # of each query's output
        self.tops, self.totals, self.fades = (Matrix(code, 1, self.count) for _ in range(3))

    def run(self) -> None:
        code, args = self.code, self.args
        self._begin()
        oldest, newest = (self.columns.get(0, lane, 0).to("sext", I64) for lane in (0, self.count - 1))
        with code.loop((oldest - args.window + 1).at_least(0), newest + 1, _KEYS) as column:
            count = (newest + 1 - column).at_most(_KEYS)
            self._read("keys", column, count)
            self._score(count)
            with code.ir.if_then(((column + count - 1 > oldest) | (newest - column >= args.window)).raw):
                self._hide(column, count)
            self._weigh(count)
            self._read("values", column, count)
            self._add_values(count)
        self._write()

    def _address(self, name: str, head: Value, token: Value) -> Value:
        start, rows, heads, tokens = (vars(self.args)[name + axis] for axis in ("", "_batch", "_head", "_token"))
        return start + (self.batch * rows + head * heads + token * tokens) * self.size

    def _begin(self) -> None:
        """A token's heads lie side by side, so that a task spans few tokens. The last task repeats its end."""
        code, args, lanes, (dtype, width) = self.code, self.args, self.lanes, self.variant
        sources = Matrix(code, self.count, 0, I64)
        with code.loop(0, self.count) as lane:
            index = (self.first + lane).at_most(args.new * args.sharing - 1)
            token, head = index // args.sharing, self.kv_head * args.sharing + index % args.sharing
            sources.set(lane, self._address("query", head, token))
            self.places.set(lane, self._address("output", head, token))
            self.columns.set(0, (args.columns - args.new + token).to("trunc", I32), lane)
        with code.loop(0, self.count, lanes) as lane, code.loop(0, width, lanes) as channel:
            lines = [code.read(sources.get(lane + row) + channel * self.size, dtype, lanes) for row in range(lanes)]
            for offset, line in enumerate(transposed(lines)):
                self.queries.set(channel + offset, line * args.scale, lane)
                self.outputs.set(channel + offset, code.zeros(lanes), lane)
        self.tops.set(0, code.constant(F32, _LOWEST).spread(self.count))
        self.totals.set(0, code.zeros(self.count))

    def _read(self, name: str, column: Value, count: Value) -> None:
        """Into `lines`, in float32. The last is repeated up to a whole number of `together`."""
        with self.code.loop(0, (count + (self.together - 1)) & -self.together) as key:
            address = self._address(name, self.kv_head, column + key.at_most(count - 1))
            self.code.prefetch(
                address + vars(self.args)[f"{name}_token"] * (_KEYS * self.size), self.variant.width * self.size
            )
            self.lines.set(key, self.code.read(address, *self.variant))

    def _score(self, count: Value) -> None:
        code = self.code
        with code.loop(0, count, self.together) as first:
            sums = {place: Variable(code.zeros(self.lanes)) for place in self.tile}
            with code.loop(0, self.variant.width) as channel:
                queries = {lane: self.queries.get(channel, lane, self.lanes) for lane in self.vectors}
                for (key, lane), total in sums.items():
                    total.add(queries[lane] * self.lines.get(first + key, channel, 0))
            for (key, lane), total in sums.items():
                self.scores.set(first + key, total.get(), lane)

    def _hide(self, column: Value, count: Value) -> None:
        """The keys that lie after a query, or before its window."""
        code, lanes = self.code, self.lanes
        with code.loop(0, count) as key, code.loop(0, self.count, lanes) as lane:
            distance = self.columns.get(0, lane, lanes) - (column + key).to("trunc", I32)
            is_seen = (distance >= 0) & (distance < self.args.window.to("trunc", I32))
            self.scores.set(key, is_seen.pick(self.scores.get(key, lane, lanes), float("-inf")), lane)

    def _weigh(self, count: Value) -> None:
        """Turns scores into weights, and notes how much the earlier weights fade."""
        code, lanes = self.code, self.lanes
        tops = {lane: Variable(self.tops.get(0, lane, lanes)) for lane in self.vectors}
        with code.loop(0, count) as key:
            for lane, top in tops.items():
                top.set(top.get().at_least(self.scores.get(key, lane, lanes)))
        totals = {}
        for lane, top in tops.items():
            self.fades.set(0, fade := (self.tops.get(0, lane, lanes) - top.get()).exp(), lane)
            self.tops.set(0, top.get(), lane)
            totals[lane] = Variable(self.totals.get(0, lane, lanes) * fade)
        with code.loop(0, count) as key:
            for lane, total in totals.items():
                self.scores.set(key, weights := (self.scores.get(key, lane, lanes) - tops[lane].get()).exp(), lane)
                total.add(weights)
        for lane, total in totals.items():
            self.totals.set(0, total.get(), lane)

    def _add_values(self, count: Value) -> None:
        code, lanes = self.code, self.lanes
        with code.loop(0, self.variant.width, self.together) as first:
            sums = {
                (channel, lane): Variable(
                    self.outputs.get(first + channel, lane, lanes) * self.fades.get(0, lane, lanes)
                )
                for channel, lane in self.tile
            }
            with code.loop(0, count) as key:
                weights = {lane: self.scores.get(key, lane, lanes) for lane in self.vectors}
                for (channel, lane), total in sums.items():
                    total.add(weights[lane] * self.lines.get(key, first + channel, 0))
            for (channel, lane), total in sums.items():
                self.outputs.set(first + channel, total.get(), lane)

    def _write(self) -> None:
        code, lanes, (dtype, width) = self.code, self.lanes, self.variant
        with code.loop(0, self.count, lanes) as lane, code.loop(0, width, lanes) as channel:
            share = code.constant(F32, 1) / self.totals.get(0, lane, lanes)
            lines = [self.outputs.get(channel + offset, lane, lanes) * share for offset in range(lanes)]
            for row, line in enumerate(transposed(lines)):
                code.write(self.places.get(lane + row) + channel * self.size, dtype, line)
