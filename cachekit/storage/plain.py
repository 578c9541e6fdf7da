"""Keys and values as the model made them."""

from collections.abc import Callable

import torch

from cachekit.plan.sizing import ring_slots
from cachekit.storage.loans import Loans
from cachekit.storage.part import Record
from cachekit.storage.tape import AXIS, Tape, read_around

STAGGERED_FROM = 256  # tokens


class PlainSpan:
    """The `count` tokens that one step attends to. They begin at slot `start` and may wrap around."""

    def __init__(self, keys: torch.Tensor, values: torch.Tensor, start: int, count: int) -> None:
        self.keys, self.values, self.start, self.count = keys, values, start, count

    def ordered(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Keys and values `[batch, heads, count, width]`, oldest first."""
        if self.start or self.count != self.keys.shape[AXIS]:
            self.keys, self.values = (read_around(t, self.start, self.count) for t in (self.keys, self.values))
            self.start = 0
        return self.keys, self.values

    def detach(self) -> None:
        self.keys, self.values = (tensor.clone() for tensor in self.ordered())


class PlainStore(Tape):
    def __init__(self, size: Callable[[int, bool], int], window: int | None) -> None:
        super().__init__(size, window and ring_slots(window), (window or 1) - 1)
        self.window = window
        self.lead = 0  # grow this many steps early, so that the layers do not all copy themselves in one
        self.loans = Loans()
        self._form: tuple[object, ...] = ()  # of the last step, which passed the checks

    def select(self, rows: list[int]) -> None:
        self._form = ()
        super().select(rows)

    def restore(self, record: Record) -> None:
        self._form = ()
        super().restore(record)

    def allow_undo(self, tokens: int) -> None:
        if self.ring is not None:
            self.ring = max(self.ring, self.keep + 1 + tokens)

    def make_room(self, new: int) -> bool:
        self.lead = 0  # each growth would cost a capture
        self.loans.recall(self.length + new)
        return super().make_room(new)

    def span(self, start: int) -> PlainSpan:
        return PlainSpan(self.tensors["keys"], self.tensors["values"], start % self.slots, self.length - start)

    def add(self, keys: torch.Tensor, values: torch.Tensor, real: torch.Tensor | None = None) -> PlainSpan:
        """Store `[batch, heads, new, width]` and return all that those tokens may attend to."""
        shape, length, held = keys.shape, self.length, self.tensors
        new = shape[AXIS]
        form = (shape, values.shape, keys.dtype, values.dtype, keys.device, keys.requires_grad or values.requires_grad)
        # The usual step, taken in every layer for every token: like the last one, and with room for it.
        if form == self._form and self.ring is None and 0 < length <= self.slots - new - self.lead and not form[5]:
            held["keys"].narrow(AXIS, length, new).copy_(keys)
            held["values"].narrow(AXIS, length, new).copy_(values)
            self.length = length + new
            return PlainSpan(held["keys"], held["values"], 0, length + new)
        entries = {"keys": keys, "values": values}
        self.check(entries)
        self._form = form
        if new == 1 and length >= STAGGERED_FROM:
            self.reserve(entries, length + 1 + self.lead)
        start = 0
        if self.ring is not None:
            start = self.needed_from(self.length)
            self.loans.recall(self.length + new)
        # A long step overwrites history that it reads, and gradients cannot flow through a buffer.
        if keys.requires_grad or values.requires_grad or not self.survives(new):
            if self.length:
                keys, values = (torch.cat([self.read(n, start, self.length), t], AXIS) for n, t in entries.items())
            self.append(entries)
            return PlainSpan(keys, values, 0, keys.shape[AXIS])
        self.append(entries)
        span = self.span(start)
        if self.ring is not None:
            self.loans.lend(span, start + self.ring)
        return span
