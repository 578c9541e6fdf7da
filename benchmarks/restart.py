"""A new process's first token after 2,000 tokens, from the store's folder and without."""

from tempfile import TemporaryDirectory

import torch

from benchmarks.harness import ROUNDS, Run, compare, in_a_process, race_table
from cachekit import PrefixCache, patch
from cachekit.cli.bench.meters import now
from cachekit.cli.bench.models import describe, load
from cachekit.cli.bench.options import Setup
from tests.helpers import tokens

PREFIX, QUESTION = 2000, 20


def first_token(setup, seed, folder):
    """The run, which leaves out the imports and the loading of the weights, and what it ran on."""
    model, _ = load(setup)
    ids = torch.cat([tokens(1, PREFIX), tokens(1, QUESTION, seed)], 1).to(model.device)
    started = now(model.device)
    if folder:
        patch(prefix_cache=(store := PrefixCache(1e9, directory=folder)), strict=True)
    token = int(model.generate(ids, max_new_tokens=1)[0, -1])
    run = Run(started, now(model.device) - started, token)
    if folder:
        store.flush()  # for the next process
    return run, describe(setup, model)


def measure(setup: Setup):
    runs = {"stock": [], "cachekit-folder": []}
    with TemporaryDirectory() as folder:
        _, facts = in_a_process(first_token, setup, ROUNDS + 1, folder)  # fills the folder
        for seed in range(1, ROUNDS + 1):
            for name, own in runs.items():
                run, _ = in_a_process(first_token, setup, seed, None if name == "stock" else folder)
                own.append(run)
    results = compare(runs, {"cachekit-folder": "stock"})
    return {"setup": facts, "workload": {"prefix": PREFIX, "question": QUESTION}, "contenders": results}


def render(report):
    return race_table(report, "{prefix} shared tokens, then {question} new ones", "first token")
