"""A cache's rows as the named records of a file, and back."""

from dataclasses import replace

from cachekit.hf.contents import Contents
from cachekit.hf.core import Core
from cachekit.memory.group import Group
from cachekit.memory.held import Held, groups_of
from cachekit.memory.parts import Bundle, Record, Rows, Slice
from cachekit.memory.records import alone, groups_from, records_of, stacks, without_survivors
from cachekit.store.indexed import Records, to_file


def pieces_of(core: Core, contents: Contents) -> list[tuple[Records, bool]]:
    """One piece for the batch if its rows fit one rectangle, else one for each. Each says whether its rope is long."""
    rows, length = [own.held for own in contents.sequences], contents.prompt.length
    long_rope = [own.regime.long_rope for own in contents.sequences]
    groups = groups_of(rows, length, tuple(length - row.length for row in rows))
    # A model that counts padding as positions would number a stream's entries by column.
    by_column = contents.why_no_padding and min(row.length for row in rows) < length
    by_column = by_column and any(spec.streams for spec in core.plan.specs)
    if len(set(long_rope)) == 1 and not by_column and core.can_show(contents) and all(map(stacks, groups)):
        return [(_records(core, groups, rows, length), long_rope[0])]
    return [(_records_alone(core, row), own) for row, own in zip(rows, long_rope, strict=True)]


def _records_alone(core: Core, row: Held) -> Records:
    return _records(core, [alone(*item) for item in row.tracks.items()], [row], row.columns)


def compressed_records(core: Core, held: Held) -> Records:
    """Of a row as compression left it, to go beside those of the row as it is now, which have the survivors."""
    return {
        part: Record(own.length, without_survivors(own.tensors)) for part, own in _records_alone(core, held).items()
    }


def compressed_from(core: Core, records: Records, now: Held) -> Held:
    """The other way."""
    length = compressed_length(now)
    cut = {layers: track.cut(length) for layers, track in now.tracks.items() if track.compressed}
    gone = {f"{layer}.tokens" for layers in cut for layer in layers}
    others = {part: Record(0, {}) if part in gone else own for part, own in records.items()}
    if not any(own.length for own in others.values()):
        return replace(now, length=length, tracks=cut)
    (held,) = held_from(core, others, (length,), None)
    return replace(held, tracks=held.tracks | cut)


def compressed_length(held: Held) -> int:
    if len(lengths := {track.compressed for track in held.tracks.values()} - {0}) > 1:
        raise ValueError("the layers have compressed different tokens")
    return max(lengths, default=0)


def _records(core: Core, groups: list[Group], rows: list[Held], length: int) -> Records:
    records = dict.fromkeys(_names(core), Record(0, {}))
    tokens = [group for group in groups if not core.pager.kinds[group.layers[0]].stream]
    records |= {f"{layer}.tokens": own for group in tokens for layer, own in records_of(group).items()}
    for slices, columns in (([row.state for row in rows], length), ([row.cross for row in rows], 0)):
        for name in next((own.bundle.records for own in slices if own), ()):
            records[name] = Record(columns, Rows(slices, name).tensors())
    return to_file(core, records, groups, length)


def _names(core: Core) -> list[str]:
    paged = core.pager.with_streams(layer.index for layer in core.own_layers if layer.is_paged)
    return [*(f"{number}.tokens" for number in paged), *core.parts(), *core.parts(cross=True)]


def held_from(core: Core, records: Records, totals: tuple[int, ...], length: int | None) -> list[Held]:
    """For rows of `totals` real tokens, in a rectangle of `length` if that is known. A misfit is a `ValueError`."""
    filled = {name: own for name, own in records.items() if own.tensors or own.length}
    parts, lengths = core.parts() | core.parts(cross=True), {own.length for own in filled.values()} - {0}
    if (
        records.keys() != set(_names(core))
        or any(len(tensor) != len(totals) for own in filled.values() for tensor in own.tensors.values())
        or not all(parts[name].fits(own) for name, own in filled.items() if name in parts)
        or min(lengths, default=0) < max(totals)
        or (length is not None and lengths != {length})
    ):
        raise ValueError("the tensors do not fit the tokens")
    paged = {int(name.partition(".")[0]): own for name, own in filled.items() if name not in parts}
    groups, bundles = groups_from(paged, core.pager.kinds, totals), []
    for cross in (False, True):
        own = {name: parts[name].loaded(filled[name]) for name in core.parts(cross) if name in filled}
        bundles.append(Bundle(own, len(totals)) if own else None)
    rows = []
    for row, total in enumerate(totals):
        state, constant = (Slice(bundle, row) if bundle else None for bundle in bundles)
        rows.append(
            Held(total, {group.layers: group.tracks[row] for group in groups}, state, constant, len(core.layers))
        )
    return rows
