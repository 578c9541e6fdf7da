"""Finds foreign code: code in a model that is not known to be safe.

Chunking a prompt, feeding equal rows once and reusing a prefix all assume that a token's keys depend only on the
weights and on the tokens before it. The code listed here keeps to that. Any other code may not.
"""

import gc
import inspect
import linecache
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from types import ModuleType
from typing import Any

import torch
from kernels import get_loaded_kernels
from torch._C._dynamo.guards import dict_version
from torch.nn.modules import module as torch_module
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from transformers import GenerationMixin
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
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
# On a GPU, `from_pretrained` puts the norms and activations of these in place of a model's own, unasked.
_SAFE_HUB_KERNELS = tuple(f"kernels-community/{name}" for name in ("activation", "fla", "liger-kernels"))
# Every model calls functions of these, beside those of its own modeling module.
SHARED_MODULES = (
    "torch.nn.functional",
    "transformers.activations",
    "transformers.integrations.moe",
    "transformers.integrations.sdpa_attention",
    "transformers.masking_utils",
    "transformers.modeling_rope_utils",
)
REGISTRIES = ALL_ATTENTION_FUNCTIONS, ALL_MASK_ATTENTION_FUNCTIONS
_CACHE = re.compile("cache|past")  # in the name of a parameter
_DECORATORS_HOMES = ("builtins", "contextlib", "functools", "typing", "typing_extensions")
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
    is_hook: bool = False  # of the caller's, which a graph can be cut at
    needs_stock: bool = False  # it may count on transformers' own cache, or on its loop

    @property
    def can_be_vouched_for(self) -> bool:
        return self.input_step is None and not (self.per_call or self.hides_weights)


def around(model: Any) -> Iterator[Foreign]:
    """What lies in none of its modules."""
    yield from _in_input_steps(model)
    yield from _in_attention(model.config)
    for hooks in (torch_module._global_forward_pre_hooks, torch_module._global_forward_hooks):
        yield from _in_hooks(hooks, "every module")


def in_module(module: Any, place: str) -> Iterator[Foreign]:
    own = vars(module)
    for hooks in (own["_forward_pre_hooks"], own["_forward_hooks"]):
        yield from _in_hooks(hooks, place)
    compiled = "_orig_mod" in own["_modules"]  # by torch.compile, whose forward calls that module
    if "forward" in own and not compiled and (name := _foreign_forward(module, own["forward"])):
        yield Foreign(f"a replaced forward ({name}) on {place}", needs_stock=_handles_the_cache(module))
    for step in replaced_methods(module):
        if name := foreign_name(own[step]):
            yield Foreign(f"a replaced {step} ({name}) on {place}", needs_stock=_handles_the_cache(module))
    for name, tensor in (*own["_parameters"].items(), *own["_buffers"].items()):
        if tensor is not None and tensor.layout is not torch.strided:
            yield Foreign(f"a sparse tensor ({name}) in {place}", hides_weights=True)
    for variant in own.get("lora_variant", {}).values():
        # Activated LoRA does nothing until PEFT hooks it up for a call.
        if not type(variant).__name__.startswith(("Dora", "ALora")):
            yield Foreign(f"a kind of LoRA that is not plain ({type(variant).__name__}) in {place}")


def replaced_methods(module: Any) -> list[str]:
    """Those of a modeling class, other than `forward`, that this one object has its own of."""
    names = (name for name, own in vars(module).items() if callable(own) and name not in _NOT_IN_A_FORWARD)
    methods = {name: getattr(type(module), name, None) for name in names if name not in ("forward", *INPUT_STEPS)}
    return [name for name, own in methods.items() if inspect.isfunction(own) and is_modeling(own.__module__)]


def in_class(method: str, modules: list[Any], place: str) -> Foreign:
    """For the modules of a class that has a `foreign_method`. `place` is the first one's."""
    packs = any(isinstance(value, torch.ScriptObject) for value in vars(modules[0]).values())
    needs_stock = any(map(_handles_the_cache, modules))
    return Foreign(
        f"code from outside transformers ({method}) in {place}", hides_weights=packs, needs_stock=needs_stock
    )


def _handles_the_cache(module: Any) -> bool:
    return any(_takes_a_cache(base) for own in module.modules() for base in type(own).__mro__)


@lru_cache(maxsize=1024)
def _takes_a_cache(cls: Any) -> bool:
    forward = vars(cls).get("forward")
    return inspect.isfunction(forward) and any(map(_CACHE.search, inspect.signature(forward).parameters))


def adapter_names_in(hook: Any) -> list[str] | None:
    """Those that PEFT hands to a layer with this hook, if it is that one."""
    is_pefts = type(hook) is partial and getattr(hook.func, "__name__", None) == "_adapter_names_pre_forward_hook"
    return hook.keywords["adapter_names"] if is_pefts and hook.func.__module__.startswith("peft.") else None


def is_idle(hook: Any) -> bool:
    """transformers leaves hooks of its own behind, which do nothing unless hidden states are asked for."""
    return next(_wrapped_names(hook))[0].startswith("transformers.") and not foreign_name(hook)


def is_modeling(name: str) -> bool:
    return name.startswith("transformers.models.")


def functions_in(namespace: ModuleType) -> dict[str, Any]:
    """Without the wrappers that cachekit puts around some."""
    found = {name: own for name, own in list(vars(namespace).items()) if callable(own) and not isinstance(own, type)}
    return {name: unwrapped(own) for name, own in found.items()}


def unwrapped(function: Any) -> Any:
    return inspect.unwrap(function, stop=lambda each: not is_cachekits(each))


def is_cachekits(function: Any) -> bool:
    return next(_wrapped_names(function))[0].startswith("cachekit.")


def in_namespace(namespace: ModuleType) -> Iterator[Foreign]:
    for name in replaced_in(namespace) if is_modeling(namespace.__name__) else ():
        yield Foreign(f"a function ({'.'.join(names_of(vars(namespace)[name])[0])}) in place of {name}")


def replaced_in(namespace: ModuleType) -> list[str]:
    """The names of its functions that are no longer those which its source gives it."""
    (defined, imported), found = _source_names(namespace), []
    for name, function in functions_in(namespace).items():
        home, own_name = getattr(function, "__module__", None), getattr(function, "__name__", None)
        if isinstance(function, torch_module.Module):  # an activation, or a function that hub kernels may replace
            function, own_name = function.forward, name
        moved = name in defined and (home, own_name) != (namespace.__name__, name)
        if moved or ((name in defined or name in imported) and _foreign_in(function)):
            found.append(name)
    return found


def dict_of(owner: Any) -> dict[str, Any]:
    """A class shows only a read-only view of its own."""
    return gc.get_referents(vars(owner))[0] if isinstance(owner, type) else vars(owner)


_OPERATORS = dict_of(torch), dict_of(torch.Tensor)


def shows_operators() -> bool:
    """Whether someone's mode, or a function in place of one of torch's, expects to see each operator."""
    modes = (*_get_current_function_mode_stack(), *_get_current_dispatch_mode_stack())
    return not all(map(_is_harmless, modes)) or _replaces_operators(*map(dict_version, _OPERATORS))


def _is_harmless(mode: Any) -> bool:
    """The default device, one of cachekit's own, or a recorder."""
    return type(mode) is DeviceContext or type(mode).__module__.startswith("cachekit.") or hasattr(mode, "note_launch")


@lru_cache(maxsize=1)
def _replaces_operators(*versions: int) -> bool:
    for home, built_in in zip(_OPERATORS, (torch._C._VariableFunctions, torch._C.TensorBase), strict=True):
        for name, own in list(home.items()):
            if callable(own) and not isinstance(own, type) and hasattr(built_in, name) and _foreign_in(own):
                return True
    return False


@cache
def _source_names(namespace: ModuleType) -> tuple[set[str], set[str]]:
    """The functions that its source defines, and the names that it takes from its own package or from torch's core."""
    source = "".join(linecache.getlines(str(namespace.__file__), vars(namespace)))
    imports = re.findall(r"^from \.\S* import (\([^)]*|.*)", source, re.MULTILINE)
    imported = re.findall(r"\w+", re.sub(r"\w+ as \w+", "", " ".join(imports)))
    imported += re.findall(r"^(\w+) = _add_docstr\(", source, re.MULTILINE)
    assigned = re.findall(r"^\s*(\w+) = \w", source, re.MULTILINE)
    return set(re.findall(r"^def (\w+)\(", source, re.MULTILINE)) - set(assigned), set(imported)


def _foreign_in(function: Any) -> str | None:
    """`foreign_name` for transformers' own functions, some of which have decorators from Python's library."""
    names = (pair for pair in _wrapped_names(function) if pair[0] not in _DECORATORS_HOMES)
    return next((f"{home}.{name}" for home, name in names if not is_safe(home)), None)


def names_of(function: Any) -> list[tuple[str, str]]:
    if inspect.isbuiltin(function):
        return [(function.__module__ or "", function.__name__)]
    return list(_wrapped_names(function))


def _in_input_steps(model: Any) -> Iterator[Foreign]:
    """Here only `generate`'s own code is safe, and those models' own that have been checked."""
    checked = ["transformers.models."] if traits_of(model.config).input_steps_checked else []
    safe = ("transformers.generation.", "transformers.utils.", *checked)
    for step in filter(partial(hasattr, model), INPUT_STEPS):
        for home, name in _wrapped_names(getattr(model, step)):
            if not home.startswith(safe):
                yield Foreign(f"its own {step} ({home}.{name})", input_step=step)
                break


def _in_attention(config: Any) -> Iterator[Foreign]:
    chosen = config._attn_implementation
    for function in filter(None, ((own._global_mapping | own._local_mapping).get(chosen) for own in REGISTRIES)):
        # transformers binds a hub kernel to its wrapper in this way, and nothing else.
        is_bound = isinstance(function, partial) and (function.args or set(function.keywords) - {"implementation"})
        if name := foreign_name(function) or ("functools.partial" if is_bound else None):
            yield Foreign(f"an attention function of its own ({name})")


def _in_hooks(hooks: dict[int, Any], place: str) -> Iterator[Foreign]:
    for hook in hooks.values():
        home, name = next(_wrapped_names(hook))
        if adapter_names_in(hook) is not None:  # cachekit reads those itself
            continue
        if home.startswith("peft.tuners."):
            yield Foreign(f"PEFT's hook for this call ({name}) on {place}", per_call=True)
        elif foreign := foreign_name(hook):
            is_callers = not f"{home}.".startswith(_UNSAFE)
            yield Foreign(f"a forward hook ({foreign}) on {place}", is_hook=is_callers, needs_stock=not is_callers)


def _foreign_forward(module: Any, forward: Any) -> str | None:
    forward = getattr(forward, "_torchdynamo_orig_callable", forward)
    if (name := foreign_name(forward)) or not hasattr(module, "_hf_hook"):
        return name
    # accelerate's forward runs whatever hooks it was given, and then whatever stands in `_old_forward`.
    for hook in getattr(module._hf_hook, "hooks", [module._hf_hook]):
        if not is_safe(type(hook).__module__):
            return type(hook).__qualname__
    return foreign_name(getattr(module, "_old_forward", forward))


def foreign_method(cls: Any) -> str | None:
    if name := foreign_name(cls.forward) or foreign_name(cls.__call__) or foreign_name(cls._call_impl):
        return name
    safe = [base for base in cls.__mro__ if is_safe(base.__module__)]
    for base in cls.__mro__:
        for name, value in vars(base).items() if base not in safe or is_modeling(base.__module__) else ():
            if not inspect.isfunction(value) or name.startswith("__") or name in _NOT_IN_A_FORWARD:
                continue
            if base in safe and _foreign_in(value):  # it was set on transformers' own class
                return _foreign_in(value)
            if base not in safe and any(hasattr(other, name) for other in safe):
                return f"{base.__module__}.{value.__qualname__}"
    return None


def foreign_name(function: Any) -> str | None:
    """The name of the first foreign function among a callable and those that it wraps."""
    names = (pair for pair in _wrapped_names(function) if pair != _TRL_FORWARD)
    return next((f"{home}.{name}" for home, name in names if not is_safe(home)), None)


def holds_its_model(forward: Any) -> bool:
    """Whether a safe forward runs the model that it was made for, whichever module it is called on."""
    return _TRL_FORWARD in _wrapped_names(forward)


def is_of_a_known_package(home: str) -> bool:
    return home in _DECORATORS_HOMES or any(own.startswith(f"{home.partition('.')[0]}.") for own in _SAFE)


def is_safe(home: str) -> bool:
    if f"{home}.".startswith(_SAFE):
        return not f"{home}.".startswith(_UNSAFE)
    return hub_kernels().get(home.partition(".")[0]) in _SAFE_HUB_KERNELS


def hub_kernels() -> dict[str, str | None]:
    """The repository of each that this process has loaded, by its package's name, which differs for each build."""
    return {own.module.__name__: own.repo_info.repo_id if own.repo_info else None for own in get_loaded_kernels()}


def _wrapped_names(function: Any) -> Iterator[tuple[str, str]]:
    """The module and name of a callable, and of each one that it wraps.

    They are read from its code, as `functools.wraps` gives a wrapper the name of what it wraps.
    """
    wrapped = getattr(function, "__wrapped__", None)
    if isinstance(function, partial):
        yield from _wrapped_names(function.func)
    elif inspect.ismethod(function):
        yield from _wrapped_names(function.__func__)
        return
    elif inspect.isfunction(function):
        yield (pair := (function.__globals__.get("__name__", ""), function.__code__.co_qualname))
        if pair == _TRL_FORWARD:
            wrapped = inspect.getclosurevars(function).nonlocals.get("original_forward", _TRL_FORWARD)
    elif isinstance(function, torch_module.Module):
        yield "", type(function).__qualname__  # a module in a function's place can do anything
    else:
        yield type(function).__module__, type(function).__qualname__
    if wrapped is not None:
        yield from _wrapped_names(wrapped)
