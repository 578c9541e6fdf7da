"""A store of prompts that have been computed, to start later ones from."""

import os
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from cachekit.api.prefill import run_prefill
from cachekit.api.state import DecodeState
from cachekit.errors import CacheError, byte_count
from cachekit.graphs.settings import Compile
from cachekit.store.disk.tier import Disk, can_name
from cachekit.store.prefixes import Prefixes

_DISK_BYTES = 16 << 30


class PrefixCache:
    """A store of computed prompts, so that a later prompt computes only what follows its longest stored prefix.

    Give it as `prefix_cache=` to `patch`, `Batcher` or `score`, or call its `prefill`. Each row of a batch, padded or
    not, is looked up by itself. A prefix serves only the same model, weights, adapter and kind of cache.

    It holds at most `max_bytes`, and drops what was used longest ago. With a `directory` it also keeps up to
    `max_disk_bytes` there, 16 GiB by default, for other processes. Those files reveal the prompts. Threads may share
    one store.
    """

    def __init__(
        self, max_bytes: float, *, directory: str | os.PathLike[str] | None = None, max_disk_bytes: float | None = None
    ) -> None:
        max_bytes, disk = byte_count("max_bytes", max_bytes), None
        if directory is None and max_disk_bytes is not None:
            raise CacheError("max_disk_bytes limits a folder. Pass directory too.")
        if directory is not None:
            if not (isinstance(directory, str | os.PathLike) and os.fspath(directory)):
                raise CacheError(f"directory must be a folder's path, not {directory!r}.")
            limit = byte_count("max_disk_bytes", _DISK_BYTES if max_disk_bytes is None else max_disk_bytes, 1)
            disk = Disk(Path(os.fsdecode(directory)).expanduser().absolute(), limit, max_bytes)
        self.prefixes = Prefixes(max_bytes, disk)

    def __repr__(self) -> str:
        return f"PrefixCache({self.nbytes} of {self.prefixes.max_bytes} bytes, {self.hits} hits, {self.misses} misses)"

    @property
    def hits(self) -> int:
        """How many calls or requests have reused a stored prefix, in any of their rows."""
        return self.prefixes.hits

    @property
    def misses(self) -> int:
        """How many calls or requests have reused none."""
        return self.prefixes.misses

    @property
    def tokens_reused(self) -> int:
        """How many tokens the store has saved from being computed."""
        return self.prefixes.tokens_reused

    @property
    def nbytes(self) -> int:
        """The memory that the stored prefixes hold. What they have in common counts once."""
        return self.prefixes.nbytes

    def clear(self) -> None:
        """Drop every prefix from memory. The counts go on, and the folder stays as it is."""
        self.prefixes.clear()

    def flush(self) -> None:
        """Wait until all that has been stored is in the `directory`. Without one it does nothing."""
        if self.prefixes.disk is not None:
            self.prefixes.disk.flush()

    @contextmanager
    def scope(self, name: Hashable) -> Iterator[None]:
        """Within the block, in this thread, task or generator, share prefixes only with other blocks of this name.

        It also vouches that the model's hooks act alike in all those blocks, so the store may serve a hooked model.
        """
        if name is None or not isinstance(name, Hashable):
            raise CacheError(f"A scope's name must be a string or another hashable value, not {name!r}.")
        if self.prefixes.disk is not None and not can_name(name):
            raise CacheError(f"Other processes could not tell the scope {name!r}. Use strings, ints or tuples of them.")
        with self.prefixes.scopes.entered(name):
            yield

    def prefill(
        self,
        model: Any,
        input_ids: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        *,
        generation_config: GenerationConfig | None = None,
        compile: Compile = None,
        lookahead: bool | None = None,
        **model_inputs: Any,
    ) -> DecodeState:
        """`cachekit.prefill`, starting each row from its longest stored prefix and storing the result."""
        if "cache" in model_inputs or "past_key_values" in model_inputs:
            raise CacheError("PrefixCache.prefill builds the cache itself. Describe it with generation_config.")
        given = input_ids, attention_mask, None, generation_config, compile, model_inputs
        return run_prefill(model, *given, store=self.prefixes, lookahead=lookahead)[0]
