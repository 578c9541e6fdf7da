"""Remembers which graphs of a model could not be made. Each attempt takes time, and a failed capture leaks memory."""

from collections.abc import Hashable
from dataclasses import dataclass
from math import inf

import torch

_KEPT = 256
_PAUSE = 4  # steps after running out of memory, and this many times more after each further time


@dataclass
class _Pause:
    steps: float
    left: float


class Failures:
    """A lack of memory passes, so that graph is tried again after a pause. Any other failure lasts."""

    def __init__(self) -> None:
        self._pauses: dict[Hashable, _Pause] = {}

    def note(self, graph: Hashable, error: BaseException) -> bool:
        """Returns whether this is news, and so worth a warning."""
        if len(self._pauses) >= _KEPT:
            self._pauses.clear()
        last = self._pauses.get(graph)
        steps = _PAUSE * (last.steps if last else 1) if is_out_of_memory(error) else inf
        self._pauses[graph] = _Pause(steps, steps)
        return last is None or steps == inf

    def skips(self, graph: Hashable) -> bool:
        """Whether this step should go without it. Counts the step."""
        if (pause := self._pauses.get(graph)) is None:
            return False
        pause.left -= 1
        return pause.left >= 0

    def forget(self, graph: Hashable) -> None:
        self._pauses.pop(graph, None)


def is_out_of_memory(error: BaseException | None) -> bool:
    """The driver and cuBLAS say so only in words. Ending a capture that has failed can raise a second error."""
    if error is None:
        return False
    says_so = isinstance(error, RuntimeError) and ("out of memory" in str(error) or "ALLOC_FAILED" in str(error))
    return says_so or isinstance(error, torch.OutOfMemoryError | MemoryError) or is_out_of_memory(error.__context__)
