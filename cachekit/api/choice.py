"""From logits to the next tokens: processors, sampling and stopping criteria, compiled where they can be."""

import warnings
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from transformers import MaxLengthCriteria, MaxTimeCriteria

from cachekit.errors import CacheError, one_line
from cachekit.steps.compiled import compiled
from cachekit.steps.settings import Compiling

IN_GRAPH = frozenset(
    """EosTokenCriteria EpsilonLogitsWarper EtaLogitsWarper ForcedBOSTokenLogitsProcessor InfNanRemoveLogitsProcessor
    LogitNormalization MaxLengthCriteria MinPLogitsWarper NoRepeatNGramLogitsProcessor RepetitionPenaltyLogitsProcessor
    StopStringCriteria SuppressTokensLogitsProcessor TemperatureLogitsWarper TopHLogitsWarper TopKLogitsWarper
    TopPLogitsWarper TypicalLogitsWarper""".split()
)
_OUTSIDE = {
    "it branches on the length, so each prompt would compile again": """AlternatingCodebooksLogitsProcessor
    ExponentialDecayLengthPenalty ForcedEOSTokenLogitsProcessor MinLengthLogitsProcessor
    MinNewTokensLengthLogitsProcessor SuppressTokensAtBeginLogitsProcessor""",
    "it holds the prompt, so each prompt would compile again": """EncoderNoRepeatNGramLogitsProcessor
    EncoderRepetitionPenaltyLogitsProcessor""",
    "it reads tokens or scores in Python": """ConfidenceCriteria PrefixConstrainedLogitsProcessor
    WatermarkLogitsProcessor WhisperTimeStampLogitsProcessor""",
    "it changes its own state when called": """NoBadWordsLogitsProcessor SequenceBiasLogitsProcessor
    SynthIDTextWatermarkLogitsProcessor UnbatchedClassifierFreeGuidanceLogitsProcessor""",
    "it needs a loop of its own": "ClassifierFreeGuidanceLogitsProcessor LinearTemperatureScheduleLogitsProcessor",
    "it reads the clock": "MaxTimeCriteria",
}
OUTSIDE = {name: reason for reason, names in _OUTSIDE.items() for name in names.split()}


def why_outside(rule: Any) -> str | None:
    cls = type(rule)
    if not cls.__module__.startswith("transformers.generation."):
        return "it is not one of transformers' own"
    if isinstance(getattr(rule, "prompt_ignore_length", None), int):
        return "with prompt_ignore_length, each prompt would compile again"
    return None if cls.__name__ in IN_GRAPH else OUTSIDE.get(cls.__name__, "it has not been checked")


class Chooser:
    """Its graph is apart from the model's, so that another temperature does not compile the model again."""

    def __init__(
        self,
        processors: Any,
        criteria: Any,
        samples: bool,
        pad: int,
        generator: torch.Generator | None,
        compiling: Compiling,
    ) -> None:
        self.samples, self.pad, self.generator, self.compiling = samples, pad, generator, compiling
        for rule in [*processors, *criteria] if compiling.mode is True and compiling.config.fullgraph else ():
            if reason := why_outside(rule):
                raise CacheError(f"{type(rule).__name__} cannot join the graph: {reason}. Drop it, or fullgraph=True.")
        # Processors apply in order, so the graph takes those after the last one that cannot join.
        split = max((index + 1 for index, rule in enumerate(processors) if why_outside(rule)), default=0)
        self.before, self.processors = type(processors)(processors[:split]), tuple(processors[split:])
        self.budgets = [rule for rule in criteria if isinstance(rule, MaxLengthCriteria | MaxTimeCriteria)]
        rest = [rule for rule in criteria if rule not in self.budgets]
        self.criteria = tuple(rule for rule in rest if not why_outside(rule))
        self.after = [rule for rule in rest if why_outside(rule)]
        self.compiles = compiling.mode is True and bool(samples or self.processors)  # an argmax gains nothing
        self.settings = repr([(type(rule), _facts(rule)) for rule in (*self.processors, *self.criteria)])

    def __call__(
        self, history: torch.Tensor, logits: torch.Tensor, finished: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, bool]:
        """Queues the choice on the device and does not wait for it.

        Returns the history with one more token, the rows now finished, those that had scores to sample from, and
        whether length or time has run out.
        """
        with torch.inference_mode(False), torch.no_grad():
            scores = self.before(history, logits.to(history.device, torch.float32, copy=True))
            # The very draw that torch.multinomial makes, so a seed gives the same tokens in and out of a graph.
            noise = torch.empty_like(scores).exponential_(generator=self.generator) if self.samples else None
            arguments = self.processors, self.criteria, history, scores, noise, finished, self.pad
            history, finished, sound = self._run(arguments)
            for criterion in self.after:
                finished = finished | criterion(history, None)
            return history, finished, sound, any(_is_spent(budget, history) for budget in self.budgets)

    def _run(self, arguments: tuple[Any, ...]) -> tuple[torch.Tensor, torch.Tensor, Any]:
        history, scores = arguments[2:4]
        if self.compiles and history.shape[1] > 1:  # compilers treat sizes 0 and 1 apart
            torch._dynamo.maybe_mark_dynamic(history, 1)
            key = self.settings, self.samples, self.pad, scores.shape, scores.device, repr(self.compiling.config)
            slot = _graphs(key)
            slot[:] = slot or [compiled(_choose, self.compiling.config)]
            try:
                return slot[0](*arguments)
            except Exception as error:
                if self.compiling.config.fullgraph:
                    raise CacheError(f"Cannot compile the logits processors: {one_line(error)[:300]}") from error
                warnings.warn(f"cachekit runs the logits processors eagerly: {one_line(error)[:300]}", stacklevel=1)
                slot[0] = _choose
        return _choose(*arguments)


def _is_spent(budget: Any, history: torch.Tensor) -> bool:
    if type(budget) in (MaxLengthCriteria, MaxTimeCriteria):  # they read no token, and answer on its device
        history = torch.zeros((), dtype=torch.long, device="cpu").expand(history.shape)
    return bool(torch.as_tensor(budget(history, None), device=history.device).any())


@lru_cache(maxsize=64)
def _graphs(key: Any) -> list[Callable[..., Any]]:
    return []


def _facts(rule: Any) -> list[Any]:
    return [value.shape if isinstance(value, torch.Tensor) else value for value in vars(rule).values()]


def _choose(
    processors: Any,
    criteria: Any,
    history: torch.Tensor,
    scores: torch.Tensor,
    noise: torch.Tensor | None,
    finished: torch.Tensor,
    pad: int,
) -> tuple[torch.Tensor, torch.Tensor, Any]:
    for processor in processors:
        scores = processor(history, scores)
    if noise is not None:
        scores = scores.softmax(-1) / noise
    best, tokens = scores.max(-1)
    history = torch.cat([history, tokens.masked_fill(finished, pad)[:, None]], 1)
    for criterion in criteria:
        finished = finished | criterion(history, None)
    return history, finished, torch.ones_like(finished) if noise is None else ~best.isnan()
