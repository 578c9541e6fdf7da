"""Calls a layer's compiled graph without dynamo, whose guards take a fifth of a small model's step on a CPU."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class GraphCall(NamedTuple):
    graph: Callable[..., Any]
    inputs: tuple[Any, ...]
    outputs: Any


class Shortcut(NamedTuple):
    """How dynamo called a graph for one layer, and what it made of the outputs."""

    graph: Callable[..., Any]
    inputs: list[Any]  # the layer's weights and its index, with None for each of the step's tensors
    taken: list[tuple[int, int]]  # a place among `inputs`, and the step's tensor that goes there
    results: int | tuple[int | None, ...]  # places among the outputs

    def __call__(self, tensors: list[torch.Tensor]) -> Any:
        inputs = self.inputs.copy()
        for place, index in self.taken:
            inputs[place] = tensors[index]
        outputs = self.graph(*inputs)
        if isinstance(self.results, int):
            return outputs[self.results]
        return tuple([None if place is None else outputs[place] for place in self.results])


def shortcut_of(call: GraphCall, module: Any, tensors: list[torch.Tensor], result: Any) -> Shortcut | None:
    """For a call of `module` with these `tensors`. None unless all of the graph's inputs and outputs are explained."""
    given, made = ({id(t): index for index, t in enumerate(own)} for own in (tensors, call.outputs))
    weights = {*map(id, module.parameters()), *map(id, module.buffers())}
    if not all(type(value) is int or id(value) in weights or id(value) in given for value in call.inputs):
        return None
    if not all(value is None or id(value) in made for value in (result if type(result) is tuple else [result])):
        return None
    return Shortcut(
        call.graph,
        [None if id(value) in given else value for value in call.inputs],
        [(place, given[id(value)]) for place, value in enumerate(call.inputs) if id(value) in given],
        tuple(made.get(id(value)) for value in result) if type(result) is tuple else made[id(result)],
    )
