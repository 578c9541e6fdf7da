"""Runs the lines that have no result yet, and tells how far it is."""

import json
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from cachekit.cli.batch.lines import Line, read_lines
from cachekit.cli.batch.ranks import Ranks, joined_ranks
from cachekit.cli.batch.requests import Asked, Defaults, Requests
from cachekit.cli.batch.results import Results, open_results
from cachekit.cli.batch.resume import unanswered
from cachekit.cli.loading import load_model
from cachekit.cli.options import BatchFiles, CacheSettings, Loading
from cachekit.errors import one_line
from cachekit.formatting import printable

_QUEUED = 512  # requests in the batcher at a time, or twice its rows
_QUIET = 10.0  # seconds between lines of progress in a log


class Outcome(NamedTuple):
    """A line's result and how many tokens it has, or why there is none."""

    number: int
    result: dict[str, Any] | None = None
    tokens: int = 0
    fault: str | None = None


class Tally:
    def __init__(self, total: int, earlier: int) -> None:
        self.total, self.earlier, self.finished, self.tokens = total, earlier, 0, 0
        self.failed: list[int] = []
        self._began = self._told = time.monotonic()
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        self.bar = Progress(
            *columns,
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            disable=not sys.stderr.isatty(),
        )
        self._task = self.bar.add_task("Requests", total=total, completed=earlier)

    def add(self, outcome: Outcome) -> None:
        if outcome.result is None:
            self.failed.append(outcome.number)
            print(printable(f"cachekit: line {outcome.number}: {outcome.fault}"), file=sys.stderr)
        else:
            self.finished, self.tokens = self.finished + 1, self.tokens + outcome.tokens

    def show(self) -> None:
        count = self.earlier + self.finished + len(self.failed)
        self.bar.update(self._task, completed=count)
        if self.bar.disable and time.monotonic() - self._told > _QUIET:
            print(f"{count}/{self.total} requests", file=sys.stderr)
            self._told = time.monotonic()

    @property
    def report(self) -> dict[str, Any]:
        return {
            "requests": self.total,
            "finished": self.finished,
            "finished_earlier": self.earlier,
            "failed_lines": sorted(self.failed),
            "new_tokens": self.tokens,
            "seconds": time.monotonic() - self._began,
        }

    def summary(self, output: Path | None) -> str:
        parts = [f"{self.earlier + self.finished} of {self.total} requests done"]
        parts += [f"{self.earlier} of them earlier"] * bool(self.earlier)
        parts += [f"{len(self.failed)} failed"] * bool(self.failed)
        if self.tokens:
            parts.append(f"{self.tokens} new tokens at {self.tokens / self.report['seconds']:.1f} tokens/s")
        return ", ".join(parts) + (f". The results are in {output}" if output else "")


def run_batch(
    source: Loading,
    cache: CacheSettings,
    defaults: Defaults,
    files: BatchFiles,
    beams: int | None,
    **options: Any,
) -> bool:
    """Returns whether every line has its result. `options` are the batcher's."""
    overrides = cache.overrides()
    with joined_ranks() as ranks:
        lines = read_lines(files) if ranks.is_first else []
        if beams:
            lines = [replace(line, fields={"num_beams": beams} | line.fields) for line in lines]
        with open_results(files.results) if ranks.is_first else nullcontext() as results:
            model, tokenizer = load_model(source, may_have_an_encoder=True)
            requests = Requests(model, tokenizer, defaults, overrides, [files.template, beams], **options)
            if results is None:
                ranks.report(filter(None, _answers(ranks.share([], requests.label), requests)))
                return True
            tally = _lead(ranks, lines, requests, results)
    if files.as_json:
        print(json.dumps(tally.report | {"output": str(files.results)}))
    return not tally.failed


def _lead(ranks: Ranks, lines: list[Line], requests: Requests, results: Results) -> Tally:
    left = unanswered(lines, results, requests.settings, requests.label)
    results.write([])  # removes a result that was cut off
    tally = Tally(len(lines), len(lines) - len(left))

    def keep(outcomes: list[Outcome]) -> None:
        if finished := [own.result for own in outcomes if own.result is not None]:
            results.write(finished)
        for outcome in outcomes:
            tally.add(outcome)
        tally.show()

    try:
        with tally.bar:
            # At once, so that they can be mended while the rest run.
            keep([Outcome(line.number, fault=line.fault) for line in left if line.fault])
            for outcomes in _answers(ranks.share([line for line in left if not line.fault], requests.label), requests):
                keep(outcomes + ranks.heard())
            while ranks.are_working:
                keep(ranks.heard(waits=True))
    finally:
        print(tally.summary(results.path), file=sys.stderr)
    return tally


def _answers(lines: list[Line], requests: Requests) -> Iterator[list[Outcome]]:
    """What each step has finished."""
    waiting, going, room = deque(lines), list[Asked](), max(_QUEUED, 2 * requests.batcher.scheduler.max_rows)
    while waiting or going:
        outcomes, queued = [], sum(len(asked.requests) for asked in going)
        while waiting and queued < room:
            try:
                going.append(asked := requests.add(line := waiting.popleft()))
            except Exception as error:  # a chat template may raise anything
                outcomes.append(Outcome(line.number, fault=one_line(error)))
                continue
            queued += len(asked.requests)
            if asked.has_ended:  # it had beams
                break
        requests.batcher.step()
        outcomes += [_outcome(asked, requests) for asked in going if asked.has_ended]
        going = [asked for asked in going if not asked.has_ended]
        yield outcomes


def _outcome(asked: Asked, requests: Requests) -> Outcome:
    for error in filter(None, (request.error for request in asked.requests)):
        return Outcome(asked.line.number, fault=one_line(error))
    return Outcome(asked.line.number, requests.result(asked), sum(len(request.tokens) for request in asked.requests))
