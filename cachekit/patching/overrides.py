"""What runs in place of `GenerationMixin`'s private methods during a patched call, in the order that it calls them.

Each has the name of the method that it replaces, and gets that as `original`.
"""

from functools import partial
from typing import Any

import torch
from transformers import GenerationConfig
from transformers.modeling_outputs import CausalLMOutputWithPast

from cachekit.engine.rules import allow_any_length
from cachekit.errors import CacheError
from cachekit.hf.encoder_decoder import outer
from cachekit.hf.factory import build_cache
from cachekit.patching.batch_speculation import BatchSpeculation
from cachekit.patching.call import Call, Original
from cachekit.patching.draft_stops import run_to_the_stop
from cachekit.plan.options import generate_memory
from cachekit.plan.plan import make_plan


def prepare_cache_for_generation(
    call: Call,
    original: Original,
    generation_config: GenerationConfig,
    model_kwargs: dict[str, Any],
    generation_mode: Any,
    batch_size: int,
    max_cache_length: int,
) -> None:
    request, config = call.request, generation_config
    copies = max(config.num_beams, config.num_return_sequences)
    if request.builds_cache:
        for name in request.defaults.keys() - {"prefill_chunk_size"}:
            setattr(config, name, request.defaults[name])
        drafts = config.prompt_lookup_num_tokens or config.num_assistant_tokens
        memory = generate_memory(config, max_cache_length + (drafts if request.speculates else 0))
        call.cache = build_cache(call.model, make_plan(call.model, memory, batch_size * copies))
        model_kwargs["cache"] = outer(call.cache)
    elif request.has_our_cache:
        config.cache_implementation = None  # the cache wins over the checkpoint's choice
        if request.reason is not None:
            call.copy_rows(batch_size, copies)
    if not request.builds_cache:
        original(call.model, config, model_kwargs, generation_mode, batch_size, max_cache_length)
    if call.cache is not None and request.profile.traits.replaces_cross_cache:
        del model_kwargs["cache"]  # until the prefill


def prefill(
    call: Call,
    original: Original,
    input_ids: torch.Tensor,
    generation_config: GenerationConfig,
    model_kwargs: dict[str, Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    call.start(input_ids, generation_config, model_kwargs, held_back=0)
    if call.served is None:
        return original(call.model, input_ids, generation_config, model_kwargs, *args, **kwargs)
    return CausalLMOutputWithPast(logits=call.served.prefilled.logits[:, None], cache=model_kwargs["cache"])


def sample(call: Call, original: Original, *args: Any, **kwargs: Any) -> Any:
    if call.request.reason:
        return original(call.model, *args, **kwargs)
    _allow_any_length(call, kwargs)
    return call.stand_in.sample(original, *args, **kwargs)


def beam_search(call: Call, original: Original, *args: Any, **kwargs: Any) -> Any:
    _allow_any_length(call, kwargs)
    return original(call.model if call.request.reason else call.stand_in, *args, **kwargs)


def _allow_any_length(call: Call, arguments: dict[str, Any]) -> None:
    if call.request.reason is None and call.request.rolls:
        allow_any_length(arguments.get("stopping_criteria", []))


def _needs_a_batcher(call: Call, input_ids: torch.Tensor) -> bool:
    """transformers' loop for drafts takes one row, on a cache that only grows, and feeds its last token again."""
    held = call.request.held
    ends_compressed = held is not None and int(call.given.tokens) in held.compressed
    return len(input_ids) > 1 or call.request.rolls or ends_compressed


def assisted_decoding(call: Call, original: Original, input_ids: torch.Tensor, **kwargs: Any) -> Any:
    if call.cache is not None and call.request.reason is None and _needs_a_batcher(call, input_ids):
        speculation = BatchSpeculation(call.request, call.cache, input_ids, kwargs)
        call.start(input_ids, kwargs["generation_config"], kwargs, held_back=0)
        if call.served is not None:
            return speculation.run(call.served, kwargs["cache"])
    if len(input_ids) > 1:
        raise CacheError(
            f"transformers speculates only with batch_size = 1, and this call is left to it: "
            f"{call.request.reason}. Drop the draft model or the lookup, or pass one row."
        )
    if call.cache is None:
        return original(call.model, input_ids, **kwargs)
    # The first forward checks a draft too, and must have the prompt's last token to do so.
    call.start(input_ids, kwargs["generation_config"], kwargs, held_back=1)
    call.stand_in.speculate(call.cache, call.given.earlier)
    return run_to_the_stop(partial(original, call.stand_in), call.cache, input_ids, kwargs)
