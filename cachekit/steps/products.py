"""Rewrites a graph's linear layers for the few rows of a step on a CPU."""

from typing import Any

import torch
from torch.fx import GraphModule, Node

from cachekit.kernels.compiler import processor
from cachekit.kernels.products import MAX_ROWS

_LINEAR = (torch.nn.functional.linear, torch.ops.aten.linear.default)
_PLAIN = ("Tensor", "Parameter", "FakeTensor")


def speed_up_products(module: GraphModule) -> GraphModule:
    for node in module.graph.nodes:
        if node.target in _LINEAR and not node.kwargs and processor():
            input, weight = map(_example, node.args[:2])
            rows = input.numel() // input.shape[-1]
            plain = type(weight).__name__ in _PLAIN and input.dtype == weight.dtype == _example(node).dtype
            if plain and input.is_cpu and weight.ndim == 2 and (isinstance(rows, torch.SymInt) or rows <= MAX_ROWS):
                node.target, node.args = torch.ops.cachekit.linear.default, (*node.args, None)[:3]
                if __import__("os").environ.get("SUM"):
                    with module.graph.inserting_before(node):
                        a = torch.ops.aten; c = module.graph.call_function
                        x, w, b = node.args
                        f = lambda t: c(a.to.dtype, (t, torch.float32))
                        y = c(a.sum.dim_IntList, (c(a.mul.Tensor, (c(a.unsqueeze.default, (f(x), -2)), f(w))), [-1]))
                        if b is not None: y = c(a.add.Tensor, (y, b))
                        node.target, node.args = a.to.dtype, (y, input.dtype)
    module.recompile()
    return module


def _example(node: Node) -> Any:
    return node.meta["example_value"] if "example_value" in node.meta else node.meta["val"]
