"""Hidden states as a further result of a step. A graph returns one tensor, so they travel behind the logits."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from cachekit.errors import CacheError

Layers = tuple[int, ...]  # indices into transformers' tuple of hidden states


def all_hidden_states(outputs: Any) -> Sequence[torch.Tensor | None]:
    return getattr(outputs, "decoder_hidden_states", None) or getattr(outputs, "hidden_states", None) or ()


def picked(outputs: Any, layers: Layers) -> list[torch.Tensor]:
    every: Any = all_hidden_states(outputs)
    if not all(-len(every) <= layer < len(every) for layer in layers):
        raise CacheError(f"The model has {len(every)} hidden states, so hidden_layers cannot be {list(layers)}.")
    states = [every[layer] for layer in layers]
    if len({(own.shape, own.dtype) for own in states}) > 1 or len(states[0]) != len(outputs.logits):
        forms = ", ".join(dict.fromkeys(f"{list(own.shape)} {own.dtype}" for own in states))
        raise CacheError(f"Those hidden states are not all [batch, tokens, width] of one kind: {forms}. Ask for fewer.")
    return states


def packed(logits: torch.Tensor, states: list[torch.Tensor]) -> torch.Tensor:
    """`[batch, tokens, vocab + layers * width]`, for the tokens that have logits. No number is rounded."""
    dtype = torch.promote_types(torch.promote_types(logits.dtype, states[0].dtype), torch.float32)
    count = min(logits.shape[1], states[0].shape[1])
    return torch.cat([own[:, -count:].flatten(2).to(logits.device, dtype) for own in (logits, *states)], 2)


class HiddenForm(NamedTuple):
    """What `packed` leaves out."""

    shape: tuple[int, ...]  # of one token's states, `[layers, width]`
    dtype: torch.dtype

    @classmethod
    def of(cls, states: list[torch.Tensor]) -> "HiddenForm":
        return cls((len(states), *states[0].shape[2:]), states[0].dtype)

    def unpacked(self, both: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The logits, and `[batch, tokens, layers, width]`."""
        vocab = both.shape[2] - torch.Size(self.shape).numel()
        return both[:, :, :vocab], both[:, :, vocab:].to(self.dtype, copy=True).unflatten(2, self.shape)
