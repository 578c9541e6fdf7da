"""The functions that a recording ran. A replay stands for them, so it ends when one is replaced."""

from collections.abc import Iterator
from operator import attrgetter, is_
from types import CodeType, FunctionType, ModuleType
from typing import Any

from cachekit.errors import Unrecordable
from cachekit.model.foreign import dict_of, is_cachekits, is_of_a_known_package

_CODE = attrgetter("__code__")


class Bindings:
    """`ran` has the code of each function, with its globals. Their helpers are found by the names that they use."""

    def __init__(self, ran: dict[CodeType, dict[str, Any]]) -> None:
        found: dict[tuple[str, int], tuple[Any, str, Any]] = {}
        for code, names in ran.items():
            if not is_of_a_known_package(home := names.get("__name__", "")):
                raise Unrecordable(f"it runs {home}.{code.co_qualname}")
            if not home.startswith("cachekit."):
                for space, name in _reachable(names, {*code.co_names, *code.co_qualname.split(".")}, set()):
                    found[name, id(space)] = space, name, space[name]
        self._spaces, self._names, self._values = zip(*found.values(), strict=True)
        self._functions = [own for own in self._values if type(own) is FunctionType]
        self._code = list(map(_CODE, self._functions))

    @property
    def hold(self) -> bool:
        values = map(dict.get, self._spaces, self._names)
        return all(map(is_, values, self._values)) and all(map(is_, map(_CODE, self._functions), self._code))


def _reachable(space: Any, names: set[str], seen: set[int]) -> Iterator[tuple[Any, str]]:
    """Where the callables lie that those names lead to, through modules and classes."""
    for name in filter(space.__contains__, names):
        if isinstance(value := space[name], ModuleType | type) and id(value) not in seen:
            seen.add(id(value))
            yield from _reachable(dict_of(value), names, seen)
        if (callable(value) or isinstance(value, classmethod)) and not is_cachekits(value):
            yield space, name
