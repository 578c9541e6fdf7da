"""Prompt lookup from prompt to last token, with and without the patch."""

from typing import Annotated

from typer import Option

from benchmarks.harness import ROUNDS, generate, race, race_table
from cachekit import CacheError, patch
from cachekit.cli.bench.models import describe, load
from cachekit.cli.bench.options import Setup, Tokens, Workload, chosen

COLUMNS = {
    "tokens/forward": "{tokens_per_forward:.2f}",
    "ms/forward": "{forward_ms:.2f}",
    "speedup of a forward": "{forward_speedup:.2f}",
}


class Forwards:
    """A streamer that counts forwards: it is given the prompt, and then the accepted tokens of each."""

    def __init__(self):
        self.count = -1

    def put(self, tokens):
        self.count += 1

    def end(self):
        pass


def measure(
    setup: Setup,
    workload: Workload,
    lookup: Annotated[int, Option(min=1, help="The most tokens in a draft.")] = 10,
    tokens: Tokens = 64,
):
    if workload.batch > 1:
        raise CacheError("Prompt lookup runs one row. Drop --batch.")
    model, tokenizer = load(setup)
    forwards = {}

    def call(ids, name="stock"):
        forwards[name] = Forwards()
        return generate(model, ids, tokens, prompt_lookup_num_tokens=lookup, streamer=forwards[name])

    def patched(ids):
        with patch(strict=True):  # or stock might be timed against itself
            return call(ids, "cachekit")

    ids = workload.ids(tokenizer, model.device)
    results = race(chosen({"stock": call, "cachekit": patched}, workload.only), {"cachekit": "stock"}, [ids] * ROUNDS)
    for name, result in results.items():
        if "failed" not in result:
            result["tokens_per_forward"] = tokens / forwards[name].count
            result["forward_ms"] = 1000 * result["median_seconds"] / forwards[name].count
        if "speedup" in result:
            result["forward_speedup"] = results["stock"]["forward_ms"] / result["forward_ms"]
    facts = {"context": ids.shape[1], "draft": lookup, "tokens": tokens}
    return {"setup": describe(setup, model), "workload": facts, "contenders": results}


def render(report):
    title = "{context} prompt tokens, {tokens} new tokens, drafts of up to {draft}"
    note = "A call's time depends on the drafts accepted. Where the tokens differ, so do those: compare forwards."
    return f"{race_table(report, title, 'whole call', COLUMNS)}\n{note}"
