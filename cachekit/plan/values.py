"""Refuses values of generation options that would fail later, deep inside transformers."""

from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import torch

from cachekit.errors import CacheError

_LONGEST_NGRAM = 1000  # transformers loops over its length, and would hold up all other requests


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) or (getattr(value, "ndim", None) == 0)


def _is_ids(value: Any) -> bool:
    try:
        return not torch.as_tensor(value, device="cpu").is_complex()
    except (RuntimeError, TypeError, ValueError):
        return False


def _is_strings(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list | tuple) and all(isinstance(item, str) for item in value))


def _is_pair(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2 and all(map(_is_number, value))


def _is_no_array(value: Any) -> bool:
    return not getattr(value, "ndim", 0)


_FORMS: list[tuple[str, Callable[[Any], bool], str]] = [
    (
        "bos_token_id pad_token_id eos_token_id decoder_start_token_id forced_bos_token_id forced_eos_token_id "
        "suppress_tokens begin_suppress_tokens",
        lambda value: isinstance(value, set) or _is_ids(value),
        "a token id or a list of them",
    ),
    ("stop_strings", _is_strings, "a string or a flat list of strings, which all rows share"),
    ("max_time guidance_scale", _is_number, "a number"),
    ("exponential_decay_length_penalty", _is_pair, "a pair of a length and a factor"),
    ("watermarking_config", lambda value: hasattr(value, "construct_processor"), "a transformers.WatermarkingConfig"),
    (
        "output_hidden_states",
        lambda value: isinstance(value, int | list | tuple | set),
        "True, False or a list of layers",
    ),
]
_EXPECTED = {name: (fits, form) for names, fits, form in _FORMS for name in names.split()}


def check_values(options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        fits, form = _EXPECTED.get(name, (_is_no_array, "one plain value, which all rows share"))
        if value is not None and not fits(value):
            raise CacheError(f"{name} must be {form}, not {' '.join(repr(value).split())[:80]}.")
        if name.endswith("_ngram_size") and isinstance(value, int) and value > _LONGEST_NGRAM:
            raise CacheError(f"{name} is over {_LONGEST_NGRAM:,}, which is the limit. Lower it.")
