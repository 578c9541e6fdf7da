"""transformers' processors and criteria: what is known of each, and those that a set of options asks for."""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from transformers import GenerationConfig, MaxLengthCriteria

from cachekit.errors import CacheError
from cachekit.model.profile import Profile
from cachekit.plan.table import OPTIONS, By, new_options, not_honoured
from cachekit.prompts.checks import as_tensor, checked_tokens
from cachekit.prompts.prompt import EMBEDDED, Prompt
from cachekit.prompts.upstream import generation_rules

# These read nothing but each row's scores.
SCORES_ONLY = frozenset(
    """EpsilonLogitsWarper EtaLogitsWarper InfNanRemoveLogitsProcessor LogitNormalization MinPLogitsWarper
    SuppressTokensLogitsProcessor TemperatureLogitsWarper TopHLogitsWarper TopKLogitsWarper TopPLogitsWarper
    TypicalLogitsWarper""".split()
)
IN_GRAPH = SCORES_ONLY.union(
    """EosTokenCriteria ForcedBOSTokenLogitsProcessor MaxLengthCriteria NoRepeatNGramLogitsProcessor
    RepetitionPenaltyLogitsProcessor StopStringCriteria""".split()
)
# These treat each row by itself and keep nothing between calls, so rows need not be equally far.
BY_ROW = IN_GRAPH.union(
    """ExponentialDecayLengthPenalty ForcedEOSTokenLogitsProcessor MaxTimeCriteria MinLengthLogitsProcessor
    MinNewTokensLengthLogitsProcessor NoBadWordsLogitsProcessor SequenceBiasLogitsProcessor
    SuppressTokensAtBeginLogitsProcessor WatermarkLogitsProcessor""".split()
)
_OUTSIDE = {
    "it branches on the length, so each prompt would compile again": """AlternatingCodebooksLogitsProcessor
    ExponentialDecayLengthPenalty ForcedEOSTokenLogitsProcessor MinLengthLogitsProcessor
    MinNewTokensLengthLogitsProcessor SuppressTokensAtBeginLogitsProcessor""",
    "it holds the prompt, so each prompt would compile again": """EncoderNoRepeatNGramLogitsProcessor
    EncoderRepetitionPenaltyLogitsProcessor""",
    "it reads tokens or scores in Python": """ConfidenceCriteria PrefixConstrainedLogitsProcessor
    WatermarkLogitsProcessor WhisperTimeStampLogitsProcessor""",
    "it changes its own state when called": """NoBadWordsLogitsProcessor SequenceBiasLogitsProcessor
    SynthIDTextWatermarkLogitsProcessor UnbatchedClassifierFreeGuidanceLogitsProcessor""",
    "it needs a loop of its own": "ClassifierFreeGuidanceLogitsProcessor LinearTemperatureScheduleLogitsProcessor",
    "it reads the clock": "MaxTimeCriteria",
}
OUTSIDE = {name: reason for reason, names in _OUTSIDE.items() for name in names.split()}


def stock_name(rule: Any) -> str | None:
    """None unless it is one of transformers' own."""
    return type(rule).__name__ if type(rule).__module__.startswith("transformers.generation.") else None


def why_outside(rule: Any) -> str | None:
    """Against compiling it."""
    if (name := stock_name(rule)) is None:
        return "it is not one of transformers' own"
    if isinstance(getattr(rule, "prompt_ignore_length", None), int):
        return "with prompt_ignore_length, each prompt would compile again"
    return None if name in IN_GRAPH else OUTSIDE.get(name, "it has not been checked")


def keeps_to_itself(rule: Any) -> bool:
    """Whether nobody can tell that it was called once more."""
    name = stock_name(rule)
    return name is not None and "SynthID" not in name and not any(map(callable, vars(rule).values()))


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
