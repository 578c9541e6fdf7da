"""Puts cachekit into `GenerationMixin`, and takes it out. A patched call begins at `_generate`."""

import inspect
import threading
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import transformers
from transformers import GenerationConfig, GenerationMixin, PreTrainedModel
from transformers.generation.continuous_batching import ContinuousMixin

from cachekit.engine.engine import Engine
from cachekit.errors import CacheError
from cachekit.graphs.settings import Compile
from cachekit.hf.hooks import Replacement
from cachekit.patching.call import Call
from cachekit.patching.continuous.choice import manager_for
from cachekit.patching.continuous.options import paged_arguments
from cachekit.patching.from_state import state_arguments
from cachekit.patching.request import GenerateRequest
from cachekit.patching.settings import ActivePatches, CallReport, PatchSettings
from cachekit.store.conversations import CONVERSATIONS
from cachekit.versions import SUPPORTED, check_transformers

# The methods that are replaced, with the parameters that the replacements rely on.
_PARAMETERS = {
    "generate": ("inputs", "generation_config"),
    "_prepare_cache_for_generation": ("generation_config", "model_kwargs", "generation_mode", "batch_size"),
    "_prefill": ("input_ids", "generation_config", "model_kwargs"),
    "_sample": ("input_ids",),
    "_beam_search": ("input_ids",),
    "_assisted_decoding": ("input_ids", "logits_processor", "stopping_criteria", "generation_config"),
    "_has_unfinished_sequences": ("this_peer_finished",),
    "init_continuous_batching": ("generation_config", "continuous_batching_config"),
}
_OVERRIDES: dict[str, Callable[..., Any]] = {
    "_prepare_cache_for_generation": Call.prepare_cache_for_generation,
    "_prefill": Call.prefill,
    "_sample": Call.sample,
    "_beam_search": Call.beam_search,
    "_assisted_decoding": Call.assisted_decoding,
    "_has_unfinished_sequences": Call.has_unfinished_sequences,
}

_lock = threading.RLock()
_patches: list["Patch"] = []
_users = 0  # patches, and calls that are running: their hooks must outlast an unpatch on another thread
_call: ContextVar[Call | None] = ContextVar("cachekit_call", default=None)
_origin: ContextVar[Engine | None] = ContextVar("cachekit_origin", default=None)


class Patch:
    """What `cachekit.patch` returns. Its `calls` say what it did, and leaving its `with` block undoes it."""

    def __init__(self, settings: PatchSettings) -> None:
        self._settings = settings

    @property
    def calls(self) -> list[CallReport]:
        """The latest 1,000 calls of `generate`, oldest first.

        Each has `served`, and if that is False a `reason`. Of its `prompt_tokens`, `reused` came from a cache, the
        store, an earlier call or another row, and `computed` did not. It made `new_tokens` in `steps` after the
        prefill, of which a graph `replayed` some.
        """
        return self._settings.calls

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *exception: object) -> None:
        with _lock:
            if self in _patches:
                _patches.remove(self)
                CONVERSATIONS.clear()
                _release()


def patch(
    *,
    prefix_cache: Any = None,
    compile: Compile = None,
    lookahead: bool | None = None,
    strict: bool = False,
    **defaults: Any,
) -> Patch:
    """Make `model.generate` and `generate_batch` use cachekit, until `unpatch()` or the end of the `with` block.

    It acts at once on every model, pipeline and thread of this process. It does not reach a spawned process, for which
    there is `cachekit run`, nor a method that was bound before, as in `run = model.generate`. A call that is not known
    to be safe is left to transformers, and the result's `.calls` says why.

    - `prefix_cache`: a `PrefixCache`, for calls that bring no cache of their own. Without one, a call on a CPU goes on
      from an earlier call's whole prompt or reply. True does that on any device and for quantized caches too, and
      False keeps nothing.
    - `lookahead`: as for `prefill`.
    - `compile`: True or "background" compiles the decode step, and False keeps it eager, with no replay.
    - `strict`: raise `CacheError` instead of leaving a call to transformers.
    - `defaults`: `cache_implementation`, `cache_config`, `max_cache_len` and `prefill_chunk_size`, for calls that do
      not set them. As in transformers, `max_cache_len` is here the least that a static cache reserves, not a limit.

    Each entry of `.calls` has `served`, `reason`, and the counts `prompt_tokens`, `reused`, `computed`,
    `new_tokens`, `steps` and `replayed`.
    """
    settings = PatchSettings(prefix_cache, compile, lookahead, strict, defaults)
    with _lock:
        _acquire()
        _patches.append(Patch(settings))
        return _patches[-1]


def unpatch() -> None:
    """Undo the latest `patch()`, if there is one. Calls that are running finish as they began."""
    with _lock:
        if _patches:
            _patches[-1].__exit__()


def generate_from(engine: Engine, options: GenerationConfig, kwargs: dict[str, Any]) -> Any:
    """`generate` from a state, whether or not the patch is on, and without turning it on for others."""
    arguments = state_arguments(engine, options, kwargs)
    _acquire()
    token = _origin.set(engine)
    try:
        return engine.model.generate(**arguments)
    finally:
        _origin.reset(token)
        _release()


def _acquire() -> None:
    global _users
    check_transformers()
    with _lock:
        for hook in _replacements:
            if not hook.installed and not _takes(getattr(GenerationMixin, hook.name, None), _PARAMETERS[hook.name]):
                raise CacheError(
                    f"GenerationMixin.{hook.name} in transformers {transformers.__version__} is not what cachekit "
                    f"expects, so nothing was patched. Install 'transformers{SUPPORTED}', and patch before other "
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
        outer = _call.get()
        origin = _origin.get() if outer is None else None
        with _lock:
            patches = ActivePatches([patch._settings for patch in _patches])
            # A draft model's calls are part of the call that they serve.
            drafts = outer is not None and outer.request.speculates and _is_draft(kwargs)
            is_batched = origin is None and kwargs.get("cache_implementation") == "paged"  # it starts a manager
            active = bool(_patches or origin) and isinstance(self, PreTrainedModel) and not (drafts or is_batched)
            if active:
                _acquire()
        if is_batched and patches.patches:
            kwargs = paged_arguments(args, kwargs)
        token = _call.set(None)  # a draft model may be the same model
        try:
            if not active:
                return original(self, *args, **kwargs)
            _call.set(call := Call(GenerateRequest(self, original, args, kwargs, patches, origin), patches))
            return call.run(original)
        finally:
            _call.reset(token)
            if active:
                _release()

    return generate


def _is_draft(kwargs: dict[str, Any]) -> bool:
    return bool(kwargs.get("is_assistant") or getattr(kwargs.get("generation_config"), "is_assistant", False))


def _during_a_call(override: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        call = _call.get()
        if call is None or call.model is not self:
            return original(self, *args, **kwargs)
        return override(call, original, *args, **kwargs)

    return method


def _init_continuous_batching(original: Callable[..., Any]) -> Callable[..., Any]:
    def method(
        self: Any, generation_config: Any = None, continuous_batching_config: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        stock = partial(original, self, generation_config, continuous_batching_config, *args, **kwargs)
        with _lock:
            patches = ActivePatches([patch._settings for patch in _patches])
        if not (patches.patches and isinstance(self, PreTrainedModel)):
            return stock()
        return manager_for(self, generation_config, continuous_batching_config, patches, stock)

    return method


_replacements = [
    Replacement(GenerationMixin, "generate", _generate),
    Replacement(ContinuousMixin, "init_continuous_batching", _init_continuous_batching),
    *(Replacement(GenerationMixin, name, partial(_during_a_call, own)) for name, own in _OVERRIDES.items()),
]
