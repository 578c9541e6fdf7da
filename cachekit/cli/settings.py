"""Where a command's model and state come from."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from safetensors import SafetensorError
from typer import Option

from cachekit.errors import CacheError

_SHORT_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


@dataclass(frozen=True)
class ModelSource:
    name: str
    revision: str | None
    trust_remote_code: bool
    precision: str
    device: str | None = None
    attention: str | None = None

    @property
    def dtype(self) -> str:
        return _SHORT_DTYPES.get(self.precision, str(self.precision))

    @property
    def attention_option(self) -> dict[str, str]:
        return {"attn_implementation": str(self.attention)} if self.attention else {}


@dataclass(frozen=True)
class StateFiles:
    save: Annotated[Path | None, Option(help="Write the state to this file after each reply.")] = None
    resume: Annotated[Path | None, Option(help="Go on from a file written by --save.")] = None

    def __post_init__(self) -> None:
        # Checked before a model loads, and before there is a reply to lose.
        if self.save and (self.save.is_dir() or not self.save.parent.is_dir()):
            raise CacheError(f"Cannot write {self.save}: --save takes a file name in a folder that exists.")
        if self.save and self.save.is_file() and self.save.stat().st_size and not _is_state(self.save):
            raise CacheError(f"{self.save} exists and is not a saved state. Give --save another name, or remove it.")
        if self.resume and not self.resume.is_file():
            raise CacheError(f"Cannot read {self.resume}: no such file.")


def _is_state(path: Path) -> bool:
    from cachekit.store.plumbing import open_tensors  # which loads torch

    try:
        with open_tensors(path) as file:
            return (file.metadata() or {}).get("format") == "cachekit"
    except (OSError, SafetensorError):
        return False
