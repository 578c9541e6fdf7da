"""Finds the lines that have no result yet. A line is known by what it holds, so it may have moved."""

import json
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import count, filterfalse

import xxhash

from cachekit.cli.batch.lines import Line
from cachekit.cli.batch.results import Done, Results
from cachekit.errors import CacheError

_NOT_ASKED = ("id", "metadata", "url", "n", "logprobs")


def key_of(settings: str, line: Line) -> str:
    """Stands for all that the line's result depends on. Results on disk have it, so it must never change."""
    return xxhash.xxh3_64_hexdigest(json.dumps([settings, line.fields], sort_keys=True).encode())


def question_of(line: Line) -> str:
    """Equal for lines that the same seed would give the same reply, in whichever format they are written."""
    fields = {name: value for name, value in line.fields.items() if name not in _NOT_ASKED}
    if "prompt" in fields:
        fields["messages"] = [{"role": "user", "content": fields.pop("prompt")}]
    if "system" in fields:
        fields["messages"] = [{"role": "system", "content": fields.pop("system")}, *fields["messages"]]
    if isinstance(stop := fields.get("stop_strings"), str):
        fields["stop_strings"] = [stop]
    numbers = {name: float(value) for name, value in fields.items() if type(value) is int}
    # Some writers spell float32's 0.7 as 0.6999999881.
    numbers |= {name: float(f"{value:.6g}") for name, value in fields.items() if type(value) is float and value % 1}
    return xxhash.xxh3_128_hexdigest(json.dumps(fields | numbers, sort_keys=True).encode())


def unanswered(lines: list[Line], results: Results, settings: str, label: str) -> list[Line]:
    """Each with a number for its `copy` that no line with the same question has. `label` is the run's."""
    matched = _matched({line.number: key_of(settings, line) for line in lines if not line.fault}, results.done)
    # A result of 0.2.0 does not name its settings, but a file has only ever had one set of them.
    named = {done.settings for done in results.done} - {None}
    if results.done and not (named == {label} if named else matched):
        raise CacheError(
            f"{results.path} has results that came from another model or other options. "
            "Remove the file, or give --output another name."
        )
    if stale := len(results.done) - sum(done.line == number for number, done in matched.items()):
        warnings.warn(
            f"{stale} of the earlier results are of lines that have since been moved, changed or deleted. They stay as "
            'they are, with the "line" that they had then.',
            stacklevel=1,
        )
    taken: dict[str, set[int]] = defaultdict(set)
    for line in (line for line in lines if line.number in matched):
        taken[question_of(line)].add(matched[line.number].copy)
    free: dict[str, Iterator[int]] = {}

    def numbered(line: Line) -> Line:
        if (question := question_of(line)) not in free:
            free[question] = filterfalse(taken[question].__contains__, count())
        return replace(line, copy=next(free[question]))

    return [numbered(line) for line in lines if line.number not in matched]


def _matched(keys: dict[int, str], results: list[Done]) -> dict[int, Done]:
    """Gives each result to one line with its key: to the one that it names, or else to the first that has none."""
    matched: dict[int, Done] = {}
    moved: dict[str, list[Done]] = defaultdict(list)
    for done in results:
        if keys.get(done.line) == done.key and done.line not in matched:
            matched[done.line] = done
        else:
            moved[done.key].append(done)
    for number, key in keys.items():
        if number not in matched and moved.get(key):
            matched[number] = moved[key].pop()
    return matched
