"""Attention for a few new tokens, over exact tokens and packed blocks, in one pass with a running softmax.

A task is one stretch of columns, one KV head and up to `rows` of its queries. Tasks are independent, and their partial
results are merged in a fixed order, so the thread count never changes the output.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from math import gcd
from types import SimpleNamespace
from typing import Any

from llvmlite import ir

from cachekit.kernels.emit import F32, I8, I32, I64, VOID, Code, Matrix, Value, Variable, fitting, totals
from cachekit.kernels.interface import (
    ATTENTION_FIELDS,
    ATTENTION_FLOATS,
    FORWARD_ARGUMENTS,
    ITEM_SIZES,
    LAYER_ARGUMENTS,
    STRETCH,
    AttentionVariant,
    Blocks,
)
from cachekit.kernels.packed import Dots, Place, Product

Bounds = tuple[Value, Value]  # a first column, and the one after the last

_PLACES = 16  # tokens whose addresses are worked out at once
_FAR = 64  # tokens ahead at which one line is fetched, as the processor cannot guess the next page
_LOWEST = -3.0e38
_MASKED = -1.0e30
_HEADROOM = 2.0  # above the greatest score, so that the sums seldom have to be rescaled
_COLUMNS_A_THREAD = 256
_OFFSETS = {
    "exact": ("exact_keys", "exact_values"),
    "first": ("first_keys", "first_values"),
    "blocks": ("key_codes", "key_ranges", "value_codes", "value_ranges"),
}


def build(variant: AttentionVariant, wide: bool) -> ir.Module:
    """`wide` is for AVX-512, whose registers hold four times as much."""
    module = ir.Module()
    worker = Code(module, "worker")
    args = _arguments(worker)
    task = Variable(worker.take_next(worker.argument))
    with worker.repeat(task, args.groups * args.stretches) as index:
        _Task(worker, variant, args, index, wide).run()
        task.set(worker.take_next(worker.argument))
    worker.ir.ret_void()
    _entry(Code(module, "run", I64), variant, worker.function)
    return module


def _arguments(code: Code) -> Any:
    args = code.fields(ATTENTION_FIELDS, ATTENTION_FLOATS)
    args.groups = args.batch * args.kv_heads * args.tiles
    for table, fields in _OFFSETS.items():
        for name in fields:
            vars(args)[name] += args.member * vars(args)[f"{table}_layer"]
    return args


def _begin(code: Code, variant: AttentionVariant, args: Any, batch: Value, oldest: Value | int = 0) -> Value:
    """Stretches count from the first page that a query reads, so no other row or token changes its result."""
    low = code.table_row(args.exact, args.exact_row, batch).low.at_least(oldest)
    if variant.blocks:
        blocks, size = code.table_row(args.blocks, args.blocks_row, batch), variant.blocks.tokens
        first = blocks.low.at_least(oldest)
        low = (first < blocks.high).pick(first - (first - blocks.base) % size, low)
    if variant.survivors:  # their pages end where the others begin
        own, size = code.table_row(args.survivors, args.survivors_row, batch), args.survivors_tokens
        low = (own.low < own.high).pick(own.high - (own.high - own.low + size - 1) // size * size, low)
    return low


def _survivors(code: Code, args: Any, batch: Value, kv_head: Value) -> Any:
    """One head's row of the directory that `memory/survivors.py` describes, in the forward's columns."""
    own = code.table_row(args.survivors, args.survivors_row, batch)
    found = {name: Variable(code.constant(I64, 0)) for name in vars(own)}
    with code.ir.if_then((own.low < own.high).raw):
        directory = code.load(own.pages, I64)
        row = code.table_row(directory + 8, code.load(directory, I64), args.member * args.kv_heads + kv_head)
        for name, value in vars(row).items():
            found[name].set(value if name == "pages" else value + own.high)
    return SimpleNamespace(**{name: variable.get() for name, variable in found.items()})


def _query_of(args: Any, variant: AttentionVariant, group: Value, row: Value | int) -> tuple[Value, Value, Value]:
    """The batch row, query head and new token behind one row of a group of tasks. The last tile repeats its end."""
    kv_head = group // args.tiles % args.kv_heads
    batch, tile = group // args.tiles // args.kv_heads, group % args.tiles
    if variant.by_token:
        head = (tile // args.new * variant.rows + row).at_most(args.sharing - 1)
        return batch, kv_head * args.sharing + head, tile % args.new
    index = (tile * variant.rows + row).at_most(args.sharing * args.new - 1)
    return batch, kv_head * args.sharing + index // args.new, index % args.new


def _partial(args: Any, variant: AttentionVariant, group: Value, stretch: Value, row: Value | int) -> Value:
    """Where a row's bound on its scores, sum of weights and weighted values lie."""
    return args.partials + ((group * args.stretches + stretch) * variant.rows + row) * (4 * variant.output_width + 8)


def _sides(variant: AttentionVariant) -> dict[str, int]:
    """Their widths. A latent may have no rotary key."""
    return {"keys": variant.key_width} | ({"values": variant.value_width} if variant.value_width else {})


def _store(code: Code, variant: AttentionVariant, args: Any) -> None:
    """Copy the step's keys and values into the columns of `target`."""
    size, tokens = ITEM_SIZES[variant.dtype], args.exact_tokens
    with code.ir.if_then((args.target > 0).raw), code.loop(0, args.batch) as batch:
        table = code.table_row(args.target, args.target_row, batch)
        with code.loop(table.low.at_least(0), table.high.at_most(args.new)) as token:
            page = code.load(table.pages + (token - table.base) // tokens * 8, I64)
            with code.loop(0, args.kv_heads) as head:
                slot = head * tokens + (token - table.base) % tokens
                for side, width in _sides(variant).items():
                    start, rows, heads, step = (vars(args)[side + axis] for axis in ("", "_batch", "_head", "_token"))
                    line = code.load(start + (batch * rows + head * heads + token * step) * size, I8, width * size)
                    code.store(page + vars(args)[f"exact_{side}"] + slot * (width * size), line)


def _longest(code: Code, variant: AttentionVariant, args: Any) -> Value:
    """The most columns in a row. Only the tables know, as a graph repeats a launch while its rows grow."""
    longest = Variable(code.constant(I64, 1))
    with code.loop(0, args.batch) as batch:
        end = code.table_row(args.exact, args.exact_row, batch).high
        if variant.blocks:
            end = end.at_least(code.table_row(args.blocks, args.blocks_row, batch).high)
        longest.set(longest.get().at_least(end - _begin(code, variant, args, batch)))
    return longest.get()


def _entry(code: Code, variant: AttentionVariant, worker: Any) -> None:
    code.copy_arguments(FORWARD_ARGUMENTS.size + LAYER_ARGUMENTS.size)
    args, width = _arguments(code), variant.output_width
    _store(code, variant, args)
    longest = _longest(code, variant, args)
    args.stretches = (longest + args.stretch - 1) // args.stretch
    args.partials = code.allocate(args.groups * args.stretches * (variant.rows * (4 * width + 8)))
    for name in ("partials", "stretches"):
        code.store(code.argument + 8 * ATTENTION_FIELDS.index(name), vars(args)[name])
    code.run_team(worker, args.team, args.threads.at_most(args.groups * longest // _COLUMNS_A_THREAD))

    with code.loop(0, args.groups) as group, code.loop(0, variant.rows) as row:
        batch, head, token = _query_of(args, variant, group, row)
        sink = code.load(args.sinks + head * 4, F32) if variant.sinks else code.constant(F32, _LOWEST)
        top = Variable(sink)
        with code.loop(0, args.stretches) as stretch:
            top.set(top.get().at_least(code.load(_partial(args, variant, group, stretch, row), F32)))
        weight = Variable((sink - top.get()).exp() * float(variant.sinks))
        output = Variable(code.zeros(width))
        with code.loop(0, args.stretches) as stretch:
            partial = _partial(args, variant, group, stretch, row)
            share = (code.load(partial, F32) - top.get()).exp()
            weight.add(code.load(partial + 4, F32) * share)
            output.add(code.load(partial + 8, F32, width) * share)
        index = (batch * args.new + token) * args.kv_heads * args.sharing + head
        address = args.output + index * (width * ITEM_SIZES[variant.dtype])
        code.write(address, variant.dtype, output.get() / weight.get().at_least(1e-30))
    code.call("free", VOID, args.partials)
    code.ir.ret(I64(0))


@contextmanager
def _each(code: Code, sources: list[list[Value]]) -> Iterator[list[Value]]:
    """A loop over one or two, so that its body is compiled once."""
    if len(sources) == 1:
        yield sources[0]
        return
    with code.loop(0, 2) as turn:
        yield [turn.equals(0).pick(first, second) for first, second in zip(*sources, strict=True)]


class _Softmax:
    """The running softmax of a task's queries. It lies in memory, so that one copy of the code serves all rows."""

    def __init__(self, code: Code, variant: AttentionVariant, args: Any, lanes: int) -> None:
        self.code, self.variant, self.args, self.lanes = code, variant, args, lanes
        self.masks = Matrix(code, variant.rows, 0, I64)  # the address that column 0 would have
        self.stops = Matrix(code, variant.rows, 0, I64)  # the column after the query's own
        self.tops = Matrix(code, variant.rows)  # no score so far is greater
        self.weights = Matrix(code, variant.rows, lanes)  # their sum, lane by lane
        self.outputs = Matrix(code, variant.rows, variant.output_width)

    def begin(self, row: Value, mask: Value, stop: Value) -> None:
        self.masks.set(row, mask)
        self.stops.set(row, stop)
        self.tops.set(row, self.code.constant(F32, _LOWEST))
        for sums in (self.weights, self.outputs):
            sums.set(row, self.code.zeros(sums.width))

    def weigh(self, scores: Matrix, column: Value, span: Bounds, hole: Bounds | None = None) -> None:
        """Turn the scores of the columns from `column` on into weights. Those in `span` count, except in `hole`.

        Only packed blocks have a hole.
        """
        code, variant, lanes = self.code, self.variant, gcd(scores.width, self.lanes)
        piece, mask = gcd(scores.width, 8 * self.lanes), None if variant.sparse and not hole else variant.mask
        with code.loop(0, variant.rows) as row:
            low, high = span
            if variant.causal:
                stop, window = self.stops.get(row), self.args.window
                low, high = (window > 0).pick(low.at_least(stop - window), low), high.at_most(stop)
            ragged = (column < low) | (column + scores.width > high)
            if hole:
                ragged |= (hole[1] > column) & (hole[0] < column + scores.width)
            needs_work = ragged | bool(mask or variant.softcap)
            with code.ir.if_then(needs_work.raw), code.loop(0, scores.width, lanes) as at:
                valid = self._between(column + at, lanes, low, high)
                if hole:
                    valid &= self._between(column + at, lanes, *hole).equals(0)
                scores.set(row, self._adjusted(row, scores.get(row, at, lanes), column + at, valid, mask), at)
            largest = Variable(code.constant(F32, _LOWEST).spread(lanes))
            with code.loop(0, scores.width, piece) as at:
                parts = [scores.get(row, at + part, lanes) for part in range(0, piece, lanes)]
                largest.set(reduce(Value.at_least, parts, largest.get()))
            with code.ir.if_then((largest.get() > self.tops.get(row)).any().raw):
                self._raise(row, largest.get().largest() + _HEADROOM)
            with code.loop(0, scores.width, piece) as at:
                top, total = self.tops.get(row), self.weights.get(row, 0, lanes)
                for part in range(0, piece, lanes):
                    scores.set(row, weights := (scores.get(row, at + part, lanes) - top).exp(), at + part)
                    total += weights
                self.weights.set(row, total)

    def _raise(self, row: Value, top: Value) -> None:
        fade = (self.tops.get(row) - top).exp()
        self.tops.set(row, top)
        for sums in (self.weights, self.outputs):
            sums.set(row, sums.get(row) * fade)

    def _adjusted(self, row: Value, scores: Value, column: Value, valid: Value, kind: str | None) -> Value:
        variant, mask = self.variant, self.masks.get(row)
        if variant.softcap:
            scores = (scores / self.args.softcap).tanh() * self.args.softcap
        if kind == "bool":
            hidden = self._mask(mask + column, I8, column, valid).equals(0)
            scores = hidden.pick(self.code.constant(F32, _MASKED), scores)
        elif kind:
            scores = scores + self._mask(mask + column * 4, F32, column, valid)
        return valid.pick(scores, float("-inf"))

    def _mask(self, address: Value, element: Any, column: Value, valid: Value) -> Value:
        """AVX2 picks out bytes one by one, so lanes are picked only where some would lie outside the mask."""
        code, found = self.code, Variable(self.code.constant(element, 0).spread(valid.width))
        inside = (column >= 0) & (self.args.columns >= column + valid.width)
        with code.ir.if_else(inside.raw) as (whole, part):
            with whole:
                found.set(code.load(address, element, valid.width))
            with part:
                found.set(code.load_where(address, element, valid))
        return found.get()

    def _between(self, column: Value, count: int, low: Value, high: Value) -> Value:
        lane = self.code.constant(I32, list(range(count)))
        first, last = ((end - column).at_least(0).at_most(count).to("trunc", I32) for end in (low, high))
        return (lane >= first) & (lane < last)


class _Task:
    def __init__(self, code: Code, variant: AttentionVariant, args: Any, index: Value, wide: bool) -> None:
        self.wide, self.lanes = wide, 16 if wide else 8
        self.code, self.variant, self.args, self.size = code, variant, args, ITEM_SIZES[variant.dtype]
        # Tiles change fastest, so that those of one stretch find it in the processor's cache.
        self.head = index // args.tiles // args.stretches  # counted across the batch
        self.group = self.head * args.tiles + index % args.tiles
        self.stretch = index // args.tiles % args.stretches
        self.batch, self.kv_head = self.head // args.kv_heads, self.head % args.kv_heads
        self.exact = code.table_row(args.exact, args.exact_row, self.batch)
        oldest: Value | int = 0
        if variant.by_token and variant.causal:
            oldest = self.exact.high - (args.new - 1 - _query_of(args, variant, self.group, 0)[2]) - args.window
        if variant.blocks:
            self.blocks = code.table_row(args.blocks, args.blocks_row, self.batch)
            self.first = code.table_row(args.first, args.first_row, self.batch)
            self.first.low = self.first.low.at_least(oldest)
        self.low = _begin(code, variant, args, self.batch, oldest) + self.stretch * args.stretch
        self.high = self.low + args.stretch
        # Scaled, for each side that they meet.
        self.queries = [Matrix(code, variant.rows, width) for width in _sides(variant).values()][: 1 + variant.latent]
        self.softmax = _Softmax(code, variant, args, self.lanes)

    def run(self) -> None:
        code, args, variant, softmax = self.code, self.args, self.variant, self.softmax
        with code.loop(0, variant.rows) as row:
            batch, head, token = _query_of(args, variant, self.group, row)
            offset = batch * args.query_batch + head * args.query_head + token * args.query_token
            for start, queries in zip((0, variant.key_width), self.queries, strict=False):
                query = code.read(args.query + (offset + start) * self.size, variant.dtype, queries.width)
                queries.set(row, query * args.scale)
            offset = batch * args.mask_batch + head * args.mask_head + token * args.mask_token
            mask = args.mask + offset * (1 if variant.mask == "bool" else 4)
            softmax.begin(row, mask, self.exact.high - (args.new - 1 - token))
        exact = [[*vars(self.exact).values(), self.kv_head, args.exact_tokens, args.exact_keys, args.exact_values]]
        packed = []
        if variant.blocks:
            exact.insert(
                0, [*vars(self.first).values(), self.kv_head, args.first_tokens, args.first_keys, args.first_values]
            )
            fields = args.key_codes, args.key_ranges, args.value_codes, args.value_ranges
            packed.append([*vars(self.blocks).values(), self.kv_head, *fields])
        if variant.survivors:
            own = [*vars(_survivors(code, args, self.batch, self.kv_head)).values(), code.constant(I64, 0)]
            if variant.blocks:
                packed.append([*own, args.survivors_0, args.survivors_1, args.survivors_2, args.survivors_3])
            else:
                exact.append([*own, args.survivors_tokens, args.survivors_0, args.survivors_1])
        if variant.blocks:
            (self._packed_latent if variant.latent else self._packed)(variant.blocks, packed)
        with _each(code, exact) as source:
            self._exact(*source)
        with code.loop(0, variant.rows) as row:
            partial = _partial(args, variant, self.group, self.stretch, row)
            code.store(partial, softmax.tops.get(row))
            code.store(partial + 4, softmax.weights.get(row).total())
            code.store(partial + 8, softmax.outputs.get(row))

    def _exact(
        self, low: Value, high: Value, base: Value, pages: Value, head: Value, size: Value, keys: Value, values: Value
    ) -> None:
        """Columns `low` to `high`, in `pages` of `size` tokens from column `base`. `keys` and `values` are offsets."""
        code, variant = self.code, self.variant
        key_line, value_line = variant.key_width * self.size, variant.value_width * self.size
        # Tokens between two updates of the softmax. Few keep both keys and values on their way from memory.
        tile = 32 if self.wide and key_line <= 128 else 16
        ahead = 32 if self.wide else 0  # tokens to prefetch beyond the next that are needed; Zen 4 gains, Zen 3 loses
        low, high, end = low.at_least(self.low), high.at_most(self.high), high
        # Each token's two addresses, so that the loops below need not know where a page ends. They go on past the
        # stretch, as the next task reads there.
        key_places, value_places = (code.scratch(2 * (STRETCH + _FAR + 2 * _PLACES)) for _ in range(2))
        with code.ir.if_then((low < high).raw):
            page, slot = Variable(pages + (low - base) // size * 8), Variable((low - base) % size)
            done, last = Variable(code.constant(I64, 0)), pages + (end - 1 - base) // size * 8
            with code.repeat(done, high - low + _FAR) as token:
                start, first = code.load(page.get(), I64), head * size + slot.get()
                for places, offset, line in ((key_places, keys, key_line), (value_places, values, value_line)):
                    steps = code.constant(I64, [lane * line for lane in range(_PLACES)])
                    code.store(places + token * 8, steps + (start + offset + first * line))
                following = (slot.get() + _PLACES).at_most(size)
                done.add(following - slot.get())
                page.set((page.get() + following.equals(size).to("zext", I64) * 8).at_most(last))
                slot.set((following < size).pick(following, 0))
        if variant.sparse:
            high = low + self._keep_shown([key_places, value_places], low, high)
        scores = Matrix(code, variant.rows, tile)
        with code.loop(low, high, tile) as column:
            count = (high - column).at_most(tile)
            own_keys, own_values = (places + (column - low) * 8 for places in (key_places, value_places))
            for own in (own_keys, own_values):
                code.prefetch(code.load(own + _FAR * 8, I64), 1)
            next_keys = own_keys + (ahead + tile) * 8
            if variant.latent:
                self._score(scores, [own_keys, own_values], count, [None, own_values + tile * 8])
            else:
                self._score(scores, [own_keys], count, [own_values + ahead * 8])
            self.softmax.weigh(scores, column, (column, high))
            self._add_values(scores, own_keys if variant.latent else own_values, count, next_keys)

    def _keep_shown(self, lists: list[Value], low: Value, high: Value) -> Value:
        """Move the addresses of the tokens that the mask shows to the front of each list, and count them."""
        code, kept = self.code, Variable(self.code.constant(I64, 0))
        with code.loop(0, high - low) as token:
            for places in lists:
                code.store(places + kept.get() * 8, code.load(places + token * 8, I64))
            kept.add(code.load(self.softmax.masks.get(0) + low + token, I8).equals(0).equals(0).to("zext", I64))
        return kept.get()

    def _score(self, scores: Matrix, sides: list[Value], count: Value, upcoming: list[Value | None]) -> None:
        """`sides` and `upcoming` have a list of addresses for each of the `queries`. The second are prefetched."""
        code, rows = self.code, self.variant.rows
        together = 4 if self.wide or rows < 4 else 2  # tokens whose sums fit in the registers
        with code.loop(0, count, together) as first:
            sums = [[Variable(code.zeros(self.lanes)) for _ in range(together)] for _ in range(rows)]
            for queries, *lists in zip(self.queries, sides, upcoming, strict=False):
                lines, later = (
                    [code.load(own + (first + i) * 8, I64) for i in range(together)] if own else [] for own in lists
                )
                self._add_products(sums, queries, lines, later)
            for row, own in enumerate(sums):
                scores.set(row, totals([total.get() for total in own]), first)

    def _add_products(
        self, sums: list[list[Variable]], queries: Matrix, lines: list[Value], later: list[Value]
    ) -> None:
        code, lanes, width = self.code, self.lanes, queries.width
        step = 4 * lanes if width % (4 * lanes) == 0 else width
        with code.loop(0, width, step) as start:
            for address in later:
                code.prefetch(address + start * self.size, step * self.size)
            for at in range(0, step, lanes):
                some = min(lanes, step - at)
                parts = [queries.get(row, start + at, some).padded(lanes) for row in range(len(sums))]
                for token, line in enumerate(lines):
                    key = code.read(line + (start + at) * self.size, self.variant.dtype, some).padded(lanes)
                    for own, query in zip(sums, parts, strict=True):
                        own[token].add(query * key)

    def _add_values(self, weights: Matrix, values: Value, count: Value, upcoming: Value) -> None:
        """`values` and `upcoming` are lists of addresses. The second is of keys, which are prefetched."""
        code, variant, outputs = self.code, self.variant, self.softmax.outputs
        piece = fitting(outputs.width, variant.rows, self.wide)
        with code.loop(0, outputs.width, piece) as channel:
            sums = [Variable(outputs.get(row, channel, piece)) for row in range(variant.rows)]
            with code.loop(0, count) as token:
                code.prefetch(code.load(upcoming + token * 8, I64) + channel * self.size, piece * self.size)
                value = code.read(code.load(values + token * 8, I64) + channel * self.size, variant.dtype, piece)
                for row, total in enumerate(sums):
                    total.add(value * weights.get(row, token, 0))
            for row, total in enumerate(sums):
                outputs.set(row, total.get(), channel)

    @contextmanager
    def _each_block(self, tokens: int, sources: list[list[Value]]) -> Iterator[Any]:
        """Each source is a table's row, the head in its pages, and the offsets of their four fields."""
        code = self.code
        with _each(code, sources) as (low, high, base, addresses, head, *fields):
            stop = (low < high).pick(high, self.low)
            with code.loop(self.low.at_least(base), stop.at_most(self.high), tokens) as column:
                index, last = (column - base) // tokens, (high - base - 1) // tokens
                pages = [code.load(addresses + at * 8, I64) for at in (index, (index + 1).at_most(last))]
                columns = column, (low, high), (self.first.low, self.first.high)
                yield Place(pages, *fields[:2]), Place(pages, *fields[2:]), head, columns

    def _score_block(self, blocks: Blocks, place: Place, head: Value) -> Matrix:
        code, (dtype, width, _, rows, *_) = self.code, self.variant
        keys = Product(code, rows, width, blocks.tokens, blocks.key_bits, blocks.mantissa, self.wide)
        keys.run(self.queries[0], place, head, dtype)
        scores = Matrix(code, rows, blocks.tokens)
        with code.loop(0, rows) as row:
            scores.set(row, keys.in_order(keys.result(row)))
        return scores

    def _packed(self, blocks: Blocks, sources: list[list[Value]]) -> None:
        code, variant, outputs = self.code, self.variant, self.softmax.outputs
        tokens, channels, parts = blocks.tokens, blocks.channels, variant.value_width // blocks.channels
        values = Product(code, variant.rows, tokens, channels, blocks.value_bits, blocks.mantissa, self.wide)
        with self._each_block(tokens, sources) as (of_keys, of_values, head, columns):
            self.softmax.weigh(scores := self._score_block(blocks, of_keys, head), *columns)
            with code.loop(0, parts) as part:
                values.run(scores, of_values, head * parts + part, "bfloat16")
                with code.loop(0, variant.rows) as row:
                    total = outputs.get(row, part * channels, channels) + values.result(row)
                    outputs.set(row, total, part * channels)
        with code.loop(0, variant.rows) as row, code.loop(0, variant.value_width, channels) as channel:
            outputs.set(row, values.in_order(outputs.get(row, channel, channels)).rotated(), channel)

    def _packed_latent(self, blocks: Blocks, sources: list[list[Value]]) -> None:
        """Its rotary keys are packed as values are, so they meet a query that is rotated like them."""
        code, variant, (tokens, channels, key_bits, value_bits, mantissa) = self.code, self.variant, blocks
        rows, parts = variant.rows, variant.value_width // channels
        turned = [Matrix(code, rows, channels) for _ in range(parts)]
        with code.loop(0, rows) as row:
            for part, own in enumerate(turned):
                own.set(row, self.queries[1].get(row, part * channels, channels).rotated())
        with self._each_block(tokens, sources) as (of_latent, of_rotary, head, columns):
            scores = self._score_block(blocks, of_latent, head)
            for part, own in enumerate(turned):
                Dots(code, rows, value_bits, mantissa).add(scores, own, of_rotary, head * parts + part, "bfloat16")
            self.softmax.weigh(scores, *columns)
            Dots(code, rows, key_bits, mantissa).add(self.softmax.outputs, scores, of_latent, head, variant.dtype)
