"""The options that several commands share, each declared once."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from enum import StrEnum
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer
from safetensors import SafetensorError
from typer import Argument, Option

from cachekit.errors import CacheError


class Dtype(StrEnum):
    auto = "auto"
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"
    fp32 = "fp32"
    bf16 = "bf16"
    fp16 = "fp16"


class Memory(StrEnum):
    dynamic = "dynamic"
    static = "static"
    quantized = "quantized"
    offloaded = "offloaded"


class CompileMode(StrEnum):
    off = "off"
    wait = "wait"
    background = "background"


class FileFormat(StrEnum):
    json = "json"
    csv = "csv"
    lines = "lines"
    parquet = "parquet"


STORE_BYTES = 1 << 30  # in memory, beside a folder
COMPILE: dict[str | None, Any] = {None: None, "off": False, "wait": True, "background": "background"}


def parse_size(text: str) -> int:
    """Such as 8GB, 1.5 GiB or 2e9."""
    if not (found := re.fullmatch(r"(\d+\.?\d*(?:e\d\d?)?) ?(?:([kmgt])(i?))?b?", text.strip().lower())):
        raise typer.BadParameter(f"{text!r} is not a size such as 8GB or 512MiB.")
    return int(float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " "))


def size_option(*names: str, help: str) -> Any:
    return Option(*names, parser=parse_size, metavar="SIZE", help=help)


Model = Annotated[str, Argument(metavar="MODEL", help="A Hugging Face model name, a folder or a .gguf file.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Precision = Annotated[Dtype, Option("--dtype", help="The weights' type; auto takes the checkpoint's.")]
Batch = Annotated[int, Option("--batch", "--batch-size", min=1, help="Rows in the batch.")]
Bits = Annotated[int | None, Option(help="Quantize the cache to 8, 4 or 2 bits.")]
NewTokens = Annotated[int, Option(min=1, help="Stop a reply after this many tokens.")]
Raw = Annotated[bool, Option("--raw", help="Do not apply the model's chat template.")]
Compile = Annotated[CompileMode | None, Option(help="Compile the decode step: wait for it, or decode meanwhile.")]


@dataclass(frozen=True)
class ModelSource:
    name: Model
    precision: Precision = Dtype.auto
    weight_bits: Annotated[int | None, Option(help="Quantize the weights to 8 or 4 bits as they load.")] = None
    revision: Annotated[str | None, Option(help="A branch, tag or commit of the model.")] = None
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Run Python code that comes with the model.")
    ] = False

    def __post_init__(self) -> None:
        if self.weight_bits not in (None, 8, 4):
            raise CacheError(f"--weight-bits {self.weight_bits} is not a width that weights load in. Use 8 or 4.")

    @property
    def gguf(self) -> tuple[str, str] | None:
        """The folder or hub name, and the file in it, if the model is a .gguf file."""
        if not self.name.lower().endswith(".gguf") or (path := Path(self.name).expanduser()).is_dir():
            return None
        if path.exists() or len(parts := self.name.split("/", 2)) < 3:
            return str(path.parent), path.name
        return "/".join(parts[:2]), parts[2]

    @property
    def dtype(self) -> str:
        """As torch names it, or "auto"."""
        return {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}.get(self.precision, str(self.precision))


@dataclass(frozen=True)
class Loading(ModelSource):
    """For the commands that load the weights."""

    device: Annotated[str | None, Option(help="cpu, cuda, cuda:1, ...; the default is cuda if there is one.")] = None


@dataclass(frozen=True)
class CacheSettings:
    cache: Annotated[Memory | None, Option(help="How the cache holds its memory; the default is dynamic.")] = None
    nbits: Bits = None
    backend: Annotated[str | None, Option(help="Quantize with native, quanto, hqq or fp8.")] = None
    max_cache_len: Annotated[int | None, Option(min=1, help="The most tokens that the cache may hold.")] = None
    rolling_length: Annotated[int | None, Option(min=2, help="At this many tokens, drop the older half and go on.")] = (
        None
    )
    keep_first: Annotated[int | None, Option(min=0, help="Tokens that never roll out: 4, or the system message.")] = (
        None
    )

    def overrides(self) -> dict[str, Any]:
        config = {name: value for name in ("nbits", "backend") if (value := getattr(self, name)) is not None}
        memory = str(self.cache or ("quantized" if config else "dynamic"))
        if config and memory != "quantized":
            raise CacheError(
                f"--{next(iter(config))} asks for a quantized cache, so it cannot go with --cache {memory}."
            )
        config |= {n: value for n in ("rolling_length", "keep_first") if (value := getattr(self, n)) is not None}
        return {"cache_implementation": memory, "max_cache_len": self.max_cache_len, "cache_config": config or None}

    @property
    def given(self) -> bool:
        return any(value is not None for value in vars(self).values())


@dataclass(frozen=True)
class Replies:
    """How a reply is prompted, sampled and stopped."""

    system: Annotated[str | None, Option(help="A system message for the chat template.")] = None
    temperature: Annotated[float | None, Option(min=0, help="0 is greedy; the default is the model's own.")] = None
    top_p: Annotated[float | None, Option(min=0, max=1, help="Sample from this share of the probability.")] = None
    top_k: Annotated[int | None, Option(min=0, help="Sample from this many tokens; 0 is all.")] = None
    repetition_penalty: Annotated[float | None, Option(min=0.01, help="Above 1, repeats are less likely.")] = None
    stop: Annotated[list[str] | None, Option(help="End a reply at this text. May be given several times.")] = None
    seed: Annotated[int | None, Option(min=0, max=2**63 - 1, help="Makes sampling repeatable.")] = None

    def __post_init__(self) -> None:
        if self.stop and not all(self.stop):
            raise CacheError("--stop is empty. Give it some text.")

    def check_raw(self, raw: bool) -> None:
        if self.system is not None and raw:
            raise CacheError("--system starts a chat, so it cannot go with --raw.")

    def options(self) -> dict[str, Any]:
        """As fields of `GenerationConfig`, but for a temperature of 0."""
        found = {name: getattr(self, name) for name in ("temperature", "top_p", "top_k", "repetition_penalty")}
        return {
            name: value for name, value in (found | {"stop_strings": self.stop or None}).items() if value is not None
        }


def with_sampling(options: dict[str, Any]) -> dict[str, Any]:
    """A temperature of 0 is greedy. Any other asks for sampling, and with none so does `top_p` or the like."""
    if (temperature := options.get("temperature")) is not None:
        return {"do_sample": temperature > 0, **options, "temperature": float(temperature) or 1.0}
    narrows = options.keys() & {"top_k", "top_p", "top_h", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff"}
    return {"do_sample": True, **options} if narrows else options


@dataclass(frozen=True)
class StoreFolder:
    store_dir: Annotated[
        str | None, Option(metavar="FOLDER", help="Keep prefixes in this folder, for later runs too.")
    ] = None
    store_disk: Annotated[int | None, size_option(help="The most that the folder holds; the default is 16GiB.")] = None

    def __post_init__(self) -> None:
        if self.store_dir == "":
            raise CacheError("--store-dir is empty. Name a folder.")
        if self.store_disk is not None and not (self.store_dir and self.store_disk):
            raise CacheError("--store-disk limits a folder. Give it a size above 0, and --store-dir too.")
        try:
            if self.store_dir is not None:  # before a model loads, or a command starts
                Path(self.store_dir).expanduser().mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise CacheError(f"Cannot keep prefixes in {self.store_dir}: {error.strerror}.") from error

    def store(self, max_bytes: int) -> Any:
        from cachekit.api.prefix import PrefixCache

        return self.store_dir and PrefixCache(max_bytes, directory=self.store_dir, max_disk_bytes=self.store_disk)


@dataclass(frozen=True)
class ChatOptions:
    """What `generate` and `chat` share."""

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


@dataclass(frozen=True)
class BatchFiles:
    """What `batch` reads and writes."""

    file: Annotated[Path, Argument(metavar="FILE", help="The requests; - is standard input.")]
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="The default is FILE with the suffix .results.jsonl; - is standard output."),
    ] = None
    kind: Annotated[FileFormat | None, Option("--format", help="FILE's format, if its name does not tell.")] = None
    template: Annotated[str | None, Option(help="The prompt, with {column} filled in from each row.")] = None
    as_json: Annotated[bool, Option("--json", help="Print a summary as JSON.")] = False

    def __post_init__(self) -> None:
        if self.as_json and str(self.results) == "-":
            raise CacheError("The results and --json cannot both go to standard output. Give --output a file.")

    @property
    def unpacked_name(self) -> Path:
        return self.file.with_suffix("") if self.file.suffix.lower() == ".gz" else self.file

    @property
    def results(self) -> Path:
        has_a_name = self.file.is_file() and str(self.file) != "-"
        return self.output or (self.unpacked_name.with_suffix(".results.jsonl") if has_a_name else Path("-"))


def _is_state(path: Path) -> bool:
    from cachekit.store.tensorfile import open_tensors  # which loads torch

    try:
        with open_tensors(path) as file:
            return file.metadata.get("format") == "cachekit"
    except (OSError, SafetensorError):
        return False


def grouped(command: Any) -> Callable[..., Any]:
    """Shows typer the fields of each dataclass among the command's parameters, as if they were the command's own.

    A dataclass may have others among its fields.
    """
    own = inspect.signature(command).parameters
    groups = {name: grouped(p.annotation) for name, p in own.items() if is_dataclass(p.annotation)}
    fields = {name: inspect.signature(group).parameters for name, group in groups.items()}

    @wraps(command, updated=())
    def flat(**given: Any) -> Any:
        built = {name: group(**{field: given.pop(field) for field in fields[name]}) for name, group in groups.items()}
        return command(**given, **built)

    shown = [p.replace(kind=p.KEYWORD_ONLY) for name in own for p in fields.get(name, {name: own[name]}).values()]
    vars(flat)["__signature__"] = inspect.Signature(shown)
    flat.__annotations__ = {p.name: p.annotation for p in shown}
    return flat
