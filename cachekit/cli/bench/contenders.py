"""The ways of decoding that are compared. Each yields its tokens, with the cache that made them."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import QuantizedCache, StaticCache

from cachekit.api.decode import decode
from cachekit.api.prefill import prefill
from cachekit.cli.bench.workload import Workload
from cachekit.hf.factory import prepare_cache

Steps = Iterator[tuple[torch.Tensor, Any]]
STOCK = "stock-generate"


def contenders(model: Any, ids: torch.Tensor, workload: Workload) -> dict[str, Callable[[], Steps] | None]:
    """`STOCK` has no steps: `generate` cannot be paused, so the others take their turns from inside it."""
    new = 1 + workload.warmup + workload.tokens
    fitted = ids.shape[1] + new

    def static(slots: int, **options: Any) -> Callable[[], Steps]:
        return lambda: _loop(model, ids, StaticCache(config=model.config, max_cache_len=slots), **options)

    def ours(**options: Any) -> Callable[[], Steps]:
        return lambda: _decode(model, ids, new, **options)

    found: dict[str, Callable[[], Steps] | None] = {STOCK: None, "stock-static": static(fitted)}
    if workload.compile:
        found["stock-compiled"] = static(fitted, dynamic=False)
        found["stock-compiled-dynamic"] = static(fitted, dynamic=True)
    found["cachekit-bare"] = lambda: _loop(model, ids, prepare_cache(model))
    storages: dict[str, dict[str, Any]] = {"cachekit": {}}
    if slots := workload.reserve:
        found["stock-reserved"] = static(slots)
        storages["cachekit-reserved"] = {"cache_implementation": "static", "max_cache_len": slots}
    if workload.quantized:
        found["stock-quanto"] = lambda: _loop(model, ids, QuantizedCache("quanto", model.config))
        found["cachekit-4bit-bare"] = lambda: _loop(model, ids, prepare_cache(model, cache_implementation="quantized"))
        storages["cachekit-4bit"] = {"cache_implementation": "quantized"}
    for name, options in storages.items():
        found[name] = ours(**options)
        if workload.compile:
            found[f"{name}-compiled"] = ours(compile=True, **options)
    if workload.background:
        found["cachekit-background"] = ours(compile="background")
    return workload.chosen(found)


def is_quantized(name: str) -> bool:
    return "4bit" in name or "quanto" in name


def _decode(model: Any, ids: torch.Tensor, new: int, **options: Any) -> Steps:
    state = prefill(model, ids, **options)
    for token in decode(state, max_new_tokens=new):
        yield token, state.live.cache


def _loop(model: Any, ids: torch.Tensor, cache: Any, dynamic: bool | None = None) -> Steps:
    """Bare `model(...)` calls. With `dynamic` set, the step is compiled."""
    parameters = inspect.signature(model.forward).parameters

    def step(tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        extra = {
            name: value for name, value in [("position_ids", positions), ("logits_to_keep", 1)] if name in parameters
        }
        return model(tokens, cache=cache, use_cache=True, **extra).logits[:, -1].argmax(-1)

    positions = torch.arange(ids.shape[1], device=ids.device)[None]
    token = step(ids, positions)
    if dynamic is not None:
        # Dynamo keeps its graphs on the code object, so each contender needs its own.
        step.__code__ = step.__code__.replace(co_name=f"step_{dynamic}")
    run = step if dynamic is None else torch.compile(step, dynamic=dynamic)
    while True:
        yield token, cache
        positions = positions[:, -1:] + 1
        token = run(token[:, None], positions)
