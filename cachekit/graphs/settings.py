"""Reads `compile`, `compile_config` and `disable_compile`."""

import warnings
from dataclasses import dataclass, field
from typing import Any

from transformers import CompileConfig

from cachekit.errors import CacheError

Compile = bool | str | None


@dataclass(frozen=True)
class Compiling:
    """What a caller has asked for the decode step."""

    mode: Compile  # None: capture the step where the device can, and compile nothing
    config: CompileConfig = field(default_factory=CompileConfig)
    lenient: bool = False  # a step that cannot compile runs eagerly, after a warning

    @property
    def insists(self) -> bool:
        return self.mode is True and (self.config.fullgraph or not self.lenient)


def check_compile(compile: Any) -> None:
    if not isinstance(compile, bool | None) and compile != "background":
        raise CacheError(f"compile must be True, False, 'background' or None, not {compile!r}.")


def compiling_of(compile: Compile, options: Any, lenient: bool = False) -> Compiling:
    """`disable_compile` wins over `compile`, and a `compile_config` asks for compiling unless one of them says no."""
    check_compile(compile)
    config = options.compile_config
    if not isinstance(config, CompileConfig | None):
        raise CacheError(f"compile_config must be a transformers.CompileConfig, not {type(config).__name__}.")
    if options.disable_compile or compile is False:
        return Compiling(False)
    if config is None:
        return Compiling(compile, lenient=lenient)
    if compile == "background" and (config.backend != "inductor" or config.fullgraph):
        raise CacheError("compile='background' uses inductor and cannot promise a full graph. Pass compile=True.")
    return Compiling(compile or True, config, lenient)


def give_up(compiling: Compiling, reason: str, cause: Exception | None = None) -> None:
    if compiling.insists:
        raise CacheError(f"Cannot compile this model's step: {reason}. Pass compile=False.") from cause
    warnings.warn(f"cachekit cannot compile this model's step: {reason}. It goes on without.", stacklevel=1)
