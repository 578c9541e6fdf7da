"""The private steps of `generate` that `prefill` and `decode` borrow, so that both follow its rules."""

from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList
from transformers.generation.utils import MULTIMODAL_INPUTS_TO_DROP_OUTSIDE_PREFILL

from cachekit.errors import CacheError
from cachekit.plan.options import switched_off

MEDIA_INPUTS = frozenset(MULTIMODAL_INPUTS_TO_DROP_OUTSIDE_PREFILL) - {"mm_encoder_outputs"}


def prompt_positions(model: Any, tokens: torch.Tensor, mask: torch.Tensor, inputs: dict[str, Any]) -> torch.Tensor:
    """`[batch, length]`, or `[axes, batch, length]` for a model that numbers an image's rows and columns."""
    given = tree_map_only(torch.Tensor, lambda t: t.to(model.device), {**inputs, "attention_mask": mask.long()})
    return model._prepare_position_ids_for_generation(tokens.to(model.device), given).cpu()


def position_offsets(model: Any) -> list[int] | None:
    offsets = getattr(model.base_model, "rope_deltas", None)
    return None if offsets is None else offsets.flatten().tolist()


def set_position_offsets(model: Any, offsets: list[int]) -> None:
    """A model that numbers an image's rows and columns keeps the offsets of its latest prompt on itself."""
    if hasattr(model.base_model, "rope_deltas"):
        model.base_model.rope_deltas = torch.tensor(offsets, device=model.device)[:, None]


def run_encoder(model: Any, options: GenerationConfig, name: str, inputs: dict[str, Any]) -> Any:
    """`name` is that of the encoder's main input."""
    others = {key: value for key, value in inputs.items() if key != name}
    return model._maybe_prepare_encoder_kwargs_for_generation(inputs[name], others, name, options)["encoder_outputs"]


def adds_start_token(model: Any, ids: torch.Tensor, start: torch.Tensor) -> bool:
    """Whether `generate` would put the decoder's start token before these ids."""
    given = {"decoder_input_ids": ids}
    return model._prepare_decoder_input_ids_for_generation(len(ids), "", given, start, ids.device)[0].shape != ids.shape


def syncs_ranks(model: Any, synced_gpus: bool | None) -> bool:
    """Whether `generate` will keep several ranks in step, as it does by itself under FSDP and ZeRO-3."""
    return bool(model._extract_generation_mode_kwargs(None, {}, synced_gpus, None, None).get("synced_gpus"))


def generation_rules(
    model: Any,
    options: GenerationConfig,
    tokens: torch.Tensor,
    mask: torch.Tensor,
    embedded: int,
    encoder_ids: torch.Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    tokenizer: Any,
) -> tuple[LogitsProcessorList, StoppingCriteriaList]:
    """Complete `options` for a prompt that follows `embedded` embeddings, and build its processors and criteria."""
    length, default_length = tokens.shape[1], options.max_length is None
    try:
        off = switched_off(options)
        defaults = {name: value for name, value in options._get_default_generation_params().items() if name not in off}
        options.update(**defaults, defaults_only=True)
        model._prepare_special_tokens(options, True, device=tokens.device, batch_size=tokens.shape[0])
        if options.max_new_tokens is not None:
            options.max_length = length + options.max_new_tokens
        elif default_length:
            context = getattr(model.config, "max_position_embeddings", None)
            options.max_length = min(length + options.max_length, context or length + options.max_length)
        else:
            options.max_length -= embedded
        if options.min_new_tokens is not None:
            options.min_length = length + options.min_new_tokens
        else:
            options.min_length = max(options.min_length - embedded, 0)
        processors = model._get_logits_processor(
            generation_config=options,
            input_ids_seq_length=length,
            encoder_input_ids=encoder_ids,
            logits_processor=LogitsProcessorList(logits_processor or ()),
            device=tokens.device,
            model_kwargs={"attention_mask": mask if length else None},
        )
        criteria = model._get_stopping_criteria(options, StoppingCriteriaList(stopping_criteria or ()), tokenizer)
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise CacheError(f"These generation options cannot be used: {error}") from error
    return processors, criteria
