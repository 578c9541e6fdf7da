"""Compiles a function in this process, into one graph."""

from collections.abc import Callable
from itertools import count
from types import FunctionType
from typing import Any

import torch
from transformers import CompileConfig

from cachekit.graphs.ops import without_unused
from cachekit.graphs.products import speed_up_products

_numbers = count()


def inductor_options(config: CompileConfig) -> dict[str, Any]:
    import torch._inductor

    options = {**torch._inductor.list_mode_options(config.mode or "default"), **(config.options or {})}
    # The operators find their pages in Python, so only Replay, which fixes their tables, can capture them.
    return {**options, "triton.cudagraphs": False}


def compiled(function: Callable[..., Any], config: CompileConfig) -> Callable[..., Any]:
    # Dynamo keeps graphs, and a limit on their number, with the code object. Each function gets its own.
    name = f"cachekit_graph_{next(_numbers)}"
    entry = FunctionType(function.__code__.replace(co_name=name), function.__globals__, name)
    settings: dict[str, Any] = {"fullgraph": True, "dynamic": bool(config.dynamic)}
    if config.backend != "inductor":
        mode = None if config.mode == CompileConfig.mode else config.mode
        backend = torch._dynamo.lookup_backend(config.backend)

        def other(module: Any, inputs: Any, **given: Any) -> Any:
            return backend(without_unused(module), inputs, **given)

        return torch.compile(entry, backend=other, mode=mode, options=config.options, **settings)
    options = inductor_options(config)

    def inductor(module: Any, inputs: Any) -> Any:
        return torch._inductor.compile(speed_up_products(module), inputs, options)

    return torch.compile(entry, backend=inductor, **settings)
