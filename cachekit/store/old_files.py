"""Reads the rows of saved states of versions 1 to 3, which hold each layer as one padded rectangle.

Nothing writes those any more. docs/file-format.md describes them, and tests/fixtures has one of each kind.
"""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from cachekit.kernels.interface import Direction
from cachekit.memory import streams
from cachekit.memory.blocks import joined
from cachekit.memory.group import Group, Write
from cachekit.memory.pager import Kind, stream_number
from cachekit.memory.pages import Layout, PageRun, Spare
from cachekit.memory.parts import BatchState, Record, RowState, Tensors
from cachekit.memory.sequence import EMPTY, Regime, Sequence
from cachekit.memory.span import SIDES
from cachekit.memory.survivors import Survivors
from cachekit.memory.track import Track, settled
from cachekit.memory.transfer import transfer
from cachekit.plan.plan import CachePlan
from cachekit.prompts.prompt import Prompt, rows_of
from cachekit.store.rows import Target
from cachekit.store.tensorfile import under

Records = dict[str, Record]  # by part
_SURVIVING = "surviving_"  # begins the names of what compression has kept
_ENTRIES, _TAIL = "compressed_states.", "compression_tails."


def layer_count(header: dict[str, Any]) -> int:
    return 1 + max(int(part.partition(".")[0]) for part in _pieces(header)[0]["lengths"])


def holds_unpacked(header: dict[str, Any], plan: CachePlan) -> bool:
    """Whether it has exact keys of transformers' own layer where the plan would pack them."""
    parts = _pieces(header)[0]["lengths"]
    return any(plan.packing_for(spec) and f"{layer}.stock" in parts for layer, spec in enumerate(plan.specs))


def _pieces(header: dict[str, Any]) -> list[dict[str, Any]]:
    """One for the whole batch, or one for each row."""
    return header.get("rows", [header])


def read(header: dict[str, Any], tensors: Tensors, target: Target, prompt: Prompt, foreign: bool) -> list[Sequence]:
    """A misfit is a `ValueError`."""
    held, long_rope, pieces = [], [], _pieces(header)
    for index, piece in enumerate(pieces):
        by_row = "rows" in header
        home, totals = (f"cache{index}/", prompt.totals[index : index + 1]) if by_row else ("cache/", prompt.totals)
        records = _records(target, under(home, tensors), piece["lengths"], totals)
        held += _held_from(target, records, totals, None if "more_media" in header else prompt.length)
        long_rope += [bool(piece["long"])] * len(totals)
    pagings = {(layer, track.layout.paging) for own in held for layers, track in own.tracks.items() for layer in layers}
    if len(pagings) > len(dict(pagings)):
        raise ValueError("the rows have different layers")
    rows = zip(rows_of(prompt), held, tensors["logits"].to(target.device), long_rope, strict=True)
    sequences = [
        replace(own, logits=logits, regime=Regime(long, row.two_way), foreign=foreign) if row.total else EMPTY
        for row, own, logits, long in rows
    ]
    for index, sequence in enumerate(sequences):
        if 0 < (length := _compressed_length(sequence)) < sequence.length:
            saved = under(f"compressed{index}/", tensors)
            records = _records(target, saved, pieces[index]["compressed"], (length,))
            then, logits = _compressed_from(target, records, sequence), saved["logits"].to(target.device)
            then = replace(then, logits=logits, regime=sequence.regime, foreign=foreign)
            sequences[index] = replace(sequence, compressed=then)
        elif length:
            sequences[index] = replace(sequence, compressed=sequence)
    return sequences


def _records(target: Target, tensors: Tensors, lengths: dict[str, int], totals: tuple[int, ...]) -> Records:
    records = {part: Record(length, under(f"{part}/", tensors)) for part, length in lengths.items()}
    return {
        part: Record(own.length, {name: t.to(target.homes.get(part, target.device)) for name, t in own.tensors.items()})
        for part, own in _with_streams(target, records, totals).items()
    }


def _with_streams(target: Target, records: Records, totals: tuple[int, ...]) -> Records:
    """The file holds streams as transformers' own layers do, in an `index` or a `stock` part."""
    records = dict(records)
    for layer, spec in target.paged.items():
        if spec.kind not in ("indexed", "compressed"):
            if f"{layer}.stock" in records:  # saved before this model's layers had pages
                records[f"{layer}.tokens"] = records.pop(f"{layer}.stock")
            continue
        own = records.pop(f"{layer}.{'index' if spec.kind == 'indexed' else 'stock'}")
        tensors, state = dict(own.tensors), {}
        pair = {name: tensors.pop(name) for name in SIDES if own.length}
        if spec.kind == "compressed":
            records[f"{layer}.tokens"] = Record(own.length, pair)
        for name, pool in spec.streams:
            columns = Record(0, {})
            if own.length:
                columns, last = _columns(tensors.pop(_ENTRIES + name), pool, own.length, totals)
                state[f"{name}.last"] = last
            if own.length and spec.pools:
                state[f"{name}.tail"] = tensors.pop(_TAIL + name)
            records[f"{stream_number(layer, name)}.tokens"] = columns
        if tensors:
            raise ValueError(f"layer {layer} has no {min(tensors)}")
        if spec.pools:
            records[f"{layer}.pools"] = Record(own.length, state)
    return records


def _columns(entries: torch.Tensor, pool: int, length: int, totals: tuple[int, ...]) -> tuple[Record, torch.Tensor]:
    """A stream's record of `length` columns, and its last final entry."""
    if entries.ndim != 3 or len(entries) != len(totals) or not max(totals) <= length <= entries.shape[1] * pool:
        raise ValueError("an index does not fit the tokens")
    counts = torch.arange(-length, 1, device=entries.device) + torch.tensor(totals, device=entries.device)[:, None]
    entries = streams.after(None, entries)
    tensors = dict(zip(SIDES, streams.to_columns(entries, counts.clamp(min=0), pool), strict=True))
    return Record(length, tensors), streams.pick(entries, counts[:, -1:] // pool)[:, 0]


def _compressed_from(target: Target, records: Records, now: Sequence) -> Sequence:
    """The row as compression left it. Its survivors are saved only with the row as it is `now`."""
    length = _compressed_length(now)
    cut = {layers: track.cut(length) for layers, track in now.tracks.items() if track.compressed}
    gone = {f"{layer}.tokens" for layers in cut for layer in layers}
    others = {part: Record(0, {}) if part in gone else own for part, own in records.items()}
    if not any(own.length for own in others.values()):
        return replace(now, length=length, tracks=cut)
    (held,) = _held_from(target, others, (length,), None)
    return replace(held, tracks=held.tracks | cut)


def _compressed_length(held: Sequence) -> int:
    if len(lengths := {track.compressed for track in held.tracks.values()} - {0}) > 1:
        raise ValueError("the layers have compressed different tokens")
    return max(lengths, default=0)


def _held_from(target: Target, records: Records, totals: tuple[int, ...], length: int | None) -> list[Sequence]:
    """For rows of `totals` real tokens, in a rectangle of `length` if that is known. A misfit is a `ValueError`."""
    filled = {name: own for name, own in records.items() if own.tensors or own.length}
    parts, lengths = target.state | target.cross, {own.length for own in filled.values()} - {0}
    if (
        records.keys() != {*parts, *(f"{number}.tokens" for number in target.kinds)}
        or any(len(tensor) != len(totals) for own in filled.values() for tensor in own.tensors.values())
        or not all(parts[name].fits(own) for name, own in filled.items() if name in parts)
        or min(lengths, default=0) < max(totals)
        or (length is not None and lengths != {length})
    ):
        raise ValueError("the tensors do not fit the tokens")
    paged = {int(name.partition(".")[0]): own for name, own in filled.items() if name not in parts}
    groups, batch_states = _groups_from(paged, target.kinds, totals), []
    for names in (target.state, target.cross):
        own = {name: parts[name].loaded(filled[name]) for name in names if name in filled}
        batch_states.append(BatchState(own, len(totals)) if own else None)
    rows = []
    for row, total in enumerate(totals):
        state, constant = (RowState(batch_state, row) if batch_state else None for batch_state in batch_states)
        rows.append(
            Sequence(total, {group.layers: group.tracks[row] for group in groups}, state, constant, target.layers)
        )
    return rows


def _groups_from(records: dict[int, Record], kinds: dict[int, Kind], totals: tuple[int, ...]) -> list[Group]:
    """For rows of `totals` real tokens. Kernels trust what this builds, so any other shape is a `ValueError`."""
    alike: dict[Any, list[int]] = defaultdict(list)
    surviving = {layer: under(_SURVIVING, record.tensors) for layer, record in records.items()}
    records = {
        layer: Record(own.length, {name: t for name, t in own.tensors.items() if not name.startswith(_SURVIVING)})
        for layer, own in records.items()
    }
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


def _with_survivors(group: Group, held: list[Tensors]) -> Group:
    """They stand for all tokens before those that the group's one row holds."""
    (track,), paging = group.tracks, group.layout.paging
    counts, most = torch.cat([own["counts"] for own in held]), track.oldest - min(track.sinks.size, track.oldest)
    if paging.window or not track.oldest or counts.shape != (len(held), paging.keys.number):
        raise ValueError("the compressed tokens do not fit the layers")
    if counts.dtype != torch.long or counts.min() < 0 or counts.max() > most:
        raise ValueError("more entries have survived than there were")
    survivors = Survivors(group.layout, counts.tolist())
    for member, tensors in enumerate(held):
        for name, field in survivors.shape.fields.items():
            target = field.within(survivors.pages(member)).transpose(0, 1)
            if (tensors[name].shape, tensors[name].dtype) != (target.shape, target.dtype):
                raise ValueError("the compressed tensors do not fit each other")
            target.copy_(tensors[name])
    return replace(group, tracks=(replace(track, survivors=PageRun(0, track.oldest, (survivors,))),))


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
        blocks = PageRun(packed - count * size - pad, size).since(0)
        blocks = blocks.grown(blocks.base, packed - pad, partial(layout.new_page, "blocks"))
        exact = PageRun(blocks.stop, shapes["exact"].tokens)
        exact = exact.grown(blocks.stop, length - pad, partial(layout.new_page, "exact"))
        first = PageRun(origin - pad if origin < packed else 0, sinks)
        first = first.grown(first.base, min(length - pad, first.base + sinks), partial(layout.new_page, "sinks"))
        for member, tensors in enumerate(held):
            data = joined({name: tensors[name][row].transpose(0, 1) for name in shapes["blocks"].fields}, layout.paging)
            for page, block in zip(reversed(blocks.pages), reversed(data), strict=False):
                page.data[member] = block
            for name in SIDES if first.pages else ():
                first.pages[0].field(name)[member] = tensors[f"first_{name}"][row]
        tracks.append(Track(layout, length - pad, exact, blocks, first))
    columns = Group(layers, length, tuple(tracks), pads).columns(packed)
    for table in (columns.exact, columns.table("sinks", reads=False)):
        for member, tensors in enumerate(held):
            for name in SIDES:
                transfer(tensors[name], table, name, member, Direction.WRITE)
    return Group(layers, length, settled(tracks, 0, Spare()), pads)
