"""Decoding speed. The contenders take turns, so a change in the machine's speed meets them all."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from cachekit.cli.bench.contenders import STOCK, Steps, contenders, is_quantized
from cachekit.cli.bench.floor import bandwidth, step_bytes
from cachekit.cli.bench.graphs import graph_seconds, watching
from cachekit.cli.bench.lane import Lane, Schedule
from cachekit.cli.bench.options import Decoding, Workload, chosen
from cachekit.cli.bench.report import Cell, Report, results_table, same_tokens, size
from cachekit.errors import CacheError

_BLOCK = 16  # steps a turn on a GPU, where a wait after each would keep the host from running ahead
_COLUMNS: dict[str, Cell] = {
    "first token": "{first_token_seconds:.2f} s",
    "ms/step": "{step_ms:.2f}",
    "floor (step/floor)": "{floor_ms:.2f} ({over_floor:.2f})",
    "graph (step/graph)": "{graph_ms:.2f} ({over_graph:.2f})",
    "slowest (/step)": "{slowest_step_ms:.2f} ({slowest_over_median:.2f})",
    "tokens/s (quartiles)": (
        "{tokens_per_second:.1f} ({tokens_per_second_quartiles[0]:.1f}-{tokens_per_second_quartiles[1]:.1f})"
    ),
    "speedup": "{speedup:.2f}",
    "cache": size("cache_bytes"),
    "peak": size("peak_bytes"),
    "dynamo": lambda result: str(sum(result["dynamo_changes"].values())),
    "tokens": same_tokens,
}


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


def _take_turns(
    model: Any, ids: torch.Tensor, makers: dict[str, Callable[[], Steps] | None], turns: Schedule
) -> dict[str, Lane]:
    lanes = {name: Lane(model.device, turns) for name in makers}
    guests: dict[str, Steps] = {}
    taken = 0

    def turn() -> None:
        nonlocal taken
        for name, make in makers.items():
            if make is not None and (lane := lanes[name]).failure is None:
                with watching(lane.graphs):
                    lane.start()
                    try:
                        if name not in guests:
                            guests[name] = make()
                        for _ in range(turns.sizes[taken]):
                            token, lane.get_cache = next(guests[name])
                            lane.take(token)
                    except Exception as error:
                        lane.fail(error)
        taken += 1

    model(ids[:, :8], use_cache=False)  # the first forward pages the weights in, which no contender should pay for
    if host := lanes.get(STOCK):
        host.start()
        try:
            streamer, mask = _Host(host, turn), torch.ones_like(ids)
            options = {"max_new_tokens": sum(turns.sizes), "streamer": streamer, "return_dict_in_generate": True}
            cache = model.generate(ids, attention_mask=mask, **options).cache
            host.get_cache = lambda: cache
        except Exception as error:
            host.fail(error)
    while taken < len(turns.sizes):
        turn()
    return lanes


@torch.no_grad()
def measure(model: Any, tokenizer: Any, workload: Workload, decoding: Decoding) -> Report:
    ids, warmup, tokens = workload.ids(tokenizer, model.device), decoding.warmup, decoding.tokens
    (rows, context), new = ids.shape, 1 + warmup + tokens
    if decoding.reserve is not None and decoding.reserve < context + new:
        raise CacheError(f"--reserve must be at least {context + new}, the tokens of this run.")
    block = min(decoding.block or (1 if model.device.type == "cpu" else _BLOCK), tokens // 2)
    makers = chosen(contenders(model, ids, new, decoding), workload.only)
    lanes = _take_turns(model, ids, makers, Schedule.of(warmup, tokens, block))

    finished = {name: lane for name, lane in lanes.items() if lane.failure is None}
    reference = next(iter((finished or lanes).values()))
    bytes_per_second, results = bandwidth(model.device), {}
    for name, lane in lanes.items():
        # The graph comes first. Reading a state's cache takes one more step, which may free the graph's pages.
        graph = lane.graphs.latest if name in finished else None
        graph_ms = graph and 1000 * graph_seconds(graph, model.device, block)
        result = results[name] = lane.result(rows, reference)
        if graph_ms:
            result |= {"graph_ms": graph_ms, "over_graph": result["step_ms"] / graph_ms}
        if name in finished:
            with suppress(CacheError):  # for a model that only stock serves
                read = step_bytes(model, rows, context + warmup + tokens // 2, is_quantized(name))
                result["floor_ms"] = 1000 * read / bytes_per_second
                result["over_floor"] = result["step_ms"] / result["floor_ms"]
    return {
        "mode": "speed",
        "workload": {"batch": rows, "context": context, "warmup": warmup, "tokens": tokens, "block": block},
        "bytes_per_second": bytes_per_second,
        "contenders": results,
        "same_tokens": bool(finished) and all(results[name]["same_tokens"] for name in finished),
    }


def render(report: Report) -> str:
    title = "{batch} x {context} prompt tokens, {warmup} discarded, {tokens} measured".format(**report["workload"])
    if (block := report["workload"]["block"]) > 1:
        title += f" in blocks of {block}"
    title += f"; memory reads at {report['bytes_per_second'] / 1e9:.1f} GB/s"
    verdict = f"All that finished made the same tokens: {'yes' if report['same_tokens'] else 'no'}"
    return "\n".join([title, results_table(report["contenders"], _COLUMNS), verdict])
