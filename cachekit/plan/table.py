"""Every generation option that cachekit knows: the form of its value, and who honours it."""

from collections.abc import Callable, Iterator, Mapping
from enum import Flag, auto
from numbers import Real
from typing import Any, NamedTuple

import torch
from transformers import GenerationConfig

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


class Form(NamedTuple):
    fits: Callable[[Any], bool]
    words: str
    is_count: bool = False


_SINGLE = Form(_is_no_array, "one plain value, which all rows share")
_COUNT = _SINGLE._replace(is_count=True)
_IDS = Form(lambda value: isinstance(value, set) or _is_ids(value), "a token id or a list of them")
_STRINGS = Form(_is_strings, "a string or a flat list of strings, which all rows share")
_NUMBER = Form(_is_number, "a number")
_PAIR = Form(_is_pair, "a pair of a length and a factor")
_WATERMARK = Form(lambda value: hasattr(value, "construct_processor"), "a transformers.WatermarkingConfig")
_LAYERS = Form(lambda value: isinstance(value, int | list | tuple | set), "True, False or a list of layers")


class By(Flag):
    """Who honours an option. A loop refuses any other, and the patch leaves the call to transformers."""

    STOCK_ONLY = 0
    LOOPS = auto()  # `decode` and a batcher, which yield one token a row
    PATCH = auto()


class Option(NamedTuple):
    form: Form = _SINGLE
    by: By = By.LOOPS | By.PATCH
    off: int | None = None  # the value that leaves it off, besides those that are false
    needs_value: bool = False  # None means its default, where it switches others off
    role: str = ""  # "cache" builds one, "start" is a token that a model may need, and "config" is for no request


_TABLE = {
    "max_new_tokens": Option(_COUNT),
    "max_length": Option(_COUNT, needs_value=True),
    "min_length": Option(needs_value=True),
    "eos_token_id forced_bos_token_id forced_eos_token_id suppress_tokens begin_suppress_tokens": Option(_IDS),
    "bos_token_id pad_token_id decoder_start_token_id": Option(_IDS, role="start"),
    "stop_strings": Option(_STRINGS),
    "max_time guidance_scale": Option(_NUMBER),
    "exponential_decay_length_penalty": Option(_PAIR),
    "watermarking_config": Option(_WATERMARK),
    "do_sample temperature top_k top_p top_h min_p typical_p epsilon_cutoff eta_cutoff": Option(),
    "repetition_penalty encoder_repetition_penalty no_repeat_ngram_size encoder_no_repeat_ngram_size": Option(),
    "min_new_tokens bad_words_ids sequence_bias remove_invalid_values renormalize_logits": Option(),
    "compile_config disable_compile": Option(),
    "cache_implementation cache_config": Option(role="cache"),
    "max_cache_len prefill_chunk_size": Option(_COUNT, role="cache"),
    "use_cache": Option(needs_value=True, role="config"),
    "transformers_version continuous_batching_config": Option(role="config"),
    # These only tune beams or drafts, so without those there is nothing to refuse.
    "early_stopping length_penalty diversity_penalty low_memory max_matching_ngram_size": Option(),
    "num_assistant_tokens num_assistant_tokens_schedule assistant_confidence_threshold": Option(),
    "assistant_ensemble_weight assistant_lookbehind target_lookbehind": Option(),
    "num_beam_groups": Option(by=By.LOOPS, off=1),
    # Only `generate` does these.
    "num_beams num_return_sequences": Option(_COUNT, By.PATCH, off=1, needs_value=True),
    "prompt_lookup_num_tokens token_healing return_dict_in_generate output_scores output_logits": Option(by=By.PATCH),
    "output_attentions": Option(by=By.PATCH),
    "output_hidden_states": Option(_LAYERS, By.PATCH),
    "is_assistant assistant_early_exit use_mtp speculation_type": Option(by=By.STOCK_ONLY),
    "penalty_alpha dola_layers constraints force_words_ids": Option(by=By.STOCK_ONLY),
}
OPTIONS = {name: option for names, option in _TABLE.items() for name in names.split()}
_NOT_BY = {by: [name for name, option in OPTIONS.items() if by not in option.by] for by in (By.LOOPS, By.PATCH)}


def with_role(role: str) -> frozenset[str]:
    return frozenset(name for name, option in OPTIONS.items() if option.role == role)


def not_honoured(by: By, value_of: Callable[[str], Any]) -> Iterator[str]:
    """The known options that are on, and that `by` does not honour."""
    for name in _NOT_BY[by]:
        if (value := value_of(name)) and value != OPTIONS[name].off:
            yield name


def new_options() -> dict[str, Any]:
    """The options of the installed transformers that cachekit does not know, with the values that leave them unset."""
    fields = vars(GenerationConfig())
    return {name: value for name, value in fields.items() if name not in OPTIONS and not name.startswith("_")}


def check_values(options: Mapping[str, Any]) -> None:
    """Refuse those that would fail later, deep inside transformers."""
    for name, value in options.items():
        form = OPTIONS[name].form if name in OPTIONS else _SINGLE
        if value is not None and not form.fits(value):
            raise CacheError(f"{name} must be {form.words}, not {' '.join(repr(value).split())[:80]}.")
        if name.endswith("_ngram_size") and isinstance(value, int) and value > _LONGEST_NGRAM:
            raise CacheError(f"{name} is over {_LONGEST_NGRAM:,}, which is the limit. Lower it.")
