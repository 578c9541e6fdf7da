"""One contender's readings in the comparison of decoding speed."""

import statistics
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from operator import truediv
from typing import Any

import torch

from cachekit.cli.bench.graphs import Graphs
from cachekit.cli.bench.meters import PeakMemory, cache_bytes, dynamo_counts, now
from cachekit.cli.bench.report import Result, failure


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
    """Waits for the device at both ends of a turn, and never inside one."""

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
