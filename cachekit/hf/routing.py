"""Sends keys that come from our cache to the attention that serves them best, and leaves other calls as they were."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from cachekit.attention.chunk import attend_chunk, is_causal
from cachekit.attention.compressed import attend_compressed, check_shows_compressed
from cachekit.attention.cpu import attend_on_cpu
from cachekit.attention.cuda import attend_on_cuda
from cachekit.attention.exact import Weighting, attend_exact
from cachekit.errors import CacheError, NotDirect
from cachekit.hf.deferred import Deferred
from cachekit.hf.flash import flash_weighting, is_flash
from cachekit.hf.latent import attend_folded
from cachekit.hf.masks import CausalMask, LazyMask
from cachekit.memory.span import Span
from cachekit.memory.transfer import TRITON_DEVICES
from cachekit.model.storage import require_storage
from cachekit.plan.packing import SHORT_STEP

_UNDERSTOOD = {"module", "query", "key", "value", "attention_mask", "scaling", "dropout", "kwargs"}
_UNDERSTOOD |= {"softcap", "position_bias", "sliding_window", "is_causal"}
_BEYOND_A_MASK = ("dropout", "softcap", "position_bias", "s_aux", "output_attentions")

# Takes a layer's number, its query, what that attends to, and how, if that is understood.
Listener = Callable[[int, torch.Tensor, Span, Weighting | None], None]
_listener: ContextVar[Listener | None] = ContextVar("cachekit_listener", default=None)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Show it each call of attention over a cache, in this thread's eager forwards."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def routing(original: Any) -> Any:
    """Wraps `AttentionInterface.get_interface`."""

    def get_interface(*args: Any, **kwargs: Any) -> Any:
        return partial(route, original(*args, **kwargs))

    return get_interface


def route(function: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) < 4 or not (hasattr(args[2], "span") and hasattr(args[3], "span")):
        return function(*args, **kwargs)
    module, query, key, value, *rest = args
    if key.span is value.span and (key.side, value.side) == (0, 1) and len(rest) <= 1:
        span, mask = key.span, rest[0] if rest else kwargs.get("attention_mask")
        expansion = getattr(key, "expansion", None)
        if not isinstance(key, Deferred):  # a graph is being traced
            weighting = _weighting(function, module, query, span, mask, hasattr(mask, "is_causal"), kwargs)
            if weighting is None:
                return function(*args, **kwargs)
            if expansion is not None:
                return attend_folded(expansion.module, span.attend, query, weighting), None
            return span.attend(query, weighting), None
        causal = type(mask) is CausalMask and mask.is_implied_by(span, query.shape[2])
        weigh = partial(_weighting, function, module, query, span, mask, causal, kwargs)
        if expansion is not None:
            may_fold = expansion.pair is None and query.shape[1] == key.shape[1]
            if may_fold and not _wants_weights(function, module, kwargs) and (weighting := weigh()) is not None:
                return attend_folded(expansion.module, partial(_over, span), query, weighting), None
        elif (found := _from_pages(function, module, query, key, weigh, kwargs)) is not None:
            return found
        if function is sdpa_attention_forward:
            return _with_sdpa(module, query, key.made(), value.made(), mask, causal, kwargs)
    if isinstance(key, Deferred) and isinstance(value, Deferred):
        key, value, rest = key.made(), value.made(), [*map(_built, rest)]
    return function(module, query, key, value, *rest, **kwargs)


def _over(span: Span, query: torch.Tensor, weighting: Weighting) -> torch.Tensor:
    return attend(query, span, weighting, False)[0]


def _from_pages(function: Any, module: Any, query: torch.Tensor, key: Any, weigh: Any, kwargs: dict[str, Any]) -> Any:
    """What `function` would return, or None if that takes ordinary tensors."""
    span = key.span
    if (listener := _listener.get()) is not None:
        listener(key.layer.index, query, span, weigh(any_length=True))
    if not span.columns.has_survivors:
        weighting = weigh()
        return weighting and attend(query, span, weighting, _wants_weights(function, module, kwargs))
    if (weighting := weigh(any_length=True)) is None or weighting.bias is not None:
        return None
    if weighting.mask is not None and span.columns.exact.entries is not None:  # a graph's masks are ours
        check_shows_compressed(weighting.mask, span.columns)
    return attend(query, span, weighting, _asks_for_weights(module, kwargs))


def _with_sdpa(
    module: Any, query: Any, keys: Any, values: Any, mask: Any, causal: bool, kwargs: dict[str, Any]
) -> tuple[torch.Tensor, None]:
    """On a CPU, values that are narrower than the keys would keep torch from its fast attention."""
    width, output = values.shape[3], None
    if query.is_cpu and query.shape[2] > SHORT_STEP and width < keys.shape[3]:
        values = F.pad(values, (0, keys.shape[3] - width))
    if all(_is_off(kwargs.get(name)) for name in _BEYOND_A_MASK):
        output = _chunk(module, query, keys, values, mask, causal, kwargs)
    if output is None:
        options = kwargs | {"attention_mask": _built(mask)}
        output = sdpa_attention_forward(module, query, keys, values, **options)[0]
    return output[..., :width].contiguous(), None


def _built(mask: Any) -> Any:
    return mask.for_attention() if type(mask) is CausalMask else mask


def _chunk(
    module: Any, query: torch.Tensor, keys: Any, values: Any, mask: Any, causal: bool, kwargs: dict[str, Any]
) -> torch.Tensor | None:
    """The output of a long step, if its mask is plainly causal."""
    new, count, window = query.shape[2], keys.shape[2], None
    if causal:
        causal, window = mask.pads is not None and not any(mask.pads), mask.window
    elif mask is None:
        flag = kwargs.get("is_causal")
        causal = count == new > 1 and bool(getattr(module, "is_causal", True) if flag is None else flag)
    else:
        causal = is_causal(_built(mask), new, count)
    return attend_chunk(query, keys, values, kwargs.get("scaling"), window) if causal else None


def _is_off(option: Any) -> bool:
    return not isinstance(option, torch.Tensor) and not option


def _wants_weights(function: Any, module: Any, kwargs: dict[str, Any]) -> bool:
    """Eager attention always returns its weights. Our kernels do not, so they serve unless someone may be looking."""
    if function is sdpa_attention_forward or is_flash(function):
        return False
    return bool(_asks_for_weights(module, kwargs) or module._forward_hooks or _keeps_the_flag(module.__class__))


def _asks_for_weights(module: Any, kwargs: dict[str, Any]) -> bool:
    return bool(kwargs.get("output_attentions", getattr(getattr(module, "config", None), "output_attentions", False)))


@lru_cache(maxsize=256)
def _keeps_the_flag(attention: Any) -> bool:
    """Whether this class keeps `output_attentions` to itself, so that we never see it."""
    return "output_attentions" in inspect.signature(attention.forward).parameters


def _weighting(
    function: Any,
    module: Any,
    query: torch.Tensor,
    span: Any,
    mask: Any,
    causal: bool,
    kwargs: dict[str, Any],
    any_length: bool = False,
) -> Weighting | None:
    """What `function` would compute for this call, or None if we cannot be sure."""
    new, width = query.shape[2:]
    # Long steps are bound by arithmetic, not by reading the cache, which is what our kernels are for.
    is_long = new > SHORT_STEP or (isinstance(span, Span) and span.newest is not None)
    if (is_long and not any_length) or kwargs.get("dropout") or query.requires_grad:
        return None
    if is_flash(function):
        if mask is not None and mask.shape != (len(query), span.count):
            return None
        # A compiled step has first run without the compiler, which compared the windows.
        window = span.columns.paging.window if isinstance(span, Span) else kwargs.get("sliding_window")
        return flash_weighting(module, query, window, None if causal else mask, kwargs)
    if (reads := _reads(function)) is None:
        return None
    if mask is None and new > 1:
        return None  # causal or not, as the function decides
    scale, softcap = kwargs.get("scaling"), kwargs.get("softcap")
    if function is sdpa_attention_forward:
        if softcap is not None or kwargs.get("output_attentions"):
            return None  # for its own error or warning
    elif scale is None or (mask is not None and mask.dtype == torch.bool):
        return None
    bias = kwargs.get("position_bias") if "position_bias" in reads else None
    if (mask is not None or bias is not None) and any(
        t is not None and (t.ndim != 4 or t.shape[-1] != span.count) for t in (mask, bias)
    ):
        return None
    return Weighting(
        scale=width**-0.5 if scale is None else scale,
        mask=None if causal else mask.made() if isinstance(mask, LazyMask) else mask,
        causal=causal,
        bias=bias,
        softcap=softcap if "softcap" in reads else None,
        sinks=module.sinks if "sinks" in reads else None,
    )


@torch.compiler.assume_constant_result
def _reads(function: Any) -> tuple[str, ...] | None:
    """The extras that one of transformers' own attention functions honours. None for any other function."""
    return _inspected(function)


@lru_cache(maxsize=256)
def _inspected(function: Any) -> tuple[str, ...] | None:
    if function is not sdpa_attention_forward and not (
        inspect.isfunction(function)
        and function.__name__ == "eager_attention_forward"
        and function.__globals__["__name__"].startswith("transformers.models.")
    ):
        return None
    parameters = frozenset(inspect.signature(function).parameters)
    return (*parameters, *{"sinks"} & set(function.__code__.co_names)) if parameters <= _UNDERSTOOD else None


def attend(
    query: torch.Tensor, span: Span, weighting: Weighting, with_weights: bool
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """query `[batch, heads, new, width]` -> output `[batch, new, heads, value width]`, and the weights if asked for."""
    require_storage(query, weighting.mask, weighting.bias, weighting.sinks, *span.unstored or ())
    return attend_unchecked(query, span, weighting, with_weights)


def attend_unchecked(
    query: torch.Tensor, span: Span, weighting: Weighting, with_weights: bool
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """For tensors whose memory is known to be there."""
    if (home := span.columns.layout.device) != query.device:  # offloaded: a query is far less to move than its keys
        output, weights = attend(query.to(home), span, weighting.to(home), with_weights)
        return output.to(query.device), None if weights is None else weights.to(query.device)
    if span.columns.is_direct and not (weighting.causal and weighting.bias is None):
        raise NotDirect("its attention needs a mask or a bias")
    if span.in_pages and not with_weights:
        kernel = attend_on_cuda if home.type in TRITON_DEVICES else attend_on_cpu
        if (found := kernel(query, span, weighting)) is not None:
            return found, None
    if span.columns.has_survivors and not with_weights:
        return attend_compressed(query, span, weighting), None
    keys, values = span.ordered()
    if weighting.causal:
        weighting = replace(weighting, mask=span.columns.causal_mask(query.shape[2]), causal=False)
    if weighting.mask is None and span.columns.exact.entries is None:
        raise CacheError("its attention has no mask to hide a graph's empty columns")
    return attend_exact(query, keys, values, weighting, with_weights)
