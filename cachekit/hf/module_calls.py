"""Takes over the calls of a model's modules, in one thread and for one block. Nothing on the model changes."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch.nn.modules import module as torch_module

from cachekit.hf.hooks import Replacement
from cachekit.model.foreign import adapter_names_in

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Forward = Callable[..., Any]
Around = Callable[[Any, Forward, Args, Kwargs], Any]  # calls a module's forward, and sees to its hooks


class Hook(NamedTuple):
    function: Callable[..., Any]
    takes_kwargs: bool


def hooks_of(module: Any, before: bool) -> list[Hook]:
    """Those that torch would run before or after its forward, in order, less the one that brings `adapter_names`."""
    if before:
        found = torch_module._global_forward_pre_hooks | module._forward_pre_hooks
        with_kwargs = module._forward_pre_hooks_with_kwargs
    else:
        found = torch_module._global_forward_hooks | module._forward_hooks
        with_kwargs = torch_module._global_forward_hooks_with_kwargs | module._forward_hooks_with_kwargs
    return [Hook(hook, key in with_kwargs) for key, hook in found.items() if adapter_names_in(hook) is None]


def run_before(hooks: list[Hook], module: Any, args: Args, kwargs: Any) -> tuple[Args, Any]:
    for function, takes_kwargs in hooks:
        if (result := function(module, args, kwargs) if takes_kwargs else function(module, args)) is None:
            continue
        if not takes_kwargs:
            args = result if isinstance(result, tuple) else (result,)
        elif isinstance(result, tuple) and len(result) == 2:
            args, kwargs = result
        else:
            raise RuntimeError(f"A pre-hook that takes kwargs must return None or (args, kwargs), not {result}.")
    return args, kwargs


def run_after(hooks: list[Hook], module: Any, args: Args, kwargs: Any, output: Any) -> Any:
    for function, takes_kwargs in hooks:
        result = function(module, args, kwargs, output) if takes_kwargs else function(module, args, output)
        output = output if result is None else result
    return output


def with_hooks(module: Any, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
    """The `Around` that does as torch does."""
    args, kwargs = run_before(hooks_of(module, before=True), module, args, kwargs)
    output = forward(*args, **kwargs)
    return run_after(hooks_of(module, before=False), module, args, kwargs, output)


class _Takeover(NamedTuple):
    around: Around | None = None
    forward_of: Callable[[Any], Forward | None] | None = None  # gives another forward for some modules


_NONE = _Takeover()
_current: ContextVar[_Takeover] = ContextVar("cachekit_module_calls", default=_NONE)
_lock, _users = threading.Lock(), list[None]()


def _taking_over(original: Any) -> Any:
    def _call_impl(self: Any, *args: Any, **kwargs: Any) -> Any:
        around, forward_of = _NONE if torch.compiler.is_compiling() else _current.get()
        if (forward := forward_of and forward_of(self)) is None and around is None:
            return original(self, *args, **kwargs)
        return (around or with_hooks)(self, forward or self.forward, args, kwargs)

    return _call_impl


_replacement = Replacement(torch.nn.Module, "_call_impl", _taking_over)


@contextmanager
def taken_over(**parts: Any) -> Iterator[None]:
    """`parts` are `around`, `forward_of` or both. What they leave out stays as an outer block has it."""
    token = _current.set(_current.get()._replace(**parts))
    try:
        with _lock:
            _users.append(None)
            _replacement.install()
        yield
    finally:
        _current.reset(token)
        with _lock:
            del _users[-1:]
            if not _users:
                _replacement.remove()


def stop_taking_over_hooks() -> None:
    """For the rest of the innermost block. Calls that are under way go on as they began."""
    _current.set(_current.get()._replace(around=None))
