"""Runs the lines that have no result yet, and tells how far it is."""

import json
import sys
import time
from collections import deque
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from cachekit.batching.batcher import Request
from cachekit.cli.batch.lines import Line, read_lines
from cachekit.cli.batch.requests import Defaults, Requests
from cachekit.cli.batch.results import Results, open_results
from cachekit.cli.loading import load_model
from cachekit.cli.options import CacheSettings, Loading
from cachekit.errors import CacheError, one_line
from cachekit.formatting import printable

_QUEUED = 512  # requests in the batcher at a time, or twice its rows
_QUIET = 10.0  # seconds between lines of progress in a log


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

    def fail(self, line: Line, cause: str | None) -> None:
        self.failed.append(line.number)
        print(printable(f"cachekit: line {line.number}: {cause}"), file=sys.stderr)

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
    file: Path,
    output: Path,
    as_json: bool,
    **options: Any,
) -> bool:
    """Returns whether every line has its result. `options` are the batcher's."""
    lines, overrides = read_lines(file), cache.overrides()
    with open_results(output) as results:
        requests = Requests(*load_model(source), defaults, overrides, **options)
        _check_earlier(results, {line.number: line for line in lines}, requests)
        tally = Tally(len(lines), len(results.done))
        try:
            with tally.bar:
                _run(deque(line for line in lines if line.number not in results.done), requests, results, tally)
        finally:
            print(tally.summary(results.path), file=sys.stderr)
    if as_json:
        print(json.dumps(tally.report | {"output": str(output)}))
    return not tally.failed


def _check_earlier(results: Results, lines: dict[int, Line], requests: Requests) -> None:
    for number, key in sorted(results.done.items()):
        if number not in lines or requests.key(lines[number]) != key:
            raise CacheError(
                f"{results.path} has a result for line {number} that came from another request, model or options. "
                "Remove that result or the file, or give --output another name."
            )


def _run(lines: deque[Line], requests: Requests, results: Results, tally: Tally) -> None:
    for line in lines:  # at once, so that they can be mended while the rest run
        if line.fault:
            tally.fail(line, line.fault)
    going: dict[Request, Line] = {}
    while lines or going:
        while lines and len(going) < max(_QUEUED, 2 * requests.batcher.scheduler.max_rows):
            try:
                if not (line := lines.popleft()).fault:
                    going[requests.add(line)] = line
            except Exception as error:  # a chat template may raise anything
                tally.fail(line, one_line(error))
        requests.batcher.step()
        finished = []
        for request in [request for request in going if request.finish_reason]:
            line = going.pop(request)
            if request.error is None:
                finished.append(requests.result(line, request))
            else:
                tally.fail(line, one_line(request.error))
        if finished:
            results.write(finished)
            tally.finished += len(finished)
            tally.tokens += sum(len(result["tokens"]) for result in finished)
        tally.show()
