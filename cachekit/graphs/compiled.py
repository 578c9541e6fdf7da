"""Compiles a function in this process, into one graph whose linear layers suit the few rows of a step."""

from collections.abc import Callable
from itertools import count
from types import FunctionType
from typing import Any

import torch
from torch.fx import GraphModule, Node
from transformers import CompileConfig

from cachekit.graphs.ops import without_unused
from cachekit.kernels.products import FEW_ROWS, kernel_pays, reads_one_stream

_numbers = count()
aten = torch.ops.aten
_LINEAR = (torch.nn.functional.linear, aten.linear.default)
_PLAIN = ("Tensor", "Parameter", "FakeTensor")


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


def speed_up_products(module: GraphModule) -> GraphModule:
    """On a CPU, where torch's BLAS is slow for few rows."""
    for node in module.graph.nodes:
        if node.target in _LINEAR and not node.kwargs:
            input, weight, output = map(_example, (*node.args[:2], node))
            plain = type(weight).__name__ in _PLAIN and weight.ndim == 2 and weight.is_contiguous()
            if not (plain and input.is_cpu and input.dtype == weight.dtype == output.dtype):
                continue
            rows = input.numel() // input.shape[-1]
            if isinstance(rows, int) and rows == 1:
                _as_sum(node, input.dtype, weight.shape[0])
            elif kernel_pays(input.dtype, rows if isinstance(rows, int) else FEW_ROWS):
                node.target, node.args = torch.ops.cachekit.linear.default, (*node.args, None)[:3]
    module.recompile()
    return module


def _as_sum(node: Node, dtype: torch.dtype, outputs: int) -> None:
    """Inductor turns this into one pass over the weights, fused with what comes before and after.

    It sums a matrix's halves in one loop, and a core reads two streams faster than one. More compile too slowly.
    """
    call, wide = node.graph.call_function, torch.promote_types(dtype, torch.float32)
    halved = isinstance(outputs, int) and outputs % 2 == 0 and not reads_one_stream(dtype)
    with node.graph.inserting_before(node):
        input, weight, *bias = (call(aten.to.dtype, (part, wide)) for part in node.args if part is not None)
        input, parts = call(aten.unsqueeze.default, (input, -2)), [weight]
        if halved:
            parts = [call(aten.slice.Tensor, (weight, 0, start, start + outputs // 2)) for start in (0, outputs // 2)]
        sums = [call(aten.sum.dim_IntList, (call(aten.mul.Tensor, (input, part)), [-1])) for part in parts]
        total = call(aten.cat.default, (sums, -1)) if halved else sums[0]
        node.target, node.args = aten.to.dtype, (call(aten.add.Tensor, (total, *bias)) if bias else total, dtype)


def _example(node: Any) -> Any:
    return node.meta["example_value"] if "example_value" in node.meta else node.meta["val"]
