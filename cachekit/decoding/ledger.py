"""What is known about a cache's contents. A ledger never changes, so going back is keeping the old one."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from cachekit.decoding.prompt import Prompt
from cachekit.layers.cache import Cache, Snapshot
from cachekit.model.identity import Stamp

MAX_CHECKPOINTS = 4


@dataclass(frozen=True, eq=False)
class Pause:
    """Rows that ran out of tokens at column `at`. The batch goes on, so what the cache holds for them is junk."""

    rows: list[int]
    at: int
    snapshot: Snapshot


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """The layers that cannot be cut back, as they were at `column`."""

    column: int
    snapshot: Snapshot
    logits: torch.Tensor | None

    @property
    def nbytes(self) -> int:
        return snapshot_bytes(self.snapshot) + (0 if self.logits is None else self.logits.nbytes)

    def select(self, rows: list[int]) -> "Checkpoint":
        snapshot = {name: record.select(rows) for name, record in self.snapshot.items()}
        return Checkpoint(self.column, snapshot, None if self.logits is None else self.logits[rows])


@dataclass(frozen=True, eq=False)
class Ledger:
    """The cache has `fed` columns. They end with each row's first `counts` real tokens, and begin with padding."""

    prompt: Prompt
    counts: tuple[int, ...]
    fed: int = 0
    logits: torch.Tensor | None = None  # after those tokens
    long: bool = False  # the keys were rotated with the frequencies for long inputs
    foreign: bool = False  # some tokens were fed beside foreign code
    pauses: tuple[Pause, ...] = ()
    checkpoints: tuple[Checkpoint, ...] = ()
    stamp: Stamp | None = None
    edits: int = 0

    def __deepcopy__(self, memo: dict[int, Any]) -> "Ledger":
        return self

    @property
    def pads(self) -> list[int]:
        ends = {row: pause.at for pause in self.pauses for row in pause.rows}
        return [ends.get(row, self.fed) - count for row, count in enumerate(self.counts)]

    @property
    def paused(self) -> set[int]:
        return {row for pause in self.pauses for row in pause.rows}

    def emptied(self) -> "Ledger":
        return Ledger(self.prompt, (0,) * self.prompt.rows, stamp=self.stamp)

    def select(self, rows: list[int]) -> "Ledger":
        assert not self.pauses
        return replace(
            self,
            prompt=self.prompt.select(rows),
            counts=tuple(self.counts[row] for row in rows),
            logits=None if self.logits is None else self.logits[rows],
            checkpoints=tuple(checkpoint.select(rows) for checkpoint in self.checkpoints),
        )

    def with_checkpoint(self, checkpoint: Checkpoint) -> "Ledger":
        """Over the limit, the one goes whose loss adds least work for its distance from the end."""
        kept = [*self.checkpoints, checkpoint]
        if len(kept) > MAX_CHECKPOINTS:
            columns = [0, *(item.column for item in kept)]

            def worth(index: int) -> float:
                before, own, after = columns[index : index + 3]
                return (own - before) * (after - own) / (columns[-1] - own)

            del kept[min(range(MAX_CHECKPOINTS), key=worth)]
        return replace(self, checkpoints=tuple(kept))


def ledger_of(cache: Cache) -> Ledger | None:
    """None unless cachekit fed everything that the cache holds."""
    ledger = cache._ledger
    return ledger if ledger is not None and ledger.edits == cache._edits else None


def snapshot_bytes(snapshot: Snapshot) -> int:
    return sum(record.nbytes for record in snapshot.values())
