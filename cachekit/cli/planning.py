"""`cachekit plan`."""

import copy
import json
import warnings
from bisect import bisect_right
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

import torch
import transformers

from cachekit.cli.loading import explained, load_config
from cachekit.cli.options import CacheSettings, ModelSource
from cachekit.cli.weights import check_can_quantize, weights_bytes
from cachekit.errors import CacheError
from cachekit.formatting import format_bytes, table
from cachekit.hf.cache import Cache
from cachekit.model.kinds import context_of, decoder_of
from cachekit.plan.plan import CachePlan, plan_cache
from cachekit.plan.shapes import model_from_config

_ENDLESS = 1 << 40  # tokens


def _generates(config: Any) -> bool:
    mappings = transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING
    return any(type(part) in mapping for part in (config, decoder_of(config)) for mapping in mappings)


def _subject(source: ModelSource) -> tuple[Any, Any]:
    """The config, and what to plan for."""
    subject = config = load_config(source)
    if type(config).__module__.startswith("transformers.") and not (config.is_encoder_decoder or _generates(config)):
        raise CacheError(f"{source.name} is a {config.model_type} model, which generates no text and needs no cache.")
    if source.trust_remote_code and getattr(config, "auto_map", None):
        # The planner runs no code from a repository by itself, so it gets the model, without weights.
        subject = _without_weights(source, config)
    return config, subject


def _without_weights(source: ModelSource, config: Any, **options: Any) -> Any:
    if source.trust_remote_code and getattr(config, "auto_map", None):
        options |= {"trust_remote_code": True, "code_revision": source.revision}
    with explained(source), torch.device("meta"):
        return model_from_config(copy.deepcopy(config), **options)


def _plan(
    source: ModelSource, config: Any, subject: Any, cache: CacheSettings, batch: int, length: int | None
) -> CachePlan:
    dtype = config.dtype if source.dtype == "auto" else source.dtype
    plan = plan_cache(subject, batch_size=batch, length=length, dtype=dtype, **cache.overrides())
    with suppress(ImportError):  # a backend's library need not be here, but its options must make sense
        Cache(plan)
    return plan


def weights_of(source: ModelSource, config: Any, dtype: Any) -> int:
    """Their bytes, once they are loaded."""
    check_can_quantize(source, config)
    outline = _without_weights(source, config, dtype=dtype)
    with explained(source):
        return weights_bytes(source, outline)


def print_longest(source: ModelSource, cache: CacheSettings, batch: int, room: int, as_json: bool) -> None:
    config, subject = _subject(source)
    exact, widths = _plan(source, config, subject, CacheSettings(), batch, None), (8, 4, 2)
    asked = [cache] if cache.nbits or cache.backend else [CacheSettings(nbits=width) for width in widths]
    packings = [_plan(source, config, subject, own, batch, None).packing for own in asked]
    plans = {"exact": exact} | {f"{own.key_bits}-bit": replace(exact, packing=own) for own in packings if own}
    if (weights := weights_of(source, config, exact.dtype)) >= room:
        raise CacheError(
            f"The weights alone take {format_bytes(weights)}, and --memory is {format_bytes(room)}. "
            "Try --weight-bits, or a smaller model."
        )
    longest = {name: _longest(plan, room - weights) for name, plan in plans.items()}
    context = context_of(config) or getattr(config, "max_target_positions", None)
    if as_json:
        facts = {"memory": room, "weights_bytes": weights, "batch_size": batch, "context": context}
        return print(json.dumps(facts | {"longest": longest}))
    rows = [["cache", "tokens a row", ""]]
    for name, count in longest.items():
        note = f"the model's context is {context:,}" if context and (count is None or count > context) else ""
        rows.append([name, "no limit" if count is None else f"{count:,}", note])
    sizes = map(format_bytes, (room, weights, room - weights))
    title = "Of {}, the weights take {} and leave {}".format(*sizes) + f" for {batch} row{'s' * (batch > 1)}"
    return print(f"{title}. Leave some for activations.\n{table(rows)}")


def _longest(plan: CachePlan, room: int) -> int | None:
    """None where the cache stops growing before it fills the room."""
    count = bisect_right(range(1, _ENDLESS + 1), room, key=lambda length: replace(plan, length=length).nbytes)
    return count if count < _ENDLESS else None


def print_plan(source: ModelSource, cache: CacheSettings, batch: int, length: int | None, as_json: bool) -> None:
    config, subject = _subject(source)
    plan = _plan(source, config, subject, cache, batch, length)
    if plan.length > (context := context_of(config) or plan.length):
        warnings.warn(f"The model's config has positions for only {context:,} tokens.", stacklevel=1)
    weights = {"weights_bytes": weights_of(source, config, plan.dtype)} if source.weight_bits else {}
    if as_json:
        layers = list(map(asdict, plan.layers))
        print(json.dumps({**plan.summary(), "nbytes": plan.nbytes, **weights, "layers": layers}))
    else:
        print(plan, *(f"The weights take {format_bytes(own)}." for own in weights.values()), sep="\n")
