"""What `patch` was asked for, and what it tells of each call."""

import logging
import threading
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from cachekit.engine.lookahead import check_lookahead
from cachekit.errors import CacheError, unknown_option
from cachekit.graphs.settings import Compile, check_compile
from cachekit.plan.options import CACHE_OPTIONS, memory_of, merge_options, options_of
from cachekit.store.prefixes import Prefixes, prefixes_of

_KEPT_CALLS = 1000
_logger = logging.getLogger("cachekit")
_lock = threading.Lock()


@dataclass(frozen=True)
class CallReport:
    """One `generate` call. The first three counts are of the prompt's real tokens, each row once."""

    served: bool
    reason: str | None  # what was left to transformers, and why
    prompt_tokens: int
    reused: int  # taken from a cache, the store, an earlier call or an equal row
    computed: int
    new_tokens: int = 0  # over all rows
    steps: int = 0  # forwards after the prefill
    replayed: int = 0  # those of them that a graph took

    def __str__(self) -> str:
        counts = f"{self.prompt_tokens} prompt tokens, {self.reused} reused, {self.computed} computed"
        counts += f"; {self.new_tokens} new tokens, {self.steps} steps, {self.replayed} replayed"
        return f"served: {counts}" if self.served else f"{self.reason}: {counts}"


class PatchSettings:
    """The arguments of one `patch()`, checked."""

    def __init__(
        self, prefix_cache: Any, compile: Compile, lookahead: bool | None, strict: bool, defaults: dict[str, Any]
    ) -> None:
        check_compile(compile)
        check_lookahead(lookahead)
        self.prefix_cache = prefix_cache if isinstance(prefix_cache, bool) else prefixes_of(prefix_cache)
        if not isinstance(strict, bool):
            raise CacheError(f"strict must be True or False, not {strict!r}.")
        for name in sorted(defaults.keys() - CACHE_OPTIONS):
            hint = f"patch takes defaults for {', '.join(sorted(CACHE_OPTIONS))}. Pass other options to generate."
            raise unknown_option(name, [*CACHE_OPTIONS, "prefix_cache", "compile", "lookahead", "strict"], hint)
        options = merge_options(None, None, defaults)
        sizing, packing = memory_of(options)
        if packing:
            _ = packing.quantizer  # its library may be missing
        options.cache_config = options_of(sizing, packing)["cache_config"]
        self.compile, self.lookahead, self.strict = compile, lookahead, strict
        self.defaults = {name: value for name in defaults if (value := getattr(options, name)) is not None}
        self.calls: list[CallReport] = []
        self.warned: set[str] = set()


class ActivePatches:
    """The patches that are on when a call begins. Of each setting, the latest patch that gives one decides."""

    def __init__(self, patches: list[PatchSettings]) -> None:
        self.patches = latest_first = patches[::-1]
        keeps = next((p.prefix_cache for p in latest_first if p.prefix_cache is not None), None)
        self.prefix_cache = keeps if isinstance(keeps, Prefixes) else None
        self.converses = None if keeps is None else keeps is True
        self.lookahead = next((p.lookahead for p in latest_first if p.lookahead is not None), None)
        self.compile = next((p.compile for p in latest_first if p.compile is not None), None)
        self.strict = any(p.strict for p in latest_first)
        self.defaults = next((p.defaults for p in latest_first if p.defaults), {})

    def report(self, report: CallReport) -> None:
        with _lock:
            for patch in self.patches:
                patch.calls.append(report)
                del patch.calls[:-_KEPT_CALLS]
        _logger.info("%s", report)

    def warn_of_defaults(self, names: Iterable[str], reason: str) -> None:
        """Once for each default of a patch."""
        owner = next(patch for patch in self.patches if patch.defaults)
        with _lock:
            new = sorted(set(names) - owner.warned)
            owner.warned.update(new)
        if new:
            warnings.warn(f"The patch's default {' and '.join(new)} cannot serve this call: {reason}.", stacklevel=1)
