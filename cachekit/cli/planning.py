"""`cachekit plan`."""

import json
import warnings
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import torch
import transformers

from cachekit.cli.loading import load_config
from cachekit.cli.settings import CacheSettings, Source
from cachekit.errors import CacheError
from cachekit.hf.cache import Cache
from cachekit.model.kinds import context_of, decoder_of
from cachekit.plan.planner import plan_cache
from cachekit.plan.shapes import model_from_config


def _generates(config: Any) -> bool:
    mappings = transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING
    return any(type(part) in mapping for part in (config, decoder_of(config)) for mapping in mappings)


def print_plan(source: Source, cache: CacheSettings, batch: int, length: int | None, as_json: bool) -> None:
    subject = config = load_config(source)
    if type(config).__module__.startswith("transformers.") and not (config.is_encoder_decoder or _generates(config)):
        raise CacheError(f"{source.name} is a {config.model_type} model, which generates no text and needs no cache.")
    dtype = config.dtype if source.dtype == "auto" else source.dtype
    if source.trust_remote_code and getattr(config, "auto_map", None):
        # The planner runs no code from a repository by itself, so it gets the model, without weights.
        with torch.device("meta"):
            subject = model_from_config(config, trust_remote_code=True, code_revision=source.revision)
    plan = plan_cache(subject, batch_size=batch, length=length, dtype=dtype, **cache.overrides())
    with suppress(ImportError):  # a backend's library need not be here, but its options must make sense
        Cache(plan)
    if plan.length > (context := context_of(config) or plan.length):
        warnings.warn(f"The model's config has positions for only {context:,} tokens.", stacklevel=1)
    if as_json:
        print(json.dumps({**plan.summary(), "nbytes": plan.nbytes, "layers": list(map(asdict, plan.layers))}))
    else:
        print(plan)
