"""How one request picks its tokens and when it stops, sorted by what can be done for many requests at once."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from math import inf
from typing import Any

import numpy as np
import torch
import transformers
from transformers import LogitsProcessorList, MaxLengthCriteria, MaxTimeCriteria, StopStringCriteria, TopKLogitsWarper
from transformers import RepetitionPenaltyLogitsProcessor as RepetitionPenalty

from cachekit.engine.rules import Rules

# These read nothing but each row's scores.
SCORES_ONLY = {
    getattr(transformers.generation.logits_process, name)
    for name in """EpsilonLogitsWarper EtaLogitsWarper InfNanRemoveLogitsProcessor LogitNormalization MinPLogitsWarper
    SuppressTokensLogitsProcessor TemperatureLogitsWarper TopHLogitsWarper TopKLogitsWarper TopPLogitsWarper
    TypicalLogitsWarper""".split()
}


class _OnlyTheBest:
    """For `top_k=1`, which servers send to mean greedy. transformers' own keeps every token that ties for the best."""

    def __call__(self, history: Any, scores: torch.Tensor) -> torch.Tensor:
        best = scores.argmax(1, keepdim=True)
        return torch.full_like(scores, -inf).scatter(1, best, scores.gather(1, best))


@dataclass
class JobSettings:
    """How one job's tokens are chosen, and when it stops."""

    history: np.ndarray  # the prompt, as processors and criteria see it
    samples: bool
    own: LogitsProcessorList  # the processors that are called for this request alone
    shared: tuple[Any, ...]  # those after them, which requests with the same `key` go through together
    key: Hashable
    max_new_tokens: int
    stop_tokens: frozenset[int]
    stop_strings: list[StopStringCriteria]
    criteria: list[Any]  # any others that mean "stop"
    budgets: list[Any]  # and those that mean "length"
    clocks: list[MaxTimeCriteria] = field(default_factory=list)  # those of them that `max_time` has made
    generator: torch.Generator | None = None
    logprobs: int | None = None  # how many of the likeliest tokens to report
    processed_logprobs: bool = False  # of the scores, as transformers' continuous batching reports them
    kept: dict[str, list[torch.Tensor]] = field(default_factory=dict)  # "logits" and "scores" of each step, if present

    @property
    def reads_history(self) -> bool:
        """Whether a shared processor does."""
        return any(type(rule) is RepetitionPenalty for rule in self.shared)


def settings_of(rules: Rules, samples: bool) -> JobSettings:
    """For the rules of one row."""
    history = rules.history[0].cpu().numpy()
    processors = [_without_padding(rule) if len(history) else rule for rule in rules.processors]
    processors = [_OnlyTheBest() if _keeps_one(rule) else rule for rule in processors]
    split = max((index + 1 for index, rule in enumerate(processors) if not _can_be_shared(rule)), default=0)
    kinds = MaxLengthCriteria, transformers.EosTokenCriteria, StopStringCriteria
    lengths, ends, strings = ([rule for rule in rules.criteria if type(rule) is kind] for kind in kinds)
    others = [rule for rule in rules.criteria if type(rule) not in kinds]
    budgets = [rule for rule in others if isinstance(rule, MaxLengthCriteria | MaxTimeCriteria)]
    return JobSettings(
        history=history,
        samples=samples,
        own=LogitsProcessorList(processors[:split]),
        shared=tuple(processors[split:]),
        key=(samples, *map(_facts, processors[split:])),
        max_new_tokens=max(min(rule.max_length for rule in lengths) - len(history), 1),
        stop_tokens=frozenset(token for rule in ends for token in rule.eos_token_id.flatten().tolist()),
        stop_strings=strings,
        criteria=[rule for rule in others if rule not in budgets],
        budgets=budgets,
    )


def _without_padding(rule: Any) -> Any:
    """`generate` tells this one how much padding each row has."""
    ignored = rule.prompt_ignore_length if type(rule) is RepetitionPenalty else None
    return RepetitionPenalty(rule.penalty) if isinstance(ignored, torch.Tensor) and not ignored.any() else rule


def _keeps_one(rule: Any) -> bool:
    return type(rule) is TopKLogitsWarper and (rule.top_k, rule.filter_value) == (1, -inf)


def _can_be_shared(rule: Any) -> bool:
    if type(rule) is RepetitionPenalty:
        return rule.prompt_ignore_length is None
    return type(rule) in SCORES_ONLY or type(rule) is _OnlyTheBest


def _facts(rule: Any) -> tuple[Any, str]:
    return type(rule), repr([value.tolist() if torch.is_tensor(value) else value for value in vars(rule).values()])
