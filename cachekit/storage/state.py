"""Tensors of a fixed size that each step overwrites."""

import torch

from cachekit.storage.memory import copy_of
from cachekit.storage.part import Part, Record, copy_rows


class FixedState(Part):
    """With a `depth`, it also keeps each tensor as it was before each of the last `depth` tokens."""

    def __init__(self) -> None:
        super().__init__()
        self.depth = 0
        self.past: dict[str, list[torch.Tensor]] = {}  # oldest first

    @property
    def nbytes(self) -> int:
        return super().nbytes + sum(value.nbytes for values in self.past.values() for value in values)

    def write(self, name: str, value: torch.Tensor) -> torch.Tensor:
        if name in self.tensors:
            self.tensors[name].copy_(value.detach())
        else:
            self.tensors[name] = copy_of(value)
        return self.tensors[name]

    def advance(self, name: str, value: torch.Tensor, tokens: int, between: list[torch.Tensor]) -> torch.Tensor:
        """Write the value after a step of `tokens`. `between` holds those after the tokens just before its last."""
        if self.depth or self.past:
            past = [earlier.detach() for earlier in between]
            if len(between) == tokens - 1 and name in self.tensors:
                past = [*self.past.get(name, ()), self.tensors[name].clone(), *past]
            self.past = {**self.past, name: past[max(len(past) - self.depth, 0) :]}
        return self.write(name, value)

    def count_to(self, length: int) -> None:
        self.length, self.past = length, {}

    def select(self, rows: list[int]) -> None:
        super().select(rows)
        self.past = {name: [value[rows] for value in values] for name, values in self.past.items()}

    def reset(self) -> None:
        super().reset()
        self.past = {}

    def record(self, ahead: float | None = None, rows: list[int] | None = None) -> Record:
        return Record(self.length, copy_rows(self.tensors, rows))

    def restore(self, record: Record) -> None:
        self.tensors = {name: self.write(name, value) for name, value in (record.tensors or {}).items()}
        self.length, self.past = record.length, {}

    def reach(self, length: int) -> int:
        return length if all(len(self.past.get(name, ())) >= self.length - length for name in self.tensors) else 0

    def cut(self, length: int) -> None:
        if length == 0:
            self.reset()
        elif count := self.length - length:
            for name, values in self.past.items():
                self.write(name, values[-count])
            self.length, self.past = length, {name: values[:-count] for name, values in self.past.items()}
