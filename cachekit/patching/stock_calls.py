"""What a call that transformers ran has left in a cachekit cache, so that only a true continuation goes on from it."""

from dataclasses import dataclass
from typing import Any

import torch

from cachekit.errors import CacheError
from cachekit.hf.cache import Cache
from cachekit.patching.generate_prompt import DecoderInputs
from cachekit.patching.request import GenerateRequest
from cachekit.prompts.media import content_names, own_copy, placeholder_mask
from cachekit.prompts.prompt import Prompt, equal
from cachekit.prompts.upstream import position_offsets, set_position_offsets


@dataclass(frozen=True)
class StockCall:
    ids: torch.Tensor | None  # those in the cache, if any prompt can continue them
    content: frozenset[str]  # the names of the inputs that held its images or audio
    source: list[Any]  # the encoder's inputs
    offsets: list[int] | None = None


def what_it_continues(request: GenerateRequest, given: DecoderInputs) -> StockCall | None:
    """Call before `generate`. Empties a cache that transformers filled, unless the call continues what it holds."""
    cache = request.cache
    if request.held is not None:
        held = request.held.prompt
        return StockCall(held.tokens, frozenset(n for m in held.media for n in content_names(m.inputs)), [])
    if (before := cache.core.last_note) is None:
        return None
    content = _content(request)
    if given.earlier and not equal(before.source, _source(request)):
        raise CacheError("The mask asks to continue, and the encoder's input has changed. Pass the whole prompt.")
    # transformers takes a decoder's prompt for new tokens, whatever the cache holds.
    if given.earlier or (not request.has_encoder and not content and _begins_with(given, before.ids)):
        if before.offsets is not None:
            set_position_offsets(request.model, before.offsets)
        return before
    if (missing := before.content - content) and _has_placeholders(request, given):
        raise CacheError(
            f"The prompt has placeholders and comes without {min(missing)}. transformers ran the last call on this "
            "cache, so cachekit has no copy. Pass all the conversation's images or audio."
        )
    cache.core.clear()
    return None


def note(
    request: GenerateRequest, cache: Cache, given: DecoderInputs, before: StockCall | None, sequences: Any
) -> None:
    """Call after `generate`. `before` is what the cache held, if the call went on from that."""
    if not isinstance(sequences, torch.Tensor) or given.embeds is not None or (given.earlier and before is None):
        return
    ids = _fed(request, given, before, sequences.to("cpu", copy=True))
    content = _content(request) | (before.content if before else frozenset())
    ids = ids if ids is None else ids[:, : cache.get_seq_length()]
    call = StockCall(ids, content, own_copy(_source(request)), position_offsets(request.model))
    cache.core.leave_note(call)


def _fed(
    request: GenerateRequest, given: DecoderInputs, before: StockCall | None, sequences: torch.Tensor
) -> torch.Tensor | None:
    if (request.option("num_beams") or 1) > 1:  # the cache holds other rows than those returned
        return None
    if not given.earlier:
        return sequences
    if before is None or before.ids is None or before.ids.shape != (len(sequences), given.earlier):
        return None
    return torch.cat([before.ids, sequences], 1)


def _begins_with(given: DecoderInputs, ids: torch.Tensor | None) -> bool:
    if ids is None or not torch.is_tensor(given.ids):
        return False
    return given.length > ids.shape[1] and torch.equal(given.ids[..., : ids.shape[1]].cpu(), ids)


def _content(request: GenerateRequest) -> frozenset[str]:
    return (
        frozenset()
        if request.has_encoder
        else content_names(request.passed) | request.passed.keys() & {"mm_encoder_outputs"}
    )


def _source(request: GenerateRequest) -> list[Any]:
    if not request.has_encoder:
        return []
    given, encoded = request.passed, request.passed.get("encoder_outputs")
    main = next((given[name] for name in ("inputs", request.profile.encoder_input) if name in given), None)
    others = sorted({*request.profile.encoder_inputs, "inputs_embeds"} - {request.profile.encoder_input})
    mask = given.get("attention_mask")
    mask = None if torch.is_tensor(mask) and mask.all() else mask
    return [main, mask, encoded and encoded[0], *map(given.get, others)]


def _has_placeholders(request: GenerateRequest, given: DecoderInputs) -> bool:
    if not torch.is_tensor(given.ids):
        return False
    return bool(placeholder_mask(request.profile, Prompt(given.ids, torch.ones_like(given.ids).bool())).any())
