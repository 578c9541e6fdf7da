"""What cachekit knows of transformers: which releases, and which generation options."""

import warnings
from functools import cache
from typing import Any

import transformers
from packaging.specifiers import SpecifierSet

SUPPORTED = ">=5.25.1,<5.28"
_KNOWN_OPTIONS = frozenset(
    """assistant_confidence_threshold assistant_early_exit assistant_ensemble_weight assistant_lookbehind bad_words_ids
    begin_suppress_tokens bos_token_id cache_config cache_implementation compile_config constraints
    continuous_batching_config decoder_start_token_id disable_compile diversity_penalty do_sample dola_layers
    early_stopping encoder_no_repeat_ngram_size encoder_repetition_penalty eos_token_id epsilon_cutoff eta_cutoff
    exponential_decay_length_penalty force_words_ids forced_bos_token_id forced_eos_token_id guidance_scale is_assistant
    length_penalty low_memory max_cache_len max_length max_matching_ngram_size max_new_tokens max_time min_length
    min_new_tokens min_p no_repeat_ngram_size num_assistant_tokens num_assistant_tokens_schedule num_beam_groups
    num_beams num_return_sequences output_attentions output_hidden_states output_logits output_scores pad_token_id
    penalty_alpha prefill_chunk_size prompt_lookup_num_tokens remove_invalid_values renormalize_logits
    repetition_penalty return_dict_in_generate sequence_bias speculation_type stop_strings suppress_tokens
    target_lookbehind temperature token_healing top_h top_k top_p transformers_version typical_p use_cache use_mtp
    watermarking_config""".split()
)


def check_transformers() -> None:
    _warn_once(transformers.__version__)


@cache
def _warn_once(version: str) -> None:
    if not SpecifierSet(SUPPORTED).contains(version.partition(".dev")[0], prereleases=True):
        warnings.warn(
            f"cachekit has not been checked with transformers {version}, and may be wrong with it. "
            f"Install 'transformers{SUPPORTED}', or upgrade cachekit.",
            stacklevel=1,
        )


def new_options() -> dict[str, Any]:
    """The options of the installed transformers that cachekit does not know, with the values that leave them unset."""
    fields = vars(transformers.GenerationConfig())
    return {name: value for name, value in fields.items() if name not in _KNOWN_OPTIONS and not name.startswith("_")}
