"""Tells the attributes that a library's code can read from those that a program has only left on a module."""

import sys
from collections.abc import Iterable, Iterator
from functools import cache
from types import CodeType


def is_mentioned(homes: Iterable[str], name: str) -> bool:
    """Whether the code of these Python modules has the name, or may put it together as in `f"{kind}_scaling"`."""
    cuts = [place for place, letter in enumerate(name) if letter == "_"]
    forms = {name, *(name[cut:] for cut in cuts), *(name[: cut + 1] for cut in cuts)}
    return any(names is None or not names.isdisjoint(forms) for names in map(_names_in, homes))


@cache
def _names_in(home: str) -> frozenset[str] | None:
    """None if its code cannot be read."""
    spec = getattr(sys.modules.get(home), "__spec__", None)
    code = spec.loader.get_code(home) if spec and hasattr(spec.loader, "get_code") else None
    return frozenset(_mentioned(code)) if code else None


def _mentioned(value: object) -> Iterator[str]:
    if isinstance(value, str) and value.isidentifier():
        yield value
    elif isinstance(value, CodeType):
        yield from value.co_names
        yield from _mentioned(value.co_consts)
    elif isinstance(value, tuple | frozenset):
        for item in value:
            yield from _mentioned(item)
