"""Groups of options that several commands share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from cachekit.errors import CacheError

_SHORT_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
COMPILE: dict[str | None, Any] = {None: None, "off": False, "wait": True, "background": "background"}


@dataclass(frozen=True)
class Source:
    name: str
    revision: str | None
    trust_remote_code: bool
    precision: str
    device: str | None = None
    attention: str | None = None
    random_weights: bool = False

    @property
    def dtype(self) -> str:
        return _SHORT_DTYPES.get(self.precision, str(self.precision))

    @property
    def attention_option(self) -> dict[str, str]:
        return {"attn_implementation": str(self.attention)} if self.attention else {}


@dataclass(frozen=True)
class CacheSettings:
    memory: str | None
    max_cache_len: int | None
    nbits: int | None
    backend: str | None

    def overrides(self) -> dict[str, Any]:
        config = {name: value for name in ("nbits", "backend") if (value := getattr(self, name)) is not None}
        memory = str(self.memory or ("quantized" if config else "dynamic"))
        if config and memory != "quantized":
            raise CacheError(
                f"--{next(iter(config))} asks for a quantized cache, so it cannot go with --cache {memory}."
            )
        return {"cache_implementation": memory, "max_cache_len": self.max_cache_len, "cache_config": config or None}

    @property
    def given(self) -> bool:
        return any(value is not None for value in vars(self).values())


@dataclass(frozen=True)
class Reply:
    max_new_tokens: int
    temperature: float | None
    seed: int | None
    system: str | None
    raw: bool
    save: Path | None
    resume: Path | None
    as_json: bool
    compile: str | None

    def __post_init__(self) -> None:
        # Checked before a model loads, and before there is a reply to lose.
        if self.save and (self.save.is_dir() or not self.save.parent.is_dir()):
            raise CacheError(f"Cannot write {self.save}: --save takes a file name in a folder that exists.")
        if self.save and self.save.is_file() and self.save.stat().st_size and not _is_state(self.save):
            raise CacheError(f"{self.save} exists and is not a saved state. Give --save another name, or remove it.")
        if self.resume and not self.resume.is_file():
            raise CacheError(f"Cannot read {self.resume}: no such file.")
        if self.system is not None and (self.raw or self.resume):
            raise CacheError("--system starts a chat, so it cannot go with --raw or --resume.")


def sampling_at(temperature: float | None) -> dict[str, Any]:
    """0 is greedy, and None leaves it to the model."""
    return {} if temperature is None else {"do_sample": temperature > 0, "temperature": temperature or 1.0}


def _is_state(path: Path) -> bool:
    try:
        with safe_open(path, "np") as file:
            return (file.metadata() or {}).get("format") == "cachekit"
    except (OSError, SafetensorError):
        return False
