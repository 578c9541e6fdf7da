"""Prints what a benchmark has found."""

import json
from collections.abc import Callable
from typing import Any

from cachekit.errors import one_line
from cachekit.formatting import format_bytes, table

Report = dict[str, Any]  # all that --json prints
Result = dict[str, Any]  # one contender's figures
Cell = str | Callable[[Result], str]  # a format for some of those figures, or a function of them


def show(report: Report, render: Callable[[Report], str], as_json: bool) -> None:
    print(json.dumps(report) if as_json else as_text(report, render))


def as_text(report: Report, render: Callable[[Report], str]) -> str:
    setup = ", ".join(f"{name} {value}" for name, value in report["setup"].items())
    return f"{setup}\n{render(report)}"


def failure(error: Exception) -> Result:
    """The result of a contender that raised. The others go on."""
    return {"failed": one_line(error)[:200]}


def results_table(results: dict[str, Result], columns: dict[str, Cell]) -> str:
    """A row for each contender, and below them why any failed. A column that no contender has is left out."""
    columns = {title: cell for title, cell in columns.items() if any(_text(cell, own) for own in results.values())}
    rows, failures = [["", *columns]], []
    for name, result in results.items():
        if "failed" in result:
            rows.append([name, "failed"])
            failures.append(f"{name} failed: {result['failed']}")
        else:
            rows.append([name, *(_text(cell, result) or "-" for cell in columns.values())])
    return "\n".join([table(rows), *failures])


def _text(cell: Cell, result: Result) -> str | None:
    try:
        return cell.format_map(result) if isinstance(cell, str) else cell(result)
    except KeyError:
        return None


def size(key: str) -> Cell:
    return lambda result: format_bytes(result[key])


def same_tokens(result: Result) -> str:
    return "same" if result["same_tokens"] else "differ"
