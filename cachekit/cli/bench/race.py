"""Times whole calls, in turns, each against its peer."""

import statistics
from collections.abc import Callable, Iterable
from typing import Any

import torch

from cachekit.cli.bench.meters import now
from cachekit.errors import one_line
from cachekit.formatting import table

ROUNDS = 3
Way = Callable[[torch.Tensor], torch.Tensor]


def race(ways: dict[str, Way], peers: dict[str, str], prompts: Iterable[torch.Tensor]) -> dict[str, dict[str, Any]]:
    seconds: dict[str, list[float]] = {name: [] for name in ways}
    tokens: dict[str, list[Any]] = {name: [] for name in ways}
    results: dict[str, dict[str, Any]] = {name: {} for name in ways}
    for prompt in prompts:
        for name, way in ways.items():
            started = now(prompt.device)
            try:
                tokens[name].append(way(prompt).tolist())
                seconds[name].append(now(prompt.device) - started)
            except Exception as error:
                results[name] = {"failed": one_line(error)[:200]}
    for name, result in results.items():
        if not result:
            result |= {"median_seconds": statistics.median(seconds[name]), "seconds": seconds[name]}
            if (peer := results.get(peers.get(name, ""), {})).get("seconds"):
                result["speedup"] = peer["median_seconds"] / result["median_seconds"]
                result["same_tokens"] = tokens[name] == tokens[peers[name]]
    return results


def generate(model: Any, ids: torch.Tensor, new: int, **options: Any) -> torch.Tensor:
    return model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=new, **options)[:, -new:]


def standings(results: dict[str, dict[str, Any]], measured: str) -> str:
    rows = [["", f"{measured} (range)", "speedup", "tokens"]]
    for name, result in results.items():
        if "failed" in result:
            rows.append([name, f"failed: {result['failed']}"])
            continue
        rows.append(
            [name, f"{result['median_seconds']:.3f} s ({min(result['seconds']):.3f}-{max(result['seconds']):.3f})"]
        )
        if "speedup" in result:
            rows[-1] += [f"{result['speedup']:.2f}", "same" if result["same_tokens"] else "differ"]
    return table(rows)
