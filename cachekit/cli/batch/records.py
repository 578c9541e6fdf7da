"""A file of any format is read as records, which are values by name. This reads those that are written as JSON."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from cachekit.cli.textfile import MOST_TEXT
from cachekit.errors import CacheError
from cachekit.formatting import format_bytes

_MOST_LEVELS = 100
_TOO_DEEP = f"It nests more than {_MOST_LEVELS} levels deep, which is the limit. Flatten it."
_TOO_LARGE = "It has a number beyond 1.8e308, which is the limit. Write it as a string, or use a smaller one."
_TOO_LONG = f"It is longer than {format_bytes(MOST_TEXT)}, which is the limit. Shorten it."


class Record(NamedTuple):
    number: int  # from 1: a text's line, a spreadsheet's row, or the place in an array
    values: dict[str, Any]
    fault: str | None = None


def record(number: int, read: Callable[..., Any], *arguments: Any) -> Record:
    """What goes wrong in `read` spoils only this record."""
    try:
        if not isinstance(values := read(*arguments), dict):
            raise CacheError('It is not a JSON object. Write {"prompt": "..."} or {"messages": [...]}.')
        return Record(number, within_limits(values))
    except CacheError as error:
        return Record(number, {}, str(error))


def json_records(text: str) -> Iterator[Record]:
    """Of one JSON object a line, of an array, or of one object over several lines."""
    if (start := text.lstrip()).startswith("["):
        items = parse_json(text, is_a_file=True)
        return (record(n, lambda x: {"prompt": x} if type(x) is str else x, own) for n, own in enumerate(items, 1))
    if start.partition("\n")[0].strip() == "{":
        with suppress(CacheError):
            return iter([record(1, dict, parse_json(text))])
    # Not `splitlines`, which also splits at characters that a JSON string may hold. Joined files keep their marks.
    lines = (line.lstrip("\ufeff").strip() for line in text.split("\n" if "\n" in text else "\r"))
    return (record(number, parse_json, line) for number, line in enumerate(lines, 1) if line)


def parse_json(text: str, is_a_file: bool = False) -> Any:
    if len(text) > MOST_TEXT and not is_a_file:
        raise CacheError(_TOO_LONG)
    try:
        return json.loads(text, object_pairs_hook=_without_repeats, parse_float=_finite)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, " * is_a_file + f"column {error.colno}"
        way_out = "Mend it there." if is_a_file else "Write one object a line."
        raise CacheError(f"It is not JSON ({error.msg}, {place}). {way_out}") from error
    except RecursionError:
        raise CacheError(_TOO_DEEP) from None
    except CacheError:
        raise
    except ValueError as error:  # Python reads no number of thousands of digits
        raise CacheError(_TOO_LARGE) from error


def _finite(digits: str) -> float:
    if abs(number := float(digits)) > sys.float_info.max:
        raise CacheError(_TOO_LARGE)
    return number


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if name in found:
            raise CacheError(f"It gives {name!r} twice. Keep one.")
        found[name] = value
    return found


def within_limits(value: Any) -> Any:
    level = [value]
    for _ in range(_MOST_LEVELS + 1):
        if any(type(own) is int and abs(own) > sys.float_info.max for own in level):
            raise CacheError(_TOO_LARGE)
        if not (nested := [own for own in level if isinstance(own, dict | list)]):
            break
        level = [item for own in nested for item in (own.values() if isinstance(own, dict) else own)]
    else:
        raise CacheError(_TOO_DEEP)
    try:
        (text := json.dumps(value, ensure_ascii=False)).encode()
    except UnicodeEncodeError as error:
        raise CacheError("It has an unknown byte, or half of a character. Save the file as UTF-8.") from error
    if len(text) > MOST_TEXT:
        raise CacheError(_TOO_LONG)
    return value
