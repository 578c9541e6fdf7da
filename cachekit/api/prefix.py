"""A store of prompts that have been computed, to start later ones from."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import GenerationConfig

from cachekit.api.prefill import run_prefill
from cachekit.api.state import DecodeState
from cachekit.errors import CacheError, byte_count
from cachekit.steps.settings import Compile
from cachekit.store.prefixes import Prefixes


def _count(name: str) -> Any:
    return property(lambda self: getattr(self.prefixes, name), lambda self, value: setattr(self.prefixes, name, value))


class PrefixCache:
    """Holds at most `max_bytes` and drops what was used longest ago. Threads may share one."""

    hits, misses, tokens_reused = _count("hits"), _count("misses"), _count("tokens_reused")

    def __init__(self, max_bytes: float) -> None:
        self.prefixes = Prefixes(byte_count("max_bytes", max_bytes))

    def __repr__(self) -> str:
        return f"PrefixCache({self.nbytes} of {self.prefixes.max_bytes} bytes, {self.hits} hits, {self.misses} misses)"

    @property
    def nbytes(self) -> int:
        """What prefixes have in common counts once."""
        return self.prefixes.nbytes

    def clear(self) -> None:
        """Drop every prefix. The counts go on."""
        self.prefixes.clear()

    @contextmanager
    def scope(self, name: Hashable) -> Iterator[None]:
        """Within the block, in this thread or task, share prefixes only with other blocks of this name.

        It also vouches that the model's hooks act alike in all those blocks, so the store may serve a hooked model.
        """
        if name is None or not isinstance(name, Hashable):
            raise CacheError(f"A scope's name must be a string or another hashable value, not {name!r}.")
        token = self.prefixes.scope.set(name)
        try:
            yield
        finally:
            self.prefixes.scope.reset(token)

    def prefill(
        self,
        model: Any,
        input_ids: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        *,
        generation_config: GenerationConfig | None = None,
        compile: Compile = None,
        **model_inputs: Any,
    ) -> DecodeState:
        """`cachekit.prefill`, starting each row from its longest stored prefix and storing the result."""
        if "cache" in model_inputs or "past_key_values" in model_inputs:
            raise CacheError("PrefixCache.prefill builds the cache itself. Describe it with generation_config.")
        given = input_ids, attention_mask, None, generation_config, compile, model_inputs
        return run_prefill(model, *given, store=self.prefixes)[0]
