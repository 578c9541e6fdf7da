"""Reads tensors and weights, every byte of them, into short digests."""

import copy
import ctypes
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np
import torch
import xxhash

from cachekit.model.storage import PLAIN, has_address, is_plain, require_contiguous_storage, require_storage

ADAPTER_SWITCHES = ("_active_adapter", "_disable_adapters", "merged_adapters", "scaling")
_LARGE = 2**18  # values in a tensor that is worth handing to another thread
_ROW = 1024  # 8-byte words
_REPACKED_ROWS = 32  # that bitsandbytes interleaves


def hashed(*facts: Any) -> str:
    return xxhash.xxh3_128_hexdigest(repr(facts).encode())


def digest(tensor: torch.Tensor) -> bytes:
    return b"".join(_digest(data.cpu()) for data in _bytes_of(tensor))


def digests(tensors: Sequence[torch.Tensor]) -> list[bytes]:
    """As fast as each device allows, so they differ between kinds of device."""
    found: dict[int, bytes] = {}
    for device in {t.device for t in tensors if not t.is_cpu}:
        found |= _on_a_device({id(t): t for t in tensors if t.device == device})
    # Python is slow between two hashes, which empty the processor's caches. So all is made ready first.
    require_contiguous_storage(*(plain := list(filter(_is_large_and_plain, tensors))))
    large = {id(t): (ctypes.c_char * t.nbytes).from_address(t.data_ptr()) for t in plain}
    with suppress(RuntimeError), ThreadPoolExecutor(torch.get_num_threads()) as pool:  # none once Python is exiting
        found |= dict(zip(large, pool.map(xxhash.xxh3_128_digest, large.values()), strict=True))
    return [found.get(id(t)) or digest(t) for t in tensors]


def _on_a_device(tensors: dict[int, torch.Tensor]) -> dict[int, bytes]:
    """One copy brings all their sums to the host, as each copy waits for the device."""
    sums = [(key, word_sums(data)) for key, tensor in tensors.items() for data in _bytes_of(tensor)]
    pieces = [piece for _, own in sums for piece in own]
    arrived, found, start = np.from_dlpack(torch.cat(pieces).cpu()).data if pieces else b"", dict[int, bytes](), 0
    for key, own in sums:
        stop = start + sum(piece.numel() for piece in own)
        found[key], start = found.get(key, b"") + xxhash.xxh3_128_digest(arrived[start:stop]), stop
    return found


def _is_large_and_plain(tensor: torch.Tensor) -> bool:
    return is_plain(tensor) and tensor.is_cpu and tensor.numel() > _LARGE and tensor.is_contiguous()


def _bytes_of(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """A quantized weight may keep its numbers in several tensors."""
    if type(tensor) not in PLAIN and hasattr(tensor, "__tensor_flatten__"):
        for inner in (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]):
            yield from _bytes_of(inner) if isinstance(inner, torch.Tensor) else ()
    elif not torch.nn.parameter.is_lazy(tensor):
        require_storage(tensor)
        tensor = tensor if has_address(tensor) else tensor.to_dense()
        yield tensor.detach().as_subclass(torch.Tensor).contiguous().reshape(-1).view(torch.uint8)


def _digest(data: torch.Tensor) -> bytes:
    # After `.numpy()`, torch would never let the storage be resized again, as FSDP does.
    return xxhash.xxh3_128_digest(np.from_dlpack(data).data)


def word_sums(data: torch.Tensor) -> list[torch.Tensor]:
    """Shrinks bytes where they lie, as copying all weights off a device would take seconds.

    The sums of a table's rows and of its columns show any edit, and any swap of values too.
    """
    whole = len(data) // (8 * _ROW) * 8 * _ROW
    table = (data.clone() if data.storage_offset() % 8 else data)[:whole].view(torch.int64).view(-1, _ROW)
    return [table.sum(0).view(torch.uint8), table.sum(1).view(torch.uint8), data[whole:]]


def offloaded_weights(modules: Iterable[Any]) -> Iterator[torch.Tensor]:
    """Those that accelerate keeps apart, and brings in for each forward."""
    for module in modules:
        hook = vars(module).get("_hf_hook")
        for own in getattr(hook, "hooks", [hook]):
            if getattr(own, "offload", False):
                weights = module.named_parameters(recurse=own.place_submodules)
                yield from (own.weights_map[name] for name, weight in weights if weight.is_meta)


def adapter_switches(model: Any) -> list[list[Any]]:
    adapted = [vars(module) for module in model.modules() if "_disable_adapters" in vars(module)]
    return [[own.get(name) for name in ADAPTER_SWITCHES] for own in adapted]


# The weights as a checkpoint has them, which is the same on every device.


def checkpoint_digest(model: Any, entries: dict[str, bytes] | None = None) -> str:
    """Of all its `entries` and the adapters. Of a name only the numbers count, as transformers renames weights."""
    entries, switches = checkpoint_entries(model) if entries is None else entries, adapter_switches(model)
    found = {".".join(filter(str.isdecimal, name.split("."))).encode() + own for name, own in entries.items()}
    return xxhash.xxh3_128_hexdigest(b"".join(sorted(found)) + (repr(switches).encode() if switches else b""))


def checkpoint_entries(model: Any, after_a_forward: bool = False) -> dict[str, bytes]:
    """The digest of each tensor in its `state_dict`, now or once a forward has repacked them."""
    known: dict[int, bytes] = {}  # tied weights are read once
    twin = _with_own_weights(model, after_a_forward, known) if any(map(repacks, model.modules())) else model
    tensors = {name: own for name, own in twin.state_dict(keep_vars=True).items() if isinstance(own, torch.Tensor)}
    for name, tensor in tensors.items():
        if id(tensor) not in known:
            known[id(tensor)] = digest(_offloaded(model, name) if tensor.is_meta else tensor)
    return {name: known[id(tensor)] for name, tensor in tensors.items()}


def _offloaded(model: Any, name: str) -> torch.Tensor:
    from accelerate.utils import align_module_device  # only accelerate leaves a working model's weights on meta

    home, _, own = name.rpartition(".")
    with align_module_device(module := model.get_submodule(home), "cpu"):
        return getattr(module, own).detach()


def repacks(module: Any) -> bool:
    """bitsandbytes repacks 4-bit weights in their first forward on some CPUs. `state_dict` then scrambles them."""
    return bool(vars(module).get("support_avx512bf16_for_cpu")) and module.weight.is_cpu


def _with_own_weights(module: Any, after_a_forward: bool, known: dict[int, bytes]) -> Any:
    """A twin whose `state_dict` harms nothing. Each repacked weight is a small stand-in, whose digest is `known`."""
    twin = object.__new__(type(module))
    children = {name: _with_own_weights(own, after_a_forward, known) for name, own in module.named_children()}
    shared = {name: children.get(name, own) for name, own in module._modules.items()}
    vars(twin).update(vars(module), _modules=shared, _parameters=dict(module._parameters))
    if repacks(module):
        if after_a_forward:
            twin._parameters = copy.deepcopy(module._parameters)
            type(twin).forward(twin, torch.zeros(1, twin.in_features, device="cpu"))
        if getattr((weight := twin.weight).quant_state, "packing_format_for_cpu", False):
            twin._parameters["weight"] = stand_in = _first_rows(weight)
            known[id(stand_in)] = _unpacked_digest(weight)
    return twin


def _first_rows(weight: Any) -> Any:
    small = copy.copy(weight)
    small.data, small.quant_state = weight.data[:_REPACKED_ROWS].clone(), copy.copy(weight.quant_state)
    small.quant_state.original_qshape = (-1,)
    return small


def _unpacked_digest(weight: Any) -> bytes:
    """A few rows at a time, as unpacking takes thirty times their memory."""
    from bitsandbytes.functional import _convert_weight_packed_for_cpu_inverse as unpacked

    total, state = xxhash.xxh3_128(), copy.copy(weight.quant_state)
    state.original_qshape, state.original_nested, state.original_storage_type = (-1,), False, None
    for rows in weight.data.split(_REPACKED_ROWS):
        total.update(unpacked(rows, copy.copy(state))[0].numpy().data)
    return total.digest()
