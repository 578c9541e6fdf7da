"""Decoding speed. The contenders take turns token by token, so a change in the machine's speed meets them all."""

import statistics
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from operator import truediv
from typing import Any

import torch

from cachekit.cli.bench.contenders import STOCK, Steps, contenders, is_quantized
from cachekit.cli.bench.floor import bandwidth, step_bytes
from cachekit.cli.bench.meters import PeakMemory, cache_bytes, dynamo_counts, now
from cachekit.cli.bench.workload import Workload
from cachekit.errors import CacheError, one_line
from cachekit.formatting import format_bytes, table


class Lane:
    """One contender's readings."""

    def __init__(self, device: torch.device, warmup: int) -> None:
        self.device, self.warmup = device, warmup
        self.seconds: list[float] = []
        self.tokens: list[list[int]] = []
        self.dynamo: Counter[str] = Counter()
        self.cache: Any = None
        self.error: str | None = None

    def start(self) -> None:
        if not self.seconds:
            self.memory = PeakMemory(self.device)
        self.counts = Counter(dynamo_counts())
        self.started = now(self.device)

    def stop(self, token: torch.Tensor) -> None:
        self.seconds.append(now(self.device) - self.started)
        self.tokens.append(token.tolist())
        if len(self.seconds) == 1:
            self.peak = self.memory.stop()
        elif len(self.seconds) > 1 + self.warmup:
            self.dynamo += Counter(dynamo_counts()) - self.counts

    def fail(self, error: Exception) -> None:
        self.memory.stop()
        self.error = one_line(error)[:200]

    def result(self, rows: int, reference: "Lane") -> dict[str, Any]:
        if self.error is not None:
            return {"failed": self.error}
        measured = self.seconds[1 + self.warmup :]
        fast, median, slow = statistics.quantiles(measured, n=4, method="inclusive")
        return {
            "first_token_seconds": self.seconds[0],
            "step_ms": median * 1000,
            "slowest_step_ms": max(measured) * 1000,
            "longest_pause_seconds": max(self.seconds[1:]),
            "tokens_per_second": rows / median,
            "tokens_per_second_quartiles": [rows / slow, rows / fast],
            "cache_bytes": cache_bytes(self.cache),
            "peak_bytes": self.peak,
            "dynamo_changes": dict(self.dynamo),
            "same_tokens": self.tokens == reference.tokens,
            # Turn by turn, so that a slow moment of the machine cancels.
            "speedup": statistics.median(map(truediv, reference.seconds[1 + self.warmup :], measured)),
        }


class _Host:
    """A streamer that times stock `generate` and gives the others a turn after each of its tokens."""

    def __init__(self, lane: Lane, turn: Callable[[], None]) -> None:
        self.lane, self.turn, self.seen_prompt = lane, turn, False

    def put(self, token: torch.Tensor) -> None:
        if self.seen_prompt:
            self.lane.stop(token)
            self.turn()
            self.lane.start()
        self.seen_prompt = True

    def end(self) -> None:
        pass


def measure(model: Any, tokenizer: Any, workload: Workload) -> dict[str, Any]:
    ids, new = workload.ids(tokenizer, model.device, workload.context), 1 + workload.warmup + workload.tokens
    if workload.reserve is not None and workload.reserve < ids.shape[1] + new:
        raise CacheError(f"--reserve must be at least {ids.shape[1] + new}, the tokens of this run.")
    makers = contenders(model, ids, workload)
    lanes = {name: Lane(model.device, workload.warmup) for name in makers}
    guests: dict[str, Steps] = {}
    turns = 0

    def turn() -> None:
        nonlocal turns
        turns += 1
        for name, make in makers.items():
            if make is not None and (lane := lanes[name]).error is None:
                lane.start()
                try:
                    if name not in guests:
                        guests[name] = make()
                    token, lane.cache = next(guests[name])
                    lane.stop(token)
                except Exception as error:
                    lane.fail(error)

    model(ids[:, :8], use_cache=False)  # the first forward pages the weights in, which no contender should pay for
    if host := lanes.get(STOCK):
        host.start()
        try:
            streamer, mask = _Host(host, turn), torch.ones_like(ids)
            options = {"max_new_tokens": new, "streamer": streamer, "return_dict_in_generate": True}
            host.cache = model.generate(ids, attention_mask=mask, **options).cache
        except Exception as error:
            host.fail(error)
    while turns < new:
        turn()

    reference = min(lanes.values(), key=lambda lane: lane.error is not None)  # the first that finished
    results = {name: lane.result(workload.batch, reference) for name, lane in lanes.items()}
    finished = [result for result in results.values() if "failed" not in result]
    speed, middle = bandwidth(model.device), ids.shape[1] + workload.warmup + workload.tokens // 2
    for name, result in results.items():
        if "failed" not in result:
            with suppress(CacheError):  # for a model that only stock serves
                result["floor_ms"] = 1000 * step_bytes(model, workload.batch, middle, is_quantized(name)) / speed
    return {
        "workload": {
            "batch": ids.shape[0],
            "context": ids.shape[1],
            "warmup": workload.warmup,
            "tokens": workload.tokens,
        },
        "bytes_per_second": speed,
        "contenders": results,
        "same_tokens": bool(finished) and all(result["same_tokens"] for result in finished),
    }


def render(report: dict[str, Any]) -> str:
    rows = [",first token,ms/step,floor,slowest,tokens/s (quartiles),speedup,cache,peak,dynamo,tokens".split(",")]
    failures = []
    for name, result in report["contenders"].items():
        if "failed" in result:
            rows.append([name, "failed"])
            failures.append(f"{name} failed: {result['failed']}")
            continue
        low, high = result["tokens_per_second_quartiles"]
        rows.append(
            [
                name,
                f"{result['first_token_seconds']:.2f} s",
                *(
                    f"{result[name]:.1f}" if name in result else "-"
                    for name in ("step_ms", "floor_ms", "slowest_step_ms")
                ),
                f"{result['tokens_per_second']:.1f} ({low:.1f}-{high:.1f})",
                f"{result['speedup']:.2f}",
                format_bytes(result["cache_bytes"]),
                format_bytes(result["peak_bytes"]),
                str(sum(result["dynamo_changes"].values())),
                "same" if result["same_tokens"] else "differ",
            ]
        )
    title = "{batch} x {context} prompt tokens, {warmup} discarded, {tokens} measured".format(**report["workload"])
    title += f"; memory reads at {report['bytes_per_second'] / 1e9:.1f} GB/s"
    verdict = f"All that finished made the same tokens: {'yes' if report['same_tokens'] else 'no'}"
    return "\n".join([title, table(rows), *failures, verdict])
