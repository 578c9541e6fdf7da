"""Decoding speed. The contenders take turns, so a change in the machine's speed meets them all."""

import statistics
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from operator import truediv
from typing import Any

import torch

from cachekit.cli.bench.contenders import STOCK, Steps, contenders, is_quantized
from cachekit.cli.bench.meters import (
    Graphs,
    PeakMemory,
    cache_bytes,
    dynamo_counts,
    graph_seconds,
    now,
    seconds_each,
    watching,
)
from cachekit.cli.bench.options import Decoding, Workload, chosen
from cachekit.cli.bench.report import Cell, Report, Result, failure, results_table, same_tokens, size
from cachekit.errors import CacheError
from cachekit.model.experts import experts_of
from cachekit.plan.plan import plan_cache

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
_PROBE_BYTES = 1 << 30  # far more than a processor's caches hold


@dataclass(frozen=True)
class Schedule:
    sizes: list[int]  # the tokens of each turn: the first token, the warm-up, and those that are measured
    discarded: int  # turns

    @classmethod
    def of(cls, warmup: int, tokens: int, block: int) -> "Schedule":
        def split(count: int) -> list[int]:
            return [min(block, count - start) for start in range(0, count, block)]

        return cls([1, *split(warmup), *split(tokens)], 1 + len(split(warmup)))


class Lane:
    """One contender's readings. It waits for the device at both ends of a turn, and never inside one."""

    def __init__(self, device: torch.device, turns: Schedule) -> None:
        self.device, self.turns = device, turns
        self.seconds: list[float] = []  # of each turn
        self.tokens: list[list[int]] = []
        self.dynamo: Counter[str] = Counter()
        self.graphs = Graphs()
        self.get_cache: Callable[[], Any] = lambda: None
        self.failure: Result | None = None

    def start(self) -> None:
        if not self.seconds:
            self.memory = PeakMemory(self.device)
        self.counts = Counter(dynamo_counts())
        self.unread: list[torch.Tensor] = []
        self.started = now(self.device)

    def take(self, token: torch.Tensor) -> bool:
        """Returns whether this token ends the turn."""
        self.unread.append(token)
        if len(self.unread) < self.turns.sizes[len(self.seconds)]:
            return False
        self.seconds.append(now(self.device) - self.started)
        self.tokens += [token.tolist() for token in self.unread]
        if len(self.seconds) == 1:
            self.peak = self.memory.stop()
        elif len(self.seconds) > self.turns.discarded:
            self.dynamo += Counter(dynamo_counts()) - self.counts
        return True

    def fail(self, error: Exception) -> None:
        self.memory.stop()
        self.failure = failure(error)

    @property
    def steps(self) -> list[float]:
        """The seconds of a step, in each measured turn."""
        return list(map(truediv, self.seconds, self.turns.sizes))[self.turns.discarded :]

    def result(self, rows: int, reference: "Lane") -> Result:
        if self.failure is not None:
            return self.failure
        fast, median, slow = statistics.quantiles(self.steps, n=4, method="inclusive")
        return {
            "first_token_seconds": self.seconds[0],
            "step_ms": median * 1000,
            "slowest_step_ms": max(self.steps) * 1000,
            "slowest_over_median": max(self.steps) / median,
            "longest_pause_seconds": max(self.seconds[1:]),
            "tokens_per_second": rows / median,
            "tokens_per_second_quartiles": [rows / slow, rows / fast],
            "cache_bytes": cache_bytes(self.get_cache()),
            "peak_bytes": self.peak,
            "dynamo_changes": dict(self.dynamo),
            "same_tokens": self.tokens == reference.tokens,
            # Turn by turn, so that a slow moment of the machine cancels.
            "speedup": statistics.median(map(truediv, reference.steps, self.steps)),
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


# The floor is the least time that a step can take: the bytes that it must read, at the speed of the memory.


def bandwidth(device: torch.device) -> float:
    """Bytes a second, by the best of several reductions, as each is bound by arithmetic on some machine."""
    data = torch.ones(_PROBE_BYTES // 4, device=device)
    readers: list[Any] = [data.sum, data.view(torch.int32).max, lambda: data.dot(data)]
    count = 1 if device.type == "cpu" else 16  # a GPU reads so fast that one launch and wait would count
    return _PROBE_BYTES / min(seconds_each(read, device, count) for read in readers * 3)


def step_bytes(model: Any, rows: int, length: int, quantized: bool) -> int:
    """Every weight and the cache. Of an embedding table that is not also the output layer, next to nothing is read.

    Of experts it counts as many as the rows would take if they chose at random.
    """
    table, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    weights = sum(weight.nbytes for weight in model.parameters() if weight is not table or weight is head)
    for experts, top_k in experts_of(model):
        unread = (1 - top_k / len(experts.down_proj)) ** rows
        weights -= int(unread * sum(weight.nbytes for weight in experts.parameters()))
    memory = "quantized" if quantized else "static"
    return weights + plan_cache(model, batch_size=rows, cache_implementation=memory, max_cache_len=length).nbytes


def render(report: Report) -> str:
    title = "{batch} x {context} prompt tokens, {warmup} discarded, {tokens} measured".format(**report["workload"])
    if (block := report["workload"]["block"]) > 1:
        title += f" in blocks of {block}"
    title += f"; memory reads at {report['bytes_per_second'] / 1e9:.1f} GB/s"
    verdict = f"All that finished made the same tokens: {'yes' if report['same_tokens'] else 'no'}"
    return "\n".join([title, results_table(report["contenders"], _COLUMNS), verdict])
