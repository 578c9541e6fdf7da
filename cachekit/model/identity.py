"""Tells whether cached tokens were computed by this model, with these weights."""

import copy
import json
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from types import BuiltinFunctionType, FunctionType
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
_AUTOCAST_DEVICES = ("cpu", "cuda", "mps", "xpu")
_LARGE = 2**18  # values in a tensor that is worth handing to another thread
_ROW = 1024  # 8-byte words


@dataclass(frozen=True)
class Stamp:
    """One model object with one set of weights."""

    model: "weakref.ref[Any] | None"  # None once pickled
    weights: str
    content: str = field(default="", compare=False)  # the same for an equal model, in any process

    def __reduce__(self) -> tuple[Any, ...]:
        return Stamp, (None, self.weights)

    def allows(self, now: "Stamp | None") -> bool:
        """Whether tokens with this stamp may be continued under `now`."""
        return now is not None and self.weights == now.weights and self.model in (None, now.model)


def stamp_of(model: Any) -> Stamp:
    """Reads every weight, which takes about as long as a decode step. A write through `.data` shows in no other way."""
    devices = sorted({*_AUTOCAST_DEVICES, model.device.type} - {"meta"})
    autocast = [(device, torch.get_autocast_dtype(device)) for device in devices if torch.is_autocast_enabled(device)]
    weights = [weight for weight in model.parameters() if not weight.is_meta]
    # Quantized weights may repack themselves in their first forward.
    special = [id(weight) for weight in weights if type(weight) is not torch.nn.Parameter]
    plain = [weight for weight in weights if type(weight) is torch.nn.Parameter]
    facts = model.training, autocast, _adapter_switches(model), list(map(digest, _offloaded_weights(model)))
    content = _contents(plain, facts)
    return Stamp(weakref.ref(model), _contents((), (content, special, _layouts(plain))), content)


def _offloaded_weights(model: Any) -> Iterator[torch.Tensor]:
    """Those that accelerate keeps apart, and brings in for each forward."""
    for module in model.modules():
        hook = vars(module).get("_hf_hook")
        for own in getattr(hook, "hooks", [hook]):
            if getattr(own, "offload", False):
                weights = module.named_parameters(recurse=own.place_submodules)
                yield from (own.weights_map[name] for name, weight in weights if weight.is_meta)


def settings_of(model: Any) -> str:
    """What shapes a model's keys besides its stamp: buffers, quantized weights, its config and its modules' settings.

    A forward may change some of these, so a difference is ground for a miss but not for a refusal.
    """
    tensors = [weight for weight in model.parameters() if type(weight) is not torch.nn.Parameter]
    facts: list[Any] = [config_facts(model.config), model.config._attn_implementation]
    for module in model.modules():
        for name, value in attributes_of(module):
            if isinstance(value, bool | int | float | str | Enum | torch.dtype):
                facts.append((name, value))
            elif name != "forward" and isinstance(value, FunctionType | BuiltinFunctionType | partial):
                facts.append((name, id(value), getattr(value, "__name__", None)))  # such as an activation
            elif name in module._buffers and value is not None:
                tensors.append(value)
        facts.append(type(module))
    tensors = [tensor for tensor in tensors if not tensor.is_meta]
    return _contents(tensors, (facts, _layouts(tensors)))


def attributes_of(module: Any) -> Iterator[tuple[str, Any]]:
    """The public ones, and the buffers."""
    own = vars(module)
    # These follow the length of the last forward, and are made anew from their original.
    rope = str(own.get("rope_type"))
    passing = ("inv_freq", "max_seq_len_cached", "attention_scaling") if "dynamic" in rope or "long" in rope else ()
    for name, value in [*own.items(), *own["_buffers"].items()]:
        if not (name.startswith("_") or (name.endswith(passing) and "original" not in name)):
            yield name, value


def _contents(tensors: Sequence[torch.Tensor], facts: Any) -> str:
    threads = torch.get_num_threads()
    with ThreadPoolExecutor(threads) as pool:  # xxhash lets go of the interpreter's lock
        large = {id(t): pool.submit(digest, t) for t in tensors if threads > 1 and t.is_cpu and t.numel() > _LARGE}
        digests = [
            large[id(t)].result() if id(t) in large else digest(t, None if t.is_cpu else word_sums) for t in tensors
        ]
    return xxhash.xxh3_128_hexdigest(b"".join(digests) + repr(facts).encode())


def _layouts(tensors: Sequence[torch.Tensor]) -> list[Any]:
    return [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]


def word_sums(data: torch.Tensor) -> torch.Tensor:
    """Shrinks bytes where they lie, as copying all weights off a device would take seconds.

    The sums of a table's rows and of its columns show any edit, and any swap of values too.
    """
    whole = len(data) // (8 * _ROW) * 8 * _ROW
    table = (data.clone() if data.storage_offset() % 8 else data)[:whole].view(torch.int64).view(-1, _ROW)
    return torch.cat([table.sum(0).view(torch.uint8), table.sum(1).view(torch.uint8), data[whole:]])


def _adapter_switches(model: Any) -> list[list[Any]]:
    adapted = [vars(module) for module in model.modules() if "_disable_adapters" in vars(module)]
    return [[own.get(name) for name in ADAPTER_SWITCHES] for own in adapted]


def rank_of(model: Any) -> list[int]:
    """This process's rank and their number, for a model that is split across ranks."""
    return [torch.distributed.get_rank(), torch.distributed.get_world_size()] if is_sharded(model) else [0, 1]


def digest(tensor: torch.Tensor, shrink: Callable[[torch.Tensor], torch.Tensor] | None = None) -> bytes:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) and hasattr(tensor, "__tensor_flatten__"):
        inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        return b"".join(digest(item, shrink) for item in inner if isinstance(item, torch.Tensor))
    data = tensor.detach().as_subclass(torch.Tensor).contiguous().reshape(-1).view(torch.uint8)
    return xxhash.xxh3_128_digest((shrink(data) if shrink else data).cpu().numpy().data)


def weights_digests(model: Any) -> Iterator[str]:
    """Of the weights as they are, and as they will be after a forward if that changes them."""
    if not any(map(_repacks, model.modules())):
        yield _weights_digest(model)
    else:
        yield from (_weights_digest(_with_own_weights(model, used)) for used in (False, True))


def _repacks(module: Any) -> bool:
    """bitsandbytes repacks 4-bit weights in their first forward on some CPUs. `state_dict` then scrambles them."""
    return bool(vars(module).get("support_avx512bf16_for_cpu")) and module.weight.is_cpu


def _with_own_weights(module: Any, used: bool) -> Any:
    """A twin that shares all but the weights that repack themselves."""
    twin = object.__new__(type(module))
    children = {name: _with_own_weights(own, used) for name, own in module._modules.items() if own is not None}
    vars(twin).update(vars(module), _modules=children, _parameters=dict(module._parameters))
    if _repacks(module):
        twin._parameters = copy.deepcopy(module._parameters)
        if used:
            type(twin).forward(twin, torch.zeros(1, twin.in_features, device="cpu"))
    return twin


def _weights_digest(model: Any) -> str:
    """Covers every byte of every weight. Of its name only the numbers count, as transformers renames weights."""
    known: dict[int, bytes] = {}  # tied weights are read once
    found, weights = set(), model.state_dict(keep_vars=True)
    for name, tensor in weights.items():
        if isinstance(tensor, torch.Tensor):
            if id(tensor) not in known:
                known[id(tensor)] = digest(_offloaded(model, name) if tensor.is_meta else tensor)
            found.add(".".join(filter(str.isdecimal, name.split("."))).encode() + known[id(tensor)])
    digests = sorted(found)
    switches = _adapter_switches(model)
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
