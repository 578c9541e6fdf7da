"""The options of `cachekit bench`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Option

from cachekit.cli.options import Dtype, Json, Model, Precision, Revision, Trust
from cachekit.cli.settings import ModelSource
from cachekit.cli.shapes import SHAPES
from cachekit.cli.textfile import read_text
from cachekit.errors import CacheError

_TOKENS = 64


class Attention(StrEnum):
    sdpa = "sdpa"
    eager = "eager"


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
    quality: Annotated[
        Path | None, Option(help="Score the quantized and compressed caches on this text file instead.")
    ] = None,
    recall: Annotated[bool, Option(help="With --quality, also ask for facts that were planted in the text.")] = True,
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
    if not (recall or quality):
        raise CacheError("--no-recall goes with --quality.")
    lengths = _range("--prompt-tokens", prompt_tokens or "20-200"), _range("--new-tokens", new_tokens or "8-96")
    prompt = prompt if quality is None else read_text(quality)
    from cachekit.cli.bench import Workload, run

    source = ModelSource(model, revision, trust_remote_code, dtype, device, attention, random_weights)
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
        recall=recall,
    )
    run(source, workload, mode, window, as_json)


def _range(option: str, text: str) -> tuple[int, int]:
    low, _, high = text.partition("-")
    if not (low.isdecimal() and (high := high or low).isdecimal() and 0 < int(low) <= int(high)):
        raise CacheError(f"{option} takes a range such as 20-200, not {text!r}.")
    return int(low), int(high)
