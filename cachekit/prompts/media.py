"""Images and audio: which inputs hold them, and which columns of a prompt they fill."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F

from cachekit.errors import CacheError, one_line
from cachekit.model.profile import Profile
from cachekit.prompts.prompt import Media, Prompt
from cachekit.prompts.upstream import MEDIA_INPUTS, prompt_positions, set_position_offsets

TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids")
_CONTENT = re.compile(r"pixel_values|input_features$|input_values$|image_patches$|audio_input_ids$")


class WrongMedia(CacheError):
    """These images or audio cannot go with this prompt and cache, whoever runs the forwards."""


def has_media(inputs: dict[str, Any]) -> bool:
    """Whether the inputs hold pixels or sound, and not only their sizes."""
    return bool(content_names(inputs))


def content_names(inputs: dict[str, Any]) -> frozenset[str]:
    return frozenset(name for name, value in inputs.items() if value is not None and _CONTENT.search(name))


def media_names(profile: Profile, inputs: dict[str, Any], held: Prompt | None) -> set[str]:
    """The inputs that a `Media` carries, or that only describe one which a cache that holds `held` has read."""
    if has_media(inputs):
        return {name for name in inputs if is_media(profile, name)}
    names = {"mm_token_type_ids", "moe_mm_token_type_ids"}  # all text
    names.update(name for media in (held.media if held else ()) for name in media.inputs)
    types = inputs.get("token_type_ids")
    if profile.traits.types_mark_prefix or (
        profile.placeholders and isinstance(types, torch.Tensor) and not types.any()
    ):
        names.add("token_type_ids")
    return names & inputs.keys()


def is_media(profile: Profile, name: str) -> bool:
    return name in {*MEDIA_INPUTS, *TOKEN_TYPES, *profile.media_inputs} or name.endswith(("_grid_thw", "_grid_ts"))


def readings(profile: Profile, prompt: Prompt, inputs: dict[str, Any], held: Prompt | None) -> list[Prompt]:
    """The ways to give a whole prompt its media, on a cache that holds `held`.

    A caller may pass all the images again, or only the new ones. Only the model can tell which, by counting
    placeholders. So the reading in which `inputs` fill the most placeholders comes first.
    """
    agree = held.agreeing_columns(prompt) if held else 0
    known = tuple(media for media in (held.media if held else ()) if media.stop <= agree)
    if not has_media(inputs):
        if known and profile.traits.types_mark_prefix and _lengthens_prefix(inputs, known[0]):
            known = ()
        return [_with_held_media(profile, _with(profile, prompt, known), inputs, held)]
    found, errors = [], list[CacheError]()
    for count in range(len(known) + 1):
        kept, stop = known[:count], known[count - 1].stop if count else 0
        marked = placeholder_mask(profile, prompt)[:, stop:].any(0).nonzero()
        if count and not len(marked):
            break
        if held and (missing := _left_unfilled(profile, prompt, stop, inputs, held.media[count:], known[count:])):
            errors.append(
                WrongMedia(f"The prompt has placeholders for {missing}, which the call lacks. Pass all of them again.")
            )
            continue
        # The new images begin where the prompts part, and with the token that opens them at the latest.
        start = max(stop, min(agree, stop + int(marked[0]) - 1)) if len(marked) else 0
        if held and count < len(held.media):
            start = min(start, held.media[count].start)
        try:
            found.append(_with_new_media(profile, replace(prompt, media=kept), start, inputs))
        except CacheError as error:
            errors.append(error)
    if not found:
        raise errors[-1]
    return found


def _left_unfilled(
    profile: Profile, prompt: Prompt, start: int, inputs: dict[str, Any], held: Sequence[Media], known: Sequence[Media]
) -> str | None:
    """An input that the placeholders from `start` on need. A model that gets a video alone leaves an image's empty."""
    given = content_names(inputs)
    kinds = prompt.tokens[:, start:][placeholder_mask(profile, prompt)[:, start:]].unique()
    needed = held if len(kinds) > len(given) else known
    return min((name for media in needed for name in content_names(media.inputs) - given), default=None)


def _lengthens_prefix(inputs: dict[str, Any], first: Media) -> bool:
    return "token_type_ids" in inputs and not inputs["token_type_ids"][:, first.stop :].all()


def _with_new_media(profile: Profile, prompt: Prompt, start: int, inputs: dict[str, Any]) -> Prompt:
    if start and not prompt.media:
        with suppress(CacheError):
            if not prompt.cut(start).has_gaps:
                return with_media(profile, prompt, start, inputs)
        start = 0  # with all the images at hand, the text before them can be read again
    return with_media(profile, prompt, start, inputs)


def _with_held_media(profile: Profile, prompt: Prompt, inputs: dict[str, Any], held: Prompt | None) -> Prompt:
    """For a call that brings no images. Those that the cache has read stay."""
    stop = prompt.media[-1].stop if prompt.media else 0
    if not (held and len(held.media) > len(prompt.media) and placeholder_mask(profile, prompt)[:, stop:].any()):
        opens_with_types = profile.traits.types_mark_prefix and "token_type_ids" in inputs and not prompt.media
        return with_media(profile, prompt, 0, inputs) if opens_with_types else prompt
    # The padding, or the text after the images, has changed. They are read again, from the cache's copy.
    first = held.media[0]
    counts = (placeholder_mask(profile, held).flip(1).cumsum(1).flip(1).bool() & held.mask).sum(1).tolist()
    if (
        len(held.media) > 1
        or first.rows != tuple(range(len(first.tokens)))
        or held.rows != prompt.rows
        or not all(torch.equal(held.real(row)[:n], prompt.real(row)[:n]) for row, n in enumerate(counts))
    ):
        raise CacheError(
            "The prompt has placeholders but no images or audio, and it differs from what the cache holds before "
            "them. Pass all of them again."
        )
    again = dict(first.inputs)
    for name in again.keys() & set(TOKEN_TYPES):
        again[name] = inputs[name] if name in inputs else placeholder_mask(profile, prompt) * again[name].cpu().max()
    return with_media(profile, prompt, 0, again)


def with_media(profile: Profile, prompt: Prompt, start: int, inputs: dict[str, Any]) -> Prompt:
    """`prompt`, with `inputs` to fill its placeholders from column `start` on."""
    if start and (reason := profile.why_no_later_media()):
        raise WrongMedia(
            f"Images or audio cannot follow what the cache holds: {reason}. "
            "Pass the whole conversation with all its images or audio."
        )
    if not start and prompt.has_gaps:
        raise CacheError("A prompt with images or audio must be padded on the left. Set padding_side='left'.")
    # The cache holds each row without gaps, so later tokens follow the earlier ones directly.
    mask = prompt.mask[:, start:]
    order = (~mask if start else torch.zeros_like(mask)).to(torch.uint8).argsort(dim=1, stable=True)
    tokens, real = prompt.tokens[:, start:].gather(1, order), mask.gather(1, order)
    inputs = {name: _types(name, value, order) if name in TOKEN_TYPES else value for name, value in inputs.items()}
    width = _width(profile, Prompt(tokens, real), inputs)
    if start and not real[:, :width].all():
        raise CacheError(
            "One row's new tokens end before another row's images or audio do, and these are read in one forward. "
            "Continue such rows apart, or pass the whole conversation with all its images or audio."
        )
    if start and profile.traits.media_marks_text and placeholder_mask(profile, Prompt(tokens, real))[:, 0].any():
        raise CacheError(
            f"{profile.name} reads an image along with the token before it. Begin the new tokens with that one."
        )
    before = torch.tensor(prompt.counts(start), device="cpu")
    offsets = before.new_tensor(prompt.offsets if prompt.media else [profile.first_position])
    with refusing_mismatch(warm=bool(start)):
        positions = _positions(profile, tokens, real, inputs) + (before + offsets)[:, None]
    last = positions if positions.ndim == 2 else positions[-3:].amax(0)
    offsets = last.where(real, 0).amax(1) + 1 - before.new_tensor(prompt.totals)
    set_position_offsets(profile.model, offsets.tolist())
    media = Media(
        inputs={name: own_copy(value[:, :width] if name in TOKEN_TYPES else value) for name, value in inputs.items()},
        tokens=tokens[:, :width],
        mask=real[:, :width],
        positions=positions[..., :width],
        offsets=tuple(offsets.tolist()),
        rows=tuple(range(prompt.rows)),
        start=start,
        stop=start + int(order[:, width - 1].max()) + 1,
    )
    return _with(profile, prompt, (*prompt.media, media))


def _positions(profile: Profile, tokens: torch.Tensor, mask: torch.Tensor, inputs: dict[str, Any]) -> torch.Tensor:
    """Each row's, as if it were alone."""
    if not profile.traits.numbers_images_across_rows or len(tokens) == 1:
        return prompt_positions(profile.model, tokens, mask, inputs)
    types = inputs["mm_token_type_ids"] * mask
    counts = ((types == 1) & (F.pad(types, (1, -1)) != 1)).sum(1).tolist()  # of images, each a run of that type
    rows = zip(tokens.split(1), mask.split(1), types.split(1), inputs["image_grid_thw"].split(counts), strict=True)
    alone = [
        prompt_positions(profile.model, ids, real, {**inputs, "mm_token_type_ids": own, "image_grid_thw": grid})
        for ids, real, own, grid in rows
    ]
    return torch.cat(alone, -2)


def _with(profile: Profile, prompt: Prompt, media: tuple[Media, ...]) -> Prompt:
    """Where token types mark a prefix, that is the first media's columns, and what follows attends backwards."""
    return replace(prompt, media=media, two_way=0 if media and profile.traits.types_mark_prefix else prompt.two_way)


def _width(profile: Profile, prompt: Prompt, inputs: dict[str, Any]) -> int:
    """How many columns go in the forward that has the media. Text after the last placeholder is ordinary, as a rule."""
    marked = placeholder_mask(profile, prompt)
    if not marked.any():
        if has_media(inputs) and (profile.placeholders or not profile.traits.media_checked):
            raise CacheError(
                f"{', '.join(inputs)} came with no placeholder tokens in input_ids. "
                "Build both with the model's processor."
            )
        return prompt.length
    width = int(marked.any(0).nonzero()[-1]) + 1
    singles_out_text = any(not torch.equal((inputs[n] != 0) & prompt.mask, marked) for n in TOKEN_TYPES if n in inputs)
    ordinary = not (
        singles_out_text
        or profile.foreign
        or profile.why_no_media()
        or profile.why_two_way
        or profile.rope_threshold
        or profile.traits.media_marks_text
    )
    return width if ordinary and prompt.mask[:, :width].any(1).all() else prompt.length


def placeholder_mask(profile: Profile, prompt: Prompt) -> torch.Tensor:
    return torch.isin(prompt.tokens, prompt.tokens.new_tensor(profile.placeholders)) & prompt.mask


def _types(name: str, types: Any, order: torch.Tensor) -> torch.Tensor:
    """They may cover the whole conversation or only its new tokens."""
    rows, width = order.shape
    if not isinstance(types, torch.Tensor) or types.ndim != 2 or len(types) != rows or types.shape[1] < width:
        raise CacheError(f"{name} must be a tensor [{rows}, {width}], with an entry for each token.")
    return types.cpu()[:, -width:].gather(1, order)


def own_copy(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [own_copy(item) for item in value]
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


@contextmanager
def refusing_mismatch(warm: bool) -> Iterator[None]:
    """Models count placeholders in many ways, and each has its own error for a wrong count."""
    try:
        yield
    except (CacheError, torch.OutOfMemoryError):
        raise
    except (AssertionError, AttributeError, IndexError, RuntimeError, StopIteration, TypeError, ValueError) as error:
        way_out = "either all of the conversation's, or only those that the cache has not read"
        raise WrongMedia(
            f"The model cannot put these images or audio in the prompt's placeholders ({one_line(error)[:200]}). "
            f"Pass {way_out if warm else 'the whole output of its processor'}."
        ) from error
