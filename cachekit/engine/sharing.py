"""Finds the beginnings that rows have in common, so that each is computed once."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from cachekit.hf.contents import Regime, Sequence
from cachekit.prompts.row import Row, common_length


class Share(NamedTuple):
    """Once `leader` has reached `length`, the `followers` take over its sequence."""

    leader: int
    length: int
    followers: list[int]
    saved: int  # tokens


def shared_beginnings(
    rows: list[Row], sequences: list[Sequence], regimes: list[Regime], is_worth: Callable[[list[int], int, int], bool]
) -> Iterator[list[Share]]:
    """One list for each level of the tree that the rows form. `is_worth` takes rows, their start and their end."""
    lengths = [own.length for own in sequences]
    going = [row.index for row, own in zip(rows, sequences, strict=True) if own.length < row.total and not own.foreign]
    groups = _split(going, lambda index: (regimes[index], sequences[index].compressed))
    while groups:
        level, following = [], []
        for group in groups:
            length = min(common_length(rows[group[0]].keys, rows[index].keys) for index in group[1:])
            behind = sorted((index for index in group if lengths[index] < length), key=lengths.__getitem__)
            if len(behind) > 1 and is_worth(behind, lengths[behind[-1]], length):
                saved = sum(length - lengths[index] for index in behind[:-1])
                level.append(Share(behind[-1], length, behind[:-1], saved))
                for index in behind:
                    lengths[index] = length
            if any(rows[index].total > length for index in group):
                following += _split(group, lambda index, at=length: rows[index].keys[at : at + 1].tobytes())  # type: ignore[misc]
        if level:
            yield level
        groups = following


def _split(rows: list[int], key: Callable[[int], Hashable]) -> list[list[int]]:
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for index in rows:
        groups[key(index)].append(index)
    return [group for group in groups.values() if len(group) > 1]
