"""Fits a chat into the model's context."""

from bisect import bisect_left
from collections.abc import Callable

Messages = list[dict[str, str]]


def newest_turns(earlier: Messages, count: Callable[[Messages], int], room: int) -> tuple[Messages, int]:
    """What stays of `earlier`, and how many turns were dropped. `count` gives the tokens of the prompt with some.

    A system message always stays. Once any turn must go, half of the room is cleared, as what stays is computed again.
    """
    if count(earlier) <= room:
        return earlier, 0
    starts = [*(place for place, message in enumerate(earlier) if message["role"] == "user"), len(earlier)]

    def without(turns: int) -> Messages:
        return earlier[: starts[0]] + earlier[starts[turns] :]

    half = (room + count(without(len(starts) - 1))) // 2
    dropped = bisect_left(range(len(starts) - 1), True, key=lambda turns: count(without(turns)) <= min(half, room))
    return without(dropped), dropped
