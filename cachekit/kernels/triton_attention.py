"""Decode attention for CUDA. Programs share the stored columns out among themselves, and a second kernel merges.

Lengths and addresses come from tables, so one captured launch serves every position of every state.

Capitalized arguments are tensors, and one named after a tensor and an axis is a stride. `Mask`, `Bias`, `Sinks` and
`softcap` may be None. A name ending in `_2` is that size, rounded up to a power of two.

For a latent, `ROTARY` is the width of what is stored in the values' place, and `VALUE_WIDTH` is the latent's own.
`rotary` then holds the queries' last part. Else it is an empty tuple, and `ROTARY` is 0.
"""

# mypy: disable-error-code="no-untyped-def, assignment"
# Triton reads annotations as types of its own, so only constants carry one.

import triton
import triton.language as tl

from cachekit.kernels.triton_blocks import in_order, numbers, quarters, rotated
from cachekit.kernels.triton_transfer import bounds, page_at, pointer_to

_LOWEST = tl.constexpr(-1.0e30)
# Triton would compile anew whenever one of these became 1, or a multiple of 16.
_VARYING = """Query query_batch query_head query_token Mask mask_batch mask_head mask_token mask_column Bias bias_batch
bias_head bias_token bias_column Exact exact_row new unstored causal window slots""".split()


@triton.jit
def _scored(products, columns, valid, rule, SEVERAL: tl.constexpr):
    """`[queries, columns]` of dot products, as the softmax takes them. What `rule` lacks is an empty tuple."""
    scale, softcap, mask, bias, newest, window = rule
    scores = products * scale
    if len(softcap) > 0:
        scores = (2.0 * tl.sigmoid(2.0 * scores / softcap[0]) - 1.0) * softcap[0]
    if len(bias) > 0:
        scores = _masked(scores, bias[0][:, None] + columns[None, :] * bias[1], valid)
    if len(mask) > 0:
        scores = _masked(scores, mask[0][:, None] + columns[None, :] * mask[1], valid)
    seen = valid[None, :]
    if SEVERAL:
        age = newest[:, None] - columns[None, :]
        seen = seen & (age >= 0) & (age < window)
    return tl.where(seen, scores, float("-inf"))


@triton.jit
def _masked(scores, at, valid):
    given = tl.load(at, valid[None, :], 0)
    if given.dtype.is_floating():
        scores += tl.where(given.to(tl.float32) < _LOWEST, _LOWEST, given.to(tl.float32))
    else:
        scores = tl.where(given != 0, scores, _LOWEST)
    return scores


@triton.jit
def _shown(columns, valid, rule):
    """Leaves out the columns that a mask hides from all queries, as an indexer's does most."""
    mask = rule[2]
    if len(mask) > 0:
        given = tl.load(mask[0][:, None] + columns[None, :] * mask[1], valid[None, :], 0)
        if not given.dtype.is_floating():
            valid = valid & (tl.max(given.to(tl.int32), 0) != 0)
    return valid


@triton.jit
def _share(low, high, base, split, splits, BLOCK: tl.constexpr):
    """This program's blocks, counted from column `base`. Most programs get none of a short row."""
    first = (low - base) // BLOCK
    stop = tl.where(low < high, tl.cdiv(high - base, BLOCK), first)
    each = tl.cdiv(stop - first, splits)
    return first + split * each, tl.minimum(first + (split + 1) * each, stop)


@triton.jit
def _weighed(scores, top, total):
    """One step of a running softmax. What was summed before must be multiplied by `fade`."""
    new_top = tl.maximum(top, tl.max(scores, 1))
    weights, fade = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
    return weights, fade, new_top, total * fade + tl.sum(weights, 1)


@triton.jit
def _leave(sums, total, lines, live, channels, wanted):
    """Store `[queries, channels]` of a partial result. The merge reads none that has no weight."""
    means = sums / tl.where(total == 0, 1.0, total)[:, None]
    tl.store(lines[:, None] + channels[None, :], means, (live & (total != 0))[:, None] & wanted[None, :])


@triton.jit
def _exact_pages(
    query, rule, table, low, high, base, split, splits, kv_head, keys, values, lines, live,
    WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, VALUE_WIDTH_2: tl.constexpr,
    PAGE: tl.constexpr, TILE: tl.constexpr, SEVERAL: tl.constexpr, rotary, ROTARY: tl.constexpr,
):  # fmt: skip
    ROWS: tl.constexpr = query.shape[0]
    tokens, sizes, channels = tl.arange(0, TILE), tl.arange(0, query.shape[1]), tl.arange(0, VALUE_WIDTH_2)
    top, total = tl.full([ROWS], _LOWEST, tl.float32), tl.zeros([ROWS], tl.float32)
    sums = tl.zeros([ROWS, VALUE_WIDTH_2], tl.float32)
    first, last = _share(low, high, base, split, splits, TILE)
    for tile in range(first, last):
        columns = base + tile * TILE + tokens
        valid = (columns >= low) & (columns < high)
        if ROTARY > 0:
            valid = _shown(columns, valid, rule)
        if PAGE % TILE == 0:
            pages, places = page_at(table, tile // (PAGE // TILE), True), tile % (PAGE // TILE) * TILE + tokens
        else:
            pages, places = page_at(table, (tile * TILE + tokens) // PAGE, valid), (tile * TILE + tokens) % PAGE
        at = pointer_to(pages + keys, query.dtype) + (kv_head * PAGE + places) * WIDTH
        key = tl.load(at[:, None] + sizes[None, :], valid[:, None] & (sizes < WIDTH)[None, :], 0.0)
        products = tl.dot(query, tl.trans(key), input_precision="ieee")
        if ROTARY > 0:
            turns = tl.arange(0, rotary[0].shape[1])
            at = pointer_to(pages + values, query.dtype) + (kv_head * PAGE + places) * ROTARY
            turned = tl.load(at[:, None] + turns[None, :], valid[:, None] & (turns < ROTARY)[None, :], 0.0)
            products = tl.dot(rotary[0], tl.trans(turned), products, input_precision="ieee")
        weights, fade, top, total = _weighed(_scored(products, columns, valid, rule, SEVERAL), top, total)
        if ROTARY > 0:
            value = key
        else:
            at = pointer_to(pages + values, query.dtype) + (kv_head * PAGE + places) * VALUE_WIDTH
            value = tl.load(at[:, None] + channels[None, :], valid[:, None] & (channels < VALUE_WIDTH)[None, :], 0.0)
        sums = tl.dot(weights.to(query.dtype), value, sums * fade[:, None], input_precision="ieee")
    _leave(sums, total, lines, live, channels, channels < VALUE_WIDTH)
    return top, total


@triton.jit
def _folded(query, address, kv_head, WIDTH: tl.constexpr):
    """query . key = (query * scale) . code + query . zero, so keys are never unpacked."""
    sizes = tl.arange(0, query.shape[1])
    at = pointer_to(address, query.dtype) + kv_head * (2 * WIDTH) + sizes
    scales, zeros = tl.load(at, sizes < WIDTH, 0.0), tl.load(at + WIDTH, sizes < WIDTH, 0.0)
    shift = tl.sum(query.to(tl.float32) * zeros.to(tl.float32)[None, :], 1)
    return (query * scales[None, :]).to(query.dtype), shift[:, None]


@triton.jit
def _is_packed(columns, held):
    low, high, first_low, first_high = held
    return (columns >= low) & (columns < high) & ((columns < first_low) | (columns >= first_high))


@triton.jit
def _nibble_blocks(
    query, rule, table, held, base, first, last, kv_head, fields, lines, live,
    WIDTH: tl.constexpr, PARTS: tl.constexpr, CHANNELS: tl.constexpr, CHANNELS_2: tl.constexpr, BLOCK: tl.constexpr,
    SEVERAL: tl.constexpr, PTX: tl.constexpr,
):  # fmt: skip
    """4-bit blocks, each byte read once. Ranges are folded into the query and the weights."""
    ROWS: tl.constexpr = query.shape[0]
    KEY_PAIRS: tl.constexpr = BLOCK // 4
    VALUE_PAIRS: tl.constexpr = CHANNELS // 4
    dtype: tl.constexpr = query.dtype
    keys, key_ranges, values, value_ranges = fields
    tokens, sizes, pairs = tl.arange(0, BLOCK), tl.arange(0, query.shape[1]), tl.arange(0, CHANNELS_2 // 4)
    top, total = tl.full([ROWS], _LOWEST, tl.float32), tl.zeros([ROWS], tl.float32)
    sums, zeros = (tl.zeros([ROWS, CHANNELS_2 // 4], tl.float32),) * (4 * PARTS), (total,) * PARTS
    for block in tl.range(first, last, num_stages=3):
        page, columns = page_at(table, block, True), base + block * BLOCK + tokens
        at = pointer_to(page + keys, tl.uint16) + (kv_head * WIDTH + sizes[:, None]) * KEY_PAIRS
        codes = quarters(tl.load(at + tl.arange(0, KEY_PAIRS)[None, :], (sizes < WIDTH)[:, None], 0), dtype, PTX)
        scaled, shift = _folded(query, page + key_ranges, kv_head, WIDTH)
        products = in_order(
            tl.dot(scaled, codes[0], input_precision="ieee"), tl.dot(scaled, codes[1], input_precision="ieee"),
            tl.dot(scaled, codes[2], input_precision="ieee"), tl.dot(scaled, codes[3], input_precision="ieee"),
        )  # fmt: skip
        scores = _scored(products + shift, columns, _is_packed(columns, held), rule, SEVERAL)
        weights, fade, top, total = _weighed(scores, top, total)

        new_sums, new_zeros = (), ()
        for part in tl.static_range(PARTS):
            line = (kv_head * PARTS + part) * BLOCK
            ranges = pointer_to(page + value_ranges, tl.bfloat16) + 2 * line + tokens
            weighted = (weights * tl.load(ranges).to(tl.float32)[None, :]).to(dtype)
            new_zeros += (zeros[part] * fade + tl.sum(weights * tl.load(ranges + BLOCK).to(tl.float32)[None, :], 1),)
            value_at = pointer_to(page + values, tl.uint16) + (line + tokens[:, None]) * VALUE_PAIRS + pairs[None, :]
            levels = quarters(tl.load(value_at, (pairs < VALUE_PAIRS)[None, :], 0), dtype, PTX)
            for index in tl.static_range(4):
                faded = sums[4 * part + index] * fade[:, None]
                new_sums += (tl.dot(weighted, levels[index], faded, input_precision="ieee"),)
        sums, zeros = new_sums, new_zeros
    for index in tl.static_range(4 * PARTS):
        channels = index // 2 * (CHANNELS // 2) + 2 * pairs + index % 2
        _leave(sums[index] + zeros[index // 4][:, None], total, lines, live, channels, pairs < VALUE_PAIRS)
    return top, total


@triton.jit
def _key_codes(
    address, kv_head, tokens, like, WIDTH: tl.constexpr, BYTES: tl.constexpr, BITS: tl.constexpr, MANTISSA: tl.constexpr
):  # fmt: skip
    """`[channels, tokens]` of a block, as numbers of the dtype of a query that it is `like`."""
    sizes = tl.arange(0, like.shape[1])
    at = pointer_to(address, tl.uint8) + (kv_head * WIDTH + sizes[:, None]) * BYTES
    codes = tl.load(at + tokens[None, :] % BYTES, (sizes < WIDTH)[:, None], 0)
    return numbers(codes, tokens[None, :] // BYTES, like.dtype, BITS, MANTISSA)


@triton.jit
def _block_values(
    codes_at, ranges_at, kv_head, tokens, valid, dtype: tl.constexpr, PARTS: tl.constexpr, PARTS_2: tl.constexpr,
    CHANNELS: tl.constexpr, CHANNELS_2: tl.constexpr, BLOCK: tl.constexpr, BITS: tl.constexpr, MANTISSA: tl.constexpr,
):  # fmt: skip
    """`[tokens, PARTS_2 * CHANNELS_2]`, still rotated."""
    BYTES: tl.constexpr = (CHANNELS * BITS + 7) // 8
    part, channel = tl.arange(0, PARTS_2)[None, :, None], tl.arange(0, CHANNELS_2)[None, None, :]
    token, wanted = tokens[:, None, None], valid[:, None, None] & (part < PARTS)
    at = pointer_to(codes_at, tl.uint8) + ((kv_head * PARTS + part) * BLOCK + token) * BYTES
    levels = numbers(tl.load(at + channel % BYTES, wanted, 0), channel // BYTES, tl.float32, BITS, MANTISSA)
    at = pointer_to(ranges_at, tl.bfloat16) + (kv_head * PARTS + part) * (2 * BLOCK) + token
    levels = levels * tl.load(at, wanted, 0.0).to(tl.float32) + tl.load(at + BLOCK, wanted, 0.0).to(tl.float32)
    return tl.reshape(levels.to(dtype), [tokens.shape[0], PARTS_2 * CHANNELS_2])


@triton.jit
def _in_parts(PARTS: tl.constexpr, PARTS_2: tl.constexpr, CHANNELS: tl.constexpr, CHANNELS_2: tl.constexpr):
    """The channel at each place of `_block_values`, and whether there is one."""
    places = tl.arange(0, PARTS_2 * CHANNELS_2)
    is_there = (places // CHANNELS_2 < PARTS) & (places % CHANNELS_2 < CHANNELS)
    return places // CHANNELS_2 * CHANNELS + places % CHANNELS_2, is_there


@triton.jit
def _any_blocks(
    query, rule, table, held, base, first, last, kv_head, fields, lines, live,
    WIDTH: tl.constexpr, PARTS: tl.constexpr, PARTS_2: tl.constexpr, CHANNELS: tl.constexpr, CHANNELS_2: tl.constexpr,
    BLOCK: tl.constexpr, BLOCK_2: tl.constexpr, KEY_BITS: tl.constexpr, VALUE_BITS: tl.constexpr,
    MANTISSA: tl.constexpr, SEVERAL: tl.constexpr,
):  # fmt: skip
    ROWS: tl.constexpr = query.shape[0]
    keys, key_ranges, values, value_ranges = fields
    tokens = tl.arange(0, BLOCK_2)
    top, total = tl.full([ROWS], _LOWEST, tl.float32), tl.zeros([ROWS], tl.float32)
    sums = tl.zeros([ROWS, PARTS_2 * CHANNELS_2], tl.float32)
    for block in range(first, last):
        page, columns = page_at(table, block, True), base + block * BLOCK + tokens
        valid = (tokens < BLOCK) & _is_packed(columns, held)
        key = _key_codes(page + keys, kv_head, tokens, query, WIDTH, BLOCK * KEY_BITS // 8, KEY_BITS, MANTISSA)
        scaled, shift = _folded(query, page + key_ranges, kv_head, WIDTH)
        scores = _scored(tl.dot(scaled, key, input_precision="ieee") + shift, columns, valid, rule, SEVERAL)
        weights, fade, top, total = _weighed(scores, top, total)
        value = _block_values(
            page + values, page + value_ranges, kv_head, tokens, valid, query.dtype,
            PARTS, PARTS_2, CHANNELS, CHANNELS_2, BLOCK, VALUE_BITS, MANTISSA,
        )  # fmt: skip
        sums = tl.dot(weights.to(query.dtype), value, sums * fade[:, None], input_precision="ieee")
    channels, in_value = _in_parts(PARTS, PARTS_2, CHANNELS, CHANNELS_2)
    _leave(sums, total, lines, live, channels, in_value)
    return top, total


@triton.jit
def _latent_blocks(
    query, rule, table, held, base, first, last, kv_head, fields, lines, live,
    WIDTH: tl.constexpr, PARTS: tl.constexpr, PARTS_2: tl.constexpr, CHANNELS: tl.constexpr, CHANNELS_2: tl.constexpr,
    BLOCK: tl.constexpr, TILE: tl.constexpr, KEY_BITS: tl.constexpr, VALUE_BITS: tl.constexpr,
    MANTISSA: tl.constexpr, SEVERAL: tl.constexpr, rotary_at, ROUNDS: tl.constexpr,
):  # fmt: skip
    """A latent is wide, so a block is taken in tiles. Its rotary keys meet a query that is rotated as they are."""
    ROWS: tl.constexpr = query.shape[0]
    TILES: tl.constexpr = (BLOCK + TILE - 1) // TILE
    keys, key_ranges, values, value_ranges = fields
    channels, in_rotary = _in_parts(PARTS, PARTS_2, CHANNELS, CHANNELS_2)
    rotary = tl.load(rotary_at[:, None] + channels[None, :], live[:, None] & in_rotary[None, :], 0.0).to(tl.float32)
    rotary = rotated(rotary, ROWS * PARTS_2 * CHANNELS_2, ROUNDS).to(query.dtype)
    sizes, sums = tl.arange(0, query.shape[1]), tl.zeros(query.shape, tl.float32)
    top, total = tl.full([ROWS], _LOWEST, tl.float32), tl.zeros([ROWS], tl.float32)
    for tile in range(first * TILES, last * TILES):
        page, tokens = page_at(table, tile // TILES, True), tile % TILES * TILE + tl.arange(0, TILE)
        columns = base + tile // TILES * BLOCK + tokens
        valid = (tokens < BLOCK) & _is_packed(columns, held)
        codes = _key_codes(page + keys, kv_head, tokens, query, WIDTH, BLOCK * KEY_BITS // 8, KEY_BITS, MANTISSA)
        at = pointer_to(page + key_ranges, query.dtype) + kv_head * (2 * WIDTH) + sizes[:, None]
        scales, zeros = tl.load(at, (sizes < WIDTH)[:, None], 0.0), tl.load(at + WIDTH, (sizes < WIDTH)[:, None], 0.0)
        latent = (codes.to(tl.float32) * scales.to(tl.float32) + zeros.to(tl.float32)).to(query.dtype)
        turned = _block_values(
            page + values, page + value_ranges, kv_head, tokens, valid, query.dtype,
            PARTS, PARTS_2, CHANNELS, CHANNELS_2, BLOCK, VALUE_BITS, MANTISSA,
        )  # fmt: skip
        products = tl.dot(
            query, latent, tl.dot(rotary, tl.trans(turned), input_precision="ieee"), input_precision="ieee"
        )
        weights, fade, top, total = _weighed(_scored(products, columns, valid, rule, SEVERAL), top, total)
        sums = tl.dot(weights.to(query.dtype), tl.trans(latent), sums * fade[:, None], input_precision="ieee")
    _leave(sums, total, lines, live, sizes, sizes < WIDTH)
    return top, total


@triton.jit
def _survivors(row, place):
    """One head's row of the directory that `memory/survivors.py` describes, and its bounds in the forward's columns."""
    low, high, _ = bounds(row)
    has = low < high
    directory = page_at(row, 0, has).to(tl.pointer_type(tl.int64))
    table = directory + 1 + place * tl.load(directory, has, 0)
    first, base = tl.load(table, has, 0).to(tl.int32), tl.load(table + 2, has, 0).to(tl.int32)
    return table, high + first, high, high + base


@triton.jit(
    do_not_specialize=[*_VARYING, "Blocks", "blocks_row", "First", "first_row", "first_slot", "Survivors", "member"]
)
def partial_attention(
    Query, query_batch, query_head, query_token,
    Mask, mask_batch, mask_head, mask_token, mask_column,
    Bias, bias_batch, bias_head, bias_token, bias_column,
    Exact, exact_row, new, unstored, causal, window, scale, softcap, Sums, Logs, slots,
    KV_HEADS: tl.constexpr, SHARING: tl.constexpr, WIDTH: tl.constexpr, WIDTH_2: tl.constexpr,
    VALUE_WIDTH: tl.constexpr, VALUE_WIDTH_2: tl.constexpr, ROTARY: tl.constexpr, ROTARY_2: tl.constexpr,
    SEVERAL: tl.constexpr, ROWS: tl.constexpr, PAGE: tl.constexpr, TILE: tl.constexpr, first_slot, keys, values,
    First=None, first_row=0, first_keys=0, first_values=0, FIRST_PAGE: tl.constexpr = 0,
    Blocks=None, blocks_row=0, key_ranges=0, value_ranges=0,
    PARTS: tl.constexpr = 0, PARTS_2: tl.constexpr = 0, CHANNELS: tl.constexpr = 0, CHANNELS_2: tl.constexpr = 0,
    KEY_BITS: tl.constexpr = 0, VALUE_BITS: tl.constexpr = 0, MANTISSA: tl.constexpr = 0,
    NIBBLES: tl.constexpr = False, PTX: tl.constexpr = False, Survivors=None, member=0, ROUNDS: tl.constexpr = 0,
):  # fmt: skip
    """Covers the table `Blocks` if it is given. Else it covers `Exact`, and in one more split `First`.

    `First` lists the tokens that blocks leave out. `keys` to `value_ranges` are the layer's offsets in a page, and a
    packed value is `PARTS` runs of `CHANNELS`. Each split fills one of a query's `slots`, from `first_slot` on.
    With `Survivors`, it covers those in place of the blocks, or of the exact pages if there are no `Blocks`.
    """
    batch, kv_head = (tl.program_id(0) // KV_HEADS).to(tl.int64), tl.program_id(0) % KV_HEADS
    split, splits = tl.program_id(1), tl.num_programs(1)
    rows, sizes = tl.program_id(2) * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDTH_2)
    # Rows beyond the last query repeat it, so that their loads need no guard.
    live, token = rows < SHARING * new, tl.minimum(rows // SHARING, new - 1)
    head = (kv_head * SHARING + rows % SHARING).to(tl.int64)
    at = Query + batch * query_batch + head * query_head + token * query_token
    query = tl.load(at[:, None] + sizes[None, :], live[:, None] & (sizes < WIDTH)[None, :], 0.0)
    rotary = ()
    if ROTARY > 0:
        turns = tl.arange(0, ROTARY_2)
        rotary = (tl.load(at[:, None] + WIDTH + turns[None, :], live[:, None] & (turns < ROTARY)[None, :], 0.0),)
    slot = ((batch * new + token) * (KV_HEADS * SHARING) + head) * slots + first_slot + split
    lines = Sums + slot * VALUE_WIDTH

    exact = Exact + batch * exact_row
    low, high, base = bounds(exact)
    oldest, newest = high - new + 1 - window, high - 1 - causal * (new - 1 - token)
    mask = () if Mask is None else (Mask + batch * mask_batch + head * mask_head + token * mask_token, mask_column)
    bias = () if Bias is None else (Bias + batch * bias_batch + head * bias_head + token * bias_token, bias_column)
    rule = scale, () if softcap is None else (softcap,), mask, bias, newest, window
    first_low, first_high, first_base = 0, 0, 0
    if First is not None:
        first_low, first_high, first_base = bounds(First + batch * first_row)

    if Survivors is not None:
        table, low, high, base = _survivors(Survivors + batch * blocks_row, member * KV_HEADS + kv_head)
        kv_head = 0
    elif Blocks is not None:
        table = Blocks + batch * blocks_row
        low, high, base = bounds(table)

    if Blocks is not None:
        fields = keys, key_ranges, values, value_ranges
        held = tl.maximum(low, oldest), high, first_low, first_high
        first, last = _share(held[0], high, base, split, splits, PAGE)
        if ROTARY > 0:
            top, total = _latent_blocks(
                query, rule, table, held, base, first, last, kv_head, fields, lines, live, WIDTH,
                PARTS, PARTS_2, CHANNELS, CHANNELS_2, PAGE, TILE, KEY_BITS, VALUE_BITS, MANTISSA, SEVERAL,
                at + WIDTH, ROUNDS,
            )  # fmt: skip
        elif NIBBLES:
            top, total = _nibble_blocks(
                query, rule, table, held, base, first, last, kv_head, fields, lines, live,
                WIDTH, PARTS, CHANNELS, CHANNELS_2, PAGE, SEVERAL, PTX,
            )  # fmt: skip
        else:
            top, total = _any_blocks(
                query, rule, table, held, base, first, last, kv_head, fields, lines, live,
                WIDTH, PARTS, PARTS_2, CHANNELS, CHANNELS_2, PAGE, TILE, KEY_BITS, VALUE_BITS, MANTISSA, SEVERAL,
            )  # fmt: skip
    elif Survivors is not None:
        top, total = _exact_pages(
            query, rule, table, low, high, base, split, splits, kv_head, keys, values, lines, live,
            WIDTH, VALUE_WIDTH, VALUE_WIDTH_2, PAGE, TILE, SEVERAL, rotary, ROTARY,
        )  # fmt: skip
    elif First is not None and split == splits - 1:
        top, total = _exact_pages(
            query, rule, First + batch * first_row, tl.maximum(first_low, oldest), first_high, first_base, 0, 1,
            kv_head, first_keys, first_values, lines, live, WIDTH, VALUE_WIDTH, VALUE_WIDTH_2, FIRST_PAGE, 16, SEVERAL,
            rotary, ROTARY,
        )  # fmt: skip
    else:
        top, total = _exact_pages(
            query, rule, exact, tl.maximum(low, oldest), high - unstored, base, split, splits - (FIRST_PAGE > 0),
            kv_head, keys, values, lines, live, WIDTH, VALUE_WIDTH, VALUE_WIDTH_2, PAGE, TILE, SEVERAL, rotary, ROTARY,
        )  # fmt: skip
    tl.store(Logs + slot, tl.where(total == 0, float("-inf"), top + tl.log(tl.where(total == 0, 1.0, total))), live)


@triton.jit
def _joined(sums, top, total, scores, lines):
    """Add `lines`, `[count, width]`, to one query's running softmax."""
    new_top = tl.maximum(top, tl.max(scores, 0))
    weights, fade = tl.exp(scores - new_top), tl.exp(top - new_top)
    return sums * fade + tl.sum(lines * weights[:, None], 0), new_top, total * fade + tl.sum(weights, 0)


@triton.jit
def _with_slots(sums, top, total, Sums, Logs, start, stop, WIDTH: tl.constexpr, AT_ONCE: tl.constexpr):
    channels = tl.arange(0, sums.shape[0])
    for first in range(start, stop, AT_ONCE):
        slots = first + tl.arange(0, AT_ONCE)
        logs = tl.load(Logs + slots, slots < stop, float("-inf"))
        wanted = (logs != float("-inf"))[:, None] & (channels < WIDTH)[None, :]
        lines = tl.load(Sums + slots[:, None] * WIDTH + channels[None, :], wanted, 0.0)
        sums, top, total = _joined(sums, top, total, logs, lines)
    return sums, top, total


@triton.jit(
    do_not_specialize=[
        *_VARYING,
        *"Keys keys_batch keys_head keys_token Values values_batch values_head values_token Sinks packed_slots".split(),
    ]
)
def merge(
    Query, query_batch, query_head, query_token,
    Mask, mask_batch, mask_head, mask_token, mask_column,
    Bias, bias_batch, bias_head, bias_token, bias_column,
    Exact, exact_row, new, unstored, causal, window, scale, softcap, Sums, Logs, slots,
    KV_HEADS: tl.constexpr, SHARING: tl.constexpr, WIDTH: tl.constexpr, WIDTH_2: tl.constexpr,
    VALUE_WIDTH: tl.constexpr, VALUE_WIDTH_2: tl.constexpr, ROTARY: tl.constexpr, ROTARY_2: tl.constexpr,
    SEVERAL: tl.constexpr, Keys, keys_batch, keys_head, keys_token, Values, values_batch, values_head, values_token,
    Sinks, Output, keys, values, packed_slots,
    PAGE: tl.constexpr, MOST_NEW: tl.constexpr, PACKED: tl.constexpr, ROUNDS: tl.constexpr,
):  # fmt: skip
    """One query: joins its `slots` with the `unstored` tokens in `Keys` and `Values`, and stores those.

    The first `packed_slots` hold rotated values. `unstored` is `new` or 0.
    """
    row = tl.program_id(0).to(tl.int64)
    HEADS: tl.constexpr = KV_HEADS * SHARING
    batch, token, head = row // HEADS // new, tl.program_id(0) // HEADS % new, row % HEADS
    sizes, channels, kv_head = tl.arange(0, WIDTH_2), tl.arange(0, VALUE_WIDTH_2), head // SHARING
    STORED: tl.constexpr = ROTARY if ROTARY > 0 else VALUE_WIDTH
    stored = tl.arange(0, ROTARY_2 if ROTARY > 0 else VALUE_WIDTH_2)
    in_key, in_value = (sizes < WIDTH)[None, :], (stored < STORED)[None, :]

    exact, tokens = Exact + batch * exact_row, tl.arange(0, MOST_NEW)
    low, high, base = bounds(exact)
    columns = high - new + tokens
    valid = (tokens < unstored) & (columns >= low)
    at = Keys + batch * keys_batch + kv_head * keys_head + tokens[:, None] * keys_token
    key = tl.load(at + sizes[None, :], valid[:, None] & in_key, 0.0)
    at = Values + batch * values_batch + kv_head * values_head + tokens[:, None] * values_token
    value = tl.load(at + stored[None, :], valid[:, None] & in_value, 0.0)
    Query += batch * query_batch + head * query_head + token * query_token
    query = tl.load(Query + sizes[None, :], in_key, 0.0)

    sums, top, total = tl.zeros([VALUE_WIDTH_2], tl.float32), tl.full([], _LOWEST, tl.float32), tl.zeros([], tl.float32)
    Sums, Logs = Sums + row * slots * VALUE_WIDTH, Logs + row * slots
    AT_ONCE: tl.constexpr = 8192 // max(VALUE_WIDTH_2, 128)
    if PACKED:
        sums, top, total = _with_slots(sums, top, total, Sums, Logs, 0, packed_slots, VALUE_WIDTH, AT_ONCE)
        sums = rotated(sums, VALUE_WIDTH_2, ROUNDS)
    sums, top, total = _with_slots(
        sums, top, total, Sums, Logs, packed_slots, slots, VALUE_WIDTH, 8 if PACKED else AT_ONCE
    )

    own = token + tl.zeros([1], tl.int32)
    mask = () if Mask is None else (Mask + batch * mask_batch + head * mask_head + own * mask_token, mask_column)
    bias = () if Bias is None else (Bias + batch * bias_batch + head * bias_head + own * bias_token, bias_column)
    rule = scale, () if softcap is None else (softcap,), mask, bias, high - 1 - causal * (new - 1 - own), window
    products = tl.sum(query.to(tl.float32) * key.to(tl.float32), 1)[None, :]
    lines = value
    if ROTARY > 0:
        rotary = tl.load(Query + WIDTH + stored[None, :], in_value, 0.0)
        products, lines = products + tl.sum(rotary.to(tl.float32) * value.to(tl.float32), 1)[None, :], key
    scores = tl.reshape(_scored(products, columns, valid, rule, SEVERAL), [MOST_NEW])
    sums, top, total = _joined(sums, top, total, scores, lines.to(tl.float32))
    if Sinks is not None:
        sink = tl.load(Sinks + head + tl.arange(0, 1)).to(tl.float32)
        sums, top, total = _joined(sums, top, total, sink, tl.zeros([1, VALUE_WIDTH_2], tl.float32))
    tl.store(Output + row * VALUE_WIDTH + channels, sums / tl.where(total == 0, 1.0, total), channels < VALUE_WIDTH)

    if head % SHARING == 0:
        stores = valid & (tokens == token)
        pages, places = page_at(exact, (columns - base) // PAGE, stores), kv_head * PAGE + (columns - base) % PAGE
        to = pointer_to(pages + keys, key.dtype) + places * WIDTH
        tl.store(to[:, None] + sizes[None, :], key, stores[:, None] & in_key)
        to = pointer_to(pages + values, value.dtype) + places * STORED
        tl.store(to[:, None] + stored[None, :], value, stores[:, None] & in_value)
