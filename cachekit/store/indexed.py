"""Files hold streams as transformers' own layers do, in an `index` or a `stock` part. This converts both ways."""

from collections.abc import Container

import torch
import torch.nn.functional as F

from cachekit.hf.core import Core
from cachekit.memory import streams
from cachekit.memory.group import Group
from cachekit.memory.pager import stream_number
from cachekit.memory.parts import Record, Tensors
from cachekit.memory.span import SIDES
from cachekit.model.kinds import LayerSpec
from cachekit.plan.plan import CachePlan

Records = dict[str, Record]  # by part
_ENTRIES, _TAIL = "compressed_states.", "compression_tails."


def to_file(core: Core, records: Records, groups: list[Group], length: int) -> Records:
    """`records` are those of `groups`, and of the other parts of the same `length` columns."""
    records, homes = dict(records), {number: group for group in groups for number in group.layers}
    for layer, spec in _paged(core):
        if spec.kind not in ("indexed", "compressed"):
            continue
        own, state = records[f"{layer}.tokens"], records.pop(f"{layer}.pools", Record(0, {})).tensors
        columns = length if own.length and spec.kind == "indexed" else own.length
        tensors: Tensors = {}
        for name, pool in spec.streams:
            del records[f"{(number := stream_number(layer, name))}.tokens"]
            if number in homes:
                entries = streams.final_entries(homes[number], number, pool, state.get(f"{name}.last"))
                tensors[_ENTRIES + name] = F.pad(entries, (0, 0, 0, -(-columns // pool) - entries.shape[1]))
            if (tail := state.get(f"{name}.tail")) is not None:
                tensors[_TAIL + name] = tail
        if spec.kind == "compressed":
            start = 1 - spec.window if spec.window else 0
            tensors |= {name: tensor[:, :, start:] for name, tensor in records.pop(f"{layer}.tokens").tensors.items()}
        elif columns:  # transformers' layer tells its length by these
            shape = len(own.tensors["keys"]), 1, columns, 1
            tensors |= {name: torch.zeros(shape, dtype=torch.uint8, device="cpu") for name in SIDES}
        records[f"{layer}.{'index' if spec.kind == 'indexed' else 'stock'}"] = Record(columns, tensors)
    return records


def from_file(core: Core, records: Records, totals: tuple[int, ...]) -> Records:
    """The records of the cache's own parts, for rows of `totals` real tokens. A misfit is a `ValueError`."""
    records = dict(records)
    for layer, spec in _paged(core):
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


def holds_unpacked(plan: CachePlan, parts: Container[str]) -> bool:
    """Whether a file has exact keys of transformers' own layer where the plan would pack them."""
    return any(plan.packing_for(spec) and f"{layer}.stock" in parts for layer, spec in enumerate(plan.specs))


def _columns(entries: torch.Tensor, pool: int, length: int, totals: tuple[int, ...]) -> tuple[Record, torch.Tensor]:
    """A stream's record of `length` columns, and its last final entry."""
    if entries.ndim != 3 or len(entries) != len(totals) or not max(totals) <= length <= entries.shape[1] * pool:
        raise ValueError("an index does not fit the tokens")
    counts = torch.arange(-length, 1, device=entries.device) + torch.tensor(totals, device=entries.device)[:, None]
    entries = streams.after(None, entries)
    tensors = dict(zip(SIDES, streams.to_columns(entries, counts.clamp(min=0), pool), strict=True))
    return Record(length, tensors), streams.pick(entries, counts[:, -1:] // pool)[:, 0]


def _paged(core: Core) -> list[tuple[int, LayerSpec]]:
    return [(layer.index, layer.spec) for layer in core.own_layers if layer.is_paged]
