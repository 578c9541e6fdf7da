"""What top-k, top-p and `torch.multinomial` give on a CPU, bit for bit, in a fraction of their time."""

from functools import cache
from math import inf
from typing import Any

import numpy as np
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper


def processed(rule: Any, history: torch.Tensor | None, scores: torch.Tensor) -> torch.Tensor:
    """`rule(history, scores)`"""
    if torch.compiler.is_compiling() or not (
        type(rule) in _SHORTCUTS and rule.filter_value == -inf and _is_plain(scores)
    ):
        return rule(history, scores)
    rows = scores.numpy().copy()
    for row in rows:
        _SHORTCUTS[type(rule)](rule, row)
    return torch.from_numpy(rows)


def _is_plain(scores: torch.Tensor) -> bool:
    plain = type(scores) is torch.Tensor and not scores.requires_grad
    return plain and scores.is_cpu and scores.dtype is torch.float32 and scores.ndim == 2


def _top_k(rule: TopKLogitsWarper, row: np.ndarray) -> None:
    place = max(len(row) - rule.top_k, 0)
    np.putmask(row, row < np.partition(row, place)[place], -inf)


def _top_p(rule: TopPLogitsWarper, row: np.ndarray) -> None:
    """Sorts the scores without their tokens, and only those that are left."""
    tokens = np.flatnonzero(row != -inf)
    left, ordered = row[tokens], np.full_like(row, -inf)
    ordered[(start := len(row) - len(left)) :] = np.sort(left)
    totals = torch.from_numpy(ordered).softmax(0)[start:].cumsum(0)  # of all, as a sum's order shows in its last bit
    count = min(int((totals <= 1 - rule.top_p).sum()), len(left) - rule.min_tokens_to_keep)
    if count > 0 and (last := ordered[start + count - 1]) == ordered[start + count]:
        row[:] = rule(None, torch.from_numpy(row)[None])[0]  # which of equal scores go is up to torch's sort
    elif count > 0:
        row[tokens[left <= last]] = -inf


_SHORTCUTS: dict[type, Any] = {TopKLogitsWarper: _top_k, TopPLogitsWarper: _top_p}


def exponential_like(scores: torch.Tensor, generator: torch.Generator | None = None) -> torch.Tensor:
    """The very draw that `torch.multinomial` makes."""
    if scores.is_cpu and scores.dtype is torch.float32 and _draws_by_inversion():
        return _by_inversion(scores.shape, generator)
    return torch.empty_like(scores).exponential_(generator=generator)


def _by_inversion(shape: Any, generator: torch.Generator | None) -> torch.Tensor:
    """As torch does, but with logarithms that it takes many at a time."""
    return torch.rand(shape, dtype=torch.float64, device="cpu", generator=generator).neg_().log1p_().neg_().float()


@cache
def _draws_by_inversion() -> bool:
    """Some builds of torch draw in another way."""
    ours, theirs = (torch.Generator().manual_seed(0) for _ in range(2))
    expected = torch.empty(100, dtype=torch.float32, device="cpu").exponential_(generator=theirs)
    return torch.equal(_by_inversion(100, ours), expected) and torch.equal(ours.get_state(), theirs.get_state())


def drawn(probabilities: torch.Tensor) -> torch.Tensor:
    """`torch.multinomial(probabilities, 1)`, for the result of a softmax."""
    if _is_plain(probabilities):
        ratios = probabilities.numpy() / exponential_like(probabilities).numpy()
        if np.isfinite(ratios[np.arange(len(ratios)), tokens := ratios.argmax(1)]).all():
            return torch.from_numpy(tokens[:, None])
    return torch.multinomial(probabilities, 1)  # which says what is wrong
