"""The checks on what a caller passes as tokens, and on whether a model and a cache can take the prompt."""

from math import inf
from typing import Any

import numpy as np
import torch

from cachekit.errors import CacheError
from cachekit.model.profile import Profile
from cachekit.plan.plan import CachePlan
from cachekit.prompts.prompt import Prompt


def checked_tokens(
    input_ids: Any, attention_mask: Any, vocab: int, rows: int | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Copies of ids and mask, `[batch, new]`, on the CPU."""
    tokens = as_tensor("input_ids", input_ids)
    if tokens.numel() == 0:
        raise CacheError("The prompt is empty. Pass at least one token; most models start with their BOS token.")
    if tokens.ndim != 2:
        raise CacheError(f"input_ids must be [batch, tokens], not {list(tokens.shape)}. For one row, use ids[None].")
    if rows is not None and tokens.shape[0] != rows:
        raise CacheError(f"The state has {rows} rows and this call gives {tokens.shape[0]}. Pass tokens for each row.")
    if tokens.is_floating_point() or tokens.dtype == torch.bool:
        raise CacheError(f"Token ids must be integers, not {tokens.dtype}.")
    mask = checked_mask(attention_mask, tokens.shape)
    tokens = tokens.to("cpu", torch.long, copy=True)
    if len(bad := (ids := tokens.numpy())[mask.numpy() & (ids.view(np.uint64) >= vocab)]):  # negative ones wrap
        raise CacheError(
            f"Token id {bad[0]} is outside the model's vocabulary, 0 to {vocab - 1}. "
            "Use the tokenizer that belongs to this model."
        )
    return tokens, mask


def token_row(name: str, ids: Any, vocab: int) -> torch.Tensor:
    """A copy of one row of ids, given as `[tokens]` or `[1, tokens]`."""
    if isinstance(ids, str):
        raise CacheError(f"{name} must be token ids, not text. Pass tokenizer.encode(text).")
    tokens = as_tensor(name, ids)
    if tokens.ndim == 0 or tokens.numel() != tokens.shape[-1]:
        raise CacheError(f"{name} must be one row of token ids, not {list(tokens.shape)}. Pass each row by itself.")
    return checked_tokens(tokens.reshape(1, tokens.numel()), None, vocab)[0][0]


def checked_mask(attention_mask: Any, shape: torch.Size) -> torch.Tensor:
    if attention_mask is None:
        return torch.ones(shape, dtype=torch.bool, device="cpu")
    mask = as_tensor("attention_mask", attention_mask)
    if mask.shape != shape:
        raise CacheError(
            f"attention_mask is {list(mask.shape)} and the tokens passed with it are {list(shape)}. "
            "Give one entry for each token of this call; the state keeps the earlier ones."
        )
    if not ((mask == 0) | (mask == 1)).all():
        raise CacheError("attention_mask must hold only 1, for a token, and 0, for padding.")
    return mask != 0


def as_tensor(name: str, value: Any) -> torch.Tensor:
    try:
        return torch.as_tensor(value, device="cpu")
    except (TypeError, ValueError, RuntimeError, KeyError) as error:
        raise CacheError(
            f"{name} must be a tensor, not {type(value).__name__}. "
            "Tokenize with return_tensors='pt' and pass the result with **."
        ) from error


def check_fits(profile: Profile, plan: CachePlan, prompt: Prompt) -> None:
    plan.sizing.check(prompt.length)
    if plan.sizing.rolls and (plan.sizing.limit or 0) > (profile.context or inf) and profile.has_position_table:
        raise CacheError(
            f"rolling_length is {plan.sizing.limit}, and the model has positions for {profile.context}. Lower it."
        )
    for media in prompt.media:
        if not media.mask.all() and (reason := profile.why_no_padding(media.stop)):
            raise CacheError(
                f"{reason}, and images or audio are read with their padding. Run rows of unequal length apart."
            )
    if prompt.media and prompt.two_way not in (0, prompt.media[0].stop):
        reason = f"The images or audio must be read again along with the new text: {profile.why_two_way}"
    elif outgrows_its_regime(profile, prompt, max(prompt.totals)):
        reason = f"Past {profile.rope_threshold} tokens this model must read its prompt again along with all the text"
    else:
        return
    raise CacheError(f"{reason}. Prefill the whole conversation anew.")


def outgrows_its_regime(profile: Profile, prompt: Prompt, tokens: int) -> bool:
    """Whether a forward that must end where it does would use other rotary frequencies than a row of `tokens` needs."""
    stops = [stop for stop in (prompt.two_way, *(media.start or media.stop for media in prompt.media)) if stop]
    if not stops or profile.rope_threshold is None or profile.dynamic_rope:
        return False
    return profile.is_long(tokens) != profile.is_long(max(prompt.counts(min(stops))))
