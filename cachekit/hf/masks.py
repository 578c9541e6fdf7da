"""Masks that are never built, where they would only say "causal" and our attention is told that instead."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, update_wrapper
from operator import ge
from typing import Any

import torch
from transformers import masking_utils

from cachekit.errors import NotDirect
from cachekit.hf.core import Core
from cachekit.hf.deferred import Deferred
from cachekit.hf.flash import has_known_attention
from cachekit.memory.span import Columns, Span

_BUILDERS = _SDPA, _EAGER, _FLASH = (
    masking_utils.sdpa_mask,
    masking_utils.eager_mask,
    masking_utils.flash_attention_mask,
)


@dataclass
class Padding:
    """The 2-D `mask` that cachekit gave a forward. It hides each row's first `pads` columns, and nothing else.

    A direct step has no `pads`, as its caller compares them with the cache's. It cannot build a 4-D mask at all.
    """

    mask: torch.Tensor | None
    pads: Sequence[int] | None


def unpadded(pads: Sequence[int], length: int) -> torch.Tensor:
    """`[batch, length]`: False for each row's first `pads` columns."""
    return torch.arange(length, device="cpu") >= torch.tensor(pads, device="cpu")[:, None]


class LazyMask(Deferred):
    build: Callable[[], torch.Tensor]
    built: torch.Tensor | None = None

    @classmethod
    def of(cls, shape: Sequence[int], dtype: torch.dtype, device: Any, build: Callable[[], torch.Tensor]) -> Any:
        mask = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        mask.build = build
        return mask

    def made(self) -> torch.Tensor:
        if self.built is None:
            self.built = self.build()
        return self.built


class CausalMask(LazyMask):
    """Each token sees those up to itself, within `window`, and no padding. Its first column is `origin`."""

    window: int | None
    origin: int
    sizes: tuple[int, int]  # its queries and columns
    pads: Sequence[int] | None
    is_touched = False  # by the model, which may have edited it
    _fits: Columns | None = None

    def made(self) -> torch.Tensor:
        self.is_touched = True
        return super().made()

    def for_attention(self) -> torch.Tensor:
        return super().made()

    def is_implied_by(self, span: Span, new: int) -> bool:
        """Whether it hides no more and no less than attention over this span does by itself."""
        if (new, span.count) != self.sizes:
            return False
        if (columns := span.columns) is not self._fits:  # like layers share their columns
            if (self.window, self.origin) != (columns.paging.window, columns.origin):
                return False
            if self.pads is not None and not all(map(ge, columns.pads, self.pads)):
                return False
            self._fits = columns
        return not self.is_touched


class _Offset(int):
    """Carries the forward's padding from `_preprocess_mask_arguments` to the function that builds the mask."""

    padding: Padding


def preprocessed(original: Any, padding: Padding, config: Any, embeds: Any, *args: Any, **kwargs: Any) -> Any:
    """What `_preprocess_mask_arguments` returns for our own 2-D mask, with a sign on the queries' offset."""
    mask = padding.mask
    if not has_known_attention(config):
        return original(config, embeds, mask, *args, **kwargs)
    is_lazy = padding.pads is None
    done, prepared, packed, new, count, offset, origin = original(
        config, embeds, None if is_lazy else mask, *args, **kwargs
    )
    signed: Any = offset.view_as(offset) if isinstance(offset, torch.Tensor) else _Offset(offset)
    signed.padding = padding
    return done, mask if is_lazy else prepared, packed, new, count, signed, origin


class Sliding:
    """transformers' rule for a sliding causal mask, in a form that can be recognized."""

    __name__ = "sliding_window_causal_mask"

    def __init__(self, rule: Callable[..., Any], window: int) -> None:
        self.rule, self.window = rule, window

    def __call__(self, batch_idx: Any, head_idx: Any, q_idx: Any, kv_idx: Any) -> Any:
        return self.rule(batch_idx, head_idx, q_idx, kv_idx)


def deferred_mask(builder: Any, *args: Any, **given: Any) -> Any:
    """Takes the place of the function that builds a mask."""
    offset: Any = given.get("q_offset")
    if not (isinstance(offset, (torch.Tensor, _Offset)) and hasattr(offset, "padding")):
        if torch.compiler.is_dynamo_compiling() and given.get("local_size") and given["q_length"] == 1:
            given["allow_is_causal_skip"] = False  # or the step would be compiled again once its window is full
        return builder(*args, **given)
    pads, function = offset.padding.pads, given["mask_function"]
    window = function.window if isinstance(function, Sliding) else None
    is_causal = window is not None or function is masking_utils.causal_mask_function
    sizes = given["q_length"], given["kv_length"]
    shape = (given["batch_size"], sizes[1]) if builder is _FLASH else (given["batch_size"], 1, *sizes)
    dtype = given["dtype"] if builder is _EAGER else torch.bool
    if isinstance(offset, torch.Tensor) and torch.compiler.is_compiling():  # a direct step
        return traced_mask(offset, shape, dtype, is_causal)
    may_be_none = builder is _FLASH or (builder is _SDPA and _may_be_none(given))
    if pads is not None and (not is_causal or (may_be_none and not any(pads))):
        return builder(*args, **given)

    def build() -> torch.Tensor:
        if pads is None:
            raise NotDirect("its attention needs a mask")
        if builder is _FLASH:  # its own would give None once a window has passed the padding
            return given["attention_mask"][:, -sizes[1] :].bool()
        return builder(*args, **{**given, "allow_is_causal_skip": False})

    if not is_causal:
        return LazyMask.of(shape, dtype, given["device"], build)
    mask = CausalMask.of(shape, dtype, given["device"], build)
    mask.window, mask.origin, mask.sizes, mask.pads = window, given["kv_offset"], sizes, pads
    return mask


def traced_mask(like: torch.Tensor, shape: Sequence[int], dtype: torch.dtype, is_causal: bool) -> torch.Tensor:
    """Under a compiler. The step has run without one, which showed that its causal masks fit their layers."""
    mask = torch.ops.cachekit.absent(like, list(shape), dtype)
    if is_causal:
        mask.is_causal = True
    return mask


def _may_be_none(given: dict[str, Any]) -> bool:
    """Where transformers builds no mask, some models' attention decides for itself whether it is causal."""
    count, window = given["kv_length"], given.get("local_size")
    return given.get("allow_is_causal_skip", True) and given["q_length"] in (1, count) and count < (window or count + 1)


# The wrappers that `hooks.py` puts around transformers' functions.


def reporting_padding(original: Any) -> Any:
    def preprocess(config: Any, inputs_embeds: Any, attention_mask: Any, cache: Any, *args: Any, **kwargs: Any) -> Any:
        ours = getattr(cache, "self_attention_cache", cache)
        if isinstance(core := getattr(ours, "core", None), Core) and not core.is_running:
            core.pager.mask = attention_mask if isinstance(attention_mask, torch.Tensor) else None
        padding = getattr(ours, "cachekit_padding", None)
        if padding is not None and attention_mask is padding.mask:
            return preprocessed(original, padding, config, inputs_embeds, cache, *args, **kwargs)
        return original(config, inputs_embeds, attention_mask, cache, *args, **kwargs)

    return preprocess


def deferring_masks(original: Any) -> Any:
    ours = [(builder, update_wrapper(partial(deferred_mask, builder), builder)) for builder in _BUILDERS]

    def builder_for(interface: Any, name: str) -> Any:
        builder = original(interface, name)
        return next((own for theirs, own in ours if theirs is builder), builder)

    return builder_for


def telling_windows(original: Any) -> Any:
    def rule_for(sliding_window: int) -> Sliding:
        return Sliding(original(sliding_window), sliding_window)

    return rule_for
