"""Describes a module's attributes by value, in words that are the same in every process."""

import json
from collections.abc import Iterator
from enum import Enum
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch
import transformers

from cachekit.model.digests import digest

SCALARS = (bool, int, float, str, bytes, type(None))
_DEEPEST = 8  # objects within objects
# Config keys that describe where a model came from or what it returns, not what it computes.
_INCIDENTAL = frozenset(
    "architectures dtype torch_dtype transformers_version use_cache return_dict output_attentions "
    "output_hidden_states auto_map id2label label2id bos_token_id eos_token_id pad_token_id".split()
)


class Nameless(Exception):
    """The model holds an object that another process could not tell from a different one."""


def attributes_of(module: Any) -> dict[str, Any]:
    """The public attributes and the buffers that shape its results."""
    own = vars(module)
    # These follow the length of the last forward, and are made anew from their original.
    rope = str(own.get("rope_type"))
    passing = ("inv_freq", "max_seq_len_cached", "attention_scaling") if "dynamic" in rope or "long" in rope else ()
    # A whole model's other attributes say how it was loaded, and how it generates.
    kinds = (*SCALARS, torch.Tensor) if isinstance(module, transformers.PreTrainedModel) else object
    return {
        name: value
        for name, value in [*own.items(), *own["_buffers"].items()]
        if not name.startswith("_") and value is not None and isinstance(value, kinds)
        if name not in ("name_or_path", "rope_deltas") and not (name.endswith(passing) and "original" not in name)
    }


def config_facts(config: Any) -> dict[str, Any]:
    """The settings that shape results, flattened to "section.key"."""

    def flatten(values: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for key, value in values.items():
            if not key.startswith("_") and key not in _INCIDENTAL:
                yield from flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]

    return dict(flatten(json.loads(config.to_json_string(use_diff=False)), ""))


class Describer:
    """The store's folder names its entries by these descriptions, so their form must not change."""

    def describe(self, value: Any, within: tuple[int, ...] = ()) -> Any:
        """`within` are the objects that hold it."""
        if isinstance(value, (*SCALARS, Enum, torch.dtype)):
            return repr(value)
        if isinstance(value, type):
            return value.__module__, value.__qualname__
        if isinstance(value, torch.device):
            return value.type
        if isinstance(value, torch.nn.Module | transformers.PreTrainedConfig) or id(value) in within:
            return self.describe(type(value))  # these are described in their own places
        if len(within) > _DEEPEST:
            raise Nameless(f"it holds a {type(value).__name__} too deep inside other objects")
        self.meet(value)
        inner = partial(self.describe, within=(*within, id(value)))
        if isinstance(value, dict | set | frozenset):
            return sorted(map(repr, map(inner, value.items() if isinstance(value, dict) else value)))
        if isinstance(value, list | tuple):
            return [self.describe(item, within) if isinstance(value, tuple) else inner(item) for item in value]
        if isinstance(value, torch.Tensor):
            own = None if type(value) in (torch.Tensor, torch.nn.Parameter) else vars(value)
            return value.shape, value.dtype, self.data(value), type(value).__name__, inner(own)
        return inner(type(value)), inner(_contents(value))

    def meet(self, value: Any) -> None:
        """Called for each container, tensor and object on the way."""

    def data(self, tensor: torch.Tensor) -> bytes | None:
        return None if tensor.is_meta else digest(tensor)


def _contents(value: Any) -> Any:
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
    if hasattr(value, "__dict__") and not isinstance(value, torch.ScriptObject):
        return vars(value)
    if " at 0x" not in (text := repr(value)) and not hasattr(value, "__dict__"):
        return text
    raise Nameless(f"it holds a {type(value).__name__}, whose contents cannot be read")
