"""Puts cachekit into `GenerationMixin`, and takes it out."""

import inspect
import threading
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import transformers
from transformers import GenerationConfig, GenerationMixin

from cachekit.decoding.prefix import PrefixCache
from cachekit.decoding.timeline import Timeline
from cachekit.errors import CacheError
from cachekit.integration.call import Call
from cachekit.integration.hooks import Replacement
from cachekit.integration.request import Request, state_arguments
from cachekit.steps.settings import Compile, check_compile

# The methods that are replaced, with the parameters that the replacements rely on.
_HOOKS = {
    "generate": ("inputs", "generation_config"),
    "_prepare_cache_for_generation": ("generation_config", "model_kwargs", "generation_mode", "batch_size"),
    "_prefill": ("input_ids", "generation_config", "model_kwargs"),
    "_sample": ("input_ids",),
    "_beam_search": ("input_ids",),
    "_assisted_decoding": ("input_ids", "logits_processor", "stopping_criteria", "generation_config"),
    "prepare_inputs_for_generation": ("input_ids", "next_sequence_length"),
}

_lock = threading.RLock()
_patches: list["Patch"] = []
_users = 0  # patches, and calls that are running: their hooks must outlast an unpatch on another thread
_call: ContextVar[Call | None] = ContextVar("cachekit_call", default=None)
_source: ContextVar[Timeline | None] = ContextVar("cachekit_source", default=None)


class Patch:
    """One active `patch()`. Leaving its `with` block undoes it."""

    def __init__(self, prefix_cache: PrefixCache | None, compile: Compile) -> None:
        self._prefix_cache, self._compile = prefix_cache, compile

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *exception: object) -> None:
        with _lock:
            if self in _patches:
                _patches.remove(self)
                _release()


def patch(*, prefix_cache: PrefixCache | None = None, compile: Compile = None) -> Patch:
    """Make every model's `generate` use cachekit, from now until `unpatch()` or the end of the `with` block."""
    check_compile(compile)
    if prefix_cache is not None and not isinstance(prefix_cache, PrefixCache):
        raise CacheError(f"prefix_cache must be a cachekit.PrefixCache, not {type(prefix_cache).__name__}.")
    with _lock:
        _acquire()
        _patches.append(Patch(prefix_cache, compile))
        return _patches[-1]


def unpatch() -> None:
    """Undo the latest `patch()`, if any."""
    with _lock:
        if _patches:
            _patches[-1].__exit__()


def generate_from(timeline: Timeline, options: GenerationConfig, kwargs: dict[str, Any]) -> Any:
    """`generate` from a timeline, whether or not the patch is on, and without turning it on for others."""
    arguments = state_arguments(timeline, options, kwargs)
    _acquire()
    token = _source.set(timeline)
    try:
        return timeline.runner.model.generate(**arguments)
    finally:
        _source.reset(token)
        _release()


def _acquire() -> None:
    global _users
    with _lock:
        for hook in _replacements:
            if not hook.installed and not _takes(getattr(GenerationMixin, hook.name, None), _HOOKS[hook.name]):
                raise CacheError(
                    f"GenerationMixin.{hook.name} in transformers {transformers.__version__} is not what cachekit "
                    "expects, so nothing was patched. Install 'transformers>=5.25.1,<5.28', and patch before other "
                    "libraries do."
                )
        for hook in _replacements:
            hook.install()
        _users += 1


def _takes(method: Any, parameters: tuple[str, ...]) -> bool:
    return callable(method) and tuple(inspect.signature(method).parameters)[1 : len(parameters) + 1] == parameters


def _release() -> None:
    global _users
    with _lock:
        _users -= 1
        for hook in () if _users else _replacements:
            hook.remove()


def _generate(original: Callable[..., Any]) -> Callable[..., Any]:
    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        source = _source.get() if _call.get() is None else None
        with _lock:
            active = bool(_patches) or source is not None
            store = next((p._prefix_cache for p in reversed(_patches) if p._prefix_cache is not None), None)
            compile = next((p._compile for p in reversed(_patches) if p._compile is not None), None)
            if active:
                _acquire()
        token = _call.set(None)  # a draft model's generate runs inside another, and may be the same model
        try:
            if not active:
                return original(self, *args, **kwargs)
            compile = compile if source is None else source.runner.compiling.mode
            call = Call(Request(self, original, args, kwargs, store is not None, compile), store, source)
            _call.set(call)
            return call.run(original)
        finally:
            _call.reset(token)
            if active:
                _release()

    return generate


def _hook(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        call = _call.get()
        if call is None or call.model is not self:
            return original(self, *args, **kwargs)
        return getattr(call, name.lstrip("_"))(original, *args, **kwargs)

    return method


_replacements = [
    Replacement(GenerationMixin, name, _generate if name == "generate" else partial(_hook, name)) for name in _HOOKS
]
