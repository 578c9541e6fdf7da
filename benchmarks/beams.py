"""Beam search from prompt to last token, with and without the patch."""

from typing import Annotated

from typer import Option

from benchmarks.harness import ROUNDS, generate, race, race_table
from cachekit import patch
from cachekit.cli.bench.models import describe, load
from cachekit.cli.bench.options import Setup, Tokens, Workload, chosen


def measure(
    setup: Setup,
    workload: Workload,
    beams: Annotated[int, Option(min=2, help="Beams for each row.")] = 4,
    tokens: Tokens = 64,
):
    model, tokenizer = load(setup)

    def stock(ids):
        return generate(model, ids, tokens, num_beams=beams)

    def patched(ids):
        with patch():
            return stock(ids)

    ids = workload.ids(tokenizer, model.device)
    ways = chosen({"stock": stock, "cachekit": patched}, workload.only)
    return {
        "setup": describe(setup, model),
        "workload": {"batch": workload.batch, "context": ids.shape[1], "beams": beams, "tokens": tokens},
        "contenders": race(ways, {"cachekit": "stock"}, [ids] * ROUNDS),
    }


def render(report):
    return race_table(report, "{batch} x {context} prompt tokens, {beams} beams, {tokens} new tokens", "whole call")
