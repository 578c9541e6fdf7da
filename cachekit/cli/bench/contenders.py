"""The ways of decoding that are compared. Each yields its tokens, with a function that gives its cache."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import QuantizedCache, StaticCache

from cachekit.api.decode import decode
from cachekit.api.prefill import prefill
from cachekit.cli.bench.options import Decoding
from cachekit.hf.factory import prepare_cache

Steps = Iterator[tuple[torch.Tensor, Callable[[], Any]]]
Step = Callable[[torch.Tensor, torch.Tensor, Any], torch.Tensor]
STOCK = "stock-generate"


def contenders(model: Any, ids: torch.Tensor, new: int, decoding: Decoding) -> dict[str, Callable[[], Steps] | None]:
    """`STOCK` has no steps: `generate` cannot be paused, so the others take their turns from inside it."""
    fitted = ids.shape[1] + new

    def loop(make_cache: Callable[[], Any], dynamic: bool | None = None) -> Callable[[], Steps]:
        first, later = _steps(model, dynamic)
        return lambda: _loop(first, later, ids, make_cache())

    def static(slots: int, dynamic: bool | None = None) -> Callable[[], Steps]:
        return loop(lambda: StaticCache(config=model.config, max_cache_len=slots), dynamic)

    def ours(**options: Any) -> Callable[[], Steps]:
        return lambda: _decode(model, ids, new, **options)

    found: dict[str, Callable[[], Steps] | None] = {STOCK: None, "stock-static": static(fitted)}
    if decoding.compile:
        found["stock-compiled"] = static(fitted, dynamic=False)
        found["stock-compiled-dynamic"] = static(fitted, dynamic=True)
    found["cachekit-bare"] = loop(lambda: prepare_cache(model))
    storages: dict[str, dict[str, Any]] = {"cachekit": {}}
    if slots := decoding.reserve:
        found["stock-reserved"] = static(slots)
        storages["cachekit-reserved"] = {"cache_implementation": "static", "max_cache_len": slots}
    if decoding.quantized:
        found["stock-quanto"] = loop(lambda: QuantizedCache("quanto", model.config))
        found["cachekit-4bit-bare"] = loop(lambda: prepare_cache(model, cache_implementation="quantized"))
        storages["cachekit-4bit"] = {"cache_implementation": "quantized"}
    for name, options in storages.items():
        found[name] = ours(**options)
        if decoding.compile:
            found[f"{name}-compiled"] = ours(compile=True, **options)
    if decoding.background:
        found["cachekit-background"] = ours(compile="background")
    return found


def is_quantized(name: str) -> bool:
    return "4bit" in name or "quanto" in name


def _decode(model: Any, ids: torch.Tensor, new: int, **options: Any) -> Steps:
    state = prefill(model, ids, lookahead=False, **options)
    # One more than is taken: a loop that runs a step ahead would have nothing to do for its last token.
    for token in decode(state, max_new_tokens=new + 1):
        yield token, lambda: state.cache  # asking in each step would keep it from running ahead


def _steps(model: Any, dynamic: bool | None) -> tuple[Step, Step]:
    """Bare `model(...)` calls, for the prompt and for later tokens. With `dynamic` set, the later are compiled."""
    parameters = inspect.signature(model.forward).parameters

    def step(tokens: torch.Tensor, positions: torch.Tensor, cache: Any) -> torch.Tensor:
        extra = {
            name: value for name, value in [("position_ids", positions), ("logits_to_keep", 1)] if name in parameters
        }
        return model(tokens, cache=cache, use_cache=True, **extra).logits[:, -1].argmax(-1)

    if dynamic is None:
        return step, step
    # Dynamo keeps its graphs on the code object, so each contender needs its own.
    step.__code__ = step.__code__.replace(co_name=f"step_{dynamic}")
    # Not before its first use: torch.compile imports the compiler, which is part of some contender's wait.
    compiled = functools.cache(lambda: torch.compile(step, dynamic=dynamic))
    return step, lambda *args: compiled()(*args)


def _loop(first: Step, later: Step, ids: torch.Tensor, cache: Any) -> Steps:
    positions = torch.arange(ids.shape[1], device=ids.device)[None]
    token = first(ids, positions, cache)
    while True:
        yield token, lambda: cache
        positions = positions[:, -1:] + 1
        token = later(token[:, None], positions, cache)
