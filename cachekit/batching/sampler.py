"""How one request picks its tokens and when it stops, sorted by what can be done for many requests at once."""

from math import inf
from typing import Any

import torch
from transformers import EosTokenCriteria, MaxLengthCriteria, MaxTimeCriteria, StopStringCriteria, TopKLogitsWarper
from transformers import RepetitionPenaltyLogitsProcessor as RepetitionPenalty

from cachekit.engine.rules import SCORES_ONLY, Rules, stock_name
from cachekit.engine.sampler import Sampler


class _OnlyTheBest:
    """For `top_k=1`, which servers send to mean greedy. transformers' own keeps every token that ties for the best."""

    def __call__(self, history: Any, scores: torch.Tensor) -> torch.Tensor:
        best = scores.argmax(1, keepdim=True)
        return torch.full_like(scores, -inf).scatter(1, best, scores.gather(1, best))


class JobSampler(Sampler):
    """For the rules of one row. Requests with the same `key` go through their joined processors together."""

    def __init__(self, rules: Rules, samples: bool, generator: torch.Generator | None = None) -> None:
        self.history = rules.history[0].cpu().numpy()  # the prompt, as processors and criteria see it
        processors = [_without_padding(rule) if len(self.history) else rule for rule in rules.processors]
        processors = [_OnlyTheBest() if _keeps_one(rule) else rule for rule in processors]
        kinds = MaxLengthCriteria, EosTokenCriteria, StopStringCriteria  # these need no call for each request
        lengths, ends, self.stop_strings = ([rule for rule in rules.criteria if type(rule) is kind] for kind in kinds)
        super().__init__(processors, [rule for rule in rules.criteria if type(rule) not in kinds], samples, generator)
        self.key = samples, *map(_facts, self.joined)
        self.reads_history = any(type(rule) is RepetitionPenalty for rule in self.joined)
        self.max_new_tokens: int = max(min(rule.max_length for rule in lengths) - len(self.history), 1)
        self.stop_tokens = frozenset(token for rule in ends for token in rule.eos_token_id.flatten().tolist())
        self.clocks: list[MaxTimeCriteria] = []  # the budgets that `max_time` has made
        self.logprobs: int | None = None  # how many of the likeliest tokens to report
        self.processed_logprobs = False  # of the scores, as transformers' continuous batching reports them
        self.kept: dict[str, list[torch.Tensor]] = {}  # "logits" and "scores" of each step, if present

    def can_join(self, rule: Any) -> bool:
        if type(rule) is RepetitionPenalty:
            return rule.prompt_ignore_length is None
        return stock_name(rule) in SCORES_ONLY or type(rule) is _OnlyTheBest


def _without_padding(rule: Any) -> Any:
    """`generate` tells this one how much padding each row has."""
    ignored = rule.prompt_ignore_length if type(rule) is RepetitionPenalty else None
    return RepetitionPenalty(rule.penalty) if isinstance(ignored, torch.Tensor) and not ignored.any() else rule


def _keeps_one(rule: Any) -> bool:
    return type(rule) is TopKLogitsWarper and (rule.top_k, rule.filter_value) == (1, -inf)


def _facts(rule: Any) -> tuple[Any, str]:
    return type(rule), repr([value.tolist() if torch.is_tensor(value) else value for value in vars(rule).values()])
