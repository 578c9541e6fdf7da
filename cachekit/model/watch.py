"""Notices when a model is no longer the one that a graph was made from."""

from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch.nn.modules import module as torch_module

ADAPTER_SWITCHES = ("_active_adapter", "_disable_adapters", "merged_adapters", "scaling")


class Reading(NamedTuple):
    structure: int  # changes with the modules, their hooks and their adapters
    addresses: int  # changes when a weight is replaced or moved
    training: bool
    hooked: bool  # someone's code runs in each forward


class Watch:
    """Read before every step, so all its loops run in C."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self._scan()

    def _scan(self) -> None:
        modules = list(self.model.modules())
        self.attributes = list(map(vars, modules))
        self.adapters = [own for own in self.attributes if "_disable_adapters" in own]
        hooks = [own[name] for own in self.attributes for name in ("_forward_hooks", "_forward_pre_hooks")]
        hooks += [torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks]
        self.members = [*(own["_modules"] for own in self.attributes), *hooks]
        self.weights = [own[name] for own in self.attributes for name in ("_parameters", "_buffers")]
        self.configs = list({id(m.config): m.config for m in modules if hasattr(m, "config")}.values())
        # transformers leaves hooks of its own behind, which do nothing unless hidden states are asked for.
        self.hooked = any(not str(getattr(hook, "__module__", "")).startswith("transformers.") for hook in _all(hooks))
        self.identities = tuple(map(id, _all(self.members)))

    def read(self) -> Reading:
        if tuple(map(id, _all(self.members))) != self.identities:
            self._scan()
        forwards = tuple(id(own["forward"]) for own in self.attributes if "forward" in own)
        switches = repr([[own.get(name) for name in ADAPTER_SWITCHES] for own in self.adapters])
        attention = tuple(vars(config).get("_attn_implementation_internal") for config in self.configs)
        weights = [weight for weight in _all(self.weights) if weight is not None]
        return Reading(
            hash((self.identities, forwards, switches, attention)),
            hash((*map(id, weights), *map(torch.Tensor.data_ptr, weights))),
            any(map(itemgetter("training"), self.attributes)),
            self.hooked,
        )


def _all(dicts: list[Any]) -> Any:
    return chain.from_iterable(map(dict.values, dicts))
