"""Checks before each step that a model's tensors still have their memory, which a graph reads without asking."""

import weakref
from collections.abc import Hashable, Iterable, Iterator
from operator import call, ge
from typing import Any

import torch

from cachekit.kernels.storage import bytes_needed, freed

# By model: its version, weak references to its storages, and the bytes that each must have.
_known: "weakref.WeakKeyDictionary[Any, tuple[Hashable, list[Any], list[int]]]" = weakref.WeakKeyDictionary()


def require_weights(model: Any, version: Hashable) -> None:
    """`version` changes when one of the model's tensors is replaced. Until then the loops run in C."""
    if (known := _known.get(model)) and known[0] == version:
        storages = list(map(call, known[1]))
        if None not in storages and all(map(ge, map(torch.UntypedStorage.nbytes, storages), known[2])):
            return
    tensors = list(_tensors(value for module in model.modules() for value in vars(module).values()))
    storages, sizes = [tensor.untyped_storage() for tensor in tensors], list(map(bytes_needed, tensors))
    for tensor, storage, size in zip(tensors, storages, sizes, strict=True):
        if storage.nbytes() < size:
            raise freed(tensor)
    _known[model] = version, list(map(weakref.ref, storages)), sizes


def _tensors(values: Iterable[Any], depth: int = 3) -> Iterator[torch.Tensor]:
    """Those among `values` and their containers. `depth` ends the walk in one that holds itself."""
    for value in values:
        if isinstance(value, dict | list | tuple):
            if value and depth:
                yield from _tensors(value.values() if isinstance(value, dict) else value, depth - 1)
        elif isinstance(value, torch.Tensor):
            if hasattr(value, "__tensor_flatten__"):  # a quantized weight keeps its numbers in other tensors
                yield from _tensors([getattr(value, name) for name in value.__tensor_flatten__()[0]], depth)
            elif value.layout is torch.strided and not (value.is_nested or torch.nn.parameter.is_lazy(value)):
                yield value
