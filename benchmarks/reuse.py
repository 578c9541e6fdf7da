"""Time to the first token of a question that follows a long shared prefix."""

from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import cachekit
from benchmarks.harness import ROUNDS, generate, race, race_table
from cachekit import PrefixCache, patch
from cachekit.cli.bench.models import describe, load
from cachekit.cli.bench.options import Setup, Workload, chosen

PREFIX, QUESTION, BEAMS = 2000, 20, 4
PEERS = {"cachekit": "stock", "cachekit-store": "stock", "cachekit-file": "stock", "cachekit-beams": "stock-beams"}


def measure(setup: Setup, workload: Workload):
    model, tokenizer = load(setup)
    prefix = workload.ids(tokenizer, model.device, PREFIX)
    store, random = PrefixCache(1 << 62), torch.Generator().manual_seed(0)

    def stock(question, beams=1):
        return generate(model, torch.cat([prefix, question], 1), 1, num_beams=beams)

    def patched(question, store, beams=1):
        with patch(prefix_cache=store):
            return stock(question, beams)

    def from_file(question):
        state = cachekit.load(path, model)
        state.extend(question)
        return state.logits.argmax(-1, keepdim=True)

    ways = {
        "stock": stock,
        "cachekit": lambda question: patched(question, None),
        "cachekit-store": lambda question: patched(question, store),
        "cachekit-file": from_file,
        "stock-beams": lambda question: stock(question, BEAMS),
        "cachekit-beams": lambda question: patched(question, None, BEAMS),
    }
    ways = chosen(ways, workload.only)
    # A new question each round, so that only the prefix is ever reused.
    questions = torch.randint(len(tokenizer), (ROUNDS, workload.batch, QUESTION), generator=random).to(model.device)
    with TemporaryDirectory() as folder:
        store.prefill(model, prefix).save(path := Path(folder, "prefix.safetensors"))
        results = race(ways, PEERS, questions)
    return {
        "setup": describe(setup, model),
        "workload": {"batch": workload.batch, "prefix": prefix.shape[1], "question": QUESTION},
        "contenders": results,
    }


def render(report):
    return race_table(report, "{batch} x {prefix} shared tokens, then {question} new ones", "first token")
