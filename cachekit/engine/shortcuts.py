"""What the usual processors and `torch.multinomial` give on a CPU, bit for bit, in a fraction of their time."""

from collections.abc import Callable, Iterable
from functools import cache
from math import inf
from typing import Any

import numpy as np
import torch
from transformers import RepetitionPenaltyLogitsProcessor as RepetitionPenalty
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper


def processed(rules: Iterable[Any], history: Any, scores: torch.Tensor) -> torch.Tensor:
    """After each of the `rules`. The scores that it is given stay as they are, unless a rule writes to them."""
    rows = None  # a copy of the scores, which shortcuts work in
    for rule in rules:
        if torch.compiler.is_compiling() or not (has_shortcut(rule) and _is_plain(scores)):
            scores, rows = rule(history, scores), None
            continue
        if rows is None:
            scores = torch.from_numpy(rows := scores.numpy().copy())
        with np.errstate(all="ignore"):  # as torch does
            for place, row in enumerate(rows):
                _SHORTCUTS[type(rule)](rule, row, history, place)
    return scores


def has_shortcut(rule: Any) -> bool:
    return type(rule) in _SHORTCUTS and getattr(rule, "filter_value", -inf) == -inf


def _is_plain(scores: torch.Tensor) -> bool:
    plain = type(scores) is torch.Tensor and not scores.requires_grad
    return plain and scores.is_cpu and scores.dtype is torch.float32 and scores.ndim == 2


def _penalize(rule: RepetitionPenalty, row: np.ndarray, history: torch.Tensor, place: int) -> None:
    ignored = rule.prompt_ignore_length
    if torch.is_tensor(ignored) and len(ignored) != len(history):
        rule(history, torch.from_numpy(row)[None])  # which refuses that
    tokens = history.numpy()[place, max(int(ignored[place]), 0) if torch.is_tensor(ignored) else ignored :]
    seen, penalty = row[tokens := tokens[tokens < len(row)]], np.float32(rule.penalty)
    row[tokens] = np.where(seen < 0, seen * penalty, seen / penalty)


def _temper(rule: TemperatureLogitsWarper, row: np.ndarray, *_: Any) -> None:
    row /= np.float32(rule.temperature)


def _top_k(rule: TopKLogitsWarper, row: np.ndarray, *_: Any) -> None:
    place = max(len(row) - rule.top_k, 0)
    np.putmask(row, row < np.partition(row, place)[place], -inf)


def _top_p(rule: TopPLogitsWarper, row: np.ndarray, *_: Any) -> None:
    """Sorts the scores without their tokens, and only those that are left."""
    tokens = np.flatnonzero(row != -inf)
    left, ordered = row[tokens], np.full_like(row, -inf)
    ordered[(start := len(row) - len(left)) :] = np.sort(left)
    totals = torch.from_numpy(ordered).softmax(0)[start:].cumsum(0)  # of all, as a sum's order shows in its last bit
    count = min(np.count_nonzero(totals.numpy() <= np.float32(1 - rule.top_p)), len(left) - rule.min_tokens_to_keep)
    if count > 0 and (last := ordered[start + count - 1]) == ordered[start + count]:
        row[:] = rule(None, torch.from_numpy(row)[None])[0].numpy()  # which of equal scores go is up to torch's sort
    elif count > 0:
        row[tokens[left <= last]] = -inf


_SHORTCUTS: dict[type, Callable[..., None]] = {
    RepetitionPenalty: _penalize,
    TemperatureLogitsWarper: _temper,
    TopKLogitsWarper: _top_k,
    TopPLogitsWarper: _top_p,
}


def exponential_like(scores: torch.Tensor, generator: torch.Generator | None = None) -> torch.Tensor:
    """The very draw that `torch.multinomial` makes."""
    if scores.is_cpu and scores.dtype is torch.float32 and _draws_by_inversion():
        return _inverted(_uniform(scores.shape, generator))
    return torch.empty_like(scores).exponential_(generator=generator)


def _uniform(shape: Any, generator: torch.Generator | None = None) -> torch.Tensor:
    return torch.rand(shape, dtype=torch.float64, device="cpu", generator=generator)


def _inverted(uniform: torch.Tensor) -> torch.Tensor:
    """As torch makes exponential numbers, but with many logarithms at a time."""
    return uniform.neg_().log1p_().neg_().float()


@cache
def _draws_by_inversion() -> bool:
    """Some builds of torch draw in another way."""
    ours, theirs = (torch.Generator().manual_seed(0) for _ in range(2))
    expected = torch.empty(100, dtype=torch.float32, device="cpu").exponential_(generator=theirs)
    return torch.equal(_inverted(_uniform(100, ours)), expected) and torch.equal(ours.get_state(), theirs.get_state())


def drawn(probabilities: torch.Tensor) -> torch.Tensor:
    """`torch.multinomial(probabilities, 1)`, for the result of a softmax. Only possible tokens need a logarithm."""
    if (
        not (_is_plain(probabilities) and _draws_by_inversion())
        or np.isnan((rows := probabilities.numpy())[:, 0]).any()
    ):
        return torch.multinomial(probabilities, 1)  # which says what is wrong
    chosen = []
    for row, uniform in zip(rows, _uniform(rows.shape).numpy(), strict=True):
        tokens = np.flatnonzero(row > 0)
        chosen.append([tokens[(row[tokens] / _inverted(torch.from_numpy(uniform[tokens])).numpy()).argmax()]])
    return torch.from_numpy(np.array(chosen, np.int64))
