"""Two like calls on one model. The first waits for compilers, checks and captures, and the second should not."""

from collections.abc import Callable
from itertools import islice
from typing import Any

import torch

from cachekit.cli.bench.contenders import Steps, contenders
from cachekit.cli.bench.graphs import Graphs, watching
from cachekit.cli.bench.meters import now
from cachekit.cli.bench.workload import Workload
from cachekit.errors import one_line
from cachekit.formatting import table


def names(workload: Workload) -> list[str]:
    found = ["stock-compiled", "cachekit", "cachekit-compiled"]
    found += ["cachekit-4bit", "cachekit-4bit-compiled"] if workload.quantized else []
    return list(workload.chosen({name: None for name in found if workload.compile or "compiled" not in name}))


def measure(model: Any, tokenizer: Any, workload: Workload) -> dict[str, Any]:
    ids, chosen = workload.ids(tokenizer, model.device, workload.context), names(workload)
    model(ids[:, :8], use_cache=False)  # the first forward pages the weights in, which no contender should pay for
    results: dict[str, Any] = {}
    for name, make in contenders(model, ids, workload.tokens, workload).items():
        if make is None or name not in chosen:
            continue
        try:
            first, second = (_call(make, workload.tokens, model.device) for _ in range(2))
            results[name] = {"first": first, "second": second, "wait_seconds": first["seconds"] - second["seconds"]}
        except Exception as error:
            results[name] = {"failed": one_line(error)[:200]}
    facts = {"batch": workload.batch, "context": ids.shape[1], "tokens": workload.tokens}
    return {"workload": facts, "contenders": results}


def _call(make: Callable[[], Steps], tokens: int, device: torch.device) -> dict[str, float]:
    with watching(graphs := Graphs()):
        started = now(device)
        for _ in islice(make(), tokens):
            pass
        return {"seconds": now(device) - started, "captures": graphs.captures, "replays": graphs.replays}


def render(report: dict[str, Any]) -> str:
    rows = [["", "first call", "second call", "wait", "captures", "replays"]]
    for name, result in report["contenders"].items():
        if "failed" in result:
            rows.append([name, f"failed: {result['failed']}"])
            continue
        first, second = result["first"], result["second"]
        times = [f"{seconds:.2f} s" for seconds in (first["seconds"], second["seconds"], result["wait_seconds"])]
        rows.append([name, *times, *(f"{first[key]}, {second[key]}" for key in ("captures", "replays"))])
    return "{batch} x {context} prompt tokens, {tokens} new tokens\n".format(**report["workload"]) + table(rows)
