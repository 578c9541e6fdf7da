"""The commands. Each imports its work only when it runs."""

import os
import re
import sys
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from cachekit.cli.bench.options import Decoding, Setup, Workload
from cachekit.cli.bench.report import show
from cachekit.cli.options import (
    COMPILE,
    STORE_BYTES,
    Batch,
    BatchFiles,
    Bits,
    CacheSettings,
    ChatOptions,
    Compile,
    Json,
    Loading,
    ModelSource,
    NewTokens,
    Raw,
    Replies,
    StoreFolder,
    grouped,
    size_option,
)
from cachekit.cli.textfile import piped_text, read_text
from cachekit.errors import CacheError, one_line
from cachekit.formatting import printable
from cachekit.launcher.parent import run_command

app = typer.Typer(
    help="Generate text through cachekit, run a command with it, plan a cache, or compare it with transformers' own.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.command()
@grouped
def generate(
    loading: Loading,
    prompt: Annotated[str | None, Argument(metavar="[PROMPT]", help="The text to answer or continue.")] = None,
    *,
    prompt_file: Annotated[Path | None, Option(help="Text to put before PROMPT; - is standard input.")] = None,
    max_new_tokens: NewTokens = 256,
    raw: Raw = False,
    options: ChatOptions,
) -> None:
    """Stream a reply to one prompt. Text that is piped in comes before it."""
    document = None if prompt_file is None else read_text(prompt_file)
    from cachekit.cli.conversation import Conversation  # meanwhile, whatever feeds a pipe gets going

    if not (text := "\n\n".join(filter(None, [piped_text() if document is None else document, prompt]))):
        raise CacheError("The prompt is empty. Give either a PROMPT or --prompt-file, or pipe some text in.")
    Conversation(loading, options, max_new_tokens, raw).answer(text)


@app.command()
@grouped
def chat(loading: Loading, options: ChatOptions, max_new_tokens: NewTokens = 512) -> None:
    """Talk to a model, feeding only what is new. /help lists the commands and keys."""
    from cachekit.cli.chat import run_chat
    from cachekit.cli.conversation import Conversation

    run_chat(Conversation(loading, options, max_new_tokens, raw=False))


@app.command()
@grouped
def batch(
    loading: Loading,
    files: BatchFiles,
    *,
    max_new_tokens: NewTokens = 256,
    raw: Raw = False,
    replies: Replies,
    num_beams: Annotated[int | None, Option(min=1, help="The default is the model's own. 1 is the fastest.")] = None,
    max_rows: Annotated[int | None, Option(min=1, help="The most requests that run at a time.")] = None,
    max_bytes: Annotated[int | None, size_option(help="The most memory for their caches, such as 4GB.")] = None,
    memory: CacheSettings,
    compile: Compile = None,
    folder: StoreFolder,
) -> None:
    """Answer a file of requests. Run it again to go on where it stopped.

    FILE is CSV, TSV, JSON Lines, a JSON array, Parquet, a .txt with one prompt a line, or OpenAI's batch format, and
    may be gzipped. A request has a "prompt" or "messages". It may also have "id", "system", "n", "seed" and options
    such as "max_tokens", "temperature" or "stop". Other columns are copied to the result's "metadata".
    """
    replies.check_raw(raw)
    from cachekit.cli.batch.requests import Defaults
    from cachekit.cli.batch.run import run_batch

    defaults = Defaults(max_new_tokens, raw, replies)
    batching = {"max_rows": max_rows, "max_bytes": max_bytes, "compile": COMPILE[compile]}
    if not run_batch(loading, memory, defaults, files, num_beams, prefix_cache=folder.store(0), **batching):
        raise typer.Exit(1)


@app.command(context_settings={"allow_interspersed_args": False})
@grouped
def run(
    command: Annotated[list[str], Argument(metavar="-- COMMAND...", help="The program and its arguments.")],
    *,
    store: Annotated[
        int | None,
        size_option(
            help="Keep this much of any prefixes in each process; with --store-dir, 1GiB. 0 keeps no conversations."
        ),
    ] = None,
    folder: StoreFolder,
    nbits: Bits = None,
    compile: Compile = None,
    strict: Annotated[bool, Option("--strict", help="Fail a call that would be left to transformers.")] = False,
    log: Annotated[bool, Option("--log", help="Print a line on stderr for each call.")] = False,
) -> None:
    """Run a command with the patch on in each of its Python processes."""
    if nbits not in (None, 8, 4, 2):
        raise CacheError(f"--nbits {nbits} is not a width that cachekit packs. Use 8, 4 or 2.")
    options: dict[str, Any] = {"compile": COMPILE[compile], "strict": strict}
    if nbits:
        options |= {"cache_implementation": "quantized", "cache_config": {"nbits": nbits}}
    directory = folder.store_dir and str(Path(folder.store_dir).expanduser().absolute())
    store = STORE_BYTES if store is None and directory else store
    prefixes = {"max_bytes": store, "directory": directory, "max_disk_bytes": folder.store_disk}
    run_command(command, options, None if store is None else bool(store or directory) and prefixes, log)


@app.command()
@grouped
def plan(
    source: ModelSource,
    *,
    batch: Batch = 1,
    length: Annotated[int | None, Option(min=1, help="Tokens a row; the default is the model's context.")] = None,
    room: Annotated[
        int | None, size_option("--memory", help="Print the longest context that fits in this, with the weights.")
    ] = None,
    memory: CacheSettings,
    as_json: Json = False,
) -> None:
    """Print a cache's layers and bytes without loading weights. MODEL may also be a config.json."""
    if room is not None and (length or memory.max_cache_len or memory.cache in ("static", "offloaded")):
        raise CacheError("--memory finds the length of a cache that grows. Drop --length, --max-cache-len and --cache.")
    if room is not None and (memory.rolling_length or memory.keep_first is not None):
        raise CacheError("--memory finds the length of a cache that grows. Drop --rolling-length and --keep-first.")
    from cachekit.cli.planning import print_longest, print_plan

    if room is None:
        print_plan(source, memory, batch, length, as_json)
    else:
        print_longest(source, memory, batch, room, as_json)


@app.command()
@grouped
def bench(
    setup: Setup,
    workload: Workload,
    decoding: Decoding,
    quality: Annotated[
        Path | None, Option(help="Score the quantized and compressed caches on this text file instead.")
    ] = None,
    recall: Annotated[bool, Option(help="With --quality, also ask for facts that were planted in the text.")] = True,
    as_json: Json = False,
) -> None:
    """Compare cachekit with transformers' caches in one interleaved run."""
    if quality is not None:
        _check_fits_quality(setup, workload, decoding)
        workload = replace(workload, prompt=read_text(quality))
    elif not recall:
        raise CacheError("--no-recall goes with --quality.")
    from cachekit.cli.bench import models, speed
    from cachekit.cli.bench import quality as scoring

    model, tokenizer = models.load(setup)
    facts = {"setup": models.describe(setup, model)}
    if quality is None:
        show(facts | speed.measure(model, tokenizer, workload, decoding), speed.render, as_json)
    else:
        show(facts | scoring.measure(model, tokenizer, workload, recall), scoring.render, as_json)


def _check_fits_quality(setup: Setup, workload: Workload, decoding: Decoding) -> None:
    unfit = {
        "--reserve": decoding.reserve,
        "--background": decoding.background,
        "--block": decoding.block,
        "--batch": workload.batch > 1,
        "--random-weights": setup.random_weights,
    }
    for flag, given in unfit.items():
        if given:
            raise CacheError(f"{flag} cannot go with --quality.")


def main(arguments: list[str] | None = None) -> None:
    run_app(app, "cachekit", (sys.argv[1:] if arguments is None else arguments) or ["--help"])


def run_app(app: typer.Typer, name: str, arguments: list[str]) -> None:
    """Runs a command and exits. Each warning takes one line, and so does an error."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            status = app(arguments, prog_name=name, standalone_mode=False)
    except (KeyboardInterrupt, typer.Abort):
        status = 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python fails again while flushing
        status = 1
    except Exception as error:
        if os.environ.get("CACHEKIT_TRACEBACK"):
            raise
        message = _with_flags(one_line(error))
        print(printable(f"cachekit: {message}"), file=sys.stderr)
        status = getattr(error, "exit_code", 1)
    sys.exit(status or 0)


def _show_warning(message: Any, *args: Any, **kwargs: Any) -> None:
    print(printable(f"cachekit: warning: {message}"), file=sys.stderr)


def _with_flags(message: str) -> str:
    names = r"(?<![\w\"/.-])(max_cache_len|rolling_length|keep_first|max_new_tokens|max_bytes|nbits)\b(?![\"/])"
    return re.sub(names, lambda found: "--" + found[1].replace("_", "-"), message)
