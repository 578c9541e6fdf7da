"""Beam search from prompt to last token, with and without the patch."""

from typing import Any

import torch

from cachekit.cli.bench.race import ROUNDS, generate, race, standings
from cachekit.cli.bench.workload import Workload
from cachekit.integration.patch import patch


def measure(model: Any, tokenizer: Any, workload: Workload) -> dict[str, Any]:
    def stock(ids: torch.Tensor) -> torch.Tensor:
        return generate(model, ids, workload.tokens, num_beams=workload.beams)

    def patched(ids: torch.Tensor) -> torch.Tensor:
        with patch():
            return stock(ids)

    ids = workload.ids(tokenizer, model.device, workload.context)
    results = race(workload.chosen({"stock": stock, "cachekit": patched}), {"cachekit": "stock"}, [ids] * ROUNDS)
    facts = {"batch": workload.batch, "context": ids.shape[1], "beams": workload.beams, "tokens": workload.tokens}
    return {"workload": facts, "contenders": results}


def render(report: dict[str, Any]) -> str:
    title = "{batch} x {context} prompt tokens, {beams} beams, {tokens} new tokens\n".format(**report["workload"])
    return title + standings(report["contenders"], "whole call")
