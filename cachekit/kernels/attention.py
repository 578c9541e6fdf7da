"""Attention for a few new tokens, over exact tokens and packed blocks, in one pass with a running softmax.

A task is one stretch of columns, one KV head and up to `rows` of its queries. Tasks are independent, and their partial
results are merged in a fixed order, so the thread count never changes the output.
"""

from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from cachekit.kernels.emit import F16, F32, I8, I16, I32, I64, VOID, Code, Value, Variable
from cachekit.kernels.interface import (
    ATTENTION_FIELDS,
    ATTENTION_FLOATS,
    FORWARD_ARGUMENTS,
    ITEM_SIZES,
    LAYER_ARGUMENTS,
    STRETCH,
    AttentionVariant,
    half_exponent_gap,
)

_LANES = 16
_FAR = 64  # tokens ahead at which one line is fetched, as the processor cannot guess the next page
_LOWEST = -3.0e38
_MASKED = -1.0e30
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
            vars(args)[name] += args.lane * vars(args)[f"{table}_layer"]
    return args


def _begin(code: Code, variant: AttentionVariant, args: Any, batch: Value) -> Value:
    """Stretches count from the row's own first page, so padding and neighbours never change its result."""
    low = code.table_row(args.exact, args.exact_row, batch).low
    if not variant.blocks:
        return low
    blocks = code.table_row(args.blocks, args.blocks_row, batch)
    return (blocks.low < blocks.high).pick(blocks.base, low)


def _query_of(args: Any, variant: AttentionVariant, group: Value, row: Value | int) -> tuple[Value, Value, Value]:
    """The batch row, query head and new token behind one row of a group of tasks. The last tile repeats its end."""
    kv_head = group // args.tiles % args.kv_heads
    index = (group % args.tiles * variant.rows + row).at_most(args.sharing * args.new - 1)
    return group // args.tiles // args.kv_heads, kv_head * args.sharing + index // args.new, index % args.new


def _partial(args: Any, variant: AttentionVariant, group: Value, stretch: Value, row: Value | int) -> Value:
    """Where a row's largest score, sum of weights and weighted values lie."""
    return args.partials + ((group * args.stretches + stretch) * variant.rows + row) * (4 * variant.value_width + 8)


def _store(code: Code, variant: AttentionVariant, args: Any) -> None:
    """Copy the step's keys and values into the columns of `target`."""
    size, tokens = ITEM_SIZES[variant.dtype], args.exact_tokens
    with code.ir.if_then((args.target > 0).raw), code.loop(0, args.batch) as batch:
        table = code.table_row(args.target, args.target_row, batch)
        with code.loop(table.low.at_least(0), table.high.at_most(args.new)) as token:
            page = code.load(table.pages + (token - table.base) // tokens * 8, I64)
            with code.loop(0, args.kv_heads) as head:
                slot = head * tokens + (token - table.base) % tokens
                for side, width in (("keys", variant.key_width), ("values", variant.value_width)):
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
    args, width = _arguments(code), variant.value_width
    _store(code, variant, args)
    longest = _longest(code, variant, args)
    args.stretches = (longest + args.stretch - 1) // args.stretch
    args.partials = code.call("malloc", I64, args.groups * args.stretches * (variant.rows * (4 * width + 8)))
    with code.ir.if_then(args.partials.equals(0).raw):
        code.ir.ret(I64(1))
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


@dataclass
class _Row:
    query: Value  # scaled
    mask: Value  # the address that column 0 would have
    sees: tuple[Value, Value]  # the columns from and up to which it does, if attention is causal
    top: Variable
    weight: Variable
    output: list[Variable]  # one for each group of value channels


class _Task:
    def __init__(self, code: Code, variant: AttentionVariant, args: Any, index: Value, wide: bool) -> None:
        self.wide = wide
        self.code, self.variant, self.args, self.size = code, variant, args, ITEM_SIZES[variant.dtype]
        # Tiles change fastest, so that those of one stretch find it in the processor's cache.
        self.head = index // args.tiles // args.stretches  # counted across the batch
        self.group = self.head * args.tiles + index % args.tiles
        self.stretch = index // args.tiles % args.stretches
        self.batch, self.kv_head = self.head // args.kv_heads, self.head % args.kv_heads
        self.exact = code.table_row(args.exact, args.exact_row, self.batch)
        if variant.blocks:
            self.blocks = code.table_row(args.blocks, args.blocks_row, self.batch)
            self.first = code.table_row(args.first, args.first_row, self.batch)
        self.low = _begin(code, variant, args, self.batch) + self.stretch * args.stretch
        self.high = self.low + args.stretch
        self.channels = variant.blocks.channels if variant.blocks else variant.value_width
        self.rows = [self._row(row) for row in range(variant.rows)]

    def _row(self, row: int) -> _Row:
        code, args, variant = self.code, self.args, self.variant
        batch, head, token = _query_of(args, variant, self.group, row)
        offset = batch * args.query_batch + head * args.query_head + token * args.query_token
        query = code.read(args.query + offset * self.size, variant.dtype, variant.key_width) * args.scale
        offset = batch * args.mask_batch + head * args.mask_head + token * args.mask_token
        mask = args.mask + offset * (1 if variant.mask == "bool" else 4)
        output = [Variable(code.zeros(self.channels)) for _ in range(variant.value_width // self.channels)]
        stop = self.exact.high - (args.new - 1 - token)
        sees = (args.window > 0).pick(stop - args.window, 0), stop
        return _Row(query, mask, sees, Variable(code.constant(F32, _LOWEST)), Variable(code.zeros(0)), output)

    def run(self) -> None:
        code, args, variant = self.code, self.args, self.variant
        exact = [*vars(self.exact).values(), args.exact_tokens, args.exact_keys, args.exact_values]
        if variant.blocks:
            self._packed()
            first = [*vars(self.first).values(), args.first_tokens, args.first_keys, args.first_values]
            with code.loop(0, 2) as turn:  # a loop, so that the code is compiled once
                self._exact(*(turn.equals(0).pick(a, b) for a, b in zip(first, exact, strict=True)))
        else:
            self._exact(*exact)
        for index, row in enumerate(self.rows):
            partial = _partial(args, variant, self.group, self.stretch, index)
            code.store(partial, row.top.get())
            code.store(partial + 4, row.weight.get())
            for part, output in enumerate(row.output):
                code.store(partial + (8 + 4 * part * self.channels), output.get())

    def _weights(self, row: _Row, scores: Value, column: Value, valid: Value) -> Value:
        """Take the scores of the columns from `column` on into the row's softmax, and return their weights."""
        code, variant = self.code, self.variant
        if variant.softcap:
            scores = (scores / self.args.softcap).tanh() * self.args.softcap
        if variant.mask == "bool":
            scores = (
                self._mask(row.mask + column, I8, column, valid).equals(0).pick(code.constant(F32, _MASKED), scores)
            )
        elif variant.mask:
            scores = scores + self._mask(row.mask + column * 4, F32, column, valid)
        if variant.causal:
            valid = valid & self._between(column, valid.width, *row.sees)
        scores = valid.pick(scores, float("-inf"))
        top = row.top.get().at_least(scores.largest())
        fade, weights = (row.top.get() - top).exp(), (scores - top).exp()
        row.top.set(top)
        row.weight.set(row.weight.get() * fade + weights.total())
        for output in row.output:
            output.set(output.get() * fade)
        return weights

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

    def _exact(
        self, low: Value, high: Value, base: Value, pages: Value, size: Value, keys: Value, values: Value
    ) -> None:
        """Columns `low` to `high`, in `pages` of `size` tokens from column `base`. `keys` and `values` are offsets."""
        code, variant, rows = self.code, self.variant, self.rows
        key_line, value_line = variant.key_width * self.size, variant.value_width * self.size
        # Tokens between two updates of the softmax. Few keep both keys and values on their way from memory.
        tile = 32 if self.wide and key_line <= 128 else 16
        ahead = 32 if self.wide else 0  # tokens to prefetch beyond the next that are needed; Zen 4 gains, Zen 3 loses
        low, high, end = low.at_least(self.low), high.at_most(self.high), high
        # Each token's two addresses, so that the loops below need not know where a page ends. They go on past the
        # stretch, as the next task reads there.
        key_places, value_places = (code.scratch(2 * (STRETCH + _FAR + _LANES)) for _ in range(2))
        with code.ir.if_then((low < high).raw):
            page, slot = Variable(pages + (low - base) // size * 8), Variable((low - base) % size)
            done, last = Variable(code.constant(I64, 0)), pages + (end - 1 - base) // size * 8
            with code.repeat(done, high - low + _FAR) as token:
                start, first = code.load(page.get(), I64), self.kv_head * size + slot.get()
                for places, offset, line in ((key_places, keys, key_line), (value_places, values, value_line)):
                    steps = code.constant(I64, [lane * line for lane in range(_LANES)])
                    code.store(places + token * 8, steps + (start + offset + first * line))
                following = (slot.get() + _LANES).at_most(size)
                done.add(following - slot.get())
                page.set((page.get() + following.equals(size).to("zext", I64) * 8).at_most(last))
                slot.set((following < size).pick(following, 0))
        products, scores = code.scratch(len(rows) * tile * _LANES), code.scratch(len(rows) * tile)
        results = code.scratch(len(rows) * variant.value_width)
        queries = [_pieces(row.query) for row in rows]
        with code.loop(low, high, tile) as column:
            count = (high - column).at_most(tile)
            own_keys, own_values = (places + (column - low) * 8 for places in (key_places, value_places))
            for own in (own_keys, own_values):
                code.prefetch(code.load(own + _FAR * 8, I64), 1)
            with code.loop(0, count) as token:
                code.prefetch(code.load(own_values + (token + ahead) * 8, I64), value_line)
                key = _pieces(code.read(code.load(own_keys + token * 8, I64), variant.dtype, variant.key_width))
                for index, query in enumerate(queries):
                    first, *rest = (a * b for a, b in zip(query, key, strict=True))
                    code.store(products + (token + index * tile) * (4 * _LANES), sum(rest, first))
            with code.loop(0, len(rows) * tile, _LANES) as at:
                lines = [code.load(products + (at + line) * (4 * _LANES), F32, _LANES) for line in range(_LANES)]
                code.store(scores + at * 4, _totals(lines))
            valid = self._between(column, tile, column, high)
            for index, row in enumerate(rows):
                own = scores + 4 * index * tile
                code.store(own, self._weights(row, code.load(own, F32, tile), column, valid))
            piece = self._piece(self.channels, len(rows))
            with code.loop(0, variant.value_width, piece) as channel:
                sums = [Variable(code.zeros(piece)) for _ in rows]
                with code.loop(0, count) as token:
                    next_key = code.load(own_keys + (token + (ahead + tile)) * 8, I64)
                    address = code.load(own_values + token * 8, I64)
                    code.prefetch(next_key + channel * self.size, piece * self.size)
                    value = code.read(address + channel * self.size, variant.dtype, piece)
                    for index, total in enumerate(sums):
                        total.add(value * code.load(scores + (token + index * tile) * 4, F32))
                for index, total in enumerate(sums):
                    code.store(results + (channel + index * variant.value_width) * 4, total.get())
            for index, row in enumerate(rows):
                for part, output in enumerate(row.output):
                    at = results + 4 * (index * variant.value_width + part * self.channels)
                    output.add(code.load(at, F32, self.channels))

    def _piece(self, width: int, copies: int) -> int:
        """The widest even share of `width` of which `copies` running sums stay in the registers."""
        while width * copies > (384 if self.wide else 96) and width % 16 == 0:
            width //= 2
        return width

    def _packed(self) -> None:
        code, args, variant, blocks = self.code, self.args, self.variant, self.variant.blocks
        assert blocks is not None
        tokens, parts, table = blocks.tokens, len(self.rows[0].output), self.blocks
        with code.loop(
            self.low, (table.low < table.high).pick(table.high.at_most(self.high), self.low), tokens
        ) as column:
            index, last = (column - table.base) // tokens, (table.high - table.base - 1) // tokens
            pages = [code.load(table.pages + at * 8, I64) for at in (index, (index + 1).at_most(last))]
            valid = self._between(column, tokens, table.low, table.high)
            valid = valid & self._between(column, tokens, self.first.low, self.first.high).equals(0)
            queries, matrix = [row.query for row in self.rows], (args.key_codes, args.key_ranges, self.kv_head)
            scores = self._product(queries, pages, *matrix, tokens, blocks.key_bits, variant.dtype)
            weights = [self._weights(row, own, column, valid) for row, own in zip(self.rows, scores, strict=True)]
            for part in range(parts):
                matrix = args.value_codes, args.value_ranges, self.kv_head * parts + part
                sums = self._product(weights, pages, *matrix, self.channels, blocks.value_bits, "bfloat16")
                for row, own in zip(self.rows, sums, strict=True):
                    row.output[part].add(own)
        for row in self.rows:
            for output in row.output:
                output.set(_hadamard(output.get()))

    def _product(
        self,
        factors: list[Value],
        pages: list[Value],
        codes: Value,
        ranges: Value,
        matrix: Value,
        width: int,
        bits: int,
        dtype: str,
    ) -> list[Value]:
        """Each factor times a packed matrix. Line `i` is `codes[i] * scale[i] + zero[i]`, and is never formed.

        `codes` and `ranges` are offsets in the first of `pages`. The second page is read next.
        """
        code, lines, planes = self.code, factors[0].width, 8 // bits
        mantissa = self.variant.blocks.mantissa if self.variant.blocks else 0
        line_bytes, range_bytes = -(-width // planes), lines * ITEM_SIZES[dtype]
        codes, next_codes = (page + codes + matrix * (lines * line_bytes) for page in pages)
        ranges, next_ranges = (page + ranges + matrix * (2 * range_bytes) for page in pages)
        code.prefetch(next_ranges, 2 * range_bytes)
        scale, zero = code.read(ranges, dtype, lines), code.read(ranges + range_bytes, dtype, lines)
        scaled = code.scratch(len(factors) * lines)
        for index, factor in enumerate(factors):
            code.store(
                scaled + 4 * index * lines, factor * (scale * half_exponent_gap(mantissa) if mantissa else scale)
            )
        # Unpacking takes registers too, which 16 of them cannot spare.
        piece, size = self._piece(line_bytes, len(factors) * planes * (1 if self.wide else 2)), line_bytes * planes
        results = code.scratch(len(factors) * size)
        with code.loop(0, line_bytes, piece) as byte:
            sums = [[Variable(code.zeros(piece)) for _ in range(planes)] for _ in factors]
            with code.loop(0, lines) as line:
                code.prefetch(next_codes + byte * lines + line * piece, piece)
                numbers = _numbers(code.load(codes + line * line_bytes + byte, I8, piece), bits, mantissa)
                for index, own in enumerate(sums):
                    factor = code.load(scaled + (line + index * lines) * 4, F32)
                    for total, plane in zip(own, numbers, strict=True):
                        total.add(plane * factor)
            for index, own in enumerate(sums):
                for number, total in enumerate(own):
                    # Higher planes were masked and not shifted, so they come out too large by a power of two.
                    address = results + (byte + (index * size + number * line_bytes)) * 4
                    code.store(address, total.get() * 0.5 ** (bits * number))
        return [
            code.load(results + 4 * index * size, F32, width) + (factor * zero).total()
            for index, factor in enumerate(factors)
        ]


def _numbers(codes: Value, bits: int, mantissa: int) -> list[Value]:
    if mantissa:  # read as a half, which leaves out a power of two
        wide = codes.to("zext", I16)
        return [(((wide & 0x7F) << 10 - mantissa) | ((wide & 0x80) << 8)).to("bitcast", F16).to("fpext", F32)]
    return [(codes.to("zext", I32) & (2**bits - 1 << shift)).to("sitofp", F32) for shift in range(0, 8, bits)]


def _pieces(value: Value) -> list[Value]:
    """Vectors of `_LANES`, the last filled up with zeros."""
    return [value.lanes(min(i, value.width) for i in range(at, at + _LANES)) for at in range(0, value.width, _LANES)]


def _totals(lines: list[Value]) -> Value:
    """Lane `i` is the sum of line `i`. Adding neighbours pairwise takes a third of the steps of summing each."""
    even, odd = range(0, 2 * _LANES, 2), range(1, 2 * _LANES, 2)
    while len(lines) > 1:
        lines = [a.lanes(even, b) + a.lanes(odd, b) for a, b in zip(lines[::2], lines[1::2], strict=True)]
    return lines[0]


def _hadamard(value: Value) -> Value:
    """Undoes `memory.codes.rotate`."""
    size, step = value.width & -value.width, 1
    while step < size:
        signs = value.code.constant(F32, [-1.0 if lane & step else 1.0 for lane in range(value.width)])
        value, step = value * signs + value.lanes(lane ^ step for lane in range(value.width)), step * 2
    return value * size**-0.5
