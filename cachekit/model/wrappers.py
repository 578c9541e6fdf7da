"""Sees through the ways in which a model is wrapped, compiled or spread over devices."""

import gc
import sys
from typing import Any

import torch
from transformers import PreTrainedModel

from cachekit.errors import CacheError


def is_spread(model: Any) -> bool:
    """Whether the layers lie on several devices, or each on several ranks."""
    return len(set((getattr(model, "hf_device_map", None) or {}).values())) > 1 or is_sharded(model)


def is_sharded(model: Any) -> bool:
    return (getattr(model, "_tp_size", None) or 1) > 1


def is_fsdp(model: Any) -> bool:
    """Whether transformers has loaded it with each weight split over several ranks."""
    mesh: Any = getattr(model, "_device_mesh", None)
    return "fsdp" in (getattr(mesh, "mesh_dim_names", None) or ()) and mesh["fsdp"].size() > 1


def peft_wrappers(model: Any) -> list[Any]:
    """Those around `model`. They pass calls on to it and may leave no mark, so only the garbage collector knows."""
    if (peft := sys.modules.get("peft.peft_model")) is None:
        return []
    classes = [peft.PeftModel]
    for cls in classes:
        classes += cls.__subclasses__()
    wrappers = [own for own in gc.get_referrers(*classes) if type(own) in classes]
    return [own for own in wrappers if model in own.modules()]


def uncompiled(model: Any) -> Any:
    """What to call for an eager forward: `model` itself, unless its owner has passed it through `torch.compile`."""
    if hasattr(model, "_orig_mod"):
        return uncompiled(model._orig_mod)
    if model._compiled_call_impl is not None:
        return model._call_impl
    return getattr(model.forward, "_torchdynamo_orig_callable", model)


def unwrap(model: Any) -> PreTrainedModel:
    """The transformers model inside a wrapper such as `torch.compile`'s."""
    for module in model.modules() if isinstance(model, torch.nn.Module) else ():
        if isinstance(module, PreTrainedModel):
            return module
    raise CacheError(f"Expected a transformers model, not {type(model).__name__}. Load one with from_pretrained.")
