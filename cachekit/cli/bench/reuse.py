"""Time to the first token of a question that follows a long shared prefix."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from cachekit.api.prefix import PrefixCache
from cachekit.api.state import load
from cachekit.cli.bench.race import ROUNDS, Way, generate, race, standings
from cachekit.cli.bench.workload import Workload
from cachekit.integration.patch import patch

_PREFIX, _QUESTION, _BEAMS = 2000, 20, 4
_PEERS = {"cachekit": "stock", "cachekit-store": "stock", "cachekit-file": "stock", "cachekit-beams": "stock-beams"}


def measure(model: Any, tokenizer: Any, workload: Workload) -> dict[str, Any]:
    prefix = workload.ids(tokenizer, model.device, workload.context or _PREFIX)
    store, random = PrefixCache(1 << 62), torch.Generator().manual_seed(0)

    def stock(question: torch.Tensor, beams: int = 1) -> torch.Tensor:
        return generate(model, torch.cat([prefix, question], 1), 1, num_beams=beams)

    def patched(question: torch.Tensor, store: PrefixCache | None, beams: int = 1) -> torch.Tensor:
        with patch(prefix_cache=store):
            return stock(question, beams)

    def from_file(question: torch.Tensor) -> torch.Tensor:
        state = load(path, model)
        state.extend(question)
        return state.logits.argmax(-1, keepdim=True)

    ways: dict[str, Way] = {
        "stock": stock,
        "cachekit": lambda question: patched(question, None),
        "cachekit-store": lambda question: patched(question, store),
        "cachekit-file": from_file,
        "stock-beams": lambda question: stock(question, _BEAMS),
        "cachekit-beams": lambda question: patched(question, None, _BEAMS),
    }
    ways = workload.chosen(ways)
    # A new question each round, so that only the prefix is ever reused.
    questions = torch.randint(len(tokenizer), (ROUNDS, workload.batch, _QUESTION), generator=random).to(model.device)
    with TemporaryDirectory() as folder:
        store.prefill(model, prefix).save(path := Path(folder, "prefix.safetensors"))
        results = race(ways, _PEERS, questions)
    return {
        "workload": {"batch": workload.batch, "prefix": prefix.shape[1], "question": _QUESTION},
        "contenders": results,
    }


def render(report: dict[str, Any]) -> str:
    title = "{batch} x {prefix} shared tokens, then {question} new ones\n".format(**report["workload"])
    return title + standings(report["contenders"], "first token")
