"""Names a model by what it computes, so that another process can tell that it has the same one."""

from collections.abc import Iterator
from typing import Any

import torch
import transformers
import xxhash

from cachekit.model.identity import Stamp, attributes_of, config_facts, digest, weights_digests

_SCALARS = (bool, int, float, str, bytes, type(None))
_NOT_CONTENT = ("name_or_path", "rope_deltas")  # where it came from, and what its last forward left


def devices_of(model: Any, first: torch.device) -> tuple[torch.device, ...]:
    """In an order that is the same for a worker that has other GPUs of its own."""
    found = [torch.device("cpu"), first, *(weight.device for weight in model.parameters() if not weight.is_meta)]
    return tuple(dict.fromkeys(found))


def content_of(model: Any, stamp: Stamp, devices: tuple[torch.device, ...]) -> str:
    """It covers more than `settings_of`, which may take for granted what no one changes on a live model."""
    places = {device: (place, device.type) for place, device in enumerate(devices)}
    weights = [(name, own.shape, own.dtype, places.get(own.device)) for name, own in model.named_parameters()]
    is_plain = all(type(weight) is torch.nn.Parameter for weight in model.parameters())
    facts = [
        transformers.__version__,  # a release may lay out a model's keys otherwise
        stamp.content,
        weights,
        is_plain or next(weights_digests(model)),
        sorted(config_facts(model.config).items()),
        model.config._attn_implementation,
        list(_settings(model)),
    ]
    return xxhash.xxh3_128_hexdigest(repr(facts).encode())


def _settings(model: Any) -> Iterator[Any]:
    for module in model.modules():
        yield type(module).__module__, type(module).__qualname__
        # A whole model's lists and dicts say how it was loaded.
        kinds = (*_SCALARS, torch.Tensor) if isinstance(module, transformers.PreTrainedModel) else object
        found = {name: _described(value) for name, value in attributes_of(module) if isinstance(value, kinds)}
        yield sorted((name, value) for name, value in found.items() if value is not None and name not in _NOT_CONTENT)


def _described(value: Any) -> Any:
    """The same in every process. None for an object that cannot be told from another."""
    if isinstance(value, torch.Tensor):
        return None if value.is_meta else (value.shape, value.dtype, digest(value))
    if isinstance(value, dict):
        return sorted(repr((_described(key), _described(item))) for key, item in value.items())
    if isinstance(value, list | tuple):
        return list(map(_described, value))
    return value if isinstance(value, _SCALARS) else getattr(value, "__qualname__", None)
