"""Time to the first token of a question that follows a long shared prefix."""

import statistics
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from cachekit.cli.bench.meters import now
from cachekit.cli.bench.workload import Workload
from cachekit.decoding.prefix import PrefixCache
from cachekit.decoding.state import load
from cachekit.errors import one_line
from cachekit.formatting import table
from cachekit.integration.patch import patch

_PREFIX, _QUESTION, _ROUNDS, _BEAMS = 2000, 20, 3, 4
_PEERS = {"cachekit-store": "stock", "cachekit-file": "stock", "cachekit-beams": "stock-beams"}


def measure(model: Any, tokenizer: Any, workload: Workload) -> dict[str, Any]:
    prefix = workload.ids(tokenizer, model.device, workload.context or _PREFIX)
    store, random = PrefixCache(1 << 62), torch.Generator().manual_seed(0)

    def generate(question: torch.Tensor, **options: Any) -> torch.Tensor:
        ids = torch.cat([prefix, question], 1)
        return model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=1, **options)[:, -1]

    def patched(question: torch.Tensor, store: PrefixCache | None, **options: Any) -> torch.Tensor:
        with patch(prefix_cache=store):
            return generate(question, **options)

    def from_file(question: torch.Tensor) -> torch.Tensor:
        state = load(path, model)
        state.extend(question)
        return state.logits.argmax(-1)

    ways: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
        "stock": generate,
        "cachekit-store": lambda question: patched(question, store),
        "cachekit-file": from_file,
        "stock-beams": lambda question: generate(question, num_beams=_BEAMS),
        "cachekit-beams": lambda question: patched(question, None, num_beams=_BEAMS),
    }
    ways = workload.chosen(ways)
    seconds: dict[str, list[float]] = {name: [] for name in ways}
    tokens: dict[str, list[list[int]]] = {name: [] for name in ways}
    results: dict[str, dict[str, Any]] = {name: {} for name in ways}
    with TemporaryDirectory() as folder:
        store.prefill(model, prefix).save(path := Path(folder, "prefix.safetensors"))
        for _ in range(_ROUNDS):  # a new question each time, so that only the prefix is ever reused
            question = torch.randint(len(tokenizer), (workload.batch, _QUESTION), generator=random).to(model.device)
            for name, way in ways.items():
                started = now(model.device)
                try:
                    tokens[name].append(way(question).tolist())
                    seconds[name].append(now(model.device) - started)
                except Exception as error:
                    results[name] = {"failed": one_line(error)[:200]}
    for name, result in results.items():
        if not result:
            result |= {"first_token_seconds": statistics.median(seconds[name]), "seconds": seconds[name]}
            if (peer := results.get(_PEERS.get(name, ""), {})).get("seconds"):
                result["speedup"] = peer["first_token_seconds"] / result["first_token_seconds"]
                result["same_tokens"] = tokens[name] == tokens[_PEERS[name]]
    return {
        "workload": {"batch": workload.batch, "prefix": prefix.shape[1], "question": _QUESTION},
        "contenders": results,
    }


def render(report: dict[str, Any]) -> str:
    rows = [["", "first token (range)", "speedup", "tokens"]]
    for name, result in report["contenders"].items():
        if "failed" in result:
            rows.append([name, f"failed: {result['failed']}"])
            continue
        times = result["seconds"]
        rows.append([name, f"{result['first_token_seconds']:.3f} s ({min(times):.3f}-{max(times):.3f})"])
        if "speedup" in result:
            rows[-1] += [f"{result['speedup']:.1f}", "same" if result["same_tokens"] else "differ"]
    return "{batch} x {prefix} shared tokens, then {question} new ones\n".format(**report["workload"]) + table(rows)
