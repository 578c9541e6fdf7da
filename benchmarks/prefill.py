"""Time from a prompt to its first token."""

from functools import partial

import torch

from benchmarks.harness import ROUNDS, generate, race, race_table
from cachekit import prefill
from cachekit.cli.bench.models import describe, load
from cachekit.cli.bench.options import Quantized, Setup, Workload, chosen

PEERS = {"cachekit": "stock", "cachekit-4bit": "stock"}


def measure(setup: Setup, workload: Workload, quantized: Quantized = False):
    model, tokenizer = load(setup)

    def ours(ids, **options):
        return prefill(model, ids, torch.ones_like(ids), **options).logits.argmax(-1, keepdim=True)

    ways = {"stock": lambda ids: generate(model, ids, 1), "cachekit": ours}
    if quantized:
        ways["cachekit-4bit"] = partial(ours, cache_implementation="quantized")
    ids = workload.ids(tokenizer, model.device)
    return {
        "setup": describe(setup, model),
        "workload": {"batch": workload.batch, "context": ids.shape[1]},
        "contenders": race(chosen(ways, workload.only), PEERS, [ids] * ROUNDS),
    }


def render(report):
    return race_table(report, "{batch} x {context} prompt tokens", "first token")
