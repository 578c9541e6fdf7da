"""Notices when a number on a module or in a config changes. A graph holds them as constants."""

from operator import is_
from typing import Any

import xxhash

_PLAIN = (bool, int, float, str, type(None))
_WATCHED_ELSEWHERE = ("training", "use_cache")  # transformers also flips the second during a forward


class Numbers:
    """Read before every step, so its loops run in C."""

    def __init__(self, attributes: list[dict[str, Any]], configs: list[Any]) -> None:
        self._attributes, self._configs = attributes, configs
        self._collect()

    def read(self) -> str:
        """A digest, which is the same in every process."""
        same = all(map(is_, map(dict.get, self._owners, self._names), self._values))
        if not (same and self._lists == self._copies and sum(map(len, self._spaces)) == self._count):
            self._collect()
        return self._digest

    def _collect(self) -> None:
        settings = [vars(config) for config in self._configs]
        nested = [value for own in settings for value in own.values() if type(value) in (dict, list)]
        self._spaces = [*self._attributes, *settings, *(value for value in nested if type(value) is dict)]
        self._lists = [own for own in nested if type(own) is list and all(type(item) in _PLAIN for item in own)]
        self._copies, self._count = [list(own) for own in self._lists], sum(map(len, self._spaces))
        places = [
            (own, name, value)
            for own in self._spaces
            for name, value in own.items()
            if type(value) in _PLAIN and not str(name).startswith("_") and name not in _WATCHED_ELSEWHERE
        ]
        self._owners, self._names, self._values = zip(*places, strict=True)
        # An attribute that is None until a forward leaves a tensor there counts the same before and after.
        facts = [(name, value) for _, name, value in places if value is not None]
        self._digest = xxhash.xxh3_64_hexdigest(repr((facts, self._copies)).encode())
