"""Gives transformers' loop the shortcuts of `engine/shortcuts.py`."""

from typing import Any

import torch
import torch.nn.functional as F
from transformers import LogitsProcessorList

from cachekit.engine.shortcuts import drawn, has_shortcut, processed


class QuickProcessors(LogitsProcessorList):
    """For a loop that samples on a CPU. If it `keeps_scores`, those stay ordinary tensors."""

    keeps_scores = True

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        rules = [
            rule if has_shortcut(rule) else LogitsProcessorList([rule]) for rule in self
        ]  # a list checks its rules
        scores = processed(rules, input_ids, scores)
        return scores if self.keeps_scores or type(scores) is not torch.Tensor else scores.as_subclass(_Scores)


class _Scores(torch.Tensor):
    """The loop calls `torch.multinomial` itself, on their softmax. Only through its argument can that be reached."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if func is torch.multinomial and len(args) == 1 and kwargs == {"num_samples": 1}:
                return drawn(args[0].as_subclass(torch.Tensor))
            result = func(*args, **kwargs or {})
            return result.as_subclass(cls) if func is F.softmax else result
