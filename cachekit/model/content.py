"""Names a model by what it computes, so that another process can tell that it has the same one."""

from collections.abc import Iterator
from enum import Enum
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch
import transformers
import xxhash

from cachekit.model.identity import Stamp, attributes_of, config_facts, digest, weights_digests

_SCALARS = (bool, int, float, str, bytes, type(None))
_NOT_CONTENT = ("name_or_path", "rope_deltas")  # where it came from, and what its last forward left
_DEEPEST = 8  # objects within objects


class Nameless(Exception):
    """The model holds an object that another process could not tell from a different one."""


def devices_of(model: Any, first: torch.device) -> tuple[torch.device, ...]:
    """In an order that is the same for a worker that has other GPUs of its own."""
    found = [torch.device("cpu"), first, *(weight.device for weight in model.parameters() if not weight.is_meta)]
    return tuple(dict.fromkeys(found))


def content_of(model: Any, stamp: Stamp, devices: tuple[torch.device, ...]) -> str:
    """It covers more than `settings_of`, which may take for granted what no one changes on a live model."""
    places = {device: (place, device.type) for place, device in enumerate(devices)}
    weights, special = [], False
    for name, own in model.named_parameters():
        is_special = type(own) is not torch.nn.Parameter  # quantized, as a rule, and so left out of the stamp
        weights.append((name, own.shape, own.dtype, places.get(own.device), is_special and _described(own)))
        special |= is_special
    facts = [
        transformers.__version__,  # a release may lay out a model's keys otherwise
        stamp.content,
        weights,
        special and next(weights_digests(model)),
        sorted(config_facts(model.config).items()),
        model.config._attn_implementation,
        list(_settings(model)),
    ]
    return xxhash.xxh3_128_hexdigest(repr(facts).encode())


def _settings(model: Any) -> Iterator[Any]:
    for module in model.modules():
        yield _described(type(module))
        # A whole model's other attributes say how it was loaded, and how it generates.
        kinds = (*_SCALARS, torch.Tensor) if isinstance(module, transformers.PreTrainedModel) else object
        found = {name: own for name, own in attributes_of(module) if isinstance(own, kinds) and own is not None}
        yield _described({name: own for name, own in found.items() if name not in _NOT_CONTENT})


def _described(value: Any, within: tuple[int, ...] = ()) -> Any:
    """The same in every process. `within` are the objects that hold it."""
    if isinstance(value, (*_SCALARS, Enum, torch.dtype)):
        return repr(value)
    if isinstance(value, type):
        return value.__module__, value.__qualname__
    if isinstance(value, torch.device):
        return value.type
    if isinstance(value, torch.nn.Module | transformers.PreTrainedConfig) or id(value) in within:
        return _described(type(value))  # these are described in their own places
    if len(within) > _DEEPEST:
        raise Nameless(f"it holds a {type(value).__name__} too deep inside other objects")
    inner = partial(_described, within=(*within, id(value)))
    if isinstance(value, dict | set | frozenset):
        return sorted(map(repr, map(inner, value.items() if isinstance(value, dict) else value)))
    if isinstance(value, list | tuple):
        return [_described(item, within if isinstance(value, tuple) else (*within, id(value))) for item in value]
    if isinstance(value, torch.Tensor):
        data = None if value.is_meta else digest(value)
        return value.shape, value.dtype, data, type(value).__name__, inner(_own_attributes(value))
    return inner(type(value)), inner(_parts(value))


def _own_attributes(tensor: torch.Tensor) -> Any:
    return None if type(tensor) in (torch.Tensor, torch.nn.Parameter) else vars(tensor)


def _parts(value: Any) -> Any:
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, FunctionType):
        closure = tuple(cell.cell_contents for cell in value.__closure__ or ())
        return value.__module__, value.__qualname__, value.__code__, value.__defaults__, closure
    if isinstance(value, CodeType):
        return value.co_code, value.co_consts, value.co_names
    if hasattr(value, "__qualname__") or isinstance(value, type(torch)):  # a built-in function, or a Python module
        return getattr(value, "__module__", None), value.__name__
    if " at 0x" not in (text := repr(value)) and not hasattr(value, "__dict__"):
        return text
    if hasattr(value, "__dict__") and not isinstance(value, torch.ScriptObject):
        return vars(value)
    raise Nameless(f"it holds a {type(value).__name__}, whose contents cannot be read")
