"""A caller may keep what `update` returned. It gets a copy just before a ring turns over its tokens."""

import weakref
from typing import Any

import torch


class Loans:
    def __init__(self) -> None:
        self.spans: list[tuple[int, weakref.ref[Any]]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Loans, ()

    def lend(self, span: Any, good_until: int) -> None:
        if not torch.compiler.is_compiling():
            self.spans.append((good_until, weakref.ref(span)))

    def recall(self, length: int) -> None:
        """Call before growing to `length`. In a forward, each span is long gone."""
        lent, self.spans = self.spans, []
        for good_until, reference in lent:
            if (span := reference()) is not None:
                if length > good_until:
                    span.detach()
                else:
                    self.spans.append((good_until, reference))
