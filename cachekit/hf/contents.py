"""What is known of a cache's rows. None of it ever changes, so undoing a call is keeping the old `Contents`."""

from dataclasses import dataclass, replace
from operator import attrgetter, sub

import torch

from cachekit.memory.pages import Shared
from cachekit.memory.sequence import EMPTY, Sequence
from cachekit.model.identity import Identity
from cachekit.prompts.prompt import Prompt

_LENGTH = attrgetter("length")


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
    ends_with_prompt: bool = True  # the tokens end with a prompt, a place that callers come back to

    @classmethod
    def unfed(cls, prompt: Prompt, identity: Identity | None) -> "Contents":
        return cls(prompt, (EMPTY,) * prompt.rows, identity)

    def computed(self, sequences: tuple[Sequence, ...], why_no_padding: str | None) -> "Contents":
        return Contents(
            self.prompt, sequences, self.identity, why_no_padding, self.owner, self.finished, self.ends_with_prompt
        )

    def longer(
        self, prompt: Prompt, finished: torch.Tensor | None = None, ends_with_prompt: bool = False
    ) -> "Contents":
        """With a `prompt` that goes on from its own."""
        return Contents(
            prompt, self.sequences, self.identity, self.why_no_padding, self.owner, finished, ends_with_prompt
        )

    def checkpointed(self) -> "Contents":
        """With a checkpoint at each row's end, where a caller is likely to come back."""
        marked = {own: own.checkpointed() for own in set(self.sequences)}
        return replace(self, sequences=tuple(map(marked.__getitem__, self.sequences)))

    def made_also_by(self, maker: Identity) -> "Contents":
        if self.identity is None or self.identity is maker:
            return self
        return replace(self, identity=self.identity.joined(maker))

    @property
    def missing(self) -> list[int]:
        """The real tokens that each row has yet to be fed."""
        return list(map(sub, self.prompt.totals, map(_LENGTH, self.sequences)))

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
        longest = max(map(_LENGTH, self.sequences))
        return longest and max(self.prompt.length - max(self.missing), longest)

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
