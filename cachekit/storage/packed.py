"""Keys and values in packed blocks, between each row's first tokens and the newest ones, which stay exact."""

import copy
from collections.abc import Callable
from typing import Any

import torch

from cachekit.plan.packing import SHORT_STEP, Packing
from cachekit.storage.backends import BACKENDS
from cachekit.storage.blocks import BLOCK_NAMES, empty_blocks, pack, unpack
from cachekit.storage.loans import Loans
from cachekit.storage.memory import allocate
from cachekit.storage.part import Part, Record, Tensors, copy_rows
from cachekit.storage.plain import STAGGERED_FROM, PlainSpan
from cachekit.storage.state import FixedState
from cachekit.storage.tape import AXIS, Tape, read_around

_EXACT = ("keys", "values", "real")
_FIRST = ("first_keys", "first_values", "origins")
_NOWHERE = 1 << 40  # the origin of a row that has only padding in its blocks
_PIECE = 1024  # tokens converted at a time, which bounds the float32 copies


class PackedSpan:
    """`count` tokens from column `start`: in blocks before column `packed`, and from there in `keys` and `values`."""

    def __init__(self, held: Tensors, layout: Packing, start: int, count: int, packed: int) -> None:
        self.held, self.layout, self.start, self.count, self.packed = held, layout, start, count, packed
        self.keys, self.values = held["keys"], held["values"]
        self.plain: PlainSpan | None = None

    def unpacked(self) -> PlainSpan:
        if self.plain is None:
            keys, values = (t.new_empty(*t.shape[:2], self.count, t.shape[3]) for t in (self.keys, self.values))
            self.copy_into(keys, values)
            self.plain = PlainSpan(keys, values, 0, self.count)
        return self.plain

    def ordered(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self.unpacked().ordered()

    detach = unpacked

    def copy_into(self, keys: torch.Tensor, values: torch.Tensor) -> None:
        held, block, start = self.held, self.layout.block, self.start
        split = min(max(self.packed, start), start + self.count)
        piece = max(_PIECE // block, 1) * block
        for low in range(start // block * block, split if split > start else 0, piece):
            high, slot = min(low + piece, split), low // block % held["key_codes"].shape[AXIS]
            blocks = {name: read_around(held[name], slot, -(-(high - low) // block)) for name in BLOCK_NAMES}
            for out, data in zip((keys, values), unpack(blocks, values.shape[3], self.layout), strict=True):
                if out.dtype.itemsize < 4:
                    data.clamp_(torch.finfo(out.dtype).min, torch.finfo(out.dtype).max)
                out[:, :, max(low - start, 0) : high - start] = data[:, :, max(start - low, 0) : high - low]
        for name, out in (("keys", keys), ("values", values)):
            exact = read_around(held[name], split % held[name].shape[AXIS], start + self.count - split)
            out[:, :, split - start : self.count] = exact
        for row, origin in enumerate(held["origins"].tolist()):
            if (low := max(origin, start)) < (high := min(origin + self.layout.first, split)):
                keys[row, :, low - start : high - start] = held["first_keys"][row, :, low - origin : high - origin]
                values[row, :, low - start : high - start] = held["first_values"][row, :, low - origin : high - origin]


def _exactly(entries: int, fresh: bool) -> int:
    return entries


class PackedStore(Part):
    """Block `i` holds columns `i * block` on. A token is packed once, from its exact value."""

    def __init__(self, size: Callable[[int, bool], int], window: int | None, layout: Packing) -> None:
        self.size, self.window, self.layout = size, window, layout
        self.backend = BACKENDS[layout.backend](layout.key_bits, layout.value_bits)
        self.exact = Tape(size, layout.exact_slots)
        self.blocks = Tape(_exactly, window and layout.ring_blocks(window))
        self.first = FixedState()
        self.recent = layout.recent
        self.capacity = self.expected = self.lead = 0
        self.loans = Loans()

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackedStore":
        twin = copy.copy(self)
        twin.exact, twin.blocks, twin.first = copy.deepcopy((self.exact, self.blocks, self.first), memo)
        twin.loans = Loans()
        return twin

    @property
    def tensors(self) -> Tensors:  # type: ignore[override]
        return {**self.exact.tensors, **self.blocks.tensors, **self.first.tensors}

    @property
    def length(self) -> int:  # type: ignore[override]
        return self.exact.length

    @property
    def packed(self) -> int:
        return self.blocks.length * self.layout.block

    def needed_from(self, length: int) -> int:
        return max(length - self.window + 1, 0) if self.window else 0

    def allow_undo(self, tokens: int) -> None:
        self.recent = max(self.recent, tokens)
        self.exact.ring = self.layout.exact_slots + self.recent - self.layout.recent
        if self.window:
            self.blocks.ring = self.layout.ring_blocks(self.window + self.recent - self.layout.recent)

    def span(self, start: int) -> PlainSpan | PackedSpan:
        if start >= self.packed:
            held = self.exact.tensors
            return PlainSpan(held["keys"], held["values"], start % self.exact.slots, self.length - start)
        return PackedSpan(self.tensors, self.layout, start, self.length - start, self.packed)

    def add(self, keys: torch.Tensor, values: torch.Tensor, real: torch.Tensor | None = None) -> PlainSpan | PackedSpan:
        """Store `[batch, heads, new, width]`. `real`, `[batch, new]`, is False for padding."""
        batch, _, new, _ = keys.shape
        real = keys.new_ones((batch, 1, new), dtype=torch.bool) if real is None else real[:, None].to(keys.device)
        entries = {"keys": keys, "values": values, "real": real}
        self.exact.check(entries)
        start, stop = self.needed_from(self.length), self.length + new
        self.loans.recall(stop)
        wanted = stop + self.lead * (new == 1 and self.length >= STAGGERED_FROM)
        if wanted > self.capacity or not self.length:
            self._reserve(keys, values, wanted)
        self._pack_due({}, self.length)
        if new <= SHORT_STEP and not (keys.requires_grad or values.requires_grad):
            self.exact.append(entries)
            span = self.span(start)
            self.loans.lend(span, self.packed + self.recent + self.layout.block)
            return span
        # A long step attends to its own tokens exactly, and packs them at once: no layer waits with an exact copy.
        if self.length:
            held = self.length - start
            keys, values = (t.new_empty(*t.shape[:2], held + new, t.shape[3]) for t in (keys, values))
            PackedSpan(self.tensors, self.layout, start, held, self.packed).copy_into(keys, values)
            keys[:, :, held:], values[:, :, held:] = entries["keys"], entries["values"]
        self._pack_due(entries, stop)
        self.exact.append(entries)
        return PlainSpan(keys, values, 0, keys.shape[AXIS])

    def make_room(self, new: int) -> bool:
        """Do all that `add` does before it writes, so that a replayed step can write in place."""
        stop, self.lead = self.length + new, 0
        self.loans.recall(stop)
        if max(stop, self.expected) > self.capacity:
            self._reserve(self.exact.tensors["keys"], self.exact.tensors["values"], stop)
        self._pack_due({}, self.length)
        self.exact.make_room(new)
        return True

    def count_to(self, length: int) -> None:
        self.exact.count_to(length)

    def _reserve(self, keys: torch.Tensor, values: torch.Tensor, stop: int) -> None:
        fresh = not self.length
        capacity = self.size(max(stop, self.expected), fresh)
        self.exact.expected, self.blocks.expected = self.expected, capacity // self.layout.block
        self.blocks.reserve(empty_blocks(keys, values, self.layout), self.blocks.expected)
        if fresh:
            self.first.tensors = {
                name: allocate(t, (*t.shape[:2], self.layout.first, t.shape[3])).zero_()
                for name, t in (("first_keys", keys), ("first_values", values))
            }
            self.first.write("origins", torch.full(keys.shape[:1], _NOWHERE, device=keys.device))
        self.capacity = capacity

    def _pack_due(self, coming: Tensors, stop: int) -> None:
        """Pack each block that is no longer recent at length `stop`, from the exact tokens and those `coming`."""
        block, start = self.layout.block, self.packed
        if (due := (stop - self.recent) // block * block) <= start:
            return
        held = {name: self.exact.read(name, start, self.length) for name in _EXACT} if self.length else {}
        data = (
            {name: torch.cat([held[name], coming[name]], AXIS) for name in _EXACT}
            if held and coming
            else held or coming
        )
        piece = max(_PIECE // block, 1) * block
        for low in range(start, due, piece):
            keys, values, real = (data[name][:, :, low - start : min(low + piece, due) - start] for name in _EXACT)
            counts = self._keep_first(keys.detach(), values.detach(), real[:, 0], low)
            self.blocks.append(pack(keys, values, counts, self.layout, self.backend))

    def _keep_first(self, keys: torch.Tensor, values: torch.Tensor, real: torch.Tensor, start: int) -> torch.Tensor:
        """Copy out any of each row's first tokens among these columns. Returns which tokens are left to pack."""
        held, count = self.first.tensors, real.shape[1]
        columns = torch.arange(start, start + count, device=real.device)
        origins = held["origins"].clamp_(max=columns.where(real, _NOWHERE).amin(1))[:, None]
        index = (origins - start + torch.arange(self.layout.first, device=real.device))[:, None, :, None]
        for name, data in (("first_keys", keys), ("first_values", values)):
            found = data.take_along_dim(index.clamp(0, count - 1), AXIS)
            held[name].copy_(found.where((index >= 0) & (index < count), held[name]))
        return real & (columns >= origins + self.layout.first)

    def select(self, rows: list[int]) -> None:
        for part in (self.exact, self.blocks, self.first):
            part.select(rows)

    def reset(self, keep_memory: bool = False) -> None:
        self.exact.reset(keep_memory)
        self.blocks.reset(keep_memory)
        if not keep_memory:
            self.first.reset()
        self.capacity = self.expected = 0

    def record(self, ahead: float | None = None, rows: list[int] | None = None) -> Record:
        if not self.length or (ahead is not None and ahead <= 1):
            return Record(self.length)
        live = {name: self.exact.read(name, self.packed, self.length) for name in _EXACT}
        if ahead is None or self.window:
            live |= {name: self.blocks.read(name, self.blocks.first, self.blocks.length) for name in BLOCK_NAMES}
            live |= self.first.tensors
        return Record(self.length, copy_rows(live, rows))

    def restore(self, record: Record) -> None:
        self._take(record, Tape.restore)

    def load(self, record: Record) -> None:
        self._take(record, Tape.load)

    def _take(self, record: Record, take: Callable[[Tape, Record], None]) -> None:
        if not (held := record.tensors):
            return self.cut(record.length)
        blocks = (record.length - held["keys"].shape[AXIS]) // self.layout.block
        take(self.exact, Record(record.length, {name: held[name] for name in _EXACT}))
        if "origins" in held:
            take(self.blocks, Record(blocks, {name: held[name] for name in BLOCK_NAMES}))
            self.first.restore(Record(0, {name: held[name] for name in _FIRST}))
        self._drop_blocks(blocks)

    def fits(self, record: Record) -> bool:
        if not (held := record.tensors) or held.keys() != {*_EXACT, *BLOCK_NAMES, *_FIRST}:
            return not held and not record.length
        keys, values, block = held["keys"], held["values"], self.layout.block
        (batch, _, exact, _), count = keys.shape, held["key_codes"].shape[AXIS]
        packed = record.length - exact
        # The kernel trusts these shapes.
        expected = {
            name: (*t.shape[:AXIS], count, *t.shape[AXIS + 1 :])
            for name, t in empty_blocks(keys, values, self.layout).items()
        }
        expected |= {
            f"first_{n}": (*held[n].shape[:2], self.layout.first, held[n].shape[3]) for n in ("keys", "values")
        }
        expected |= {
            "origins": (batch,),
            "real": (batch, 1, exact),
            "values": (*values.shape[:2], exact, values.shape[3]),
        }
        dtypes = {name: t.dtype for name, t in empty_blocks(keys, values, self.layout).items()}
        dtypes |= {"first_keys": keys.dtype, "first_values": values.dtype, "origins": torch.long, "real": torch.bool}
        return (
            all(held[name].shape == shape for name, shape in expected.items())
            and all(held[name].dtype == dtype for name, dtype in dtypes.items())
            and bool(((held["origins"] >= 0) & (held["origins"] <= _NOWHERE)).all())
            and (exact <= self.layout.exact_slots and packed % block == 0)
            and 0 <= packed - count * block <= self.needed_from(record.length)
        )

    def reach(self, length: int) -> int:
        boundary = min(self.packed, length // self.layout.block * self.layout.block)
        length = length if self.exact.first <= boundary else boundary
        return length if self.can_cut(length) else 0

    def can_cut(self, length: int) -> bool:
        return length == 0 or self.needed_from(length) >= self.blocks.first * self.layout.block

    def cut(self, length: int) -> None:
        """A block that is cut through leaves its remaining tokens as they unpack, to be packed a second time."""
        boundary = min(self.packed, length // self.layout.block * self.layout.block)
        if boundary < length and boundary < self.exact.first:
            keys, values = PackedSpan(self.tensors, self.layout, boundary, length - boundary, self.packed).ordered()
            real = torch.arange(boundary, length, device=keys.device) >= self.first.tensors["origins"][:, None, None]
            self.exact.restore(Record(length, {"keys": keys, "values": values, "real": real}))
        self.exact.cut(length)
        self._drop_blocks(boundary // self.layout.block)

    def _drop_blocks(self, count: int) -> None:
        self.blocks.cut(count)
        self.capacity = self.expected = 0
        if (origins := self.first.tensors.get("origins")) is not None:
            origins.masked_fill_(origins >= self.packed, _NOWHERE)
