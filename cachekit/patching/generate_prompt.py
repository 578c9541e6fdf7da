"""Reads `generate`'s prompt against what its cache holds."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from cachekit.errors import CacheError
from cachekit.patching.request import GenerateRequest
from cachekit.prompts.checks import checked_mask, outgrows_its_regime
from cachekit.prompts.inputs import longer_prompt, whole_prompts
from cachekit.prompts.media import WrongMedia, has_media
from cachekit.prompts.prompt import Prompt, Source, rows_of

_DEFAULT_REPLY = 20  # generate's, in tokens


class LeftToStock(Exception):
    """Its message is why transformers must run this prompt."""


@dataclass(frozen=True)
class DecoderInputs:
    """The decoder's inputs, each row once."""

    ids: Any
    embeds: Any
    mask: Any
    columns: int | None  # of the mask. It is longer than the ids if they continue what the cache holds.
    source: Source | None = None

    @property
    def length(self) -> int:
        tensor = self.ids if self.embeds is None else self.embeds
        return tensor.shape[1] if isinstance(tensor, torch.Tensor) and tensor.ndim > 1 else 1

    @property
    def earlier(self) -> int:
        """Columns that the mask has before the ids."""
        return max((self.columns or 0) - self.length, 0)

    @property
    def tokens(self) -> int:
        """Real ones, over all rows."""
        if isinstance(self.mask, torch.Tensor):
            return int(self.mask.count_nonzero())
        tensor = self.ids if self.embeds is None else self.embeds
        return len(tensor) * (self.length + self.earlier) if isinstance(tensor, torch.Tensor) else 0


def read_prompts(request: GenerateRequest, given: DecoderInputs, held_back: int) -> list[Prompt]:
    """What the call may mean, for a prefill of all but the last `held_back` tokens."""
    if request.has_our_cache and request.held is None and request.cache.get_seq_length():
        raise LeftToStock("the cache holds tokens that cachekit did not see")
    if given.mask is not None and not torch.as_tensor(given.mask, device="cpu").any(-1).all():
        raise LeftToStock("a row of the prompt is empty")
    if given.earlier and given.embeds is not None:
        raise LeftToStock("the mask is longer than the embeddings")
    if given.earlier:
        _check_continues(request.held.prompt if request.held else None, len(given.ids), given.earlier)
    try:
        prompts = _prompts(request, given)
    except CacheError as error:
        if isinstance(error, WrongMedia) or not has_media(request.media):
            raise
        raise LeftToStock(str(error).split(". ")[0]) from error
    if request.adapters:
        prompts = [replace(prompt, adapters=request.adapters[:: request.copies]) for prompt in prompts]
    reasons = [_why_not(request, prompt, held_back) for prompt in prompts]
    if all(reasons):
        raise LeftToStock(reasons[0])
    return [prompt for prompt, reason in zip(prompts, reasons, strict=True) if not reason]


def _check_continues(held: Prompt | None, rows: int, earlier: int) -> None:
    if held is None or (held.rows, held.length) != (rows, earlier):
        has = "nothing" if held is None else f"{held.rows} x {held.length}"
        raise CacheError(
            f"The mask asks to continue after {rows} x {earlier} tokens, and the cache holds {has}. "
            "generate leaves its last token unfed, so pass that one too, or pass the whole prompt."
        )


def _prompts(request: GenerateRequest, given: DecoderInputs) -> list[Prompt]:
    profile, held = request.profile, request.held.prompt if request.held else None
    # generate puts the start token before a decoder's prompt that lacks it.
    if request.origin and request.held and given.length == request.held.prompt.length:
        return [request.held.prompt]
    if given.earlier and held:
        prompts = [_continued(request, held, given)]
    else:
        inputs = {**request.media, "inputs_embeds": given.embeds}
        prompts = whole_prompts(profile, given.ids if given.embeds is None else None, given.mask, inputs, held)
    if given.source is None:
        return prompts
    prompt = replace(prompts[0], source=Source.of(given.source.hidden, given.source.mask, given.source.tokens))
    pairs = zip(rows_of(held), rows_of(prompt), strict=True) if given.earlier and held else ()
    if any(old.hashes[0] != new.hashes[0] for old, new in pairs):
        raise CacheError("The mask asks to continue, and the encoder's input has changed. Pass the whole prompt.")
    return [prompt]


def _continued(request: GenerateRequest, held: Prompt, given: DecoderInputs) -> Prompt:
    """The prompt of a call that passes new ids under a mask for everything."""
    rows, earlier = len(given.ids), given.earlier
    whole = checked_mask(given.mask, torch.Size((rows, earlier + given.length)))
    held = replace(held, mask=held.mask & whole[:, :earlier])
    prompt = longer_prompt(request.profile, held, given.ids, whole[:, earlier:], request.media)
    # One token goes on with the reply, and is no new prompt.
    return replace(prompt, two_way=held.two_way) if given.length == 1 else prompt


def _why_not(request: GenerateRequest, prompt: Prompt, held_back: int) -> str | None:
    profile = request.profile
    if profile.traits.positions_after_pad:
        return f"generate numbers positions otherwise than the forward of {profile.name}"
    if min(prompt.totals) < prompt.length:
        if request.has_encoder:
            return "the decoder's prompt is padded"
        if request.output_flags and (prompt.has_gaps or profile.why_no_padding(prompt.length)):
            return f"cachekit does not serve {min(request.output_flags)} with this padding"
        if (reason := profile.why_no_padding(prompt.length)) and _sees_padding(request, prompt, held_back):
            return reason
        chunk = request.option("prefill_chunk_size")
        if chunk and profile.why_not_per_token() and not prompt.mask[:, :chunk].any():
            return f"the first chunk is nothing but padding, and {profile.why_foreign()}"
        if prompt.has_gaps and profile.why_not_per_token() and request.origin is None:
            return f"the prompt has padding after a token, and {profile.why_foreign()}"
    if held_back and profile.rope_threshold:
        return "a draft may cross the length at which the rotary frequencies change"
    if held_back and (
        min(prompt.totals) == 1 or not prompt.mask[:, -1].all() or prompt.media_around(prompt.length - 1)
    ):
        return "a draft needs a prompt of two tokens or more that ends in text"
    longest = max(prompt.totals) + (request.option("max_new_tokens") or request.option("max_length") or _DEFAULT_REPLY)
    if outgrows_its_regime(profile, prompt, longest):
        return "the reply may cross the length at which the rotary frequencies change"
    in_one_forward = prompt.media or prompt.two_way or profile.why_fed_as_given()
    is_unequal = len(set(prompt.totals)) > 1 and request.origin is None
    if in_one_forward and is_unequal and profile.rotates_otherwise(min(prompt.totals), longest):
        return "the rows may come to need different rotary frequencies"
    has_stock_layers = request.has_our_cache and request.origin is None and request.cache.plan.has_stock_layers
    if has_stock_layers and any(media.start and prompt.cut(media.start).has_gaps for media in prompt.media):
        return "the rows ended at different columns, and the model's own cache layers cannot line them up"
    return None


def _sees_padding(request: GenerateRequest, prompt: Prompt, held_back: int) -> bool:
    """Whether some forward would have to take the rows with their padding."""
    foreign = any(code.input_step or request.origin is None for code in request.profile.foreign)
    foreign &= not request.profile.watch.is_per_token
    return bool(held_back) or foreign or not all(media.mask.all() for media in prompt.media)
