"""Many requests of unequal length, all waiting from the start."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from random import Random
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import ContinuousBatchingConfig, GenerationConfig

from cachekit.batching.batcher import Batcher
from cachekit.cli.bench.meters import PeakMemory, now
from cachekit.cli.bench.race import ROUNDS
from cachekit.cli.bench.workload import Workload
from cachekit.errors import CacheError, one_line
from cachekit.formatting import format_bytes, table
from cachekit.integration.patch import patch

_PAGE = 256  # tokens in a block of stock's continuous batching


class Ask(NamedTuple):
    ids: list[int]
    new: int  # tokens


Replies = tuple[list[list[int]], list[float]]  # each request's tokens, and the time at which its first came


def random_asks(vocab: int, count: int, prompt_tokens: tuple[int, int], new_tokens: tuple[int, int]) -> list[Ask]:
    """The same in every run. Random prompts share nothing."""
    random = Random(0)
    return [
        Ask(random.choices(range(vocab), k=random.randint(*prompt_tokens)), random.randint(*new_tokens))
        for _ in range(count)
    ]


def measure(model: Any, tokenizer: Any, workload: Workload) -> dict[str, Any]:
    asks = random_asks(len(tokenizer), workload.batch, workload.prompt_tokens, workload.new_tokens)
    ways: dict[str, Callable[[Any, list[Ask]], Replies]] = {
        "stock-padded": _padded,
        "stock-continuous": _continuous,
        "cachekit-padded": _patched,
        "cachekit": _batched,
    }
    if workload.quantized:
        ways["cachekit-4bit"] = partial(_batched, cache_implementation="quantized")
    results = _race(model, asks, workload.chosen(ways))
    facts = {"prompt_tokens": sum(len(ask.ids) for ask in asks), "new_tokens": sum(ask.new for ask in asks)}
    return {"workload": {"requests": len(asks), **facts}, "contenders": results}


def _padded(model: Any, asks: list[Ask]) -> Replies:
    rows, times = [torch.tensor(ask.ids, device=model.device) for ask in asks], []
    ids, mask = (pad_sequence(own, True, padding_side="left") for own in (rows, list(map(torch.ones_like, rows))))
    streamer = SimpleNamespace(put=lambda tokens: times.append(time.perf_counter()), end=lambda: None)
    new = model.generate(ids, attention_mask=mask, max_new_tokens=max(ask.new for ask in asks), streamer=streamer)
    replies = [row[: ask.new] for row, ask in zip(new[:, ids.shape[1] :].tolist(), asks, strict=True)]
    return replies, times[1:2] * len(asks)  # a streamer gets the prompt first


def _patched(model: Any, asks: list[Ask]) -> Replies:
    with patch(strict=True):
        return _padded(model, asks)


def _continuous(model: Any, asks: list[Ask]) -> Replies:
    # By default it takes most of the free memory. This is enough for none to wait, with its margin of a fifth.
    blocks = sum((len(ask.ids) + ask.new) // _PAGE + 1 for ask in asks) * 5 // 4 + 2
    config = GenerationConfig(eos_token_id=-1), ContinuousBatchingConfig(num_blocks=blocks, page_size=_PAGE)
    manager, found = model.init_continuous_batching(*config), dict[str, Any]()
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
    return [found[name].generated_tokens for name in names], [found[name].timestamps[0] for name in names]


def _batched(model: Any, asks: list[Ask], **options: Any) -> Replies:
    batcher, times = Batcher(model, **options), dict[int, float]()
    requests = [batcher.add(ask.ids, max_new_tokens=ask.new) for ask in asks]
    while len(times) < len(asks):
        batcher.step()
        started = [place for place, request in enumerate(requests) if request.tokens or request.error]
        times = dict.fromkeys(started, time.perf_counter()) | times
    batcher.run()
    for request in requests:
        if request.error is not None:
            raise request.error
    return [request.tokens for request in requests], list(times.values())


def _race(model: Any, asks: list[Ask], ways: dict[str, Any]) -> dict[str, dict[str, Any]]:
    runs: dict[str, list[dict[str, Any]]] = {name: [] for name in ways}
    failures: dict[str, dict[str, Any]] = {}
    for _ in range(ROUNDS):
        for name in [name for name in ways if name not in failures]:
            memory, began = PeakMemory(model.device), now(model.device)
            try:
                replies, times = ways[name](model, asks)
                run = {"seconds": now(model.device) - began, "replies": replies, "waits": [at - began for at in times]}
                runs[name].append(run | {"peak_bytes": memory.stop()})
            except Exception as error:
                memory.stop()
                failures[name] = {"failed": one_line(error)[:200]}
    middle = {name: sorted(runs[name], key=lambda run: run["seconds"])[ROUNDS // 2] for name in ways.keys() - failures}
    peers = [name for name in middle if name.startswith("stock")] or list(middle.keys() & {"cachekit-padded"})
    peer = min((middle[name] for name in peers), key=lambda run: run["seconds"], default=None)
    return {name: failures.get(name) or _result(runs[name], middle[name], peer) for name in ways}


def _result(runs: list[dict[str, Any]], middle: dict[str, Any], peer: dict[str, Any] | None) -> dict[str, Any]:
    result = {
        "median_seconds": middle["seconds"],
        "seconds": [run["seconds"] for run in runs],
        "tokens_per_second": sum(map(len, middle["replies"])) / middle["seconds"],
        "median_wait_seconds": statistics.median(middle["waits"]),
        "longest_wait_seconds": max(middle["waits"]),
        "peak_bytes": max(run["peak_bytes"] for run in runs),
    }
    if peer is not None:
        result["speedup"] = peer["seconds"] / middle["seconds"]
        result["same_replies"] = sum(map(list.__eq__, middle["replies"], peer["replies"]))
    return result


def render(report: dict[str, Any]) -> str:
    title = "{requests} requests, {prompt_tokens} prompt tokens, {new_tokens} new tokens".format(**report["workload"])
    rows = [["", "seconds (range)", "tokens/s", "median wait", "longest wait", "peak", "speedup", "same replies"]]
    for name, own in report["contenders"].items():
        if "failed" in own:
            rows.append([name, f"failed: {own['failed']}"])
            continue
        seconds = f"{own['median_seconds']:.2f} ({min(own['seconds']):.2f}-{max(own['seconds']):.2f})"
        waits = [f"{own[f'{which}_wait_seconds']:.2f} s" for which in ("median", "longest")]
        rows.append([name, seconds, f"{own['tokens_per_second']:.1f}", *waits, format_bytes(own["peak_bytes"])])
        if "speedup" in own:
            rows[-1] += [f"{own['speedup']:.2f}", str(own["same_replies"])]
    return f"{title}\n{table(rows)}\nA wait is for a first token. Speedups are over the faster of stock's."
