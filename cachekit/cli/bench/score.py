"""Multiple choice: which of four answers is likeliest, for 20 questions on one context."""

from typing import Any

import torch

from cachekit.api.score import score
from cachekit.cli.bench.race import Way, race, standings
from cachekit.cli.bench.workload import Workload

_CONTEXT, _QUESTIONS, _CHOICES = 500, 20, 4
_QUESTION_TOKENS, _CHOICE_TOKENS = (10, 30), (1, 8)


def measure(model: Any, tokenizer: Any, workload: Workload) -> dict[str, Any]:
    context = workload.ids(tokenizer, model.device, workload.context or _CONTEXT)[0]
    random = torch.Generator().manual_seed(0)

    def drawn(low: int, high: int) -> torch.Tensor:
        count = int(torch.randint(low, high + 1, (), generator=random))
        return torch.randint(len(tokenizer), (count,), generator=random).to(model.device)

    questions = [torch.cat([context, drawn(*_QUESTION_TOKENS)]) for _ in range(_QUESTIONS)]
    pairs = [(question, drawn(*_CHOICE_TOKENS)) for question in questions for _ in range(_CHOICES)]

    def one_forward(question: torch.Tensor, choice: torch.Tensor) -> torch.Tensor:
        ids = torch.cat([question, choice[:-1]])[None]
        logits = model(ids, use_cache=False, logits_to_keep=len(choice)).logits[0, -len(choice) :]
        return logits.float().log_softmax(1).gather(1, choice[:, None])

    def answers(logprobs: list[torch.Tensor]) -> torch.Tensor:
        return torch.stack([own.mean() for own in logprobs]).view(_QUESTIONS, _CHOICES).argmax(1)

    ways: dict[str, Way] = {
        "stock": lambda _: answers([one_forward(*pair) for pair in pairs]),
        "cachekit": lambda _: answers([own.logprobs for own in score(model, pairs)]),
    }
    one_forward(*pairs[0])  # so that neither is the first to read the weights
    results = race(workload.chosen(ways), {"cachekit": "stock"}, [context])  # stock takes minutes, so once
    return {"workload": {"context": len(context), "questions": _QUESTIONS, "choices": _CHOICES}, "contenders": results}


def render(report: dict[str, Any]) -> str:
    title = "{questions} questions of {choices} choices on {context} shared tokens\n".format(**report["workload"])
    return title + standings(report["contenders"], "all choices")
