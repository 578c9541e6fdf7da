"""The tokens of a batch as its caller padded them, and each of its rows without that padding."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import repeat
from operator import add
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch.utils._pytree import tree_flatten

from cachekit.memory.allocation import copy_of
from cachekit.memory.pages import Shared
from cachekit.model.adapters import Adapter
from cachekit.model.digests import digest

EMBEDDED = -1


class Growing:
    """An array that is extended along its last axis without a copy, and yet never changes for those who hold it."""

    def __init__(self, values: np.ndarray, buffer: np.ndarray | None = None) -> None:
        self.values = values
        self._room = {} if buffer is None else {0: buffer}  # it begins with `values`, and has room after them

    def __reduce__(self) -> tuple[Any, ...]:
        return Growing, (self.values,)

    def extended(self, count: int, new: Any) -> "Growing":
        start = self.values.shape[-1]
        stop, buffer = start + count, self._room.pop(0, None)  # only the first to go on gets the room
        if buffer is None or stop > buffer.shape[-1]:
            buffer = np.zeros((*self.values.shape[:-1], stop + stop // 8 + 64), self.values.dtype)
            buffer[..., :start] = self.values
        buffer[..., start:stop] = new
        return Growing(buffer[..., :stop], buffer)


@dataclass(frozen=True, eq=False)
class Media:
    """Images or audio with the tokens that they fill. These run in one forward, in their original batch."""

    inputs: dict[str, Any]
    tokens: torch.Tensor
    mask: torch.Tensor  # only media that opens a prompt has padding
    positions: torch.Tensor
    offsets: tuple[int, ...]  # how far each row's later positions lie from its token count
    rows: tuple[int, ...]  # the original row of each present one
    start: int  # the prompt's columns that hold `tokens`, and any padding among them
    stop: int
    memo: dict[str, bytes] = field(default_factory=dict)  # shared with its selections

    @cached_property
    def totals(self) -> list[int]:
        """Each original row's real tokens."""
        return self.mask.sum(1).tolist()

    @property
    def digest(self) -> bytes:
        if not self.memo:
            leaves, structure = tree_flatten([self.tokens, self.mask, sorted(self.inputs.items())])
            facts = [
                (leaf.shape, leaf.dtype, digest(leaf)) if torch.is_tensor(leaf) else _fact(leaf) for leaf in leaves
            ]
            self.memo["digest"] = xxhash.xxh3_128_digest(repr((structure, facts)).encode())
        return self.memo["digest"]

    def select(self, rows: list[int]) -> "Media":
        return replace(self, rows=tuple(self.rows[row] for row in rows))


@dataclass(frozen=True, eq=False)
class Source(Shared):
    """What an encoder made of its input. Each tensor has the batch on axis 0."""

    hidden: torch.Tensor
    mask: torch.Tensor | None = None
    tokens: torch.Tensor | None = None  # for processors that penalize copying the input
    origins: tuple[int, ...] = ()  # rows with the same origin are equal; none if all may differ

    @classmethod
    def of(cls, *tensors: Any) -> "Source":
        return cls(*(tensor if tensor is None else copy_of(tensor) for tensor in tensors))  # type: ignore[arg-type]

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        return {name: tensor for name, tensor in vars(self).items() if isinstance(tensor, torch.Tensor)}

    def select(self, rows: list[int]) -> "Source":
        # Beams of one input trade places on every step, and have the same data here.
        before = self.origins or tuple(range(len(self.hidden)))
        if (origins := tuple(before[row] for row in rows)) == before:
            return self
        return Source(**{name: copy_of(tensor[rows]) for name, tensor in self.tensors.items()}, origins=origins)

    @classmethod
    def joined(cls, rows: list[tuple["Source", int]]) -> "Source":
        """A row each of sources of one `form`."""
        first = rows[0][0]
        if all(source is first for source, _ in rows):
            return first.select([row for _, row in rows])
        with torch.inference_mode(False):
            hidden = torch.stack([source.hidden[row] for source, row in rows])
            masks = [source.mask[row] for source, row in rows if source.mask is not None]
            return cls(hidden, torch.stack(masks) if masks else None)

    @cached_property
    def form(self) -> tuple[Any, ...]:
        """What rows must agree on to share a forward."""
        return self.hidden.shape[1:], self.hidden.dtype, None if self.mask is None else self.mask.shape[1:]

    def digest(self, row: int) -> bytes:
        masked = self.mask is not None and not self.mask[row].all()
        return digest(self.hidden[row]) + (digest(self.mask[row] != 0) if self.mask is not None and masked else b"")


@dataclass(frozen=True, eq=False)
class Prompt:
    """`tokens` and a boolean `mask`, both `[batch, length]` and on the CPU. Never changed in place."""

    tokens: torch.Tensor
    mask: torch.Tensor
    embeds: tuple[torch.Tensor, ...] | None = None  # for each row's EMBEDDED tokens, `[count, hidden]`
    media: tuple[Media, ...] = ()
    source: Source | None = None
    two_way: int = 0  # leading columns that attend to each other both ways, and so run in one forward
    adapters: tuple[Adapter, ...] | None = None  # of each row. Without, they have whichever is active

    @property
    def rows(self) -> int:
        return len(self.totals)

    @cached_property
    def length(self) -> int:
        return self.tokens.shape[1]

    @cached_property
    def totals(self) -> tuple[int, ...]:
        return self.counts(self.length)

    @property
    def has_gaps(self) -> bool:
        """Whether any padding follows a real token."""
        return bool((self.mask[:, :-1] & ~self.mask[:, 1:]).any())

    @property
    def offsets(self) -> list[int]:
        """For a prompt with media: the position of a row's next token less the number of tokens before it."""
        return [self.media[-1].offsets[row] for row in self.media[-1].rows]

    def media_around(self, column: int) -> Media | None:
        """The media that a cut at `column` would go through."""
        return next((media for media in self.media if media.start < column < media.stop), None)

    def counts(self, column: int) -> tuple[int, ...]:
        """Each row's real tokens before `column`."""
        return tuple(self.mask[:, :column].sum(1).tolist())

    def real(self, row: int) -> torch.Tensor:
        return self.tokens[row][self.mask[row]]

    @cached_property
    def arrays(self) -> tuple[Growing, Growing]:
        """`tokens` and `mask`, for NumPy."""
        return Growing(self.tokens.numpy()), Growing(self.mask.numpy())

    def append(self, tokens: torch.Tensor, mask: torch.Tensor | None = None) -> "Prompt":
        """With `[batch, new]`, which are all real if there is no mask. Its time does not grow with the prompt."""
        new, real = tokens.shape[1], True if mask is None else mask.numpy()
        ids, kept = self.arrays[0].extended(new, tokens.numpy()), self.arrays[1].extended(new, real)
        tensors = torch.from_numpy(ids.values), torch.from_numpy(kept.values)
        longer = Prompt(*tensors, self.embeds, self.media, self.source, self.two_way, self.adapters)
        counts = repeat(new) if mask is None else mask.sum(1).tolist()
        vars(longer).update(arrays=(ids, kept), totals=tuple(map(add, self.totals, counts)), length=self.length + new)
        return longer

    def append_embeds(self, embeds: torch.Tensor) -> "Prompt":
        """With one more token in each row, from `[batch, width]`."""
        held = self.embeds or [own[:0] for own in embeds[:, None]]
        rows = tuple(torch.cat([old, new.to(old)]) for old, new in zip(held, embeds.detach()[:, None], strict=True))
        return replace(self.append(torch.full((self.rows, 1), EMBEDDED, device="cpu")), embeds=rows)

    def cut(self, length: int) -> "Prompt":
        tokens, mask, embeds = self.tokens[:, :length], self.mask[:, :length], None
        if self.embeds and any(counts := ((tokens == EMBEDDED) & mask).sum(1).tolist()):
            embeds = tuple(own[:count] for own, count in zip(self.embeds, counts, strict=True))
        media = tuple(media for media in self.media if media.start < length)
        return Prompt(tokens, mask, embeds, media, self.source, min(self.two_way, length), self.adapters)

    def select(self, rows: list[int]) -> "Prompt":
        media, source = tuple(media.select(rows) for media in self.media), self.source and self.source.select(rows)
        embeds = self.embeds and tuple(self.embeds[row] for row in rows)
        adapters = self.adapters and tuple(self.adapters[row] for row in rows)
        return Prompt(self.tokens[rows], self.mask[rows], embeds, media, source, self.two_way, adapters)

    def left_padded(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Tokens and mask with all of each row's padding in front, which is how the cache holds them."""
        order = self.mask.to(torch.uint8).argsort(dim=1, stable=True)
        return self.tokens.gather(1, order), self.mask.gather(1, order)

    def agreeing_columns(self, other: "Prompt") -> int:
        """How many leading columns have the same tokens and the same padding in every row."""
        if self.rows != other.rows:
            return 0
        ours, theirs = self.cut(other.length), other.cut(self.length)
        same = (ours.mask == theirs.mask) & ((ours.tokens == theirs.tokens) | ~ours.mask)
        return int(same.all(0).long().cumprod(0).sum())


def _fact(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray) else value  # an array's repr leaves out its middle


def equal(first: Any, second: Any) -> bool:
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        return first.dtype == second.dtype and torch.equal(first, second.to(first.device))
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(equal, first, second))
    return type(first) is type(second) and bool(first == second)


class Placed(NamedTuple):
    """The tokens of a row that are read along with images or audio."""

    start: int
    stop: int
    media: Media


class Row:
    """One row of a prompt, without its padding."""

    corpus: Any = None  # that its guesses come from, if that is not the engine's to choose

    def __init__(self, prompt: Prompt, index: int, two_way: int, media_starts: list[int]) -> None:
        self.prompt, self.index, self.total, self.two_way = prompt, index, prompt.totals[index], two_way
        self.adapter = prompt.adapters[index] if prompt.adapters else None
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

    @cached_property
    def embedded(self) -> np.ndarray:
        """The places of the tokens that were given as embeddings."""
        return np.flatnonzero(self.ids == EMBEDDED) if self.prompt.embeds else np.empty(0, np.int64)

    def embeds_at(self, places: torch.Tensor) -> torch.Tensor:
        assert self.prompt.embeds
        return self.prompt.embeds[self.index][torch.from_numpy(self.embedded.searchsorted(places.numpy()))]

    def is_embedded(self, place: int) -> bool:
        return bool(self.prompt.embeds) and place < self.total and self.ids[place] == EMBEDDED

    def end_of_run(self, start: int) -> int:
        """Where ids next give way to embeddings, or embeddings to ids. 0 if they never do."""
        if not self.prompt.embeds:
            return 0
        changes = np.flatnonzero(np.diff(self.ids[start:] == EMBEDDED))
        return start + 1 + int(changes[0]) if len(changes) else 0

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
        vars(longer).update(vars(self), _ids=self._ids.extended(len(ids), ids), total=self.total + len(ids))
        vars(longer).pop("hashes", None)
        return longer

    def as_prompt(self, total: int | None = None) -> Prompt:
        """With the tokens that were added to it, up to `total` in all."""
        prompt = self.prompt if self.prompt.rows == 1 else self.prompt.select([self.index])
        return prompt.append(torch.from_numpy(self.ids[None, prompt.totals[0] : total]))

    @cached_property
    def hashes(self) -> np.ndarray:
        """A number for each token. Two rows have the same keys and values for as long as these agree.

        It is the token's id, or a negative hash where more than the ids has a say.
        """
        hashes, prompt = self.ids.copy(), self.prompt
        if prompt.embeds and len(self.embedded):
            data = prompt.embeds[self.index].contiguous().view(torch.uint8).cpu().numpy()
            hashes[self.embedded] = [_hashed(line.data) for line in data]
        for start, stop, media in self.media:
            hashes[start:stop] = _hashed(media.digest + str(media.rows[self.index]).encode())
        if len(hashes) and (self.two_way or prompt.source):
            source = prompt.source.digest(self.index) if prompt.source else b""
            hashes[0] = _hashed(source + hashes[: max(self.two_way, 1)].tobytes())
        if len(hashes) and self.adapter and not self.adapter.was_active:
            hashes[0] = _hashed(repr((self.adapter.names, int(hashes[0]))).encode())
        return hashes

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
