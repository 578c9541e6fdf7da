"""Runs an encoder, once."""

import inspect
from typing import Any

import torch

from cachekit.decoding.prompt import Prompt, Source, checked_mask, checked_tokens
from cachekit.decoding.runner import Runner
from cachekit.errors import CacheError, unknown_option
from cachekit.plan.options import GENERATION_OPTIONS


def encoded_prompt(
    runner: Runner, options: Any, input_ids: Any, attention_mask: Any, model_inputs: dict[str, Any]
) -> Prompt:
    """`input_ids` and the mask are the encoder's. The decoder starts from `decoder_input_ids`, or its start token."""
    model, encoder = runner.model, runner.model.get_encoder()
    inputs = {name: value for name, value in {**model_inputs, "input_ids": input_ids}.items() if value is not None}
    ids, mask = inputs.pop("decoder_input_ids", None), inputs.pop("decoder_attention_mask", None)
    takes = sorted({model.main_input_name, "inputs_embeds"} & inspect.signature(encoder.forward).parameters.keys())
    for name in inputs.keys() - {*takes, "encoder_outputs"}:
        raise unknown_option(name, GENERATION_OPTIONS, f"This model's encoder takes {' or '.join(takes)}.")
    if len(inputs) != 1:
        raise CacheError(f"Pass the encoder's input as exactly one of {', '.join(takes)} and encoder_outputs.")
    ((name, given),) = inputs.items()
    tokens = None
    if name == "input_ids":
        given, real = checked_tokens(given, attention_mask, encoder.get_input_embeddings().num_embeddings)
        if not real.any(1).all():
            raise CacheError("A row of the encoder's input is empty: its mask is all 0. Give it a token.")
        tokens = given = given * (real | ((given >= 0) & (given < runner.vocab)))
    elif name == "encoder_outputs":
        given = given[0]
    if not isinstance(given, torch.Tensor) or not given.numel():
        raise CacheError(f"{name} must be a tensor that is not empty, with the batch on its first axis.")
    if attention_mask is not None:
        shape = given.shape[:2] if model.main_input_name == "input_ids" else torch.as_tensor(attention_mask).shape
        attention_mask = checked_mask(attention_mask, shape).to(runner.device, torch.long)
    if ids is None:
        start = options.bos_token_id if options.decoder_start_token_id is None else options.decoder_start_token_id
        if start is None:
            raise CacheError("The model names no decoder_start_token_id. Pass one, or decoder_input_ids.")
        ids = torch.as_tensor(start).expand(len(given))[:, None]
    ids, mask = checked_tokens(ids, mask, runner.vocab, len(given))
    if name != "encoder_outputs":
        with torch.no_grad():
            given = encoder(**{name: given.to(runner.device)}, attention_mask=attention_mask)[0]
    return Prompt(ids, mask, source=Source.of(given, attention_mask, tokens))
