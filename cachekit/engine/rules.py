"""From generation options to the processors and criteria of a loop that yields one token a row."""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from transformers import GenerationConfig, MaxLengthCriteria

from cachekit.errors import CacheError
from cachekit.model.profile import Profile
from cachekit.plan.table import OPTIONS, By, new_options, not_honoured
from cachekit.prompts.prompt import EMBEDDED, Prompt, as_tensor, checked_tokens
from cachekit.prompts.upstream import generation_rules


class Rules(NamedTuple):
    history: torch.Tensor  # the prompt as processors see it in `generate`: with no gaps and no embeddings
    processors: Any
    criteria: Any


def check_honoured(options: GenerationConfig, loop: str, way_out: str, allowed: Collection[str] = ()) -> None:
    for name in not_honoured(By.LOOPS, lambda name: getattr(options, name, None)):
        if name not in allowed:
            value, off = getattr(options, name), OPTIONS[name].off
            raise CacheError(f"{loop} and cannot honour {name}={value!r}. Use {way_out}, or pass {name}={off}.")
    for name, unset in new_options().items():
        if getattr(options, name, unset) not in (None, unset):
            raise CacheError(f"cachekit does not know transformers' option {name}. Use {way_out}.")


def check_generator(generator: Any, device: torch.device) -> None:
    if generator is not None and (not isinstance(generator, torch.Generator) or generator.device.type != device.type):
        raise CacheError(f"generator must be a torch.Generator on the model's device, {device.type}.")


def allow_any_length(criteria: Any) -> None:
    """For a rolling context, where transformers' warning of the model's length would be false."""
    for place, rule in enumerate(criteria):
        if type(rule) is MaxLengthCriteria:
            criteria[place] = MaxLengthCriteria(rule.max_length)


def rules_for(
    profile: Profile, prompt: Prompt, options: GenerationConfig, processors: Any, criteria: Any, tokenizer: Any
) -> Rules:
    """Completes `options` too. `processors` and `criteria` are the caller's."""
    for name in ("forced_bos_token_id", "forced_eos_token_id"):
        if (forced := getattr(options, name)) is not None:
            checked_tokens(as_tensor(name, forced).reshape(1, -1), None, profile.vocab)
    if not all(isinstance(rules, list | tuple | None) for rules in (processors, criteria)):
        raise CacheError("logits_processor and stopping_criteria take lists. Wrap a single one in [...].")
    options.cache_implementation = options.max_cache_len = options.cache_config = None
    (tokens, mask), device = prompt.left_padded(), profile.device
    known = ~(tokens == EMBEDDED).any(0)
    history, embedded = tokens[:, known].clamp(0, profile.vocab - 1).to(device), int((~known).sum())
    processors, criteria = generation_rules(
        profile.model,
        options,
        history,
        mask[:, known].to(device, torch.long),
        embedded,
        source.tokens.to(device) if (source := prompt.source) and source.tokens is not None else history,
        processors,
        criteria,
        tokenizer,
    )
    if history.shape[1] >= options.max_length:
        raise CacheError(
            f"There are already {prompt.length} tokens and max_length is {options.max_length + embedded}. "
            "Set max_new_tokens instead."
        )
    return Rules(history, processors, criteria)
