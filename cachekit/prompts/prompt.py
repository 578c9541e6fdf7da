"""The tokens of a state, and the checks on what a caller passes as tokens."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import add
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils._pytree import tree_flatten

from cachekit.errors import CacheError
from cachekit.memory.allocation import copy_of
from cachekit.memory.pages import Shared
from cachekit.model.digests import digest

EMBEDDED = -1


class Growing:
    """An array that is extended along its last axis without a copy, and yet never changes for those who hold it."""

    def __init__(self, values: np.ndarray, buffer: np.ndarray | None = None) -> None:
        self.values = values
        self._buffers = {} if buffer is None else {0: buffer}  # it begins with `values`, and has room after them

    def __reduce__(self) -> tuple[Any, ...]:
        return Growing, (self.values,)

    def extended(self, new: np.ndarray) -> "Growing":
        start = self.values.shape[-1]
        stop, buffer = start + new.shape[-1], self._buffers.pop(0, None)  # only the first to go on gets the room
        if buffer is None or stop > buffer.shape[-1]:
            buffer = np.zeros((*new.shape[:-1], stop + stop // 8 + 64), self.values.dtype)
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
    embeds: tuple[torch.Tensor, ...] | None = None  # for each row's leading EMBEDDED tokens, `[count, hidden]`
    media: tuple[Media, ...] = ()
    source: Source | None = None
    two_way: int = 0  # leading columns that attend to each other both ways, and so run in one forward

    @property
    def rows(self) -> int:
        return self.tokens.shape[0]

    @property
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
        real = np.ones(tokens.shape, bool) if mask is None else mask.numpy()
        arrays = self.arrays[0].extended(tokens.numpy()), self.arrays[1].extended(real)
        tensors = torch.from_numpy(arrays[0].values), torch.from_numpy(arrays[1].values)
        longer = Prompt(*tensors, self.embeds, self.media, self.source, self.two_way)
        vars(longer).update(arrays=arrays, totals=tuple(map(add, self.totals, real.sum(1).tolist())))
        return longer

    def cut(self, length: int) -> "Prompt":
        embeds = self.embeds and tuple(e[:count] for e, count in zip(self.embeds, self.counts(length), strict=True))
        media = tuple(media for media in self.media if media.start < length)
        tokens, mask = self.tokens[:, :length], self.mask[:, :length]
        return Prompt(tokens, mask, embeds, media, self.source, min(self.two_way, length))

    def select(self, rows: list[int]) -> "Prompt":
        media, source = tuple(media.select(rows) for media in self.media), self.source and self.source.select(rows)
        embeds = self.embeds and tuple(self.embeds[row] for row in rows)
        return Prompt(self.tokens[rows], self.mask[rows], embeds, media, source, self.two_way)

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


def checked_tokens(
    input_ids: Any, attention_mask: Any, vocab: int, rows: int | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Copies of ids and mask, `[batch, new]`, on the CPU."""
    tokens = as_tensor("input_ids", input_ids)
    if tokens.numel() == 0:
        raise CacheError("The prompt is empty. Pass at least one token; most models start with their BOS token.")
    if tokens.ndim != 2:
        raise CacheError(f"input_ids must be [batch, tokens], not {list(tokens.shape)}. For one row, use ids[None].")
    if rows is not None and tokens.shape[0] != rows:
        raise CacheError(f"The state has {rows} rows and this call gives {tokens.shape[0]}. Pass tokens for each row.")
    if tokens.is_floating_point() or tokens.dtype == torch.bool:
        raise CacheError(f"Token ids must be integers, not {tokens.dtype}.")
    mask = checked_mask(attention_mask, tokens.shape)
    tokens = tokens.to("cpu", torch.long, copy=True)
    if len(bad := (ids := tokens.numpy())[mask.numpy() & (ids.view(np.uint64) >= vocab)]):  # negative ones wrap
        raise CacheError(
            f"Token id {bad[0]} is outside the model's vocabulary, 0 to {vocab - 1}. "
            "Use the tokenizer that belongs to this model."
        )
    return tokens, mask


def token_row(name: str, ids: Any, vocab: int) -> torch.Tensor:
    """A copy of one row of ids, given as `[tokens]` or `[1, tokens]`."""
    if isinstance(ids, str):
        raise CacheError(f"{name} must be token ids, not text. Pass tokenizer.encode(text).")
    tokens = as_tensor(name, ids)
    if tokens.ndim == 0 or tokens.numel() != tokens.shape[-1]:
        raise CacheError(f"{name} must be one row of token ids, not {list(tokens.shape)}. Pass each row by itself.")
    return checked_tokens(tokens.reshape(1, tokens.numel()), None, vocab)[0][0]


def checked_mask(attention_mask: Any, shape: torch.Size) -> torch.Tensor:
    if attention_mask is None:
        return torch.ones(shape, dtype=torch.bool, device="cpu")
    mask = as_tensor("attention_mask", attention_mask)
    if mask.shape != shape:
        raise CacheError(
            f"attention_mask is {list(mask.shape)} and the tokens passed with it are {list(shape)}. "
            "Give one entry for each token of this call; the state keeps the earlier ones."
        )
    if not ((mask == 0) | (mask == 1)).all():
        raise CacheError("attention_mask must hold only 1, for a token, and 0, for padding.")
    return mask != 0


def as_tensor(name: str, value: Any) -> torch.Tensor:
    try:
        return torch.as_tensor(value, device="cpu")
    except (TypeError, ValueError, RuntimeError, KeyError) as error:
        raise CacheError(
            f"{name} must be a tensor, not {type(value).__name__}. "
            "Tokenize with return_tensors='pt' and pass the result with **."
        ) from error
