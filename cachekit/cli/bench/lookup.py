"""Prompt lookup from prompt to last token, with and without the patch."""

from typing import Any

import torch

from cachekit.cli.bench.race import ROUNDS, generate, race, standings
from cachekit.cli.bench.workload import Workload
from cachekit.formatting import table
from cachekit.integration.patch import patch


class _Forwards:
    """A streamer that counts forwards: it is given the prompt, and then the accepted tokens of each."""

    def __init__(self) -> None:
        self.count = -1

    def put(self, tokens: torch.Tensor) -> None:
        self.count += 1

    def end(self) -> None:
        pass


def measure(model: Any, tokenizer: Any, workload: Workload) -> dict[str, Any]:
    forwards: dict[str, _Forwards] = {}

    def call(ids: torch.Tensor, name: str = "stock") -> torch.Tensor:
        forwards[name] = _Forwards()
        return generate(model, ids, workload.tokens, prompt_lookup_num_tokens=workload.lookup, streamer=forwards[name])

    def patched(ids: torch.Tensor) -> torch.Tensor:
        with patch(strict=True):  # or stock might be timed against itself
            return call(ids, "cachekit")

    ids = workload.ids(tokenizer, model.device, workload.context)
    results = race(workload.chosen({"stock": call, "cachekit": patched}), {"cachekit": "stock"}, [ids] * ROUNDS)
    for name, result in results.items():
        if "failed" not in result:
            result["tokens_per_forward"] = workload.tokens / forwards[name].count
            result["forward_ms"] = 1000 * result["median_seconds"] / forwards[name].count
        if "speedup" in result:
            result["forward_speedup"] = results["stock"]["forward_ms"] / result["forward_ms"]
    facts = {"context": ids.shape[1], "draft": workload.lookup, "tokens": workload.tokens}
    return {"workload": facts, "contenders": results}


def render(report: dict[str, Any]) -> str:
    title = "{context} prompt tokens, {tokens} new tokens, drafts of up to {draft}".format(**report["workload"])
    rows = [["", "tokens/forward", "ms/forward", "speedup of a forward"]]
    for name, result in report["contenders"].items():
        keys = ("tokens_per_forward", "forward_ms", "forward_speedup")
        rows.append([name, *(f"{result[key]:.2f}" for key in keys if key in result)])
    note = "A call's time depends on the drafts accepted. Where the tokens differ, so do those: compare forwards."
    return "\n".join([title, standings(report["contenders"], "whole call"), table(rows), note])
