"""Keys and values as the model made them."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from cachekit.storage.part import Part
from cachekit.storage.tape import AXIS, Tape, read_around


class PlainSpan:
    """The `count` tokens that one step attends to. They begin at slot `head` and may wrap around."""

    def __init__(self, keys: torch.Tensor, values: torch.Tensor, head: int, count: int) -> None:
        self.keys, self.values, self.head, self.count = keys, values, head, count

    def ordered(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Keys and values `[batch, heads, count, width]`, oldest first."""
        if self.head or self.count != self.keys.shape[AXIS]:
            self.keys, self.values = (read_around(t, self.head, self.count) for t in (self.keys, self.values))
            self.head = 0
        return self.keys, self.values


class PlainStore:
    def __init__(self, size: Callable[[int, bool], int], ring: int | None, keep: int) -> None:
        self.tape = Tape(size, ring, keep)
        self._lent: list[tuple[int, weakref.ref[PlainSpan]]] = []

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_lent": []}

    @property
    def parts(self) -> dict[str, Part]:
        return {"tokens": self.tape}

    @property
    def length(self) -> int:
        return self.tape.length

    def allow_undo(self, tokens: int) -> None:
        if self.tape.ring is not None:
            self.tape.ring = max(self.tape.ring, self.tape.keep + 1 + tokens)

    def span(self, start: int) -> PlainSpan:
        tape = self.tape
        return PlainSpan(tape.tensors["keys"], tape.tensors["values"], start % tape.slots, tape.length - start)

    def append(self, keys: torch.Tensor, values: torch.Tensor) -> PlainSpan:
        """Store `[batch, heads, new, width]` and return all that those tokens may attend to."""
        tape, entries = self.tape, {"keys": keys, "values": values}
        tape.check(entries)
        start = tape.needed_from(tape.length)
        if self._lent:
            self._detach_lent(tape.length + keys.shape[AXIS])
        # A long step overwrites history that it reads, and gradients cannot flow through a buffer.
        if not tape.survives(keys.shape[AXIS]) or keys.requires_grad or values.requires_grad:
            if tape.length:
                keys, values = (torch.cat([tape.read(n, start, tape.length), t], AXIS) for n, t in entries.items())
            tape.append(entries)
            return PlainSpan(keys, values, 0, keys.shape[AXIS])
        tape.append(entries)
        span = self.span(start)
        if tape.ring is not None and not torch.compiler.is_compiling():
            self._lent.append((start, weakref.ref(span)))
        return span

    def _detach_lent(self, stop: int) -> None:
        """A caller may keep what `update` returned. Give it a copy before the ring turns over it."""
        lent, self._lent = self._lent, []
        for start, reference in lent:
            if (span := reference()) is None:
                continue
            if stop - start > (self.tape.ring or stop):
                span.keys, span.values = (tensor.clone() for tensor in span.ordered())
            else:
                self._lent.append((start, reference))
