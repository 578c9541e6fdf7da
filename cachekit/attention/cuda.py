"""Calls the Triton kernels, once they have matched torch on data like the caller's."""

from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from cachekit.attention.compressed import attend_compressed
from cachekit.attention.exact import Weighting, attend_exact
from cachekit.kernels.interface import MANTISSA_BITS
from cachekit.kernels.verdicts import checked, noise_on, require_near
from cachekit.memory.group import Group, Write
from cachekit.memory.pages import Layout, Spare, Table
from cachekit.memory.span import Span
from cachekit.memory.track import Track
from cachekit.model.storage import PLAIN
from cachekit.plan.packing import SHORT_STEP
from cachekit.plan.paging import Paging

_PROGRAMS = 1024  # in one launch, which is enough to fill a large GPU
_INTERPRETED_PROGRAMS = 8  # Triton's interpreter runs them one after another
_MOST_SPLITS = 128
_WIDEST, _LONGEST_BLOCK, _TILE = 256, 128, 64
_LATENT_BYTES, _LATENT_TILE = 1024, 16  # for a token, at most
_NO_WINDOW = 1 << 30

Arguments = dict[str, Any]


class _Variant(NamedTuple):
    """All that the kernels are compiled for. Lengths, batch sizes, strides and the causal flag are not among it."""

    paging: Paging
    heads: int
    several: bool  # new tokens a row
    mask: torch.dtype | None
    bias: torch.dtype | None
    sinks: torch.dtype | None
    softcap: bool
    survivors: bool = False
    latent: bool = False


def attend_on_cuda(query: torch.Tensor, span: Span, weighting: Weighting) -> torch.Tensor | None:
    """query `[batch, heads, new, width]` -> `[batch, new, heads, value width]`, or None if the kernels cannot serve."""
    paging, (_, heads, new, _) = span.columns.paging, query.shape
    extras = weighting.mask, weighting.bias, weighting.sinks
    widest = _LATENT_BYTES // query.itemsize if (latent := weighting.latent) else _WIDEST
    if not (span.columns.fit_a_kernel(query, widest, latent) and paging.values.width):
        return None
    if paging.packing and paging.packing.block > _LONGEST_BLOCK:
        return None
    if any(t is not None and (t.device != query.device or type(t) not in PLAIN) for t in extras):
        return None
    if not all(t is None or _covers(t, query, span) for t in extras[:2]):
        return None
    mask, bias, sinks = (None if t is None else t.dtype for t in extras)
    variant = _Variant(
        paging, heads, new > 1, mask, bias, sinks, bool(weighting.softcap), span.columns.has_survivors, latent
    )
    check = partial(_check, variant, query.device)
    return checked("attention", query.device, variant, check, partial(launch, query, span, weighting))


def _covers(mask: torch.Tensor, query: torch.Tensor, span: Span) -> bool:
    return mask.shape[3] == span.count and all(mask.shape[axis] in (1, query.shape[axis]) for axis in range(3))


def _check(variant: _Variant, device: torch.device) -> None:
    """Raises unless the kernels agree with torch, on rows of unequal length."""
    noise, paging, new = noise_on(device), variant.paging, 3 if variant.several else 1

    def step(group: Group, count: int) -> tuple[Write, Span]:
        write = Write(group, count, 0, Spare())
        for layer in group.layers:
            pair = [noise(heads.dtype, 2, heads.number, count, heads.width) for heads in (paging.keys, paging.values)]
            span = write.add(layer, *pair, later=layer == 1 and count == new)
        return write, span

    group = Group((0, 1), 0, (Track.empty(Layout(paging, 2, device)),) * 2, (0, 7))
    length = paging.packing.recent + paging.packing.sinks + 2 * paging.packing.block + 21 if paging.packing else 150
    if variant.survivors:  # in the first row only
        pair = [noise(heads.dtype, heads.number, length, heads.width) for heads in (paging.keys, paging.values)]
        kept = noise(torch.float32, 2, paging.keys.number, length) > 0
        first = Track.of_survivors(group.layout, kept, lambda member: (pair[0], pair[1]))
        group = Group(group.layers, length, (first, group.tracks[1]), (0, length))
    span = step(step(group, length)[0].result(group.layers), new)[1]
    query = noise(paging.keys.dtype, 2, variant.heads, new, paging.keys.width + paging.values.width * variant.latent)
    weighting = Weighting(paging.keys.width**-0.5, softcap=2.0 if variant.softcap else None, causal=True)
    weighting.latent = variant.latent
    weighting.sinks = noise(variant.sinks, variant.heads) if variant.sinks else None
    weighting.bias = noise(variant.bias, 1, variant.heads, new, span.count) if variant.bias else None
    if variant.mask:
        weighting.mask = noise(variant.mask, 2, 1, new, span.count)
        weighting.mask[..., -new:] = 1  # or a short window might hide everything
        weighting.mask[..., : length * variant.survivors] = variant.mask == torch.bool
    given, found = span.unstored, launch(query, span, weighting)

    keys, values = span.from_pages()
    if given and not (keys[:, :, -new:].equal(given.keys) and values[:, :, -new:].equal(given.values)):
        raise ArithmeticError("it stores wrongly")
    added, causal = weighting.additive(torch.float32), span.columns.causal_mask(new)
    reference = replace(weighting, mask=causal, bias=None if added is None else added.float(), causal=False)
    if variant.survivors:
        expected = attend_compressed(query.float(), span, weighting)
    else:
        expected = attend_exact(query.float(), keys.float(), values.float(), reference)[0]
    require_near(found, expected, 0.003 if query.itemsize == 4 else 0.03)


def launch(query: torch.Tensor, span: Span, weighting: Weighting) -> torch.Tensor:
    """Two launches, and one more each for blocks and for survivors. No grid depends on the length.

    The last stores `span.unstored`.
    """
    from cachekit.kernels import triton_attention as kernels

    columns, paging, (batch, heads, new, _) = span.columns, span.columns.paging, query.shape
    given = span.unstored[:2] if span.unstored else ()
    if not all(type(t) in PLAIN and t.stride(3) == 1 and t.shape[2] == new for t in given):
        span.store()
    query = query if query.stride(3) == 1 else query.contiguous()
    settings = _settings(paging, heads, new > 1, _runs_ptx(query.device), weighting.latent)
    exact_grid = _grid(query, paging, settings.exact["ROWS"], settings.most_exact_splits)
    packed_grid = _grid(query, paging, settings.blocks["ROWS"]) if paging.packing else (0, 0, 0)
    first: Arguments = {}
    if paging.packing and paging.packing.sinks:
        first = {"First": columns.sinks.tensor, "first_row": columns.sinks.tensor.shape[1]}
        exact_grid = exact_grid[0], exact_grid[1] + 1, exact_grid[2]

    own_settings = settings.blocks or settings.exact | {"PAGE": paging.shapes["survivors"].tokens}
    survivors_grid = _grid(query, paging, own_settings["ROWS"]) if columns.has_survivors else (0, 0, 0)
    earlier = packed_grid[1] + survivors_grid[1]
    slots, width = earlier + exact_grid[1], settings.shared["VALUE_WIDTH"]
    output = query.new_empty((batch, new, heads, width))
    shared = {
        **_strided("query", query),
        **_broadcast("mask", weighting.mask, query),
        **_broadcast("bias", weighting.bias, query),
        "Exact": columns.exact.tensor,
        "exact_row": columns.exact.tensor.shape[1],
        "new": new,
        "unstored": new if span.unstored else 0,
        "causal": int(weighting.causal),
        "window": min(paging.window, _NO_WINDOW) if weighting.causal and paging.window else _NO_WINDOW,
        "scale": float(weighting.scale),
        "softcap": float(weighting.softcap) if weighting.softcap else None,
        "Sums": query.new_empty((batch * new * heads, slots, width), dtype=torch.float32),
        "Logs": query.new_empty((batch * new * heads, slots), dtype=torch.float32),
        "slots": slots,
        **settings.shared,
    }
    with torch.cuda.device(query.device if query.is_cuda else -1):
        if paging.packing:
            table, at = columns.blocks.tensor, _offsets(columns.blocks, span.member)
            kernels.partial_attention[packed_grid](
                **shared, **first, **settings.blocks, **at, Blocks=table, blocks_row=table.shape[1], first_slot=0
            )
        if columns.has_survivors:
            table = columns.survivors.tensor
            kernels.partial_attention[survivors_grid](
                **shared,
                **own_settings,
                **_offsets(columns.survivors, 0),
                Blocks=table if paging.packing else None,
                blocks_row=table.shape[1],
                Survivors=table,
                member=span.member,
                first_slot=packed_grid[1],
            )
        if first:
            first |= {f"first_{name}": offset for name, offset in _offsets(columns.sinks, span.member).items()}
        at = _offsets(columns.exact, span.member)
        kernels.partial_attention[exact_grid](**shared, **first, **settings.exact, **at, first_slot=earlier)
        keys, values = span.unstored[:2] if span.unstored else (query, query)  # of which it then reads nothing
        kernels.merge[(batch * new * heads,)](
            **shared,
            **settings.merge,
            **at,
            **_strided("keys", keys),
            **_strided("values", values),
            Sinks=None if weighting.sinks is None else weighting.sinks.reshape(heads).contiguous(),
            Output=output,
            packed_slots=earlier if settings.merge["PACKED"] else 0,
        )
    span.unstored = None
    return output


def _grid(query: torch.Tensor, paging: Paging, rows: int, most: int = _MOST_SPLITS) -> tuple[int, int, int]:
    """KV heads, splits of their columns, and tiles of their queries."""
    (batch, heads, new, _), kv_heads = query.shape, paging.keys.number
    programs, tiles = _PROGRAMS if query.is_cuda else _INTERPRETED_PROGRAMS, -(-(heads // kv_heads * new) // rows)
    return batch * kv_heads, min(_power(max(programs // (batch * kv_heads * tiles), 1)), most), tiles


def _strided(name: str, tensor: torch.Tensor) -> Arguments:
    batch, head, token, _ = tensor.stride()
    return {name.title(): tensor, f"{name}_batch": batch, f"{name}_head": head, f"{name}_token": token}


def _broadcast(name: str, tensor: torch.Tensor | None, query: torch.Tensor) -> Arguments:
    if tensor is None:
        return {name.title(): None, f"{name}_batch": 0, f"{name}_head": 0, f"{name}_token": 0, f"{name}_column": 0}
    tensor = tensor.expand(*query.shape[:3], -1)
    return {**_strided(name, tensor), f"{name}_column": tensor.stride(3)}


def _offsets(table: Table, member: int) -> dict[str, int]:
    """By the kernels' names, for which a block's codes are its `keys` and `values`."""
    start = member * table.shape.layer_bytes
    return {name.replace("_codes", "s"): start + field.offset for name, field in table.shape.fields.items()}


@cache
def _runs_ptx(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 0)


def _power(size: int, least: int = 1) -> int:
    return max(1 << (size - 1).bit_length(), least)


class _Settings(NamedTuple):
    """The constants of all launches, and of each."""

    shared: Arguments
    exact: Arguments
    blocks: Arguments
    merge: Arguments
    most_exact_splits: int


@cache
def _settings(paging: Paging, heads: int, several: bool, ptx: bool, latent: bool) -> _Settings:
    (kv_heads, width, dtype), value_width, packing = paging.keys, paging.values.width, paging.packing
    sharing, page = heads // kv_heads, paging.shapes["exact"].tokens
    shared = {"KV_HEADS": kv_heads, "SHARING": sharing, "SEVERAL": several, "enable_fp_fusion": True}
    shared |= {"WIDTH": width, "WIDTH_2": _power(width, 16)}
    output_width, rotary = (width, value_width) if latent else (value_width, 0)
    shared |= {"VALUE_WIDTH": output_width, "VALUE_WIDTH_2": _power(output_width, 16)}
    shared |= {"ROTARY": rotary, "ROTARY_2": _power(rotary, 16)}

    line = max(width, value_width) * dtype.itemsize
    tile = _TILE if line <= 256 else _TILE // 2  # two tiles of keys and values must fit in shared memory
    rows = min(_power(sharing * (SHORT_STEP if several else 1), 16), 32)
    if latent:
        tile = rows = _LATENT_TILE
    exact = {"ROWS": rows, "PAGE": page, "TILE": tile, "FIRST_PAGE": packing.sinks if packing else 0}
    exact |= {"num_warps": 2 if line <= 256 and rows == 16 else 4, "num_stages": 3 if line <= 512 else 2}
    merge = {
        "PAGE": page,
        "MOST_NEW": SHORT_STEP if several else 1,
        "PACKED": bool(packing) and not latent,
        "ROUNDS": 0,
    }
    if packing is None:
        return _Settings(shared, exact, {}, merge, _MOST_SPLITS)

    channels = packing.channels(value_width)
    parts = value_width // channels
    merge["ROUNDS"] = (channels & -channels).bit_length() - 1
    blocks = {"ROWS": rows, "PAGE": packing.block, "TILE": _power(packing.block, 16), "num_warps": 4}
    blocks["num_stages"] = 2 if packing.block * line <= _TILE * 512 else 1
    blocks |= {"PARTS": parts, "PARTS_2": _power(parts), "CHANNELS": channels, "CHANNELS_2": _power(channels, 16)}
    blocks |= {"KEY_BITS": packing.key_bits, "VALUE_BITS": packing.value_bits}
    blocks |= {"MANTISSA": MANTISSA_BITS[packing.floating]}
    quarters = packing.block in (32, 64, 128) and channels % 4 == 0 and channels > 16
    if latent:
        blocks |= {"TILE": tile, "ROUNDS": merge["ROUNDS"], "num_stages": 1}
    elif packing.key_bits == packing.value_bits == 4 and quarters and parts <= 4:
        blocks |= {"NIBBLES": True, "PTX": ptx and dtype == torch.bfloat16, "num_stages": 3}
        blocks["ROWS"] = 16 if several else min(_power(sharing), 16)
        blocks["num_warps"] = 4 if dtype.itemsize == 4 else -(-line // 256)  # more would repeat each other's work
    return _Settings(shared, exact, blocks, merge, min(-(-packing.exact_slots // tile) + 1, _MOST_SPLITS))
