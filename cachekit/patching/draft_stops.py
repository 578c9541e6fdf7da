"""Stops transformers' loop for drafts at the very token that meets a criterion."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import EosTokenCriteria, MaxLengthCriteria

from cachekit.hf.cache import Cache

_ONE_A_TOKEN = "scores logits attentions hidden_states decoder_attentions cross_attentions decoder_hidden_states"


def run_to_the_stop(loop: Callable[..., Any], cache: Cache, ids: torch.Tensor, arguments: dict[str, Any]) -> Any:
    """The loop asks its criteria only after each accepted draft. This takes back the tokens that followed a stop."""
    criteria = arguments["stopping_criteria"]
    # The loop itself cuts a draft at these two. Ranks that keep in step go on after their stop.
    if all(type(rule) in (EosTokenCriteria, MaxLengthCriteria) for rule in criteria) or arguments.get("synced_gpus"):
        return loop(ids, **arguments)
    watch = _Watch(criteria, arguments.get("streamer"), ids.shape[1])
    result = loop(ids, **arguments | {"stopping_criteria": watch, "streamer": None})
    if watch.excess:
        cache.crop(-watch.excess)
        if isinstance(result, torch.Tensor):
            result = result[:, : watch.length]
        else:
            result.sequences = result.sequences[:, : watch.length]
            for name in result.keys() & _ONE_A_TOKEN.split():
                result[name] = result[name][: -watch.excess]
    if watch.streamer is not None:
        watch.streamer.end()
    return result


class _Watch:
    """Stands for the criteria, and asks them once for each token. It also streams, as only it knows how much."""

    def __init__(self, criteria: Any, streamer: Any, length: int) -> None:
        self.criteria, self.streamer = criteria, streamer
        self.length, self.excess = length, 0  # the columns that count, and those after them

    def __call__(self, ids: torch.Tensor, scores: tuple[torch.Tensor, ...] | None) -> torch.Tensor:
        start = self.length
        for length in range(start + 1, ids.shape[1] + 1):
            self.length, self.excess = length, ids.shape[1] - length
            if stopped := self.criteria(ids[:, :length], scores and scores[: len(scores) - self.excess]):
                break
        if self.streamer is not None:
            self.streamer.put(ids[:, start : self.length].cpu())
        return stopped
