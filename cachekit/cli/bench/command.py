"""The command `cachekit bench`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

from cachekit.cli.bench.options import Decoding, Setup, Workload
from cachekit.cli.bench.report import show
from cachekit.cli.options import Json, grouped
from cachekit.cli.textfile import read_text
from cachekit.errors import CacheError

# Flags that this command once had, and the benchmark in the repository that replaces each.
MOVED = {f"--{name}": name for name in "beams calls cold lookup prefill requests reuse score".split()}
MOVED |= {"--prompt-tokens": "requests", "--new-tokens": "requests"}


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
