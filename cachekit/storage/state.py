"""Tensors of a fixed size that each step overwrites."""

import torch

from cachekit.storage.memory import copy_of
from cachekit.storage.part import Part, Record, copy_rows


class FixedState(Part):
    def write(self, name: str, value: torch.Tensor) -> torch.Tensor:
        if name in self.tensors:
            self.tensors[name].copy_(value.detach())
        else:
            self.tensors[name] = copy_of(value)
        return self.tensors[name]

    def record(self, ahead: float | None = None, rows: list[int] | None = None) -> Record:
        return Record(self.length, copy_rows(self.tensors, rows))

    def restore(self, record: Record) -> None:
        assert record.tensors is not None
        self.tensors = {name: self.write(name, value) for name, value in record.tensors.items()}
        self.length = record.length

    def reach(self, length: int) -> int:
        return length if length == self.length else 0

    def cut(self, length: int) -> None:
        if length != self.length:
            self.reset()

    def realign(self, record: Record, rows: list[int]) -> None:
        for name, value in (record.tensors or {}).items():
            self.tensors[name][rows] = value
