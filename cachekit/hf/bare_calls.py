"""Refuses the calls of a model over a cache that are known to come out wrong.

A cache is given keys and values alone. So these checks read the call's other arguments from Python's stack.
"""

import inspect
import sys
from functools import cached_property
from typing import Any

import torch
from transformers import PreTrainedModel

from cachekit.errors import CacheError
from cachekit.prompts.prompt import Prompt

_MODULE_CALL = torch.nn.Module._call_impl.__code__


class BareCall:
    """The running forward that was given the cache with these `layers`, if that is on this thread's stack."""

    def __init__(self, layers: list[Any]) -> None:
        self.model: Any = None
        self._args: tuple[Any, ...] = ()
        self._kwargs: dict[str, Any] = {}
        self.in_generate = False
        self.prefill: dict[str, Any] | None = None  # the variables of `generate`'s prefill, during that
        frame: Any = sys._getframe(1)
        while frame := frame.f_back:
            if frame.f_code is _MODULE_CALL and isinstance((own := frame.f_locals)["self"], PreTrainedModel):
                if any(_has(value, layers) for value in (*own["args"], *own["kwargs"].values())):
                    self.model, self._args, self._kwargs = own["self"], own["args"], own["kwargs"]
            elif self.model and frame.f_globals.get("__name__") == "transformers.generation.utils":
                self.in_generate = True
                if frame.f_code.co_name == "_prefill":
                    self.prefill = dict(frame.f_locals)
                    break

    @cached_property
    def given(self) -> dict[str, Any]:
        """The decoder's mask and positions, as far as its forward takes them."""
        names = list(inspect.signature(self.model.forward).parameters) if self.model else []
        given = dict(zip(names, self._args, strict=False)) | self._kwargs
        prefix = "decoder_" if "decoder_input_ids" in names else ""
        return {name: given.get(prefix + name) for name in ("attention_mask", "position_ids") if prefix + name in names}

    def check_positions(self, pads: tuple[int, ...], columns: int, needs_positions: bool) -> None:
        """For a cache that will hold `columns`, of which each row's first `pads` are padding."""
        if self.model is None:
            return
        lacks_positions = self.given.get("position_ids", 0) is None and not self.in_generate
        counts_padding = _are_columns(self.given.get("position_ids"), columns)
        shows_padding = _shows_padding(self.given.get("attention_mask"), pads, columns)
        if any(pads) and (lacks_positions or counts_padding or shows_padding):
            raise CacheError(
                "This cache holds padded rows, so the call needs position_ids that count real tokens only, and an "
                "attention_mask for all columns with each row's padding on its left. Pass both, or use a state."
            )
        if needs_positions and lacks_positions:
            raise CacheError("This model numbers the tokens of each call from 0. Pass position_ids, or use a state.")

    def checked_prompt(self, held: int, known: Prompt | None) -> Prompt | None:
        """`generate` takes the cache's `held` columns for its prompt's first. Returns what the cache begins with."""
        if self.prefill is None:
            return known
        ids, given = self.prefill["input_ids"], self.prefill["model_kwargs"]
        mask = given.get("decoder_attention_mask" if self.model.config.is_encoder_decoder else "attention_mask")
        columns = getattr(self.prefill["generation_config"], "_mask_length", 0) if mask is None else mask.shape[-1]
        if ids.ndim != 2 or given.get("inputs_embeds") is not None or (columns or 0) > ids.shape[1]:
            return known  # a mask that is longer than the ids says that they are all new
        ids = ids.to("cpu", copy=True)
        if held and (ids.shape[1] <= held or (known is not None and not _begin_alike(ids[:, :held], known))):
            raise CacheError(
                f"generate's prompt does not go on from the {held} tokens in this cache. Call cache.reset() between "
                "prompts, or cachekit.patch(), which keeps what matches."
            )
        return Prompt(ids, torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.cpu() != 0)


def _has(cache: Any, layers: list[Any]) -> bool:
    return getattr(getattr(cache, "self_attention_cache", cache), "layers", None) is layers


def _are_columns(positions: Any, columns: int) -> bool:
    return isinstance(positions, torch.Tensor) and bool((positions[..., -1] == columns - 1).all())


def _shows_padding(mask: Any, pads: tuple[int, ...], columns: int) -> bool:
    if not (isinstance(mask, torch.Tensor) and mask.ndim == 2):
        return mask is None  # one that the caller has built for attention is theirs to get right
    return mask.shape[1] < columns or any(bool(row[:pad].any()) for row, pad in zip(mask.cpu(), pads, strict=False))


def _begin_alike(ids: torch.Tensor, known: Prompt) -> bool:
    """Whether each row begins as one of those known does. Beams and samples repeat them."""
    tokens, real = (own[:, : ids.shape[1]] for own in known.left_padded())
    ids, real = ids[:, : tokens.shape[1]], real & (tokens >= 0)
    return all(bool(((row == tokens) | ~real).all(1).any()) for row in ids)
