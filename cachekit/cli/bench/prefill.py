"""Time from a prompt to its first token."""

from functools import partial
from typing import Any

import torch

from cachekit.api.prefill import prefill
from cachekit.cli.bench.race import ROUNDS, Way, generate, race, standings
from cachekit.cli.bench.workload import Workload


def measure(model: Any, tokenizer: Any, workload: Workload) -> dict[str, Any]:
    def ours(ids: torch.Tensor, **options: Any) -> torch.Tensor:
        return prefill(model, ids, torch.ones_like(ids), **options).logits.argmax(-1, keepdim=True)

    ways: dict[str, Way] = {"stock": lambda ids: generate(model, ids, 1), "cachekit": ours}
    if workload.quantized:
        ways["cachekit-4bit"] = partial(ours, cache_implementation="quantized")
    ids = workload.ids(tokenizer, model.device, workload.context)
    results = race(workload.chosen(ways), {"cachekit": "stock", "cachekit-4bit": "stock"}, [ids] * ROUNDS)
    return {"workload": {"batch": workload.batch, "context": ids.shape[1]}, "contenders": results}


def render(report: dict[str, Any]) -> str:
    title = "{batch} x {context} prompt tokens\n".format(**report["workload"])
    return title + standings(report["contenders"], "first token")
