"""The words in the table's cells. A word in capitals is a fault."""

import re

import torch

import cachekit
from tests import helpers, rounding

LOGITS = {**helpers.LOGITS, "do_sample": False}


def agree(found, expected):
    return found.shape == expected.shape and bool(torch.isclose(found.cpu(), expected.cpu(), rtol=0, atol=1e-3).all())


def verdict(found, expected):
    return "right" if agree(found, expected) else "WRONG"


def last_step(request, logits):
    """Judges a request with `logprobs` by the oracle's `logits` before its last token."""
    if request.error is not None:
        raise request.error
    ids, values = zip(*request.top_logprobs[-1], strict=True)
    return verdict(torch.tensor(values), logits.float().log_softmax(-1)[list(ids)])


def worst(verdicts):
    return min(verdicts)  # capitals sort first


def generated(model, **arguments):
    logits = torch.stack(model.generate(**helpers.on_device(model, arguments), **LOGITS).logits)
    if (beams := arguments.get("num_beams", 1)) > 1:  # after the first step, beams whose scores tie may change places
        logits[1:] = logits[1:].unflatten(1, (-1, beams)).sort(2).values.flatten(1, 2)
    return logits


def patched(calls, notes):
    """Each call runs `generate` and returns its logits. It comes with another whose stock result will also do."""
    left, ran = [], 0
    for label, (call, alternative) in calls.items():
        try:
            expected = call()
        except Exception:
            continue
        with cachekit.patch() as patch:
            found, ran = call(), ran + 1
        if not (agree(found, expected) or (alternative and alternative(found))):
            return f"DIFFERS ({label})"
        if not patch.calls or not patch.calls[-1].served:
            left.append(label)
            reason = patch.calls[-1].reason.split(", as ", 1)[1] if patch.calls else "it has a loop of its own"
            notes.append(re.sub(r"^cachekit cannot serve \S+, as | \(transformers\.\S+\).*", "", reason))
    if not ran or len(left) == ran:
        return "stock" if ran else "stock fails"
    return f"served, not {' or '.join(left)}" if left else "served"


def packed(prefill, tokens):
    """Judged against an exact cache that sees the same rounded past. `prefill` takes the options for a cache."""

    def run(options):
        state, logits = prefill(**options), []
        for token in tokens.T:
            state.step(token)
            logits.append(state.logits)
        return torch.stack(logits)

    try:
        found, expected, was_rounded = rounding.twins(run, helpers.MEMORY["packed"], {})
    except AssertionError:
        return "WRONG"
    return "WRONG" if not agree(found, expected) else "packed" if was_rounded else "exact"
