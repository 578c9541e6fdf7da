"""Finds foreign code: code in a model that is not known to be safe.

Chunking a prompt, feeding equal rows once and reusing a prefix all assume that a token's keys depend only on the
weights and on the tokens before it. The code listed here keeps to that. Any other code may not.
"""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn.modules import module as torch_module
from transformers import GenerationMixin
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from cachekit.model.architectures import traits_of

_SAFE = tuple(
    f"{package}."
    for package in """cachekit kernels torch transformers timm accelerate.hooks accelerate.utils.operations
    aqlm auto_round awq bitsandbytes compressed_tensors eetq fp_quant gptqmodel hqq optimum.quanto torchao
    peft.peft_model peft.tuners._buffer_dict peft.tuners.lora peft.tuners.trainable_tokens peft.tuners.tuners_utils
    peft.utils.other""".split()
)
# Parts of those packages that record what they see, scale by a whole input, or keep several ranks in step.
_UNSAFE = (
    "bitsandbytes.utils.",
    "optimum.quanto.calibrate.",
    "torch.ao.",
    "torch.distributed.fsdp.",
    "transformers.debug_utils.",
    "transformers.distributed.pipeline_parallel.",
    "transformers.model_debugging_utils.",
)
# TRL's trainers put this around every model's forward. In `generate` it only calls the one in its closure.
_TRL_FORWARD = ("trl.trainer.utils", "add_fused_lm_head.<locals>._fused_forward")
# The steps of `generate` that decide what a forward is given.
INPUT_STEPS = (
    "prepare_inputs_for_generation",
    "_prepare_model_inputs",
    "_prepare_attention_mask_for_generation",
    "_prepare_position_ids_for_generation",
    "_prepare_decoder_input_ids_for_generation",
    "_maybe_prepare_encoder_kwargs_for_generation",
    "_expand_inputs_for_generation",
    "_update_model_kwargs_for_generation",
)
# A subclass may replace these without changing a forward.
_NOT_IN_A_FORWARD = frozenset(
    "extra_repr reset_parameters _init_weights post_init tie_weights from_pretrained save_pretrained state_dict "
    "load_state_dict train eval to".split()
) | set(vars(GenerationMixin))


@dataclass(frozen=True)
class Foreign:
    """One piece of foreign code. Two are equal if the same function stands in the same place."""

    what: str  # for people to read
    input_step: str | None = None  # the step of `generate` that it replaces, if any
    per_call: bool = False  # PEFT sets it up for the rows and positions of one call
    hides_weights: bool = False  # outside its parameters and buffers, where no change to them shows

    @property
    def can_be_vouched_for(self) -> bool:
        return self.input_step is None and not (self.per_call or self.hides_weights)


def find_foreign(root: Any, model: Any) -> tuple[Foreign, ...]:
    """`root` is what the caller gave, and `model` the transformers model in it. The most disruptive comes first."""
    found = [*_in_input_steps(model), *_in_attention(model.config)]
    for hooks in (torch_module._global_forward_pre_hooks, torch_module._global_forward_hooks):
        found += _in_hooks(hooks, "every module")
    classes = set()
    for path, module in root.named_modules():
        own, place = vars(module), path or "the model"
        for hooks in filter(None, (own["_forward_pre_hooks"], own["_forward_hooks"])):
            found += _in_hooks(hooks, place)
        compiled = "_orig_mod" in own["_modules"]  # by torch.compile, whose forward calls that module
        if "forward" in own and not compiled and (name := _foreign_forward(module, own["forward"])):
            found.append(Foreign(f"a replaced forward ({name}) on {place}"))
        if type(module) not in classes:
            classes.add(type(module))
            if name := _foreign_method(type(module)):
                packs = any(isinstance(value, torch.ScriptObject) for value in own.values())
                found.append(Foreign(f"code from outside transformers ({name}) in {place}", hides_weights=packs))
        for variant in own.get("lora_variant", {}).values():
            # Activated LoRA does nothing until PEFT hooks it up for a call.
            if not type(variant).__name__.startswith(("Dora", "ALora")):
                found.append(Foreign(f"a kind of LoRA that is not plain ({type(variant).__name__}) in {place}"))
    return tuple(sorted(found, key=lambda code: code.can_be_vouched_for))


def _in_input_steps(model: Any) -> Iterator[Foreign]:
    """Here only `generate`'s own code is safe, and those models' own that have been checked."""
    checked = ["transformers.models."] if traits_of(model.config).input_steps_checked else []
    safe = ("transformers.generation.", "transformers.utils.", *checked)
    for step in filter(partial(hasattr, model), INPUT_STEPS):
        for home, name in _layers(getattr(model, step)):
            if not home.startswith(safe):
                yield Foreign(f"its own {step} ({home}.{name})", input_step=step)
                break


def _in_attention(config: Any) -> Iterator[Foreign]:
    chosen = config._attn_implementation
    if chosen in ALL_ATTENTION_FUNCTIONS and (name := foreign_name(ALL_ATTENTION_FUNCTIONS[chosen])):
        yield Foreign(f"an attention function of its own ({name})")


def _in_hooks(hooks: dict[int, Any], place: str) -> Iterator[Foreign]:
    for hook in hooks.values():
        home, name = next(_layers(hook))
        if home.startswith("peft.tuners."):
            yield Foreign(f"PEFT's hook for this call ({name}) on {place}", per_call=True)
        elif foreign := foreign_name(hook):
            yield Foreign(f"a forward hook ({foreign}) on {place}")


def _foreign_forward(module: Any, forward: Any) -> str | None:
    forward = getattr(forward, "_torchdynamo_orig_callable", forward)
    if (name := foreign_name(forward)) or not hasattr(module, "_hf_hook"):
        return name
    # accelerate's forward runs whatever hooks it was given, and then whatever stands in `_old_forward`.
    for hook in getattr(module._hf_hook, "hooks", [module._hf_hook]):
        if not _is_safe(type(hook).__module__):
            return type(hook).__qualname__
    return foreign_name(getattr(module, "_old_forward", forward))


def _foreign_method(cls: Any) -> str | None:
    if name := foreign_name(cls.forward) or foreign_name(cls.__call__):
        return name
    safe = [base for base in cls.__mro__ if _is_safe(base.__module__)]
    for base in cls.__mro__:
        for name, value in vars(base).items() if base not in safe else ():
            runs = inspect.isfunction(value) and not name.startswith("__") and name not in _NOT_IN_A_FORWARD
            if runs and any(hasattr(other, name) for other in safe):
                return f"{base.__module__}.{value.__qualname__}"
    return None


def foreign_name(function: Any) -> str | None:
    """The name of the first foreign function among a callable and those that it wraps."""
    layers = (layer for layer in _layers(function) if layer != _TRL_FORWARD)
    return next((f"{home}.{name}" for home, name in layers if not _is_safe(home)), None)


def holds_its_model(forward: Any) -> bool:
    """Whether a safe forward runs the model that it was made for, whichever module it is called on."""
    return _TRL_FORWARD in _layers(forward)


def _is_safe(home: str) -> bool:
    return f"{home}.".startswith(_SAFE) and not f"{home}.".startswith(_UNSAFE)


def _layers(function: Any) -> Iterator[tuple[str, str]]:
    """The module and name of a callable, and of each one that it wraps.

    They are read from its code, as `functools.wraps` gives a wrapper the name of what it wraps.
    """
    wrapped = getattr(function, "__wrapped__", None)
    if isinstance(function, partial):
        yield from _layers(function.func)
    elif inspect.ismethod(function):
        yield from _layers(function.__func__)
        return
    elif inspect.isfunction(function):
        yield (layer := (function.__globals__.get("__name__", ""), function.__code__.co_qualname))
        if layer == _TRL_FORWARD:
            wrapped = inspect.getclosurevars(function).nonlocals.get("original_forward", _TRL_FORWARD)
    elif isinstance(function, torch_module.Module):
        yield "", type(function).__qualname__  # a module in a function's place can do anything
    else:
        yield type(function).__module__, type(function).__qualname__
    if wrapped is not None:
        yield from _layers(wrapped)
