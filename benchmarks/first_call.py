"""A process's first `generate` call, with and without the patch. Loading the model is left out."""

import time
from contextlib import nullcontext
from functools import partial
from tempfile import TemporaryDirectory, mkdtemp

import cachekit
from benchmarks.harness import ROUNDS, compare, generate, in_a_process, race_table, take_turns
from cachekit.cli.bench.models import describe, load
from cachekit.cli.bench.options import Setup, Tokens, Workload, chosen


def first_call(setup, workload, tokens, patched):
    model, tokenizer = load(setup)
    ids, block = workload.ids(tokenizer, model.device), cachekit.patch if patched else nullcontext
    sum(weight.detach().sum() for weight in model.parameters())  # pages them in, which no contender should pay for
    with block():
        started = time.perf_counter()
        reply = generate(model, ids, tokens).tolist()
        return time.perf_counter() - started, reply, describe(setup, model), ids.shape[1]


def measure(setup: Setup, workload: Workload, tokens: Tokens = 3):
    with TemporaryDirectory() as root:

        def way(patched, folder, _):
            environment = {"CACHEKIT_CACHE": folder or mkdtemp(dir=root)}
            return in_a_process(first_call, setup, workload, tokens, patched, environment=environment)

        way(True, warm := mkdtemp(dir=root), None)
        ways = {"stock": partial(way, False, warm), "cachekit": partial(way, True, warm)}
        ways["cachekit-cold"] = partial(way, True, None)
        runs, failures = take_turns(chosen(ways, workload.only), range(ROUNDS))
    *_, described, context = next(iter(runs.values()))[0].output
    runs = {
        name: [run._replace(seconds=run.output[0], output=run.output[1]) for run in own] for name, own in runs.items()
    }
    return {
        "setup": described,
        "workload": {"context": context, "tokens": tokens},
        "contenders": compare(runs, dict.fromkeys(list(ways)[1:], "stock")) | failures,
    }


def render(report):
    return race_table(report, "{context} prompt tokens, {tokens} new tokens", "first call")
