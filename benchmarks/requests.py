"""Many requests of unequal length, all waiting from the start."""

import statistics
import time
from functools import partial
from random import Random
from types import SimpleNamespace
from typing import Annotated, NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import ContinuousBatchingConfig, GenerationConfig
from typer import Option

from benchmarks.harness import ROUNDS, seconds_and_range, take_turns, timing
from cachekit import Batcher, CacheError, patch
from cachekit.cli.bench.meters import PeakMemory
from cachekit.cli.bench.models import describe, load
from cachekit.cli.bench.options import Only, Quantized, Setup, chosen
from cachekit.cli.bench.report import results_table, size

COUNT, PROMPT_TOKENS, NEW_TOKENS = 32, "20-200", "8-96"
PAGE = 256  # tokens in a block of stock's continuous batching
COLUMNS = {
    "all requests (range)": seconds_and_range,
    "tokens/s": "{tokens_per_second:.1f}",
    "median wait": "{median_wait_seconds:.2f} s",
    "longest wait": "{longest_wait_seconds:.2f} s",
    "peak": size("peak_bytes"),
    "speedup": "{speedup:.2f}",
    "same replies": "{same_replies}",
}


class Ask(NamedTuple):
    ids: list[int]
    new: int  # tokens


class Replies(NamedTuple):
    tokens: list[list[int]]  # of each request
    first_at: list[float]  # the time at which its first came


def random_asks(vocab, count=COUNT, prompt_tokens=PROMPT_TOKENS, new_tokens=NEW_TOKENS):
    """The same in every run. Random prompts share nothing."""
    random, prompts, replies = Random(0), _range("--prompt-tokens", prompt_tokens), _range("--new-tokens", new_tokens)
    return [
        Ask(random.choices(range(vocab), k=random.randint(*prompts)), random.randint(*replies)) for _ in range(count)
    ]


def _range(option, text):
    low, _, high = text.partition("-")
    if not (low.isdecimal() and (high := high or low).isdecimal() and 0 < int(low) <= int(high)):
        raise CacheError(f"{option} takes a range such as 20-200, not {text!r}.")
    return int(low), int(high)


def measure(
    setup: Setup,
    batch: Annotated[int, Option("--batch", "--batch-size", min=1, help="How many requests there are.")] = COUNT,
    prompt_tokens: Annotated[str, Option(help="The prompts' lengths.")] = PROMPT_TOKENS,
    new_tokens: Annotated[str, Option(help="The replies' lengths.")] = NEW_TOKENS,
    quantized: Quantized = False,
    only: Only = None,
):
    model, tokenizer = load(setup)
    asks = random_asks(len(tokenizer), batch, prompt_tokens, new_tokens)
    ways = {"stock-padded": _padded, "stock-continuous": _continuous, "cachekit-padded": _patched, "cachekit": _batched}
    if quantized:
        ways["cachekit-4bit"] = partial(_batched, cache_implementation="quantized")
    ways = {name: partial(way, model) for name, way in chosen(ways, only).items()}
    runs, failures = take_turns(ways, [asks] * ROUNDS, model.device, lambda name: PeakMemory(model.device).stop)
    peers = [name for name in runs if name.startswith("stock")] or runs.keys() & {"cachekit-padded"}
    peer = min((_middle(runs[name]) for name in peers), key=lambda run: run.seconds, default=None)
    facts = {"prompt_tokens": sum(len(ask.ids) for ask in asks), "new_tokens": sum(ask.new for ask in asks)}
    return {
        "setup": describe(setup, model),
        "workload": {"requests": len(asks), **facts},
        "contenders": {name: failures.get(name) or _result(runs[name], peer) for name in ways},
    }


def _padded(model, asks):
    rows, times = [torch.tensor(ask.ids, device=model.device) for ask in asks], []
    ids, mask = (pad_sequence(own, True, padding_side="left") for own in (rows, list(map(torch.ones_like, rows))))
    streamer = SimpleNamespace(put=lambda tokens: times.append(time.perf_counter()), end=lambda: None)
    new = model.generate(ids, attention_mask=mask, max_new_tokens=max(ask.new for ask in asks), streamer=streamer)
    replies = [row[: ask.new] for row, ask in zip(new[:, ids.shape[1] :].tolist(), asks, strict=True)]
    return Replies(replies, times[1:2] * len(asks))  # a streamer gets the prompt first


def _patched(model, asks):
    with patch(strict=True):
        return _padded(model, asks)


def _continuous(model, asks):
    # By default it takes most of the free memory. This is enough for none to wait, with its margin of a fifth.
    blocks = sum((len(ask.ids) + ask.new) // PAGE + 1 for ask in asks) * 5 // 4 + 2
    config = GenerationConfig(eos_token_id=-1), ContinuousBatchingConfig(num_blocks=blocks, page_size=PAGE)
    manager, found = model.init_continuous_batching(*config), {}
    names = [manager.add_request(ask.ids, max_new_tokens=ask.new, record_timestamps=True) for ask in asks]
    manager.start()
    try:
        while len(found) < len(asks):
            if result := manager.get_result(timeout=1):
                found[result.request_id] = result
            if (result and result.error) or not (result or manager.is_running()):
                raise CacheError(result.error if result else "Its thread has died.")
    finally:
        manager.stop(hard_stop=True)
        manager.destroy()
    return Replies([found[name].generated_tokens for name in names], [found[name].timestamps[0] for name in names])


def _batched(model, asks, **options):
    batcher, times = Batcher(model, **options), {}
    requests = [batcher.add(ask.ids, max_new_tokens=ask.new) for ask in asks]
    while len(times) < len(asks):
        batcher.step()
        started = [place for place, request in enumerate(requests) if request.tokens or request.error]
        times = dict.fromkeys(started, time.perf_counter()) | times
    batcher.run()
    for request in requests:
        if request.error is not None:
            raise request.error
    return Replies([request.tokens for request in requests], list(times.values()))


def _middle(runs):
    return sorted(runs, key=lambda run: run.seconds)[len(runs) // 2]


def _result(runs, peer):
    middle = _middle(runs)
    waits = [at - middle.started for at in middle.output.first_at]
    result = timing(runs) | {
        "tokens_per_second": sum(map(len, middle.output.tokens)) / middle.seconds,
        "median_wait_seconds": statistics.median(waits),
        "longest_wait_seconds": max(waits),
        "peak_bytes": max(run.reading for run in runs),
    }
    if peer is not None:
        result["speedup"] = peer.seconds / middle.seconds
        result["same_replies"] = sum(map(list.__eq__, middle.output.tokens, peer.output.tokens))
    return result


def render(report):
    title = "{requests} requests, {prompt_tokens} prompt tokens, {new_tokens} new tokens".format(**report["workload"])
    note = "A wait is for a first token. Speedups are over the faster of stock's."
    return "\n".join([title, results_table(report["contenders"], COLUMNS), note])
