"""From transformers' arguments and its two configs to a batcher and its requests."""

from dataclasses import replace
from typing import Any

import torch
from transformers import CompileConfig, ContinuousBatchingConfig, GenerationConfig
from transformers.generation.continuous_batching.requests import RequestState

from cachekit.batching.batcher import Batcher
from cachekit.batching.job import Job
from cachekit.batching.prefilling import round_tokens
from cachekit.engine.lookahead import patch_lookahead
from cachekit.errors import CacheError, unknown_option
from cachekit.graphs.settings import Compile, compiling_of
from cachekit.patching.settings import ActivePatches
from cachekit.plan.options import CACHE_OPTIONS, GENERATION_OPTIONS, rolling_keys
from cachekit.plan.table import with_role

SAMPLING = {"temperature": float, "top_k": int, "top_p": float}
# With `cache_implementation="paged"`, transformers passes these on, or refuses them itself.
_SEEN = """inputs input_ids generation_config stopping_criteria prefix_allowed_tokens_fn synced_gpus assistant_model
streamer negative_prompt_ids negative_prompt_attention_mask progress_bar record_timestamps persistent_manager
warmup""".split()


def batcher_for(
    model: Any, config: GenerationConfig, batching: ContinuousBatchingConfig, patches: ActivePatches
) -> Batcher:
    """As in transformers, what `config` leaves unset is off, whatever the model or `generate` would default to."""
    options = {name: getattr(config, name) for name in GENERATION_OPTIONS - with_role("config") - with_role("start")}
    options |= {name: value for name in with_role("start") if (value := getattr(config, name)) is not None}
    options |= {"eos_token_id": None, "max_new_tokens": None, "num_return_sequences": 1}
    options["return_dict_in_generate"] = None  # each result is a `GenerationOutput`
    if config.max_length == model.generation_config.max_length:
        options["max_length"] = None  # a checkpoint's is meant for `generate`, and is often as low as 20
    options |= cache_options(model, config, patches)
    options["compile_config"] = batching.decode_compile_config or config.compile_config
    rows, tokens = batching.max_requests_per_batch, batching.max_batch_tokens
    if tokens and tokens < 2 * (options["prefill_chunk_size"] or round_tokens(model.device)):
        options["prefill_chunk_size"] = max(tokens // 2, 1)  # a round may run over by one chunk
    batcher = Batcher(model, max_rows=rows, prefix_cache=patches.prefix_cache, compile=False, **options)
    scheduler = batcher.scheduler
    lookahead = patch_lookahead(scheduler.engine.profile, scheduler.cache.plan, patches.lookahead)
    compiling = compiling_of(_compile(batching, options["compile_config"], patches), batcher.intake.options, True)
    scheduler.engine = scheduler.budget.engine = replace(scheduler.engine, lookahead=lookahead).compiled(compiling)
    scheduler.limit_rows(min(scheduler.max_rows, tokens or scheduler.max_rows))
    scheduler.max_tokens = tokens
    scheduler.reuse.shares = batching.allow_block_sharing
    scheduler.budget.share = batching.max_memory_percent or scheduler.budget.share
    if getattr(batching, "num_sectors", None) is not None:
        raise CacheError("num_sectors counts the sectors of transformers' own cache. Set num_blocks instead.")
    if batching.num_blocks is not None:
        plan = replace(scheduler.cache.plan, batch_size=batching.num_blocks, length=batching.page_size, packing=None)
        scheduler.budget.limit_to(plan.nbytes)
    batcher.job([0], max_new_tokens=1)  # refuses options that no request could use
    return batcher


def cache_options(model: Any, config: GenerationConfig, patches: ActivePatches) -> dict[str, Any]:
    """The caller's, then the patch's, then the checkpoint's."""
    options = {}
    for name in CACHE_OPTIONS:
        value, own = getattr(config, name), getattr(model.generation_config, name)
        options[name] = patches.defaults.get(name, value) if value in (None, own, "paged") else value
    # To transformers this is the least to reserve, and to a batcher a limit. Each request reserves all that it needs.
    options["max_cache_len"] = None
    if options["cache_implementation"] in ("paged", "hybrid"):
        options["cache_implementation"] = None
    if options["cache_implementation"] != "quantized" and config.cache_config is None:
        options["cache_config"] = rolling_keys(options["cache_config"]) or None
    return options


def _compile(batching: ContinuousBatchingConfig, config: CompileConfig | None, patches: ActivePatches) -> Compile:
    if config or batching.default_compile_level or patches.compile:
        return True if patches.compile is None else patches.compile
    return patches.compile if batching.use_cuda_graph is None or batching.cuda_graph_booleans[1] else False


def job_for(batcher: Batcher, state: RequestState, longest: int, logprobs: bool, seed: int) -> Job:
    """With no limit of its own, a request runs to the end of the context, or until it has `longest` tokens."""
    options = {name: value for name, value in state.logit_processor_kwargs.items() if value is not None}
    for name in sorted(options.keys() - GENERATION_OPTIONS):
        raise unknown_option(name, GENERATION_OPTIONS, "A request's options are the fields of GenerationConfig.")
    if options.get("temperature") == 0:
        options |= {"temperature": 1.0, "do_sample": False}
    if options.keys() & SAMPLING.keys():
        options.setdefault("do_sample", True)
    length = 1 if batcher.intake.profile.has_encoder else len(state.initial_tokens)  # in the decoder
    if length >= longest:
        raise CacheError(f"The prompt has {length} tokens, and the cache holds {longest}. Shorten it, or allow more.")
    count, limit = state.max_new_tokens, options.pop("max_length", batcher.intake.options.max_length)
    if count is None and (count := (limit or batcher.intake.profile.context or longest) - length) < 1:
        raise CacheError(
            f"The prompt has {length} tokens, which reaches max_length or the context. Set max_new_tokens."
        )
    ends = [state.eos_token_id] if isinstance(state.eos_token_id, int) else state.eos_token_id or []
    job = batcher.job(
        state.initial_tokens,
        generator=torch.Generator(batcher.scheduler.engine.device).manual_seed(seed),
        logprobs=0 if logprobs else None,
        max_new_tokens=min(max(count, 1), longest - length),
        eos_token_id=[token for token in ends if token >= 0] or None,
        **options,
    )
    job.sampler.processed_logprobs = True
    return job


def paged_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """For `generate(cache_implementation="paged")`. Refuses what transformers would drop on the way to its batching."""
    given = dict(zip(("inputs", "generation_config", "logits_processor"), args, strict=False)) | kwargs
    for name in sorted(given.keys() - GENERATION_OPTIONS - set(_SEEN)):
        if not _changes_nothing(name, given[name]):
            raise CacheError(
                f"With cache_implementation='paged', transformers drops {name}. Leave that option out, or use "
                "cachekit.Batcher."
            )
    sources = given, vars(given.get("generation_config") or GenerationConfig())
    has_limit = any(own.get(name) for own in sources for name in ("max_length", "max_new_tokens"))
    # With none, `generate` would fill in a `max_length` that counts the prompt. transformers' batching has no limit.
    return kwargs if has_limit else {**kwargs, "max_length": None}


def _changes_nothing(name: str, value: Any) -> bool:
    if not isinstance(value, torch.Tensor):
        return not value or name == "tokenizer"
    return bool(value.all()) if name == "attention_mask" else name.endswith("token_type_ids") and not value.any()
