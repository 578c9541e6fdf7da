"""Two like calls on one model. The first waits for compilers, checks and captures, and the second should not."""

from itertools import islice

import torch

from cachekit.cli.bench.contenders import contenders
from cachekit.cli.bench.meters import Graphs, now, watching
from cachekit.cli.bench.models import describe, load
from cachekit.cli.bench.options import Compiled, Decoding, Quantized, Setup, Tokens, Workload, chosen
from cachekit.cli.bench.report import failure, results_table

COLUMNS = {
    "first call": "{first[seconds]:.2f} s",
    "second call": "{second[seconds]:.2f} s",
    "wait": "{wait_seconds:.2f} s",
    "captures": "{first[captures]}, {second[captures]}",
    "replays": "{first[replays]}, {second[replays]}",
}


def names(only, compile, quantized):
    found = ["stock-compiled", "cachekit", "cachekit-compiled"]
    found += ["cachekit-4bit", "cachekit-4bit-compiled"] if quantized else []
    return list(chosen({name: None for name in found if compile or "compiled" not in name}, only))


@torch.no_grad()  # `cold` calls this in a new process
def measure(
    setup: Setup, workload: Workload, tokens: Tokens = 64, compile: Compiled = True, quantized: Quantized = False
):
    model, tokenizer = load(setup)
    ids = workload.ids(tokenizer, model.device)
    model(ids[:, :8], use_cache=False)  # the first forward pages the weights in, which no contender should pay for
    makers, results = contenders(model, ids, tokens, Decoding(compile=compile, quantized=quantized)), {}
    for name in names(workload.only, compile, quantized):
        try:
            first, second = (_call(makers[name], tokens, model.device) for _ in range(2))
            results[name] = {"first": first, "second": second, "wait_seconds": first["seconds"] - second["seconds"]}
        except Exception as error:
            results[name] = failure(error)
    facts = {"batch": workload.batch, "context": ids.shape[1], "tokens": tokens}
    return {"setup": describe(setup, model), "workload": facts, "contenders": results}


def _call(make, tokens, device):
    with watching(graphs := Graphs()):
        started = now(device)
        for _ in islice(make(), tokens):
            pass
        return {"seconds": now(device) - started, "captures": graphs.captures, "replays": graphs.replays}


def render(report):
    title = "{batch} x {context} prompt tokens, {tokens} new tokens".format(**report["workload"])
    return f"{title}\n{results_table(report['contenders'], COLUMNS)}"
