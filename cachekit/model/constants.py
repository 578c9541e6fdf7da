"""Notices when an attribute of a module or a config changes. A graph holds them all as constants."""

from itertools import chain, count
from operator import is_
from typing import Any

import torch
import xxhash
from torch.utils.weak import WeakIdKeyDictionary

from cachekit.model.foreign import INPUT_STEPS

_PLAIN = (bool, int, float, str, torch.dtype, torch.device)
# The watch reads the first two itself, and a step reads none of the rest. transformers and PEFT set those in each call.
_SKIPPED = {"training", "forward", "use_cache", "generate", "generation_config", "rope_deltas", *INPUT_STEPS}
_serials, _next_serial = WeakIdKeyDictionary(), count()


class Constants:
    """Read before every step, so its loops run in C."""

    def __init__(self, attributes: list[dict[str, Any]], configs: list[Any]) -> None:
        self._roots = [*attributes, *map(vars, configs)]
        self._collect()

    def read(self) -> tuple[str, int]:
        """A digest of the plain values, the same in every process, and a hash of which objects the rest are."""
        if not (
            sum(map(len, self._containers)) == self._count
            and all(map(is_, map(dict.get, self._owners, self._names), self._values))
            and all(map(is_, chain.from_iterable(self._lists), self._items))
        ):
            self._collect()
        return self._result

    def _collect(self) -> None:
        places: list[tuple[dict[Any, Any], Any, Any]] = []
        self._lists: list[Any] = []
        containers: dict[int, Any] = {}
        plain, objects = [], []

        def visit(name: Any, value: Any) -> None:
            if type(value) in _PLAIN:
                plain.append((name, value))
            elif type(value) is tuple:
                for item in value:
                    visit(name, item)
            elif type(value) not in (dict, list, set):
                if value is not None:  # many attributes are None until a first forward, and the same as if absent
                    objects.append((name, _serial(value)))
            elif id(value) not in containers:
                containers[id(value)] = value
                if type(value) is not dict:
                    self._lists.append(value)
                    visit(name, tuple(value if type(value) is list else sorted(value, key=str)))
                for key, item in value.items() if type(value) is dict else ():
                    if key not in _SKIPPED and not str(key).startswith("_"):
                        places.append((value, key, item))
                        visit(key, item)

        visit(None, tuple(self._roots))
        self._containers, self._items = list(containers.values()), list(chain.from_iterable(self._lists))
        self._count = sum(map(len, self._containers))
        self._owners, self._names, self._values = zip(*places, strict=True)
        self._result = xxhash.xxh3_64_hexdigest(repr(plain).encode()), hash(tuple(objects))


def _serial(value: Any) -> int:
    """Unlike an `id`, it is never given to another object."""
    value = getattr(value, "__func__", value)  # a method is bound anew each time that it is looked up
    try:
        return _serials.setdefault(value, next(_next_serial))
    except TypeError:  # it takes no weak reference
        return id(value)
