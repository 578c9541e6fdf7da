"""Gives each row of a forward its own LoRA adapter. The model's active adapter stays as it is."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from cachekit.errors import CacheError
from cachekit.hf.module_calls import taken_over
from cachekit.model.adapters import Adapter, Adapters, Names


class Mix(NamedTuple):
    """A graph holds the `adapters`, and takes each row's place among them as an input."""

    adapters: tuple[Names, ...]
    places: list[int]


def mix_of(model: Adapters, rows: Sequence[Adapter | None]) -> Mix | None:
    """None if the model's own forward will do."""
    wanted = [(model.active or ()) if own is None else own.names for own in rows]
    if not any(rows) or (set(wanted) == {model.active} and model.by_row is None):
        return None
    check_adapters(model, adapters := tuple(sorted(set(wanted))))
    return Mix(adapters, list(map(adapters.index, wanted)))


def check_adapters(model: Adapters, adapters: Sequence[Names]) -> None:
    if model.why_fixed:
        raise CacheError(f"A request cannot have an adapter of its own, as {model.why_fixed}. Leave out adapter.")
    for name in {name for names in adapters for name in names} - model.loaded:
        raise CacheError(f"The model has no adapter {name!r}. Load it, or pass one of {sorted(model.loaded)}.")


def mixing(adapters: tuple[Names, ...], places: torch.Tensor) -> AbstractContextManager[None]:
    masks = [places == place for place in range(1, len(adapters))]

    def forward_of(module: Any) -> Callable[..., Any] | None:
        return partial(_forward, module, adapters, masks) if "_disable_adapters" in vars(module) else None

    return taken_over(forward_of=forward_of)


def _forward(layer: Any, adapters: tuple[Names, ...], masks: list[torch.Tensor], *args: Any, **kwargs: Any) -> Any:
    """PEFT's own forward runs on all rows for each adapter, and each row takes its own result."""
    shared: dict[str, Any] = {}
    if masks and "base_layer" in layer._modules:  # with one cast of the input, the adapters' first products are joined
        shared = {"base_layer": _Once(layer.base_layer), "_cast_input_dtype": cache(layer._cast_input_dtype)}
    results = (type(layer).forward(_switched(layer, names, shared), *args, **kwargs) for names in adapters)
    output = next(results)
    for mask, own in zip(masks, results, strict=True):
        mask = mask[:, None].expand(-1, len(own) // len(mask))  # some models flatten their rows' tokens
        output = torch.where(mask.reshape(len(own), *[1] * (own.ndim - 1)).to(own.device), own, output)
    return output


def _switched(layer: Any, names: Names, shared: dict[str, Any]) -> Any:
    """A twin with those adapters active. What keeps a whole module for each adapter lists those that it has."""
    twin, own = object.__new__(type(layer)), [name for name in names if name in vars(layer).get("_adapters", names)]
    vars(twin).update(vars(layer), _active_adapter=own, _disable_adapters=not own, **shared)
    return twin


class _Once:
    """Stands for a base layer, whose result is the same for all adapters."""

    def __init__(self, layer: Any) -> None:
        self._layer, self._output = layer, None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)

    def __call__(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        output: Any = self._layer(*args, **kwargs) if self._output is None else self._output
        self._output = output
        return output.clone()  # some of PEFT's layers add to it in place
