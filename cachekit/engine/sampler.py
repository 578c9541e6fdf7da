"""From logits to the next tokens: processors, sampling and stopping criteria, compiled where they can be."""

import warnings
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any

import torch
from transformers import LogitsProcessorList, MaxLengthCriteria, MaxTimeCriteria

from cachekit.engine.rules import why_outside
from cachekit.engine.shortcuts import exponential_like, processed
from cachekit.errors import CacheError, one_line
from cachekit.graphs.compiled import compiled
from cachekit.graphs.settings import Compiling

NO_SCORES = "The scores to sample from are NaN or all -inf. Ban fewer tokens, or raise the temperature."


class Sampler:
    """Processors apply in order. The last ones that can be `joined` run as one, and the `own` ones before them.

    Here they join a graph, which is apart from the model's so that another temperature does not compile that again.
    """

    def __init__(
        self,
        processors: Any,
        criteria: Any,
        samples: bool,
        generator: torch.Generator | None = None,
        pad: int = 0,
        compiling: Compiling | None = None,
    ) -> None:
        self.samples, self.pad, self.generator = samples, pad, generator
        self.config = compiling.config if compiling and compiling.mode is True else None
        for rule in [*processors, *criteria] if self.config and self.config.fullgraph else ():
            if reason := why_outside(rule):
                raise CacheError(f"{type(rule).__name__} cannot join the graph: {reason}. Drop it, or fullgraph=True.")
        split = max((index + 1 for index, rule in enumerate(processors) if not self.can_join(rule)), default=0)
        self.own, self.joined = LogitsProcessorList(processors[:split]), tuple(processors[split:])
        # A budget ends a text for its "length", and any other criterion is a "stop".
        self.budgets = [rule for rule in criteria if isinstance(rule, MaxLengthCriteria | MaxTimeCriteria)]
        self.criteria = [rule for rule in criteria if rule not in self.budgets]

    def can_join(self, rule: Any) -> bool:
        return not why_outside(rule)

    def noise(self, scores: torch.Tensor) -> torch.Tensor:
        """Drawn apart, so that a seed gives the same tokens in and out of a graph."""
        return exponential_like(scores, self.generator)

    def __call__(
        self, history: torch.Tensor, logits: torch.Tensor, finished: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, bool]:
        """Queues the choice on the device and does not wait for it.

        Returns the history with one more token, the rows now finished, those that had scores to sample from, and
        whether length or time has run out.
        """
        with torch.inference_mode(False), torch.no_grad():
            scores = self.own(history, logits.to(history.device, torch.float32, copy=True))
            inside, outside = self._criteria
            noise = self.noise(scores) if self.samples else None
            arguments = self.joined, inside, history, scores, noise, finished, self.pad
            history, finished, sound = self._run(arguments)
            for criterion in outside:
                finished = finished | criterion(history, None)
            return history, finished, sound, any(is_met(budget, history) for budget in self.budgets)

    @cached_property
    def _criteria(self) -> tuple[tuple[Any, ...], list[Any]]:
        """Those that join the graph, and the others."""
        return tuple(filter(self.can_join, self.criteria)), list(filter(why_outside, self.criteria))

    @cached_property
    def _settings(self) -> str:
        rules = (*self.joined, *self._criteria[0])
        shapes = [(type(rule), [getattr(value, "shape", value) for value in vars(rule).values()]) for rule in rules]
        return repr((shapes, self.samples, self.pad, self.config))

    def _run(self, arguments: tuple[Any, ...]) -> tuple[torch.Tensor, torch.Tensor, Any]:
        history, scores = arguments[2:4]
        # An argmax gains nothing, and compilers treat sizes 0 and 1 apart.
        if self.config and (self.samples or self.joined) and history.shape[1] > 1:
            torch._dynamo.maybe_mark_dynamic(history, 1)
            slot = _graphs((self._settings, scores.shape, scores.device))
            slot[:] = slot or [compiled(_step, self.config)]
            try:
                return slot[0](*arguments)
            except Exception as error:
                if self.config.fullgraph:
                    raise CacheError(f"Cannot compile the logits processors: {one_line(error)[:300]}") from error
                warnings.warn(f"cachekit runs the logits processors eagerly: {one_line(error)[:300]}", stacklevel=1)
                slot[0] = _step
        return _step(*arguments)


def choose(
    processors: Any, history: torch.Tensor | None, scores: torch.Tensor, noise: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The processed scores, each row's token, and whether it had scores to sample from. Without noise it is greedy."""
    scores = processed(processors, history, scores)
    best, tokens = (scores if noise is None else scores.softmax(-1) / noise).max(-1)
    return scores, tokens, torch.ones_like(best, dtype=torch.bool) if noise is None else ~best.isnan()


def is_met(criterion: Any, history: torch.Tensor) -> bool:
    if type(criterion) in (MaxLengthCriteria, MaxTimeCriteria):  # they read no token, and answer on its device
        history = torch.zeros((), dtype=torch.long, device="cpu").expand(history.shape)
    return bool(torch.as_tensor(criterion(history, None), device=history.device).any())


def _step(
    processors: Any,
    criteria: Any,
    history: torch.Tensor,
    scores: torch.Tensor,
    noise: torch.Tensor | None,
    finished: torch.Tensor,
    pad: int,
) -> tuple[torch.Tensor, torch.Tensor, Any]:
    _, tokens, sound = choose(processors, history, scores, noise)
    history = torch.cat([history, tokens.masked_fill(finished, pad)[:, None]], 1)
    for criterion in criteria:
        finished = finished | criterion(history, None)
    return history, finished, sound


@lru_cache(maxsize=64)
def _graphs(key: Any) -> list[Callable[..., Any]]:
    return []
