"""What only a live model can do: hooks, hidden states, an adapter for each request, and a loop of one's own.

MODEL keeps its layers in `model.layers`. Each workload has its own contenders, which take turns, and the first is the
peer of the rest. `--only` names workloads. It needs peft.
"""

import copy
import statistics
import time
from contextlib import ExitStack
from functools import partial
from random import Random
from typing import Annotated

import torch
import transformers
from typer import Option

import cachekit
from benchmarks.engines import Case, by_cachekit, by_transformers, with_loras
from benchmarks.harness import generate, take_turns
from cachekit.cli.bench.models import describe, load
from cachekit.cli.bench.options import Only, Setup, Tokens, chosen
from cachekit.cli.bench.report import results_table

PROMPT, SYSTEM, QUESTION, QUESTIONS, REQUESTS, ADAPTERS = 40, 300, 12, 30, 16, 4


def prompt(model, length, seed):
    return torch.tensor([Random(seed).choices(range(model.config.vocab_size), k=length)], device=model.device)


def steering(model):
    layers, vector = model.model.layers, torch.linspace(-1, 1, model.config.hidden_size).to(model.device, model.dtype)
    return [layers[len(layers) // 2].register_forward_hook(lambda module, args, output: output + vector)]


def collecting(model):
    kept = []
    return [own.register_forward_hook(lambda module, args, output: kept.append(output)) for own in model.model.layers]


def step(by, model, tokens, seed, hooks=lambda model: (), **options):
    ids = prompt(model, PROMPT, seed)
    with ExitStack() as stack:
        list(map(stack.enter_context, hooks(model)))
        return by(model, {"input_ids": ids, "attention_mask": torch.ones_like(ids)}, Case(tokens), **options)[1]


# Each workload gives its contenders: functions that take a seed, and return seconds.


def one_hook(model, tokens):
    return {
        "a step with no hook": partial(step, by_cachekit, model, tokens),
        "with a steering hook": partial(step, by_cachekit, model, tokens, hooks=steering),
    }


def every_layer(model, tokens, name, **options):
    return {
        f"stock's step, {name}": partial(step, by_transformers, model, tokens, **options),
        f"cachekit's step, {name}": partial(step, by_cachekit, model, tokens, **options),
    }


def timed(work, *arguments):
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def steered_prompts(model, tokens):
    """Each side takes them in one call, and the replies are a quarter of `tokens` long."""

    def stock(seed, *contexts):
        rows = QUESTIONS if seed or contexts else 1  # stock has nothing to get ready in the round that is discarded
        questions = [prompt(model, QUESTION, f"{seed} {row}") for row in range(rows)]
        ids = torch.cat([prompt(model, SYSTEM, seed).expand(rows, -1), torch.cat(questions)], 1)
        with steering(model)[0], ExitStack() as stack:
            for context in contexts:
                stack.enter_context(context())
            generate(model, ids, max(tokens // 4, 1))

    def ours(seed):
        stock(seed, partial(cachekit.per_token, model), partial(cachekit.patch, strict=True, lookahead=False))

    return {"steered prompts on stock": partial(timed, stock), "under per_token": partial(timed, ours)}


def adapters(model, tokens):
    model = with_loras(copy.deepcopy(model), ADAPTERS)

    def requests(count, seed):
        batcher = cachekit.Batcher(model, max_new_tokens=tokens, lookahead=False)
        added = [batcher.add(prompt(model, PROMPT, f"{seed} {n}")[0], adapter=str(n % count)) for n in range(REQUESTS)]
        batcher.run()
        assert all(len(request.tokens) == tokens for request in added)

    return {
        "requests over one adapter": partial(timed, requests, 1),
        f"over {ADAPTERS} adapters": partial(timed, requests, ADAPTERS),
    }


def own_loop(model, tokens):
    compiled = torch.compile(model, fullgraph=True)
    compiled.lease = cachekit.prepare_cache(model)  # or cachekit's wrappers would come and go, and force a new graph

    @torch.no_grad()
    def loop(new_cache, seed):
        cache, times = new_cache(), []
        logits = model(prompt(model, PROMPT, seed), cache=cache, use_cache=True).logits
        for _ in range(tokens):
            times.append(time.perf_counter())
            logits = compiled(logits[:, -1:].argmax(2), cache=cache, use_cache=True).logits
        return (time.perf_counter() - times[0]) / tokens

    static = partial(transformers.StaticCache, model.config, max_cache_len=PROMPT + tokens)
    return {
        "a compiled loop's step, StaticCache": partial(loop, static),
        "the same, prepare_cache": partial(loop, partial(cachekit.prepare_cache, model)),
    }


WORKLOADS = {
    "steering": one_hook,
    "collecting": partial(every_layer, name="a hook on each layer", hooks=collecting),
    "hidden": partial(every_layer, name="all hidden states", output_hidden_states=True, return_dict_in_generate=True),
    "prompts": steered_prompts,
    "adapters": adapters,
    "loop": own_loop,
}


def measure(
    setup: Setup,
    tokens: Tokens = 64,
    rounds: Annotated[int, Option(min=1, help="Turns of each contender, after one that is discarded.")] = 5,
    only: Only = None,
):
    model, found = load(setup)[0], {}
    for workload in chosen(WORKLOADS, only).values():
        runs, failures = take_turns(workload(model, tokens), range(rounds + 1))
        times = {name: [run.output for run in own[1:]] for name, own in runs.items()}
        for name, own in times.items():
            found[name] = {"ms": 1000 * statistics.median(own)}
            if not failures:
                peer = next(iter(times.values()))
                found[name]["ratio"] = statistics.median(ours / its for ours, its in zip(own, peer, strict=True))
        found |= failures
    return {"setup": describe(setup, model), "contenders": found}


def render(report):
    return results_table(report["contenders"], {"ms": "{ms:.1f}", "over its peer's": "{ratio:.3f}"})
