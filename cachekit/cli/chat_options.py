"""The options that `cachekit generate` and `cachekit chat` share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from safetensors import SafetensorError
from typer import Option

from cachekit.cli.options import CacheSettings, Compile, Json, Replies, StoreFolder
from cachekit.errors import CacheError


@dataclass(frozen=True)
class ChatOptions:
    replies: Replies
    memory: CacheSettings
    folder: StoreFolder
    compress: Annotated[
        float | None,
        Option(metavar="SHARE", help="Keep only this share of a long text's keys and values, such as 0.3."),
    ] = None
    compile: Compile = None
    save: Annotated[Path | None, Option(help="Write the state to this file after each reply.")] = None
    resume: Annotated[Path | None, Option(help="Go on from a file written by --save.")] = None
    as_json: Json = False

    def __post_init__(self) -> None:
        # Checked before a model loads, and before there is a reply to lose.
        if self.save and (self.save.is_dir() or not self.save.parent.is_dir()):
            raise CacheError(f"Cannot write {self.save}: --save takes a file name in a folder that exists.")
        if self.save and self.save.is_file() and self.save.stat().st_size and not _is_state(self.save):
            raise CacheError(f"{self.save} exists and is not a saved state. Give --save another name, or remove it.")
        if self.resume and not self.resume.is_file():
            raise CacheError(f"Cannot read {self.resume}: no such file.")
        if self.resume and self.replies.system is not None:
            raise CacheError("--system starts a chat, so it cannot go with --resume.")
        if self.resume and self.memory.given:
            raise CacheError("A resumed state keeps the cache that it was saved with. Drop the cache options.")
        if self.compress is not None and not 0 < self.compress < 1:
            raise CacheError(f"--compress takes the share to keep, between 0 and 1, not {self.compress:g}. Try 0.3.")


def _is_state(path: Path) -> bool:
    from cachekit.store.plumbing import open_tensors  # which loads torch

    try:
        with open_tensors(path) as file:
            return (file.metadata() or {}).get("format") == "cachekit"
    except (OSError, SafetensorError):
        return False
