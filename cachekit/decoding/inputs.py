"""Turns the arguments of `prefill` and `generate` into a checked prompt."""

from typing import Any

import torch

from cachekit.decoding.prompt import EMBEDDED, Media, Prompt, checked_mask, checked_tokens
from cachekit.decoding.runner import Runner
from cachekit.errors import CacheError, unknown_option
from cachekit.integration.upstream import MEDIA_INPUTS, prompt_positions
from cachekit.plan.options import GENERATION_OPTIONS

_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids")
_PLACEHOLDERS = ("image_token_id", "video_token_id", "audio_token_id")


def build_prompt(runner: Runner, input_ids: Any, attention_mask: Any, model_inputs: dict[str, Any]) -> Prompt:
    inputs = {name: value for name, value in model_inputs.items() if value is not None}
    embeds, marks = inputs.pop("inputs_embeds", None), _placeholder_ids(runner.model.config)
    if (input_ids is None) == (embeds is None):
        raise CacheError("Pass the prompt as either input_ids or inputs_embeds.")
    if embeds is None:
        # A placeholder is never embedded, and may lie past the vocabulary.
        vocab = max([runner.vocab, *(token + 1 for token in marks if has_media(inputs))])
        prompt = Prompt(*checked_tokens(input_ids, attention_mask, vocab))
    else:
        prompt = _embedded(runner, embeds, attention_mask)
    if 0 in prompt.totals:
        raise CacheError(f"Row {prompt.totals.index(0)} of the prompt is empty: its mask is all 0. Give it a token.")
    if not has_media(inputs):
        inputs.pop("mm_token_type_ids", None)  # all text
        if marks and not torch.as_tensor(inputs.get("token_type_ids", 1)).any():
            del inputs["token_type_ids"]  # on such a model it marks images
    for name in inputs:
        if not (has_media(inputs) and is_media(name)):
            raise _refusal(runner, name)
    return Prompt(prompt.tokens, prompt.mask, media=_media(runner, prompt, inputs)) if inputs else prompt


def has_media(inputs: dict[str, Any]) -> bool:
    return any(inputs.get(name) is not None for name in MEDIA_INPUTS)


def is_media(name: str) -> bool:
    return name in MEDIA_INPUTS or name in _TOKEN_TYPES or name.endswith(("_grid_thw", "_grid_ts"))


def placeholders(config: Any, tokens: torch.Tensor) -> torch.Tensor:
    return torch.isin(tokens, torch.tensor(_placeholder_ids(config), dtype=tokens.dtype, device=tokens.device))


def _placeholder_ids(config: Any) -> list[int]:
    return [token for name in _PLACEHOLDERS if isinstance(token := getattr(config, name, None), int)]


def _refusal(runner: Runner, name: str) -> CacheError:
    if name == "position_ids":
        return CacheError("The state numbers positions itself, from attention_mask. Drop position_ids.")
    if name in runner.convention.parameters or is_media(name):
        return CacheError(
            f"A state cannot carry {name} from step to step. Drop it, or pass prepare_cache(model) to model.generate."
        )
    known = [*GENERATION_OPTIONS, *runner.convention.parameters]
    return unknown_option(name, known, "Pass the model's inputs and fields of GenerationConfig.")


def _embedded(runner: Runner, embeds: Any, attention_mask: Any) -> Prompt:
    width = getattr(runner.model.get_input_embeddings(), "embedding_dim", None)
    if not isinstance(embeds, torch.Tensor) or embeds.ndim != 3 or width not in (None, embeds.shape[2]):
        given = list(embeds.shape) if isinstance(embeds, torch.Tensor) else type(embeds).__name__
        raise CacheError(f"inputs_embeds must be a tensor [batch, tokens, {width}], not {given}.")
    if embeds.numel() == 0:
        raise CacheError("The prompt is empty. Pass at least one embedding.")
    mask = checked_mask(attention_mask, embeds.shape[:2])
    rows = tuple(row.detach()[real] for row, real in zip(embeds, mask, strict=True))
    return Prompt(torch.full(mask.shape, EMBEDDED), mask, rows)


def _media(runner: Runner, prompt: Prompt, inputs: dict[str, Any]) -> Media:
    tokens, mask = prompt.tokens, prompt.mask
    marked = placeholders(runner.model.config, tokens)
    if not marked.any():
        raise CacheError(
            f"{', '.join(inputs)} came with no placeholder tokens in input_ids. Build both with the model's processor."
        )
    if prompt.has_gaps:
        raise CacheError("A prompt with images or audio must be padded on the left. Set padding_side='left'.")
    # Text after the last placeholder is ordinary, unless token types single some of it out.
    length = int(marked.any(0).nonzero()[-1]) + 1
    types = [inputs[name].cpu() for name in _TOKEN_TYPES if name in inputs]
    if any(not torch.equal(kind != 0, marked) for kind in types) or runner.threshold or not mask[:, length - 1].all():
        length = prompt.length
    positions = prompt_positions(runner.model, tokens, mask, inputs)
    last = positions if positions.ndim == 2 else positions[-3:].amax(0)
    offsets = last.amax(1) + 1 - torch.tensor(prompt.totals)
    kept = {
        name: (value[:, :length] if name in _TOKEN_TYPES else value).detach().clone()
        if isinstance(value, torch.Tensor)
        else value
        for name, value in inputs.items()
    }
    opening = tokens[:, :length], mask[:, :length], positions[..., :length]
    return Media(kept, *opening, tuple(offsets.tolist()), tuple(range(prompt.rows)))
