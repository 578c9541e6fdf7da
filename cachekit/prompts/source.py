"""Runs an encoder, once."""

import inspect
import warnings
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only

from cachekit.errors import CacheError, unknown_option
from cachekit.model.profile import Profile
from cachekit.plan.options import GENERATION_OPTIONS
from cachekit.plan.sizing import round_up
from cachekit.prompts.checks import as_tensor, checked_mask, checked_tokens
from cachekit.prompts.prompt import Prompt, Source
from cachekit.prompts.upstream import adds_start_token, run_encoder


def encoded_prompt(
    profile: Profile, options: Any, input_ids: Any, attention_mask: Any, model_inputs: dict[str, Any]
) -> Prompt:
    """`input_ids` and the mask are the encoder's. The decoder starts from `decoder_input_ids`, or its start token."""
    if reason := profile.traits.media_refusal:
        raise CacheError(f"A state cannot hold the encoder's output of {profile.name}: {reason}. Use model.generate.")
    model, encoder = profile.model, profile.model.get_encoder()
    inputs = {name: value for name, value in {**model_inputs, "input_ids": input_ids}.items() if value is not None}
    ids, mask = inputs.pop("decoder_input_ids", None), inputs.pop("decoder_attention_mask", None)
    takes = sorted({profile.encoder_input} | {"inputs_embeds"} & inspect.signature(encoder.forward).parameters.keys())
    for name in inputs.keys() - {*takes, *profile.media_inputs, "encoder_outputs"}:
        raise unknown_option(name, GENERATION_OPTIONS, f"This model's encoder takes {' or '.join(takes)}.")
    main = inputs.keys() & {*takes, "encoder_outputs"}
    if len(main) != 1 or ("encoder_outputs" in main and len(inputs) > 1):
        raise CacheError(f"Pass the encoder's input as exactly one of {', '.join(takes)} and encoder_outputs.")
    given = inputs[name := main.pop()]
    tokens = None
    if name == "input_ids":
        vocab = max([encoder_vocab(profile), *(token + 1 for token in profile.placeholders)])
        given, real = checked_tokens(given, attention_mask, vocab)
        if not real.any(1).all():
            raise CacheError("A row of the encoder's input is empty: its mask is all 0. Give it a token.")
        tokens = given = given * (real | ((given >= 0) & (given < vocab)))
    elif name == "encoder_outputs":
        given = given[0]
    if not isinstance(given, torch.Tensor) or not given.numel():
        raise CacheError(f"{name} must be a tensor that is not empty, with the batch on its first axis.")
    if attention_mask is not None:
        shape = (
            given.shape[:2]
            if profile.encoder_input == "input_ids"
            else as_tensor("attention_mask", attention_mask).shape
        )
        attention_mask = checked_mask(attention_mask, shape).to(profile.device, torch.long)
    start = options.bos_token_id if options.decoder_start_token_id is None else options.decoder_start_token_id
    if ids is None:
        if start is None:
            raise CacheError("The model names no decoder_start_token_id. Pass one, or decoder_input_ids.")
        ids = as_tensor("decoder_start_token_id", start).expand(len(given))[:, None]
    ids, mask = checked_tokens(ids, mask, profile.vocab, len(given))
    if start is not None and adds_start_token(model, ids, as_tensor("decoder_start_token_id", start).expand(len(ids))):
        warnings.warn(
            f"decoder_input_ids do not begin with the decoder's start token ({start}). A state reads them as they are, "
            "where generate and state.generate put it first. Begin them with it.",
            stacklevel=1,
        )
    if (outputs := inputs.get("encoder_outputs")) is None:
        inputs = tree_map_only(torch.Tensor, lambda tensor: tensor.to(profile.device), {**inputs, name: given})
        with torch.no_grad():
            outputs = run_encoder(model, options, name, {**inputs, "attention_mask": attention_mask})
    return Prompt(ids, mask, source=Source.of(*profile.encoded(outputs, attention_mask), tokens))


def padded_source(prompt: Prompt) -> Prompt:
    """With its encoder's output masked up to one of a few lengths, so that it can share a forward with others'.

    Only for an encoder of text that keeps its input's length. The decoders of the rest may ignore the mask.
    """
    source = prompt.source
    if source is None or source.tokens is None or source.hidden.shape[:2] != source.tokens.shape:
        return prompt
    if (mask := torch.ones_like(source.tokens) if source.mask is None else source.mask).shape != source.tokens.shape:
        return prompt
    more = round_up(mask.shape[1], 64, 1) - mask.shape[1]
    hidden, mask = F.pad(source.hidden, (0, 0, 0, more)), F.pad(mask.to(source.hidden.device, torch.long), (0, more))
    return replace(prompt, source=Source.of(hidden, mask, source.tokens))


def encoder_vocab(profile: Profile) -> int:
    """It may differ from the decoder's."""
    if profile.encoder_input != "input_ids":
        raise CacheError(f"The encoder of {profile.name} reads {profile.encoder_input}, not ids. Pass that to prefill.")
    encoder = profile.model.get_encoder()
    owner = encoder if hasattr(encoder, "get_input_embeddings") else profile.model
    return owner.get_input_embeddings().num_embeddings
