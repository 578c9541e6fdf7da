"""Decoding speed. The contenders take turns, so a change in the machine's speed meets them all."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from cachekit.cli.bench.contenders import STOCK, Steps, contenders, is_quantized
from cachekit.cli.bench.floor import bandwidth, step_bytes
from cachekit.cli.bench.graphs import graph_seconds, watching
from cachekit.cli.bench.lane import Lane, Schedule
from cachekit.cli.bench.workload import Workload
from cachekit.errors import CacheError
from cachekit.formatting import format_bytes, table

_BLOCK = 16  # steps a turn on a GPU, where a wait after each would keep the host from running ahead


class _Host:
    """A streamer that times stock `generate` and gives the others a turn after each of its own."""

    def __init__(self, lane: Lane, turn: Callable[[], None]) -> None:
        self.lane, self.turn, self.seen_prompt = lane, turn, False

    def put(self, token: torch.Tensor) -> None:
        if self.seen_prompt and self.lane.take(token):
            self.turn()
            self.lane.start()
        self.seen_prompt = True

    def end(self) -> None:
        pass


def measure(model: Any, tokenizer: Any, workload: Workload) -> dict[str, Any]:
    ids, new = workload.ids(tokenizer, model.device, workload.context), 1 + workload.warmup + workload.tokens
    if workload.reserve is not None and workload.reserve < ids.shape[1] + new:
        raise CacheError(f"--reserve must be at least {ids.shape[1] + new}, the tokens of this run.")
    block = min(workload.block or (1 if model.device.type == "cpu" else _BLOCK), workload.tokens // 2)
    turns = Schedule.of(workload.warmup, workload.tokens, block)
    makers = workload.chosen(contenders(model, ids, new, workload))
    lanes = {name: Lane(model.device, turns) for name in makers}
    guests: dict[str, Steps] = {}
    taken = 0

    def turn() -> None:
        nonlocal taken
        for name, make in makers.items():
            if make is not None and (lane := lanes[name]).error is None:
                with watching(lane.graphs):
                    lane.start()
                    try:
                        if name not in guests:
                            guests[name] = make()
                        for _ in range(turns.sizes[taken]):
                            token, lane.cache = next(guests[name])
                            lane.take(token)
                    except Exception as error:
                        lane.fail(error)
        taken += 1

    model(ids[:, :8], use_cache=False)  # the first forward pages the weights in, which no contender should pay for
    if host := lanes.get(STOCK):
        host.start()
        try:
            streamer, mask = _Host(host, turn), torch.ones_like(ids)
            options = {"max_new_tokens": new, "streamer": streamer, "return_dict_in_generate": True}
            host.cache = model.generate(ids, attention_mask=mask, **options).cache
        except Exception as error:
            host.fail(error)
    while taken < len(turns.sizes):
        turn()

    reference = min(lanes.values(), key=lambda lane: lane.error is not None)  # the first that finished
    results = {name: lane.result(workload.batch, reference) for name, lane in lanes.items()}
    for name, lane in lanes.items():
        if lane.error is None and lane.graphs.latest is not None:
            results[name]["graph_ms"] = 1000 * graph_seconds(lane.graphs.latest, model.device, block)
            results[name]["over_graph"] = results[name]["step_ms"] / results[name]["graph_ms"]
    finished = [result for result in results.values() if "failed" not in result]
    speed, middle = bandwidth(model.device), ids.shape[1] + workload.warmup + workload.tokens // 2
    for name, result in results.items():
        if "failed" not in result:
            with suppress(CacheError):  # for a model that only stock serves
                result["floor_ms"] = 1000 * step_bytes(model, workload.batch, middle, is_quantized(name)) / speed
                result["over_floor"] = result["step_ms"] / result["floor_ms"]
    return {
        "workload": {
            "batch": ids.shape[0],
            "context": ids.shape[1],
            "warmup": workload.warmup,
            "tokens": workload.tokens,
            "block": block,
        },
        "bytes_per_second": speed,
        "contenders": results,
        "same_tokens": bool(finished) and all(result["same_tokens"] for result in finished),
    }


def render(report: dict[str, Any]) -> str:
    graphs = any("graph_ms" in result for result in report["contenders"].values())
    times = ["ms/step", "floor (step/floor)", *["graph (step/graph)"] * graphs, "slowest (/step)"]
    rows = [["", "first token", *times, "tokens/s (quartiles)", "speedup", "cache", "peak", "dynamo", "tokens"]]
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
                f"{result['step_ms']:.2f}",
                _with_ratio(result, "floor_ms", "over_floor"),
                *[_with_ratio(result, "graph_ms", "over_graph")] * graphs,
                _with_ratio(result, "slowest_step_ms", "slowest_over_median"),
                f"{result['tokens_per_second']:.1f} ({low:.1f}-{high:.1f})",
                f"{result['speedup']:.2f}",
                format_bytes(result["cache_bytes"]),
                format_bytes(result["peak_bytes"]),
                str(sum(result["dynamo_changes"].values())),
                "same" if result["same_tokens"] else "differ",
            ]
        )
    title = "{batch} x {context} prompt tokens, {warmup} discarded, {tokens} measured".format(**report["workload"])
    if (block := report["workload"]["block"]) > 1:
        title += f" in blocks of {block}"
    title += f"; memory reads at {report['bytes_per_second'] / 1e9:.1f} GB/s"
    verdict = f"All that finished made the same tokens: {'yes' if report['same_tokens'] else 'no'}"
    return "\n".join([title, table(rows), *failures, verdict])


def _with_ratio(result: dict[str, Any], time: str, ratio: str) -> str:
    return f"{result[time]:.2f} ({result[ratio]:.2f})" if time in result else "-"
