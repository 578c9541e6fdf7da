"""The layout of a quantized cache, read from `cache_config`, and its size."""

import itertools
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from cachekit.backends import BACKENDS, Backend
from cachekit.errors import CacheError, whole_number
from cachekit.plan.sizing import window_and_slack

SHORT_STEP = 16  # tokens that a step may add without the history being unpacked
_KEYS = ("backend", "nbits", "key_bits", "value_bits", "q_group_size", "residual_length", "sink_length")
ROLLING_KEYS = ("rolling_length", "keep_first")  # for any cache
_AXES = ("axis_key", "axis_value", "axis-key", "axis-value")


@dataclass(frozen=True)
class Packing:
    """Keys share a range per channel over a `block` of tokens; values per token over a group of channels."""

    backend: str = "native"
    key_bits: int = 4
    value_bits: int = 4
    block: int = 64
    recent: int = 80  # newest tokens kept exact
    sinks: int = 4  # each row's first tokens, kept exact

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "quantizer"}

    @cached_property
    def quantizer(self) -> Backend:
        """Making it checks the widths, and imports the backend's library."""
        return BACKENDS[self.backend](self.key_bits, self.value_bits)

    @property
    def floating(self) -> torch.dtype | None:
        return BACKENDS[self.backend].floating

    @property
    def exact_slots(self) -> int:
        return self.recent + self.block + SHORT_STEP

    def channels(self, width: int) -> int:
        """Channels in a group of values: the least that divides `width` and is no less than a block."""
        return next(size for size in itertools.count(max(min(self.block, width), 1)) if width % size == 0)

    def window_blocks(self, window: int) -> int:
        return -(-(window - 1) // self.block) + 1

    def gains(self, window: int | None, item_size: int) -> bool:
        """Whether a layer with this window is smaller packed, by a tenth or more."""
        if window is None:
            return True
        # For one head of 64 channels. Saved files depend on this choice, so it must not change.
        channels, token = self.channels(64), 128 * item_size
        block = 64 * (self.block * self.key_bits // 8 + 2 * item_size)
        block += 64 // channels * self.block * (-(-channels * self.value_bits // 8) + 4)
        exact = min(2 * window + 2 * self.block, self.exact_slots)
        packed = self.window_blocks(window) * block + (exact + self.sinks) * token + exact + 8
        return packed <= 0.9 * window_and_slack(window) * token

    def as_config(self) -> dict[str, Any]:
        values = self.backend, None, self.key_bits, self.value_bits, self.block, self.recent, self.sinks
        return {key: value for key, value in zip(_KEYS, values, strict=True) if value is not None}


def config_keys(cache_config: Any) -> dict[str, Any]:
    """Those that are set."""
    if not isinstance(cache_config, Mapping | None):
        raise CacheError(f"cache_config must be a dict, not {type(cache_config).__name__}.")
    given = {key: value for key, value in (cache_config or {}).items() if value is not None}
    if unknown := [key for key in given if key not in _KEYS + _AXES + ROLLING_KEYS]:
        raise CacheError(f"Unknown cache_config key {unknown[0]!r}. The keys are {', '.join(_KEYS + ROLLING_KEYS)}.")
    return given


def packing_of(cache_config: Any) -> Packing:
    given = config_keys(cache_config)
    if (backend := str(given.get("backend", "native")).lower()) not in BACKENDS:
        raise CacheError(f"Unknown backend {given['backend']!r}. The backends are {', '.join(BACKENDS)}.")
    for key in ("nbits", "key_bits", "value_bits"):
        if key in given and (given[key] not in Backend.widths or not isinstance(given[key], int)):
            raise CacheError(f"{key}={given[key]!r} is not a width that cachekit packs. Use 8, 4 or 2.")
    block = whole_number("q_group_size", given.get("q_group_size", Packing.block))
    if block % 4 or block > 512:
        raise CacheError(f"q_group_size must be a multiple of 4 up to 512, not {block}. Try 32, 64 or 128.")
    if given.keys() & _AXES:
        warnings.warn(
            "axis_key and axis_value have no effect: cachekit packs keys per channel and values per token.",
            stacklevel=1,
        )
    bits = given.get("nbits", BACKENDS[backend].default_width)
    return Packing(
        backend,
        given.get("key_bits", bits),
        given.get("value_bits", bits),
        block,
        whole_number("residual_length", given.get("residual_length", Packing.recent), 0),
        whole_number("sink_length", given.get("sink_length", Packing.sinks), 0),
    )
