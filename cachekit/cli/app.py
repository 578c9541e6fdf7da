"""The commands and their options. Each command imports its work only when it runs."""

import os
import sys
import warnings
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from cachekit.cli.settings import COMPILE, CacheSettings, Reply, Source
from cachekit.cli.shapes import SHAPES
from cachekit.cli.textfile import read_text
from cachekit.errors import CacheError, one_line

_TOKENS = 64

app = typer.Typer(
    help="Generate text through cachekit, plan a cache, or compare it with transformers' own.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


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


class Compiling(StrEnum):
    off = "off"
    wait = "wait"
    background = "background"


class Attention(StrEnum):
    sdpa = "sdpa"
    eager = "eager"


Model = Annotated[str, Argument(metavar="MODEL", help="A Hugging Face model name, or a folder.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Revision = Annotated[str | None, Option(help="A branch, tag or commit of the model.")]
Trust = Annotated[bool, Option("--trust-remote-code", help="Run Python code that comes with the model.")]
Precision = Annotated[Dtype, Option(help="The weights' type; auto takes the checkpoint's.")]
Device = Annotated[str | None, Option(help="cpu, cuda, cuda:1, ...; the default is cuda if there is one.")]
Batch = Annotated[int, Option("--batch", "--batch-size", min=1, help="Rows in the batch.")]
Kind = Annotated[Memory | None, Option("--cache", help="How the cache holds its memory; the default is dynamic.")]
Bits = Annotated[int | None, Option(help="Quantize the cache to 8, 4 or 2 bits.")]
Backend = Annotated[str | None, Option(help="Quantize with native, quanto, hqq or fp8.")]
Limit = Annotated[int | None, Option(min=1, help="The most tokens that the cache may hold.")]
NewTokens = Annotated[int, Option(min=1, help="Stop a reply after this many tokens.")]
Temperature = Annotated[float | None, Option(min=0, help="0 is greedy; the default is the model's own setting.")]
Seed = Annotated[int | None, Option(min=0, max=2**63 - 1, help="Makes sampling repeatable.")]
Raw = Annotated[bool, Option("--raw", help="Do not apply the model's chat template.")]
System = Annotated[str | None, Option(help="A system message for the chat template.")]
Compile = Annotated[Compiling | None, Option(help="Compile the decode step: wait for it, or decode meanwhile.")]
Save = Annotated[Path | None, Option(help="Write the state to this file after each reply.")]
Resume = Annotated[Path | None, Option(help="Go on from a file written by --save.")]


@app.command()
def generate(
    model: Model,
    prompt: Annotated[str | None, Argument(metavar="[PROMPT]", help="The text to answer or continue.")] = None,
    prompt_file: Annotated[Path | None, Option(help="Read the prompt from this file; - is standard input.")] = None,
    max_new_tokens: NewTokens = 256,
    raw: Raw = False,
    system: System = None,
    temperature: Temperature = None,
    seed: Seed = None,
    cache: Kind = None,
    nbits: Bits = None,
    backend: Backend = None,
    max_cache_len: Limit = None,
    compile: Compile = None,
    save: Save = None,
    resume: Resume = None,
    dtype: Precision = Dtype.auto,
    device: Device = None,
    as_json: Json = False,
    revision: Revision = None,
    trust_remote_code: Trust = False,
) -> None:
    """Stream a reply to one prompt."""
    if (prompt is None) == (prompt_file is None):
        raise CacheError("Give either a PROMPT or --prompt-file.")
    text = prompt if prompt_file is None else read_text(prompt_file)
    if not text:
        raise CacheError("The prompt is empty.")
    reply = Reply(max_new_tokens, temperature, seed, system, raw, save, resume, as_json, compile)
    from cachekit.cli.conversation import Conversation

    source = Source(model, revision, trust_remote_code, dtype, device)
    Conversation(source, CacheSettings(cache, max_cache_len, nbits, backend), reply).answer(text)


@app.command()
def chat(
    model: Model,
    max_new_tokens: NewTokens = 512,
    system: System = None,
    temperature: Temperature = None,
    seed: Seed = None,
    cache: Kind = None,
    nbits: Bits = None,
    backend: Backend = None,
    max_cache_len: Limit = None,
    compile: Compile = None,
    save: Save = None,
    resume: Resume = None,
    dtype: Precision = Dtype.auto,
    device: Device = None,
    as_json: Json = False,
    revision: Revision = None,
    trust_remote_code: Trust = False,
) -> None:
    """Talk to a model, one line a turn, feeding only what is new. Ctrl-D ends it."""
    reply = Reply(max_new_tokens, temperature, seed, system, False, save, resume, as_json, compile)
    from cachekit.cli.conversation import Conversation

    source = Source(model, revision, trust_remote_code, dtype, device)
    Conversation(source, CacheSettings(cache, max_cache_len, nbits, backend), reply).chat()


@app.command()
def batch(
    model: Model,
    file: Annotated[Path, Argument(metavar="FILE", help="JSON Lines of requests; - is standard input.")],
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="The default is FILE with the suffix .results.jsonl; - is standard output."),
    ] = None,
    max_new_tokens: NewTokens = 256,
    raw: Raw = False,
    system: System = None,
    temperature: Temperature = None,
    seed: Seed = None,
    max_rows: Annotated[int | None, Option(min=1, help="The most requests that run at a time.")] = None,
    max_bytes: Annotated[float | None, Option(min=1, help="The most memory for their caches, such as 4e9.")] = None,
    cache: Kind = None,
    nbits: Bits = None,
    backend: Backend = None,
    max_cache_len: Limit = None,
    compile: Compile = None,
    dtype: Precision = Dtype.auto,
    device: Device = None,
    as_json: Annotated[bool, Option("--json", help="Print a summary as JSON.")] = False,
    revision: Revision = None,
    trust_remote_code: Trust = False,
) -> None:
    """Answer a file of requests. Run it again to go on where it stopped.

    A line is {"prompt": "..."} or {"messages": [...]}. It may also have "id", "metadata", "seed", "logprobs", "raw",
    and generation options such as "max_new_tokens", "temperature" or "stop_strings".
    """
    if output is None:
        output = file.with_suffix(".results.jsonl") if file.is_file() and str(file) != "-" else Path("-")
    if as_json and str(output) == "-":
        raise CacheError("The results and --json cannot both go to standard output. Give --output a file.")
    from cachekit.cli.batch.requests import Defaults
    from cachekit.cli.batch.run import run_batch

    source = Source(model, revision, trust_remote_code, dtype, device)
    settings = (
        CacheSettings(cache, max_cache_len, nbits, backend),
        Defaults(max_new_tokens, temperature, seed, system, raw),
    )
    limits = {"max_rows": max_rows, "max_bytes": max_bytes, "compile": COMPILE[compile]}
    if not run_batch(source, *settings, file, output, as_json, **limits):
        raise typer.Exit(1)


@app.command()
def plan(
    model: Annotated[str, Argument(metavar="MODEL", help="A Hugging Face model name, a folder, or a config.json.")],
    batch: Batch = 1,
    length: Annotated[int | None, Option(min=1, help="Tokens a row; the default is the model's context.")] = None,
    dtype: Precision = Dtype.auto,
    cache: Kind = None,
    nbits: Bits = None,
    backend: Backend = None,
    max_cache_len: Limit = None,
    as_json: Json = False,
    revision: Revision = None,
    trust_remote_code: Trust = False,
) -> None:
    """Print a cache's layers and bytes without loading weights."""
    from cachekit.cli.planning import print_plan

    source = Source(model, revision, trust_remote_code, dtype)
    print_plan(source, CacheSettings(cache, max_cache_len, nbits, backend), batch, length, as_json)


@app.command()
def bench(
    model: Model,
    random_weights: Annotated[
        bool,
        Option(
            "--random-weights",
            help=f"Build MODEL with random weights. It is a config.json, its folder, {' or '.join(SHAPES)}.",
        ),
    ] = False,
    prompt: Annotated[str, Option(help="The prompt.")] = "The future of artificial intelligence is",
    context: Annotated[int | None, Option(min=1, help="Repeat or cut the prompt to this many tokens.")] = None,
    batch: Annotated[
        int | None, Option("--batch", "--batch-size", min=1, help="Rows in the batch: 1, or with --requests 32.")
    ] = None,
    tokens: Annotated[int, Option(min=2, help="Tokens to measure.")] = _TOKENS,
    warmup: Annotated[int, Option(min=0, help="Tokens to discard first.")] = 32,
    block: Annotated[int | None, Option(min=1, help="Steps timed as one; 1 on a CPU, else 16.")] = None,
    reserve: Annotated[int | None, Option(min=1, help="Add static caches of this many slots.")] = None,
    compile: Annotated[bool, Option(help="Include the torch.compile contenders.")] = True,
    only: Annotated[str | None, Option(help="Run only these contenders, separated by commas.")] = None,
    quantized: Annotated[bool, Option("--quantized", help="Add 4-bit caches, cachekit's and stock's.")] = False,
    background: Annotated[bool, Option("--background", help="Add cachekit compiling in the background.")] = False,
    window: Annotated[int | None, Option(min=2, help="Run Llama weights as Mistral with this window.")] = None,
    beams: Annotated[int | None, Option(min=2, help="Time a whole beam search with this many beams instead.")] = None,
    quality: Annotated[Path | None, Option(help="Score the quantized caches on this text file instead.")] = None,
    reuse: Annotated[bool, Option("--reuse", help="Time the first token after a shared prefix instead.")] = False,
    prefill: Annotated[bool, Option("--prefill", help="Time the prefill alone instead.")] = False,
    lookup: Annotated[int | None, Option(min=1, help="Time prompt lookup with drafts this long instead.")] = None,
    calls: Annotated[bool, Option("--calls", help="Time a first and a second call instead.")] = False,
    cold: Annotated[bool, Option("--cold", help="As --calls, in fresh processes with empty disk caches.")] = False,
    requests: Annotated[bool, Option("--requests", help="Time many requests of unequal length instead.")] = False,
    prompt_tokens: Annotated[str | None, Option(help="With --requests, the prompts' lengths: 20-200.")] = None,
    new_tokens: Annotated[str | None, Option(help="With --requests, the replies' lengths: 8-96.")] = None,
    score: Annotated[bool, Option("--score", help="Time the scoring of multiple choice instead.")] = False,
    dtype: Precision = Dtype.float32,
    threads: Annotated[int, Option(min=1, help="torch's thread count.")] = 1,
    device: Annotated[str, Option(help="cpu, cuda, cuda:1, ...")] = "cpu",
    attention: Annotated[Attention | None, Option("--attention", "--attn-implementation")] = None,
    as_json: Json = False,
    revision: Revision = None,
    trust_remote_code: Trust = False,
) -> None:
    """Compare cachekit with transformers' caches in one interleaved run."""
    modes = {"quality": quality, "reuse": reuse, "beams": beams, "prefill": prefill, "lookup": lookup}
    modes |= {"cold": cold, "calls": calls, "requests": requests, "score": score}
    mode = next((name for name, given in modes.items() if given), "speed")
    unfit = modes | {
        "reserve": reserve,
        "background": background,
        "block": block,
        "batch": (batch or 1) > 1 and mode in ("quality", "lookup", "score"),
        "context": context and requests,
        "tokens": tokens != _TOKENS and (requests or score),
        "quantized": quantized and mode in ("reuse", "beams", "lookup", "score"),
        "random-weights": random_weights and mode == "quality",
    }
    if mode != "speed" and (clash := [name for name, given in unfit.items() if given and name != mode]):
        raise CacheError(f"--{clash[0]} cannot go with --{mode}.")
    if (prompt_tokens or new_tokens) and not requests:
        raise CacheError("--prompt-tokens and --new-tokens go with --requests. Use --context and --tokens.")
    lengths = _range("--prompt-tokens", prompt_tokens or "20-200"), _range("--new-tokens", new_tokens or "8-96")
    prompt = prompt if quality is None else read_text(quality)
    from cachekit.cli.bench import Workload, run

    source = Source(model, revision, trust_remote_code, dtype, device, attention, random_weights)
    workload = Workload(
        prompt=prompt,
        context=context,
        batch=batch or (32 if requests else 1),
        tokens=tokens,
        warmup=warmup,
        block=block,
        threads=threads,
        reserve=reserve,
        compile=compile,
        quantized=quantized,
        only=only,
        background=background,
        beams=beams,
        lookup=lookup,
        prompt_tokens=lengths[0],
        new_tokens=lengths[1],
    )
    run(source, workload, mode, window, as_json)


def _range(option: str, text: str) -> tuple[int, int]:
    low, _, high = text.partition("-")
    if not (low.isdecimal() and (high := high or low).isdecimal() and 0 < int(low) <= int(high)):
        raise CacheError(f"{option} takes a range such as 20-200, not {text!r}.")
    return int(low), int(high)


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            status = app(arguments or ["--help"], prog_name="cachekit", standalone_mode=False)
    except (KeyboardInterrupt, typer.Abort):
        status = 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python fails again while flushing
        status = 1
    except Exception as error:
        if os.environ.get("CACHEKIT_TRACEBACK"):
            raise
        print(f"cachekit: {one_line(error)}", file=sys.stderr)
        status = getattr(error, "exit_code", 1)
    sys.exit(status or 0)


def _show_warning(message: Any, *args: Any, **kwargs: Any) -> None:
    print(f"cachekit: warning: {message}", file=sys.stderr)
