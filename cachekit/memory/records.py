"""Pages to the plain tensors of a file, and back. docs/file-format.md describes those."""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from cachekit.kernels.interface import Direction
from cachekit.memory.blocks import joined
from cachekit.memory.group import Group, Write
from cachekit.memory.pager import Kind
from cachekit.memory.pages import Layout, Run, Spare
from cachekit.memory.parts import Record, Tensors
from cachekit.memory.span import SIDES, Span
from cachekit.memory.survivors import Survivors
from cachekit.memory.track import Track, settled
from cachekit.memory.transfer import transfer

SURVIVING = "surviving_"  # begins the names of what compression has kept
_NOWHERE = 1 << 40  # the origin of a row that has no real token in its blocks


def stacks(group: Group) -> bool:
    """Whether one record can hold all rows: in a file, blocks begin at the same columns in each."""
    if group.has_survivors or not group.layout.paging.packing:
        return not group.has_survivors
    bounds = {
        (track.blocks.base + pad, track.packed + pad) for track, pad in zip(group.tracks, group.pads, strict=True)
    }
    start = min(bounds)[0]
    if any(track.sinks.base + pad < 0 for track, pad in zip(group.tracks, group.pads, strict=True)):
        return False
    return len(bounds) == 1 and 0 <= start <= group.needed_from and start % group.tracks[0].blocks.size == 0


def alone(layers: tuple[int, ...], track: Track) -> Group:
    """One row as a group that a record can hold."""
    least = max(-track.sinks.base, 0)  # the first release could take padding for a row's first tokens
    pad = least + (-track.blocks.base - least) % track.blocks.size if track.layout.paging.packing else 0
    return Group(layers, track.length + pad, (track,), (pad,))


def records_of(group: Group) -> dict[int, Record]:
    """By layer. A row with compressed tokens must be `alone`."""
    records = _paged_records(group)
    if survivors := group.tracks[0].surviving:
        for lane, layer in enumerate(group.layers):
            pages, own = survivors.pages(lane), records[layer].tensors
            own[SURVIVING + "counts"] = torch.tensor([survivors.counts[lane]], device="cpu")
            own |= {SURVIVING + n: f.within(pages).transpose(0, 1).clone() for n, f in survivors.shape.fields.items()}
    return records


def _paged_records(group: Group) -> dict[int, Record]:
    rows = list(zip(group.tracks, group.pads, strict=True))
    if group.layout.paging.packing:
        return {layer: Record(group.length, _packed_tensors(group, lane)) for lane, layer in enumerate(group.layers)}
    columns = group.columns(max((track.oldest + pad for track, pad in rows if track.oldest), default=0))
    return {
        layer: Record(group.length, dict(zip(SIDES, Span(columns, lane).ordered(), strict=True)))
        for lane, layer in enumerate(group.layers)
    }


def _packed_tensors(group: Group, lane: int) -> Tensors:
    layout, track, pad = group.layout, group.tracks[0], group.pads[0]
    tensors = dict(zip(SIDES, Span(group.columns(track.packed + pad), lane).ordered(), strict=True))
    data = group.columns(track.blocks.base + pad).read_block_bytes(lane)
    tensors |= {
        name: own.within(data).transpose(1, 2).clone() for name, own in layout.paging.shapes["blocks"].fields.items()
    }
    rows = list(zip(group.tracks, group.pads, strict=True))
    for name, own in layout.paging.shapes["sinks"].fields.items():
        tensors[f"first_{name}"] = first = data.new_zeros((len(rows), *own.shape), dtype=own.dtype)
        for line, row in zip(first, group.tracks, strict=True):
            if row.sinks.pages and (count := row.packed - row.sinks.base) > 0:
                line[:, :count] = row.sinks.pages[0].view(name, lane)[:, :count]
    origins = [row.sinks.base + pad if max(row.sinks.base, 0) < row.packed else _NOWHERE for row, pad in rows]
    real = (
        torch.arange(track.packed + pad, group.length, device="cpu") >= torch.tensor(group.pads, device="cpu")[:, None]
    )
    return tensors | {"origins": torch.tensor(origins, device="cpu"), "real": real[:, None]}


def groups_from(records: dict[int, Record], kinds: dict[int, Kind], totals: tuple[int, ...]) -> list[Group]:
    """For rows of `totals` real tokens. Kernels trust what this builds, so any other shape is a `ValueError`."""
    alike: dict[Any, list[int]] = defaultdict(list)
    surviving = {layer: _with_prefix(record.tensors, SURVIVING) for layer, record in records.items()}
    records = {layer: Record(own.length, without_survivors(own.tensors)) for layer, own in records.items()}
    for layer, record in records.items():
        forms = tuple((name, own.shape, own.dtype, own.device) for name, own in sorted(record.tensors.items()))
        alike[kinds[layer], record.length, forms].append(layer)
    groups = []
    for layers in map(tuple, alike.values()):
        record = records[layers[0]]
        keys, values = (record.tensors[name] for name in SIDES)
        layout = Layout(kinds[layers[0]].paging(keys, values), len(layers), keys.device)
        pads, start = tuple(record.length - total for total in totals), record.length - keys.shape[2]
        if (
            min(*pads, start) < 0
            or keys.ndim != 4
            or values.shape != (len(pads), values.shape[1], *keys.shape[2:3], values.shape[3])
        ):
            raise ValueError("the keys and values do not fit the tokens")
        build = _packed_group if layout.paging.packing else _plain_group
        group = build(layers, layout, record.length, pads, [records[layer].tensors for layer in layers])
        if any(held := [surviving[layer] for layer in layers]):
            group = _with_survivors(group, held)
        groups.append(group)
        if not group.can_cut(group.length):
            raise ValueError("some keys and values are missing")
    return groups


def without_survivors(tensors: Tensors) -> Tensors:
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(SURVIVING)}


def _with_prefix(tensors: Tensors, prefix: str) -> Tensors:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def _with_survivors(group: Group, held: list[Tensors]) -> Group:
    """They stand for all tokens before those that the group's one row holds."""
    (track,), paging = group.tracks, group.layout.paging
    counts, most = torch.cat([own["counts"] for own in held]), track.oldest - min(track.sinks.size, track.oldest)
    if paging.window or not track.oldest or counts.shape != (len(held), paging.keys.number):
        raise ValueError("the compressed tokens do not fit the layers")
    if counts.dtype != torch.long or counts.min() < 0 or counts.max() > most:
        raise ValueError("more entries have survived than there were")
    survivors = Survivors(group.layout, counts.tolist())
    for lane, tensors in enumerate(held):
        for name, field in survivors.shape.fields.items():
            target = field.within(survivors.pages(lane)).transpose(0, 1)
            if (tensors[name].shape, tensors[name].dtype) != (target.shape, target.dtype):
                raise ValueError("the compressed tensors do not fit each other")
            target.copy_(tensors[name])
    return replace(group, tracks=(replace(track, survivors=Run(0, track.oldest, (survivors,))),))


def _plain_group(
    layers: tuple[int, ...], layout: Layout, length: int, pads: tuple[int, ...], held: list[Tensors]
) -> Group:
    if held[0].keys() != set(SIDES):
        raise ValueError("an exact layer has packed tensors")
    write = Write.anew(layers, layout, length, pads, held[0]["keys"].shape[2], 0, Spare())
    for layer, tensors in zip(layers, held, strict=True):
        write.add(layer, tensors["keys"], tensors["values"])
    return write.result(layers)


def _packed_group(
    layers: tuple[int, ...], layout: Layout, length: int, pads: tuple[int, ...], held: list[Tensors]
) -> Group:
    shapes, count, rows = layout.paging.shapes, held[0]["key_codes"].shape[2], len(pads)
    size, sinks, packed = shapes["blocks"].tokens, shapes["sinks"].tokens, length - held[0]["keys"].shape[2]
    forms = {
        name: ((rows, own.shape[0], count, *own.shape[1:]), own.dtype) for name, own in shapes["blocks"].fields.items()
    }
    forms |= {f"first_{name}": ((rows, *own.shape), own.dtype) for name, own in shapes["sinks"].fields.items()}
    forms |= {"origins": ((rows,), torch.long), "real": ((rows, 1, length - packed), torch.bool)}
    if packed % size or packed < count * size or any((held[0][n].shape, held[0][n].dtype) != forms[n] for n in forms):
        raise ValueError("the packed tensors do not fit each other")
    if (held[0]["origins"] < 0).any() or any(not own["origins"].equal(held[0]["origins"]) for own in held):
        raise ValueError("the rows' first tokens lie in no possible place")
    tracks = []
    for row, (pad, origin) in enumerate(zip(pads, held[0]["origins"].tolist(), strict=True)):
        blocks = Run(packed - count * size - pad, size).since(0)
        blocks = blocks.grown(blocks.base, packed - pad, partial(layout.new_page, "blocks"))
        exact = Run(blocks.stop, shapes["exact"].tokens)
        exact = exact.grown(blocks.stop, length - pad, partial(layout.new_page, "exact"))
        first = Run(origin - pad if origin < packed else 0, sinks)
        first = first.grown(first.base, min(length - pad, first.base + sinks), partial(layout.new_page, "sinks"))
        for lane, tensors in enumerate(held):
            data = joined({name: tensors[name][row].transpose(0, 1) for name in shapes["blocks"].fields}, layout.paging)
            for page, block in zip(reversed(blocks.pages), reversed(data), strict=False):
                page.data[lane] = block
            for name in SIDES if first.pages else ():
                first.pages[0].field(name)[lane] = tensors[f"first_{name}"][row]
        tracks.append(Track(layout, length - pad, exact, blocks, first))
    columns = Group(layers, length, tuple(tracks), pads).columns(packed)
    for table in (columns.exact, columns.table("sinks")):
        for lane, tensors in enumerate(held):
            for name in SIDES:
                transfer(tensors[name], table, name, lane, Direction.WRITE)
    return Group(layers, length, settled(tracks, 0, Spare()), pads)
