"""State that is not paged: recurrent state, cross-attention, and the tensors of transformers' own layers.

A forward leaves it in a `BatchState`, for all its rows. Each row then points at its own `RowState`, until it goes on.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from cachekit.errors import CacheError
from cachekit.memory.allocation import copy_of
from cachekit.memory.pages import Shared

Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Record:
    """One part at one moment: tensors with the batch on axis 0, and the columns that were fed to it."""

    length: int
    tensors: Tensors = field(repr=False)
    can_crop: bool = False  # whether its newest columns can be cut off again


@dataclass(frozen=True, eq=False)
class BatchState(Shared):
    records: dict[str, Record]  # by part
    rows: int

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for record in self.records.values() for tensor in record.tensors.values())

    @property
    def length(self) -> int:
        return max(record.length for record in self.records.values())

    def select(self, rows: list[int]) -> "BatchState":
        slices = [RowState(self, row) for row in rows]
        records = {name: replace(own, tensors=StateRows(slices, name).tensors()) for name, own in self.records.items()}
        return BatchState(records, len(rows))


class RowState(NamedTuple):
    batch_state: BatchState
    row: int
    cropped: int = 0  # columns to cut off its end


class StateRows(NamedTuple):
    """One part of some slices, not yet gathered into a batch. A row that has none gets zeros."""

    slices: Sequence[RowState | None]
    name: str

    @property
    def first(self) -> RowState:
        return next(filter(None, self.slices))

    @property
    def record(self) -> Record:
        return self.first.batch_state.records[self.name]

    def tensors(self, shared: Sequence[str] = ()) -> Tensors:
        """Copies that may be written to. Those named in `shared` are not copied unless their rows must be."""
        batch_state, held = self.first.batch_state, self.record.tensors
        rows = [own.row for own in self.slices if own and own.batch_state is batch_state]
        if rows == list(range(batch_state.rows)) and len(rows) == len(self.slices):
            return {name: tensor if name in shared else copy_of(tensor) for name, tensor in held.items()}
        with torch.inference_mode(False):  # or they could never be written outside it
            if len(rows) < len(self.slices):
                return {name: torch.cat([self._row(own, name) for own in self.slices]) for name in held}
            return {name: tensor[rows] for name, tensor in held.items()}

    def _row(self, own: RowState | None, name: str) -> torch.Tensor:
        if own is None:
            return torch.zeros_like(self.record.tensors[name][:1])
        return own.batch_state.records[self.name].tensors[name].narrow(0, own.row, 1)


class Part(ABC):
    """What a layer holds besides pages."""

    length = 0
    is_stock = False  # it stores its padding, so rows of other lengths cannot share it

    @property
    @abstractmethod
    def rows(self) -> int | None:
        """None while it is empty."""

    @property
    @abstractmethod
    def nbytes(self) -> int: ...

    @property
    @abstractmethod
    def samples(self) -> list[torch.Tensor]:
        """Tensors like its own, of any number of rows. None is copied for this."""

    @abstractmethod
    def record(self) -> Record:
        """Its tensors may be the part's own, so call `restore` before the part is written again."""

    @abstractmethod
    def restore(self, rows: StateRows, length: int) -> None:
        """Hold `rows`, as a batch of `length` columns."""

    @abstractmethod
    def select(self, rows: list[int]) -> None: ...

    @abstractmethod
    def reset(self) -> None: ...

    def can_cut(self, length: int) -> bool:
        return True

    def cut(self, length: int) -> None:  # noqa: B027
        """There is nothing to cut, unless the part counts tokens."""

    def last_states(self, count: int) -> list[Tensors]:
        """Its tensors before each of the last forward's last `count` tokens, oldest first."""
        raise NotImplementedError

    def fits(self, record: Record) -> bool:
        """Whether a record from a file is one that `record` could have made."""
        return bool(record.tensors) == bool(record.length)

    def loaded(self, record: Record) -> Record:
        """A record from a file, with no tie to the file's memory."""
        return Record(record.length, {name: copy_of(tensor) for name, tensor in record.tensors.items()})


class LazyPart(Part):
    """Gathers its rows only when a forward asks for them."""

    shared: tuple[str, ...] = ()  # the tensors that nobody writes to

    def __init__(self) -> None:
        self._tensors: Tensors = {}
        self._pending: StateRows | None = None

    @property
    def tensors(self) -> Tensors:
        if self._pending is not None:
            self._tensors, self._pending = self._pending.tensors(self.shared), None
        return self._tensors

    def to_read(self) -> Tensors:
        """Its tensors, with no copy unless its rows must be gathered."""
        if (rows := self._pending) is None or self.shared:  # those that nobody writes to stay gathered
            return self.tensors
        return rows.tensors(shared=list(rows.record.tensors))

    def hold(self, tensors: Tensors) -> None:
        self._tensors, self._pending = tensors, None

    @property
    def rows(self) -> int | None:
        return len(self._pending.slices) if self._pending else next(map(len, self._tensors.values()), None)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    @property
    def samples(self) -> list[torch.Tensor]:
        return list((self._pending.record.tensors if self._pending else self._tensors).values())

    def record(self) -> Record:
        return Record(self.length, dict(self.tensors))

    def restore(self, rows: StateRows, length: int) -> None:
        self._tensors, self._pending = {}, rows

    def select(self, rows: list[int]) -> None:
        with torch.inference_mode(False):
            self.hold({name: tensor[rows] for name, tensor in self.tensors.items()})

    def reset(self) -> None:
        self.hold({})


class Constant(LazyPart):
    """Keys and values that are written once and do not depend on the tokens fed."""

    shared = ("keys", "values")

    def __init__(self) -> None:
        super().__init__()
        self._origins: list[int] | None = None  # rows with the same origin are equal

    def hold(self, tensors: Tensors) -> None:
        super().hold(tensors)
        self._origins = None

    def restore(self, rows: StateRows, length: int) -> None:
        super().restore(rows, length)
        self._origins = None

    def select(self, rows: list[int]) -> None:
        # Beams of one input trade places on every step, and have the same data here.
        before = self._origins or list(range(self.rows or 0))
        if (after := [before[row] for row in rows]) != before:
            super().select(rows)
        self._origins = after

    def fits(self, record: Record) -> bool:
        return not record.length and record.tensors.keys() in ({"keys", "values"}, set())


class FixedState(LazyPart):
    """Tensors that each step overwrites. With a `depth`, it keeps them as they were before each of that many tokens."""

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

    def restore(self, rows: StateRows, length: int) -> None:
        super().restore(rows, length)
        self.length, self.past = length, {}

    def select(self, rows: list[int]) -> None:
        super().select(rows)
        self.past = {name: [value[rows] for value in values] for name, values in self.past.items()}

    def reset(self) -> None:
        super().reset()
        self.length, self.past = 0, {}

    def can_cut(self, length: int) -> bool:
        count = self.length - length
        return not (length and count) or all(len(self.past.get(name, ())) >= count for name in self.tensors)

    def cut(self, length: int) -> None:
        if length == 0:
            self.reset()
        elif count := self.length - length:
            for name, values in self.past.items():
                self.write(name, values[-count])
            self.length, self.past = length, {name: values[:-count] for name, values in self.past.items()}

    def last_states(self, count: int) -> list[Tensors]:
        if any(len(self.past.get(name, ())) < count for name in self.tensors):
            raise CacheError(
                "The model did not record its recurrent state for each token. Use no drafts, and lookahead=False."
            )
        return [
            {name: self.past[name][at].to(own.dtype) for name, own in self.tensors.items()} for at in range(-count, 0)
        ]
