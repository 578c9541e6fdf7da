"""Reads a file of requests, one JSON value a line."""

import json
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cachekit.cli.textfile import MOST_TEXT, read_bytes
from cachekit.errors import CacheError, unknown_option, whole_number
from cachekit.formatting import format_bytes
from cachekit.plan.options import CACHE_OPTIONS, GENERATION_OPTIONS

_MOST_BYTES = 1 << 30
_MOST_LEVELS = 100
_TOO_DEEP = f"It nests more than {_MOST_LEVELS} levels deep, which is the limit. Flatten it."
_TOO_LARGE = "It has a number beyond 1.8e308, which is the limit. Write it as a string, or use a smaller one."
COPIED = ("id", "metadata")  # to the result
_OWN = {"prompt", "messages", "raw", "seed", "logprobs", *COPIED}
_WHOLE = ("seed", "logprobs", "top_k", "_tokens", "_length", "_size", "_token_id")  # how such names end
_OPTIONS = GENERATION_OPTIONS - CACHE_OPTIONS


@dataclass(frozen=True)
class Line:
    """One that is well formed, unless it has a `fault`."""

    number: int
    fields: dict[str, Any] = field(default_factory=dict)
    fault: str | None = None

    @property
    def options(self) -> dict[str, Any]:
        return {name: value for name, value in self.fields.items() if name in _OPTIONS}


def read_lines(path: Path) -> list[Line]:
    data = read_bytes(path, _MOST_BYTES)
    try:
        lines = list(_lines(data.decode(json.detect_encoding(data), "surrogateescape")))  # a bad byte spoils one line
    except UnicodeDecodeError as error:
        raise CacheError(f"{path} is not Unicode text. Save it as UTF-8.") from error
    if not lines:
        raise CacheError(f'{path} is empty. Each line is a request, such as {{"prompt": "Hello"}}.')
    if all(line.fault for line in lines):
        raise CacheError(f"No line of {path} is a request. Line {lines[0].number}: {lines[0].fault}")
    return lines


def _lines(text: str) -> Iterator[Line]:
    # Not `splitlines`, which also splits at characters that a JSON string may hold. Joined files keep their marks.
    for number, line in enumerate(text.split("\n"), 1):
        if line := line.lstrip("\ufeff").strip():
            try:
                # A line over a limit keeps its fields, as an earlier release may have written its result.
                yield Line(number, _checked(_parsed(line)), _over_a_limit(line))
            except RecursionError:
                yield Line(number, fault=_TOO_DEEP)
            except OverflowError:
                yield Line(number, fault=_TOO_LARGE)
            except CacheError as error:
                yield Line(number, fault=str(error))


def _parsed(line: str) -> Any:
    if len(line) > MOST_TEXT:
        raise CacheError(f"It is longer than {format_bytes(MOST_TEXT)}, which is the limit. Shorten it.")
    try:
        value = json.loads(line, object_pairs_hook=_without_repeats)
        json.dumps(value, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        raise CacheError(f"It is not JSON ({error.msg}, column {error.colno}). Write one object a line.") from error
    except UnicodeEncodeError as error:
        raise CacheError("It has an unknown byte, or half of a character. Save the file as UTF-8.") from error
    except CacheError:
        raise
    except ValueError as error:  # Python reads no number of thousands of digits
        raise CacheError(_TOO_LARGE) from error
    return value


def _over_a_limit(line: str) -> str | None:
    level = [json.loads(line, parse_constant=str)]  # so that 1e400 differs from Infinity
    for _ in range(_MOST_LEVELS + 1):
        if any(isinstance(value, int | float) and abs(value) > sys.float_info.max for value in level):
            return _TOO_LARGE
        if not (nested := [value for value in level if isinstance(value, dict | list)]):
            return None
        level = [item for value in nested for item in (value.values() if isinstance(value, dict) else value)]
    return _TOO_DEEP


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if name in found:
            raise CacheError(f"It gives {name!r} twice. Keep one.")
        found[name] = value
    return found


def _checked(fields: Any) -> dict[str, Any]:
    if not isinstance(fields, dict):
        raise CacheError('It is not a JSON object. Write {"prompt": "..."} or {"messages": [...]}.')
    # A table that is saved as JSON has null in each empty cell.
    fields = {name: _typed(name, value) for name, value in fields.items() if value is not None}
    for name in sorted(fields.keys() & CACHE_OPTIONS):
        raise CacheError(f"{name} is the same for all lines. Set the cache on the command line.")
    for name in sorted(fields.keys() - _OWN - _OPTIONS):
        hint = 'Options are the fields of GenerationConfig. Data of your own goes under "metadata".'
        if name == "stop":  # as OpenAI's API has it
            raise CacheError("Unknown option 'stop'. Did you mean 'stop_strings'?")
        raise unknown_option(name, _OWN | _OPTIONS, hint)
    if ("prompt" in fields) == ("messages" in fields):
        raise CacheError('It must have either "prompt" or "messages".')
    if "prompt" in fields and not (isinstance(fields["prompt"], str) and fields["prompt"]):
        raise CacheError('"prompt" must be some text. A conversation goes under "messages".')
    if "messages" in fields:
        _check_messages(fields["messages"])
    if not isinstance(raw := fields.get("raw", False), bool) or (raw and "messages" in fields):
        raise CacheError('"raw" is true or false, and goes with "prompt".')
    if whole_number("seed", fields.get("seed", 0), 0) >= 2**63:
        raise CacheError("seed must be less than 2**63.")
    return fields


def _typed(name: str, value: Any) -> Any:
    """JSON has one kind of number, and writers differ on 2 and 2.0. transformers does not."""
    if name == "sequence_bias" and isinstance(value, list):
        return [
            [own[0], _typed("_penalty", own[1])] if isinstance(own, list) and len(own) == 2 else own for own in value
        ]
    if name.endswith("_penalty") and type(value) is int:
        return float(value)
    return int(value) if name.endswith(_WHOLE) and isinstance(value, float) and value.is_integer() else value


def _check_messages(messages: Any) -> None:
    if not (isinstance(messages, list) and messages and all(isinstance(turn, dict) for turn in messages)):
        raise CacheError('"messages" must be a list such as [{"role": "user", "content": "..."}].')
    for place, turn in enumerate(messages, 1):
        # Some templates would print a list of parts as Python does.
        has_content = isinstance(turn.get("content"), str) or (turn.get("tool_calls") and not turn.get("content"))
        if not (isinstance(turn.get("role"), str) and has_content):
            raise CacheError(f'Message {place} must have a "role" and a "content", both of them text.')
        if not re.fullmatch("[a-z_]+", turn["role"]):  # most templates would print it as it is
            raise CacheError(f'Message {place} has the role {turn["role"]!r}. Write "system", "user" or "assistant".')
