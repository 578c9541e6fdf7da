"""What is known of a cache's rows. None of it ever changes, so undoing a call is keeping the old `Contents`."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import torch

from cachekit.memory.held import Held, compacted
from cachekit.memory.pages import Shared
from cachekit.model.identity import Identity
from cachekit.prompts.prompt import Prompt

MAX_CHECKPOINTS = 4


class Regime(NamedTuple):
    """What a row's keys depend on, besides the tokens before them."""

    long_rope: bool = False  # they were rotated with the frequencies for long inputs
    two_way: int = 0  # the leading tokens that attended to each other both ways


@dataclass(frozen=True, eq=False)
class Sequence(Shared):
    """A row's first `length` real tokens, as far as they have been computed."""

    held: Held = field(default_factory=Held)
    logits: torch.Tensor | None = None  # `[vocab]`, after those tokens
    regime: Regime = Regime()  # noqa: RUF009
    foreign: bool = False  # some tokens were fed beside foreign code
    checkpoints: tuple["Sequence", ...] = ()  # earlier ones, for layers that cannot be cut back
    compressed: "Sequence | None" = None  # itself as compression left it; it cannot go back any further

    @property
    def length(self) -> int:
        return self.held.length

    @cached_property
    def is_finite(self) -> bool:
        """A token that overflows spoils the keys of its whole forward, also those before it, and all later logits."""
        return not isinstance(self.logits, torch.Tensor) or bool(self.logits.max() < torch.inf)

    def without_checkpoints(self) -> "Sequence":
        return replace(self, checkpoints=()) if self.checkpoints else self

    def checkpointed(self) -> "Sequence":
        """With itself as a checkpoint. Past the limit, drops the one that saves the least recomputation."""
        if not self.length or (self.checkpoints and self.checkpoints[-1].length == self.length):
            return self
        kept = [*self.checkpoints, replace(self, checkpoints=())]
        lengths = [0, *(item.length for item in kept)]

        def worth(index: int) -> float:
            before, own, after = lengths[index : index + 3]
            return (own - before) * (after - own) / (self.length - own)  # recent ones count for more

        if len(kept) > MAX_CHECKPOINTS:
            del kept[min(range(MAX_CHECKPOINTS), key=worth)]
        return replace(self, checkpoints=tuple(kept))


EMPTY = Sequence()


@dataclass(frozen=True, eq=False)
class Contents(Shared):
    """A prompt, and for each of its rows the sequence that has been computed. What is missing is fed when needed."""

    prompt: Prompt
    sequences: tuple[Sequence, ...]
    identity: Identity | None  # who made the keys. None for a cache that serves one call, and so keeps no checkpoints
    why_no_padding: str | None = None  # against showing the model these rows as one rectangle
    # A state keeps these here, so that one assignment changes all of it.
    owner: object = None
    finished: torch.Tensor | None = None
    after_prompt: bool = True  # the tokens end with a prompt, a place that callers come back to

    @classmethod
    def unfed(cls, prompt: Prompt, identity: Identity | None) -> "Contents":
        return cls(prompt, (EMPTY,) * prompt.rows, identity)

    def made_also_by(self, maker: Identity) -> "Contents":
        if self.identity is None or self.identity is maker:
            return self
        return replace(self, identity=self.identity.joined(maker))

    @cached_property
    def missing(self) -> list[int]:
        """The real tokens that each row has yet to be fed."""
        return [total - own.length for total, own in zip(self.prompt.totals, self.sequences, strict=True)]

    @property
    def stopped(self) -> torch.Tensor:
        """`finished`, for contents that may never have had an owner."""
        return self.prompt.mask.new_zeros(self.prompt.rows) if self.finished is None else self.finished

    @property
    def compressed(self) -> list[int]:
        """How many of each row's first tokens are."""
        return [own.compressed.length if own.compressed else 0 for own in self.sequences]

    @property
    def is_empty(self) -> bool:
        return not any(own.length for own in self.sequences)

    @property
    def columns(self) -> int:
        """The length that the cache reports."""
        return 0 if self.is_empty else max(self.prompt.length - max(self.missing), *(s.length for s in self.sequences))

    @property
    def logits(self) -> torch.Tensor:
        """`[batch, vocab]`, once nothing is missing. A row that has no tokens gets NaN."""
        rows = [own.logits for own in self.sequences]
        like = next(row for row in rows if row is not None)
        return torch.stack([torch.full_like(like, torch.nan) if row is None else row for row in rows])

    def select(self, rows: list[int]) -> "Contents":
        sequences, finished = tuple(self.sequences[row] for row in rows), self.finished
        finished = None if finished is None else finished[rows]
        return replace(self, prompt=self.prompt.select(rows), sequences=sequences, finished=finished)


def trimmed(sequences: tuple[Sequence, ...], share: float = 0.5) -> tuple[Sequence, ...]:
    """Copy out what these keep of a batch's state and logits, where that is no more than `share` of it."""
    every = {item for own in sequences for item in (own, *own.checkpoints)}
    moved = compacted((own.held for own in every), share)
    users = Counter(own.logits.untyped_storage().data_ptr() for own in every if own.logits is not None)
    done: dict[Sequence, Sequence] = {}
    for own in sorted(every, key=lambda own: bool(own.checkpoints)):  # checkpoints first
        if (logits := own.logits) is not None:
            storage = logits.untyped_storage()
            if (
                logits.nbytes < storage.nbytes()
                and users[storage.data_ptr()] * logits.nbytes <= share * storage.nbytes()
            ):
                logits = logits.clone()
        checkpoints = tuple(map(done.__getitem__, own.checkpoints))
        done[own] = replace(own, held=moved.get(own.held, own.held), logits=logits, checkpoints=checkpoints)
    return tuple(map(done.__getitem__, sequences))
