"""Rewrites a graph's linear layers for the few rows of a step on a CPU, where torch's BLAS is slow."""

from typing import Any

import torch
from torch.fx import GraphModule, Node

from cachekit.kernels.products import FEW_ROWS, kernel_pays, reads_one_stream

aten = torch.ops.aten
_LINEAR = (torch.nn.functional.linear, aten.linear.default)
_PLAIN = ("Tensor", "Parameter", "FakeTensor")


def speed_up_products(module: GraphModule) -> GraphModule:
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
