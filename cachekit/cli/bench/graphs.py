"""Which CUDA graphs a contender captures and replays, and how long one takes with no host work around it."""

import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch

from cachekit.cli.bench.meters import seconds_each
from cachekit.graphs.replay import Replay


@dataclass
class Graphs:
    captures: int = 0
    replays: int = 0
    latest: Replay | None = None


@contextmanager
def watching(graphs: Graphs) -> Iterator[None]:
    """Counts what happens inside. A model's own list would not say which of its graphs this contender uses."""
    capture, replay = Replay.__init__, Replay.__call__

    def captured(self: Replay, *args: Any, **kwargs: Any) -> None:
        graphs.captures += 1
        capture(self, *args, **kwargs)

    def replayed(self: Replay, *args: Any, **kwargs: Any) -> Any:
        graphs.replays, graphs.latest = graphs.replays + 1, self
        return replay(self, *args, **kwargs)

    with mock.patch.multiple(Replay, __init__=captured, __call__=replayed):
        yield


def graph_seconds(replay: Replay, device: torch.device, block: int) -> float:
    """The graph writes to the pages of its last step, so their cache must still be alive."""
    return statistics.median(seconds_each(replay.launch, device, block) for _ in range(3))
