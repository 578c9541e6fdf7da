"""`generate(cache_implementation="paged")`, which transformers hands to its continuous batching."""

from typing import Any

import torch
from transformers import GenerationConfig

from cachekit.errors import CacheError
from cachekit.plan.options import GENERATION_OPTIONS

# transformers passes these on, or refuses them itself.
_SEEN = """inputs input_ids generation_config stopping_criteria prefix_allowed_tokens_fn synced_gpus assistant_model
streamer negative_prompt_ids negative_prompt_attention_mask progress_bar record_timestamps persistent_manager
warmup""".split()


def paged_arguments(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Refuses what transformers would drop on the way."""
    given = dict(zip(("inputs", "generation_config", "logits_processor"), args, strict=False)) | kwargs
    for name in sorted(given.keys() - GENERATION_OPTIONS - set(_SEEN)):
        if not _changes_nothing(name, given[name]):
            raise CacheError(
                f"With cache_implementation='paged', transformers drops {name}. Leave that option out, or use "
                "cachekit.Batcher."
            )
    sources = given, vars(given.get("generation_config") or GenerationConfig())
    has_limit = any(own.get(name) for own in sources for name in ("max_length", "max_new_tokens"))
    # With none, `generate` would fill in a `max_length` that counts the prompt. transformers' batching has no limit.
    return kwargs if has_limit else {**kwargs, "max_length": None}


def _changes_nothing(name: str, value: Any) -> bool:
    if not isinstance(value, torch.Tensor):
        return not value or name == "tokenizer"
    return bool(value.all()) if name == "attention_mask" else name.endswith("token_type_ids") and not value.any()
