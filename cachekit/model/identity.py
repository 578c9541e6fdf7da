"""Tells whether cached tokens were computed by this model, with these weights."""

import json
import weakref
from dataclasses import dataclass
from typing import Any

import torch
import xxhash

from cachekit.model.watch import ADAPTER_SWITCHES
from cachekit.model.wrappers import is_sharded

# Config keys that describe where a model came from or what it returns, not what it computes.
_INCIDENTAL = frozenset(
    "architectures dtype torch_dtype transformers_version use_cache return_dict output_attentions "
    "output_hidden_states auto_map id2label label2id bos_token_id eos_token_id pad_token_id".split()
)


@dataclass(frozen=True)
class Stamp:
    """Valid within one process, and cheap enough to take for each prompt."""

    model: "weakref.ref[Any]"
    weights: str


def stamp_of(model: Any) -> Stamp:
    facts: list[Any] = [model.training, torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")]
    samples = []
    for module in model.modules():
        if "_disable_adapters" in vars(module):
            facts.append([vars(module).get(name) for name in ADAPTER_SWITCHES])
        for weight in module._parameters.values():
            if type(weight) is torch.nn.Parameter and not weight.is_meta:
                facts.append((weight.data_ptr(), 0 if weight.is_inference() else weight._version))
                # A write through `.data` leaves the version as it was.
                if weight.is_contiguous() and weight.is_floating_point():
                    samples.append(weight.detach().view(-1)[:: weight.numel() // 4 + 1].float())
            elif weight is not None and not weight.is_meta:
                facts.append(id(weight))
    facts.append(torch.cat([sample.to(samples[0].device) for sample in samples]).tolist() if samples else None)
    return Stamp(weakref.ref(model), xxhash.xxh3_64_hexdigest(repr(facts).encode()))


def rank_of(model: Any) -> list[int]:
    """This process's rank and their number, for a model that is split across ranks."""
    return [torch.distributed.get_rank(), torch.distributed.get_world_size()] if is_sharded(model) else [0, 1]


def digest(tensor: torch.Tensor) -> bytes:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) and hasattr(tensor, "__tensor_flatten__"):
        inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        return b"".join(digest(item) for item in inner if isinstance(item, torch.Tensor))
    data = tensor.detach().as_subclass(torch.Tensor).cpu().contiguous()
    return xxhash.xxh3_128_digest(data.reshape(-1).view(torch.uint8).numpy().data)


def weights_digest(model: Any) -> str:
    """Covers every byte of every weight. Of its name only the numbers count, as transformers renames weights."""
    known: dict[int, bytes] = {}  # tied weights are read once
    found, weights = set(), model.state_dict(keep_vars=True)
    for name, tensor in weights.items():
        if isinstance(tensor, torch.Tensor):
            if id(tensor) not in known:
                known[id(tensor)] = digest(_offloaded(model, name) if tensor.is_meta else tensor)
            found.add(".".join(filter(str.isdecimal, name.split("."))).encode() + known[id(tensor)])
    digests = sorted(found)
    switches = [
        [vars(module).get(name) for name in ADAPTER_SWITCHES]
        for module in model.modules()
        if "_disable_adapters" in vars(module)
    ]
    return xxhash.xxh3_128_hexdigest(b"".join(digests) + (repr(switches).encode() if switches else b""))


def _offloaded(model: Any, name: str) -> torch.Tensor:
    from accelerate.utils import align_module_device  # only accelerate leaves a working model's weights on meta

    home, _, own = name.rpartition(".")
    with align_module_device(module := model.get_submodule(home), "cpu"):
        return getattr(module, own).detach()


def config_facts(config: Any) -> dict[str, Any]:
    """The settings that shape results, flattened to "section.key"."""

    def flatten(values: dict[str, Any], prefix: str) -> dict[str, Any]:
        facts: dict[str, Any] = {}
        for key, value in values.items():
            if not key.startswith("_") and key not in _INCIDENTAL:
                facts |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        return facts

    return flatten(json.loads(config.to_json_string(use_diff=False)), "")
