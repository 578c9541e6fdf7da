"""Turns the arguments of `prefill`, `extend` and `generate` into a checked prompt."""

from dataclasses import replace
from typing import Any

import torch

from cachekit.errors import CacheError, unknown_option
from cachekit.model.profile import Profile
from cachekit.model.storage import require_untransformed
from cachekit.plan.options import GENERATION_OPTIONS
from cachekit.prompts.checks import checked_mask, checked_tokens
from cachekit.prompts.media import has_media, media_names, readings, with_media
from cachekit.prompts.prompt import EMBEDDED, Prompt


def whole_prompts(
    profile: Profile, input_ids: Any, attention_mask: Any, model_inputs: dict[str, Any], held: Prompt | None
) -> list[Prompt]:
    """What the call may mean on a cache that holds `held`. Only images can make that more than one prompt."""
    inputs = _given(profile, model_inputs)
    embeds = inputs.pop("inputs_embeds", None)
    if (input_ids is None) == (embeds is None):
        raise CacheError("Pass the prompt as either input_ids or inputs_embeds.")
    if embeds is None:
        prompt = Prompt(*checked_tokens(input_ids, attention_mask, _vocab(profile, inputs, held)))
    else:
        prompt = _embedded(profile, embeds, attention_mask)
    if 0 in prompt.totals:
        raise CacheError(f"Row {prompt.totals.index(0)} of the prompt is empty: its mask is all 0. Give it a token.")
    _check_names(profile, inputs, held)
    return readings(profile, replace(prompt, two_way=prompt.length if profile.why_two_way else 0), inputs, held)


def longer_prompt(
    profile: Profile, held: Prompt, input_ids: Any, attention_mask: Any, model_inputs: dict[str, Any]
) -> Prompt:
    """`held` with more prompt after it."""
    inputs = _given(profile, model_inputs)
    if inputs and held.source:
        raise CacheError(f"The encoder has run, so {min(inputs)} comes too late. Pass it to prefill.")
    _check_names(profile, inputs, held)
    prompt = held.append(*checked_tokens(input_ids, attention_mask, _vocab(profile, inputs, None), held.rows))
    if has_media(inputs):
        return with_media(profile, prompt, held.length, inputs)
    return replace(prompt, two_way=prompt.length) if held.two_way else prompt


def with_embeds(profile: Profile, held: Prompt, embeds: Any) -> Prompt:
    """`held` with one more token in each row, from `[batch, width]`."""
    width = getattr(profile.model.get_input_embeddings(), "embedding_dim", None)
    is_table = isinstance(embeds, torch.Tensor) and embeds.ndim == 2 and embeds.is_floating_point()
    if not is_table or embeds.shape != (held.rows, width or embeds.shape[1]):
        given = f"{list(embeds.shape)} {embeds.dtype}" if isinstance(embeds, torch.Tensor) else type(embeds).__name__
        raise CacheError(f"step takes inputs_embeds as floats [{held.rows}, {width}], not {given}.")
    require_untransformed()
    return held.append_embeds(embeds)


def checked_layers(layers: Any) -> tuple[int, ...]:
    """`hidden_layers`, of which None gives none."""
    if layers is None:
        return ()
    if not (isinstance(layers, list | tuple | range) and layers and all(type(own) is int for own in layers)):
        raise CacheError(f"hidden_layers must be a list of indices, such as [-1], not {layers!r}.")
    return tuple(layers)


def inferred_mask(input_ids: Any, pad: Any, eos: Any) -> torch.Tensor | None:
    """The mask that `generate` makes up when it is given none, if that hides any token."""
    if pad is None or not isinstance(input_ids, torch.Tensor):
        return None
    pad, eos = (torch.as_tensor([] if ids is None else ids, device="cpu").long() for ids in (pad, eos))
    mask = ~torch.isin(input_ids.cpu(), pad)
    return None if mask.all() or torch.isin(eos, pad).any() else mask


def _given(profile: Profile, model_inputs: dict[str, Any]) -> dict[str, Any]:
    inputs = {name: value for name, value in model_inputs.items() if value is not None}
    if profile.traits.types_mark_prefix:
        inputs.pop("labels", None)  # its processor always adds them, and generate does not read them either
    if (reason := profile.traits.media_refusal) and (inputs.keys() - {"inputs_embeds"}) & set(
        profile.convention.parameters
    ):
        raise CacheError(f"A state of {profile.name} takes text alone: {reason}. Use model.generate instead.")
    return inputs


def _vocab(profile: Profile, inputs: dict[str, Any], held: Prompt | None) -> int:
    """A placeholder is never embedded, and may lie past the vocabulary."""
    filled = has_media(inputs) or bool(held and held.media)
    return max([profile.vocab, *(token + 1 for token in profile.placeholders if filled)])


def _check_names(profile: Profile, inputs: dict[str, Any], held: Prompt | None) -> None:
    for name in sorted(inputs.keys() - media_names(profile, inputs, held)):
        if name == "position_ids":
            raise CacheError("The state numbers positions itself, from attention_mask. Drop position_ids.")
        if name in GENERATION_OPTIONS:
            raise CacheError(f"{name} is no input of the model. Pass it to prefill or decode.")
        if name in profile.convention.parameters or name in ("adapter_names", "is_causal", "token_type_ids"):
            raise CacheError(f"A state cannot carry {name} from step to step. Drop it, or call model.generate.")
        known = [*GENERATION_OPTIONS, *profile.convention.parameters]
        raise unknown_option(name, known, "Pass the model's inputs and fields of GenerationConfig.")


def _embedded(profile: Profile, embeds: Any, attention_mask: Any) -> Prompt:
    width = getattr(profile.model.get_input_embeddings(), "embedding_dim", None)
    if not isinstance(embeds, torch.Tensor) or embeds.ndim != 3 or width not in (None, embeds.shape[2]):
        given = list(embeds.shape) if isinstance(embeds, torch.Tensor) else type(embeds).__name__
        raise CacheError(f"inputs_embeds must be a tensor [batch, tokens, {width}], not {given}.")
    if embeds.numel() == 0:
        raise CacheError("The prompt is empty. Pass at least one embedding.")
    mask = checked_mask(attention_mask, embeds.shape[:2])
    rows = tuple(row.detach()[real] for row, real in zip(embeds, mask, strict=True))
    return Prompt(torch.full(mask.shape, EMBEDDED, device="cpu"), mask, rows)
