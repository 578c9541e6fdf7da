"""Multiple choice: which of four answers is likeliest, for 20 questions on one context."""

import torch

from benchmarks.harness import race, race_table
from cachekit import CacheError, score
from cachekit.cli.bench.models import describe, load
from cachekit.cli.bench.options import Setup, Workload, chosen

CONTEXT, QUESTIONS, CHOICES = 500, 20, 4
QUESTION_TOKENS, CHOICE_TOKENS = (10, 30), (1, 8)


def measure(setup: Setup, workload: Workload):
    if workload.batch > 1:
        raise CacheError("All questions are on one context. Drop --batch.")
    model, tokenizer = load(setup)
    context = workload.ids(tokenizer, model.device, CONTEXT)[0]
    random = torch.Generator().manual_seed(0)

    def drawn(low, high):
        count = int(torch.randint(low, high + 1, (), generator=random))
        return torch.randint(len(tokenizer), (count,), generator=random).to(model.device)

    questions = [torch.cat([context, drawn(*QUESTION_TOKENS)]) for _ in range(QUESTIONS)]
    pairs = [(question, drawn(*CHOICE_TOKENS)) for question in questions for _ in range(CHOICES)]

    def one_forward(question, choice):
        ids = torch.cat([question, choice[:-1]])[None]
        logits = model(ids, use_cache=False, logits_to_keep=len(choice)).logits[0, -len(choice) :]
        return logits.float().log_softmax(1).gather(1, choice[:, None])

    def answers(logprobs):
        return torch.stack([own.mean() for own in logprobs]).view(QUESTIONS, CHOICES).argmax(1)

    ways = {
        "stock": lambda _: answers([one_forward(*pair) for pair in pairs]),
        "cachekit": lambda _: answers([own.logprobs for own in score(model, pairs)]),
    }
    one_forward(*pairs[0])  # so that neither is the first to read the weights
    results = race(chosen(ways, workload.only), {"cachekit": "stock"}, [context])  # stock takes minutes, so once
    facts = {"context": len(context), "questions": QUESTIONS, "choices": CHOICES}
    return {"setup": describe(setup, model), "workload": facts, "contenders": results}


def render(report):
    return race_table(report, "{questions} questions of {choices} choices on {context} shared tokens", "all choices")
