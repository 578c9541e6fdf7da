"""`cachekit plan`."""

import json
from dataclasses import asdict

import torch

from cachekit.cli.loading import load_config
from cachekit.cli.settings import CacheSettings, Source
from cachekit.plan.planner import plan_cache
from cachekit.plan.shapes import model_from_config


def print_plan(source: Source, cache: CacheSettings, batch: int, length: int | None, as_json: bool) -> None:
    subject = config = load_config(source)
    dtype = config.dtype if source.dtype == "auto" else source.dtype
    if source.trust_remote_code and getattr(config, "auto_map", None):
        # The planner runs no code from a repository by itself, so it gets the model, without weights.
        with torch.device("meta"):
            subject = model_from_config(config, trust_remote_code=True, code_revision=source.revision)
    plan = plan_cache(subject, batch_size=batch, length=length, dtype=dtype, **cache.overrides())
    if as_json:
        print(json.dumps({**plan._summary(), "nbytes": plan.nbytes, "layers": list(map(asdict, plan.layers))}))
    else:
        print(plan)
