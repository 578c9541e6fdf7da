"""One row of a prompt, without its padding. Lengths here count real tokens, not columns."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
import xxhash

from cachekit.prompts.prompt import Growing, Media, Prompt


class Placed(NamedTuple):
    """The tokens of a row that are read along with images or audio."""

    start: int
    stop: int
    media: Media


class Row:
    """One row of a prompt, without its padding."""

    def __init__(self, prompt: Prompt, index: int, two_way: int, media_starts: list[int]) -> None:
        self.prompt, self.index, self.total, self.two_way = prompt, index, prompt.totals[index], two_way
        self.embedded = len(prompt.embeds[index]) if prompt.embeds else 0
        self.media = [
            Placed(start, start + media.totals[media.rows[index]], media)
            for start, media in zip(media_starts, prompt.media, strict=True)
        ]

    @cached_property
    def _ids(self) -> Growing:
        return Growing(self.prompt.real(self.index).numpy())

    @property
    def ids(self) -> np.ndarray:
        return self._ids.values

    @property
    def last(self) -> int:
        """Its last id. A step reads no other."""
        tokens, mask = self.prompt.arrays
        if self.total == self.prompt.totals[self.index] and mask.values[self.index, -1]:
            return tokens.values[self.index, -1]
        return self.ids[-1]

    def extended(self, ids: Sequence[int] | np.ndarray) -> "Row":
        """With tokens after its prompt's. It costs far less than a longer prompt."""
        longer = object.__new__(Row)
        vars(longer).update(vars(self), _ids=self._ids.extended(np.asarray(ids)), total=self.total + len(ids))
        vars(longer).pop("keys", None)
        return longer

    def as_prompt(self, total: int | None = None) -> Prompt:
        """With the tokens that were added to it, up to `total` in all."""
        prompt = self.prompt if self.prompt.rows == 1 else self.prompt.select([self.index])
        return prompt.append(torch.from_numpy(self.ids[None, prompt.totals[0] : total]))

    @cached_property
    def keys(self) -> np.ndarray:
        """A number for each token. Two rows have the same keys and values for as long as these agree.

        It is the token's id, or a negative hash where more than the ids has a say.
        """
        keys, prompt = self.ids.copy(), self.prompt
        if self.embedded:
            assert prompt.embeds
            data = prompt.embeds[self.index].contiguous().view(torch.uint8).cpu().numpy()
            keys[: self.embedded] = [_hashed(line.data) for line in data]
        for start, stop, media in self.media:
            keys[start:stop] = _hashed(media.digest + str(media.rows[self.index]).encode())
        if len(keys) and (self.two_way or prompt.source):
            source = prompt.source.digest(self.index) if prompt.source else b""
            keys[0] = _hashed(source + keys[: max(self.two_way, 1)].tobytes())
        return keys

    def whole_before(self, length: int) -> int:
        """The greatest length up to `length` that cuts through nothing that must go in one forward."""
        if length < self.two_way:
            return 0
        return next((start for start, stop, _ in self.media if start < length < stop), length)

    def offset(self, length: int, first_position: int) -> int:
        """The position of the text token that follows `length` others, less that number."""
        read = [media for start, _, media in self.media if start < length]
        return read[-1].offsets[read[-1].rows[self.index]] if read else first_position


def rows_of(prompt: Prompt) -> list[Row]:
    two_way = prompt.counts(prompt.two_way) if prompt.two_way else (0,) * prompt.rows
    starts = [prompt.counts(media.start) for media in prompt.media]
    return [Row(prompt, index, two_way[index], [own[index] for own in starts]) for index in range(prompt.rows)]


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    count = min(len(first), len(second))
    differs = first[:count] != second[:count]
    return int(differs.argmax()) if differs.any() else count


def _hashed(data: bytes | memoryview) -> int:
    return -1 - (xxhash.xxh3_64_intdigest(data) >> 1)
