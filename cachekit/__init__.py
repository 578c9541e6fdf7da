"""The cache layer for text generation with Hugging Face transformers.

`patch` speeds up existing `generate` calls. `prefill` and `decode` are for a loop of your own, `Batcher` for many
requests, `score` for log-probabilities, and `prepare_cache` for a plain cache. `PrefixCache` reuses prompts.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cachekit.errors import CacheError

if TYPE_CHECKING:
    from cachekit.api.decode import decode
    from cachekit.api.per_token import per_token
    from cachekit.api.prefill import prefill
    from cachekit.api.prefix import PrefixCache
    from cachekit.api.score import score
    from cachekit.api.state import DecodeState, load
    from cachekit.batching.batcher import Batcher
    from cachekit.hf.cache import Cache
    from cachekit.hf.factory import prepare_cache
    from cachekit.patching.patch import patch, unpatch
    from cachekit.plan.plan import CachePlan, plan_cache

__all__ = [
    "Batcher",
    "Cache",
    "CacheError",
    "CachePlan",
    "DecodeState",
    "PrefixCache",
    "decode",
    "load",
    "patch",
    "per_token",
    "plan_cache",
    "prefill",
    "prepare_cache",
    "score",
    "unpatch",
]

# Imported on first use: torch and transformers take seconds, and `cachekit --help` needs neither.
_HOMES = {
    "Batcher": "batching.batcher",
    "Cache": "hf.cache",
    "CachePlan": "plan.plan",
    "DecodeState": "api.state",
    "PrefixCache": "api.prefix",
    "decode": "api.decode",
    "load": "api.state",
    "patch": "patching.patch",
    "per_token": "api.per_token",
    "plan_cache": "plan.plan",
    "prefill": "api.prefill",
    "prepare_cache": "hf.factory",
    "score": "api.score",
    "unpatch": "patching.patch",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'cachekit' has no attribute {name!r}")
    return getattr(import_module(f"cachekit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
