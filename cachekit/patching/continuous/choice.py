"""Decides whose continuous batching serves a model: transformers' or ours."""

import gc
import warnings
from collections.abc import Callable
from typing import Any

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig
from transformers.generation.continuous_batching.cache import group_layers_by_attn_type
from transformers.utils import is_flash_attn_2_available, is_flash_attn_3_available
from transformers.utils.generic import is_flash_attention_requested

from cachekit.errors import CacheError, one_line
from cachekit.model.kinds import layer_specs
from cachekit.model.profile import Profile
from cachekit.model.wrappers import is_fsdp, is_sharded, peft_wrappers
from cachekit.patching.continuous.manager import Manager
from cachekit.patching.continuous.options import cache_options
from cachekit.patching.settings import ActivePatches, CallReport
from cachekit.plan.options import copy_options, rolling_keys


def manager_for(
    model: Any,
    config: GenerationConfig | None,
    batching: ContinuousBatchingConfig | None,
    patches: ActivePatches,
    stock: Callable[[], Any],
) -> Any:
    """What `init_continuous_batching` returns under the patch. `stock` calls transformers' own."""
    _check_model(model)
    kept = getattr(model, "_cached_continuous_batching_manager", None)
    if isinstance(kept, Manager):
        if config is not None and _with_eos(config) != kept.generation_config:
            warnings.warn("The model keeps a manager, which goes on with its first generation config.", stacklevel=1)
        return kept
    config = _with_eos(config or model.generation_config)
    batching = batching or config.continuous_batching_config or ContinuousBatchingConfig()
    try:
        reason = "the model keeps one of its managers" if kept else _why_stock(model, config, batching, patches)
        if not reason:
            return Manager(model, config, batching, patches)
    except CacheError as error:
        if any(cache_options(model, config, ActivePatches([])).values()) or not _stock_takes_model(Profile(model)):
            raise  # transformers would ignore what the caller asked of the cache, or fail and hide the cause
        reason = "a batcher refuses it: " + one_line(error).rstrip(".")
        if not patches.strict:
            warnings.warn(f"transformers runs this batch, and may ignore options, as {reason}.", stacklevel=1)
    if keys := rolling_keys(config.cache_config):
        raise CacheError(f"transformers must run this batch, as {reason}, and it has no {next(iter(keys))}. Drop that.")
    if patches.strict:
        patches.report(CallReport(False, f"refused continuous batching, as {reason}", 0, 0, 0))
        raise CacheError(
            f"cachekit would leave continuous batching to transformers, as {reason}. Patch without strict=True to "
            "allow that."
        )
    if patches.defaults:
        patches.warn_of_defaults(patches.defaults, reason)
    patches.report(CallReport(False, f"left continuous batching to transformers, as {reason}", 0, 0, 0))
    return stock()


def _check_model(model: Any) -> None:
    """Refuses what neither transformers' manager nor ours can run."""
    if is_fsdp(model):
        raise CacheError("FSDP is not compatible with continuous batching. Use model.generate, or load without FSDP.")
    if _needs_pefts_generate(model):
        gc.collect()  # the wrapper may be one that nobody holds any more
        if _needs_pefts_generate(model):
            raise CacheError(
                "Continuous batching would run without this model's PEFT adapter, as prompt learning and activated "
                "LoRA act only in PEFT's own generate. Call that, or disable_adapter() to run without the adapter."
            )


def _needs_pefts_generate(model: Any) -> bool:
    adapters = [own.active_peft_config for own in peft_wrappers(model) if own.has_active_enabled_adapter]
    return any(own.is_prompt_learning or getattr(own, "alora_invocation_tokens", None) for own in adapters)


def _with_eos(config: GenerationConfig) -> GenerationConfig:
    """transformers' manager takes -1 for no stop token. Given None, it would look for one in the model's config."""
    if config.eos_token_id is None:
        config = copy_options(config)
        config.eos_token_id = -1
    return config


def _why_stock(
    model: Any, config: GenerationConfig, batching: ContinuousBatchingConfig, patches: ActivePatches
) -> str | None:
    if is_sharded(model):
        return "its ranks must agree on every request"
    profile = Profile(model)
    if not _stock_takes_model(profile) or _asks_for_more(model, config, patches):
        return None
    return "it has flash attention for this model" if _has_flash(model, batching) else profile.why_not_per_token()


def _stock_takes_model(profile: Profile) -> bool:
    try:
        group_layers_by_attn_type(profile.config.get_text_config())
    except (AttributeError, ValueError):
        return False
    attends = all(spec.kind in ("full", "sliding", "none") for spec in layer_specs(profile.config))
    return attends and profile.model.is_backend_compatible() and not profile.has_encoder


def _asks_for_more(model: Any, config: GenerationConfig, patches: ActivePatches) -> bool:
    """Than transformers' continuous batching does. It drops such options."""
    if patches.prefix_cache is not None or any(cache_options(model, config, patches).values()):
        return True
    if config.prompt_lookup_num_tokens or config.min_new_tokens:
        return True
    try:
        rules = model._get_logits_processor(config, input_ids_seq_length=1)
        return not all(rule.supports_continuous_batching for rule in rules)
    except (AttributeError, RuntimeError, TypeError, ValueError):
        return True  # the processor needs to know the prompt


def _has_flash(model: Any, batching: ContinuousBatchingConfig) -> bool:
    if is_flash_attention_requested(model.config):
        return True
    may_switch = batching.auto_switch_to_flash and model._supports_flash_attn
    if not (may_switch and model.dtype in (torch.float16, torch.bfloat16) and model.device.type != "cpu"):
        return False
    return is_flash_attn_3_available(kernels_fallback_ok=True) or is_flash_attn_2_available(kernels_fallback_ok=True)
