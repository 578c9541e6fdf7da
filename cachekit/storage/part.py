"""The one description of state that every layer is built from."""

import copy
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

import torch

from cachekit.storage.memory import allocate, copy_of

Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Record:
    """A part at one moment. `tensors` is None where the part can get back there from what it still holds."""

    length: int
    tensors: Tensors | None = field(default=None, repr=False)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (self.tensors or {}).values())

    def select(self, rows: list[int]) -> "Record":
        return Record(self.length, self.tensors and copy_rows(self.tensors, rows))


class Part(ABC):
    """Named tensors with the batch on axis 0, and a count of what was written to them."""

    tensors: Tensors
    length: int

    def __init__(self) -> None:
        self.tensors, self.length = {}, 0

    @property
    def nbytes(self) -> int:
        return sum(tensor.untyped_storage().nbytes() for tensor in self.tensors.values())

    @property
    def rows(self) -> int | None:
        return next((tensor.shape[0] for tensor in self.tensors.values()), None)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Part":
        twin = copy.copy(self)
        vars(twin).update(copy.deepcopy({name: value for name, value in vars(self).items() if name != "tensors"}, memo))
        twin.tensors = {name: allocate(tensor, tensor.shape) for name, tensor in self.tensors.items()}
        for name, tensor in self.tensors.items():
            self.used(twin.tensors[name]).copy_(self.used(tensor).detach())
        return twin

    def used(self, tensor: torch.Tensor) -> torch.Tensor:
        """The region of one of `tensors` that is worth copying."""
        return tensor

    def select(self, rows: list[int]) -> None:
        """Keep these rows, in this order. The addresses stay if their number does."""
        if len(rows) == self.rows:
            moves = [(to, source) for to, source in enumerate(rows) if to != source]
            overwritten = {to for to, _ in moves} & {source for _, source in moves}
            for tensor in map(self.used, self.tensors.values()):
                saved = {row: tensor[row].clone() for row in overwritten}
                for to, source in moves:
                    tensor[to] = saved.get(source, tensor[source])
            return
        fresh = {name: allocate(old, (len(rows), *old.shape[1:])) for name, old in self.tensors.items()}
        for name, new in fresh.items():
            for to, source in enumerate(rows):
                self.used(new)[to] = self.used(self.tensors[name])[source]
        self.tensors = fresh

    def count_to(self, length: int) -> None:
        """Note that a graph, which runs no Python, has written up to `length`."""
        self.length = length

    def reset(self) -> None:
        self.tensors, self.length = {}, 0

    @abstractmethod
    def record(self, ahead: float | None = None, rows: list[int] | None = None) -> Record:
        """Copy what writing `ahead` more would destroy; with None, all that is live."""

    @abstractmethod
    def restore(self, record: Record) -> None: ...

    def load(self, record: Record) -> None:
        """`restore` into an empty part, with no spare room and no tie to the record's memory."""
        self.restore(record)

    @abstractmethod
    def reach(self, length: int) -> int:
        """The greatest length up to `length` that `cut` can return to exactly."""

    def can_cut(self, length: int) -> bool:
        return self.reach(length) == length

    @abstractmethod
    def cut(self, length: int) -> None: ...

    @property
    def complete(self) -> bool:
        """Whether the part still holds every token, so that `slide` and any `cut` work."""
        return self.length == 0

    def slide(self, shifts: list[int]) -> None:  # noqa: B027
        """Move each row's tokens right by its shift. A part that is not complete is restored instead."""

    def realign(self, record: Record, rows: list[int]) -> None:
        """Put `rows` back as recorded, but ending at the present length, with more padding on their left."""
        for name, value in (record.tensors or {}).items():
            self.tensors[name][rows] = value

    def fits(self, record: Record) -> bool:
        """Whether a record from outside is one that `record()` could have made."""
        return bool(record.tensors) == bool(record.length)


def copy_rows(tensors: Tensors, rows: list[int] | None) -> Tensors:
    return {name: copy_of(tensor) if rows is None else tensor[rows] for name, tensor in tensors.items()}
