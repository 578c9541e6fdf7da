"""Buffers written in place along one axis: everything, or a ring of the newest entries."""

from collections.abc import Callable

import torch

from cachekit.storage.memory import alike, allocate, check_alike
from cachekit.storage.part import Part, Record, Tensors, copy_rows

AXIS = 2


class Tape(Part):
    """Tensors `[batch, heads, slots, ...]`. Entry `i` lives in slot `i % slots`; entries `first` to `length` are valid.

    `size(entries, fresh)` says how many slots to allocate. With `ring`, no more than that many are ever allocated,
    and the next step needs only the last `keep` entries.
    """

    def __init__(self, size: Callable[[int, bool], int], ring: int | None = None, keep: int = 0) -> None:
        super().__init__()
        self.size, self.ring, self.keep = size, ring, keep
        self.first = 0
        self.slots = 0
        self.expected = 0  # a length that the tape is about to reach, so that it is allocated once

    def needed_from(self, length: int) -> int:
        """The oldest entry that a step taken at `length` reads."""
        return 0 if self.ring is None else max(length - self.keep, 0)

    def survives(self, ahead: float) -> bool:
        """Whether `ahead` more entries fit without overwriting one that the next step reads."""
        return self.ring is None or self.length + ahead - self.ring <= self.needed_from(self.length)

    def used(self, tensor: torch.Tensor) -> torch.Tensor:
        # Attention may read any slot of a ring, so its zeros are copied too.
        return tensor if self.ring is not None else tensor.narrow(AXIS, 0, self.length)

    def check(self, entries: Tensors) -> None:
        if self.length:
            for name, held in self.tensors.items():
                check_alike(held, entries[name], AXIS)

    def append(self, entries: Tensors) -> None:
        stop = self.length + next(iter(entries.values())).shape[AXIS]
        self.reserve(entries, stop)
        self.first = max(self.first, stop - self.slots)
        for name, entry in entries.items():
            _write(self.tensors[name], entry.detach() if entry.requires_grad else entry, stop)
        self.length = stop

    def make_room(self, new: int) -> bool:
        """Allocate up to `expected`. Returns whether `new` entries can then be written in place."""
        self.reserve(self.tensors, max(self.length + new, self.expected))
        return self.survives(new)

    def count_to(self, length: int) -> None:
        self.length, self.first = length, max(self.first, length - self.slots)

    def reserve(self, like: Tensors, length: int) -> None:
        fresh = self.length == 0
        if not fresh and self.slots >= min(length, self.ring or length):
            return
        slots = max(self.size(max(length, self.expected), fresh), 1)
        slots = min(slots, self.ring or slots)
        if fresh and slots == self.slots and all(alike(self.tensors[name], like[name], AXIS) for name in like):
            return
        grown = {name: allocate(t, (*t.shape[:AXIS], slots, *t.shape[AXIS + 1 :])) for name, t in like.items()}
        for name, tensor in grown.items():
            if self.ring is not None:
                tensor.zero_()  # masked slots still meet a probability of 0, and 0 * NaN is NaN
            if not fresh:
                _write(tensor, self.read(name, self.first, self.length), self.length)
        self.tensors, self.slots = grown, slots

    def read(self, name: str, start: int, stop: int) -> torch.Tensor:
        """Entries in order: a view, unless they wrap around the ring's end."""
        return read_around(self.tensors[name], start % self.slots, stop - start)

    def reset(self, keep_memory: bool = False) -> None:
        self.length = self.first = self.expected = 0
        if not keep_memory:
            self.tensors, self.slots = {}, 0
        elif self.ring is not None:
            for tensor in self.tensors.values():
                tensor.zero_()

    def record(self, ahead: float | None = None, rows: list[int] | None = None) -> Record:
        if self.length == 0 or (ahead is not None and self.survives(ahead)):
            return Record(self.length)
        live = {name: self.read(name, self.first, self.length) for name in self.tensors}
        return Record(self.length, copy_rows(live, rows))

    def restore(self, record: Record) -> None:
        if not record.tensors:
            self.cut(record.length)
            return
        if not self.length or self.slots < min(record.length, self.ring or record.length):
            self.length = self.first = 0
            self.reserve(record.tensors, record.length)
        for name, entries in record.tensors.items():
            _write(self.tensors[name], entries, record.length)
            self.first = record.length - min(entries.shape[AXIS], self.slots)
        self.length = record.length

    def load(self, record: Record) -> None:
        size, self.size = self.size, lambda entries, fresh: entries
        self.restore(record)
        self.size = size

    def reach(self, length: int) -> int:
        return length if self.needed_from(length) >= self.first else 0

    def cut(self, length: int) -> None:
        self.length, self.first, self.expected = length, min(self.first, length), 0

    @property
    def complete(self) -> bool:
        return self.first == 0

    def slide(self, shifts: list[int]) -> None:
        for tensor in self.tensors.values() if self.complete and self.length else ():
            for row, shift in enumerate(shifts):
                if shift:
                    entries = tensor[row : row + 1].narrow(AXIS, 0, self.length)
                    entries.copy_(entries.roll(shift, AXIS)).narrow(AXIS, 0, max(shift, 0)).zero_()

    def fits(self, record: Record) -> bool:
        needed = record.length - self.needed_from(record.length)
        counts = {t.shape[AXIS] if t.ndim > AXIS else -1 for t in (record.tensors or {}).values()}
        return super().fits(record) and len(counts) <= 1 and all(needed <= n <= record.length for n in counts)

    def realign(self, record: Record, rows: list[int]) -> None:
        for name, tensor in self.tensors.items():
            entries = record.tensors[name] if record.tensors else self.read(name, 0, record.length)[rows]
            for row, entry in zip(rows, entries.split(1), strict=True):
                _write(self.used(tensor)[row : row + 1].zero_(), entry, self.length)
            if entries.shape[AXIS] < record.length:
                self.first = max(self.first, self.length - entries.shape[AXIS])


def read_around(tensor: torch.Tensor, slot: int, count: int) -> torch.Tensor:
    room = tensor.shape[AXIS] - slot
    if count <= room:
        return tensor.narrow(AXIS, slot, count)
    return torch.cat([tensor.narrow(AXIS, slot, room), tensor.narrow(AXIS, 0, count - room)], AXIS)


def _write(tensor: torch.Tensor, entries: torch.Tensor, stop: int) -> None:
    """Write `entries` so that they end before entry `stop`. The oldest are dropped if there are too many."""
    slots, count = tensor.shape[AXIS], entries.shape[AXIS]
    if count > slots:
        entries, count = entries.narrow(AXIS, count - slots, slots), slots
    slot = (stop - count) % slots
    room = slots - slot
    if count <= room:
        tensor.narrow(AXIS, slot, count).copy_(entries)
    else:
        tensor.narrow(AXIS, slot, room).copy_(entries.narrow(AXIS, 0, room))
        tensor.narrow(AXIS, 0, count - room).copy_(entries.narrow(AXIS, room, count - room))
