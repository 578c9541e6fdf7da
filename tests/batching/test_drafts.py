"""Speculation in a batcher. tests/patching has it through `generate`."""

import pytest
import torch

from cachekit import Batcher, CacheError
from tests import zoo
from tests.batching.helpers import SAMPLED, assert_as_alone, ids, near_twin, predictions, seeded
from tests.helpers import forwards, main_kinds, set_up, tiny

NO_END = {"eos_token_id": None, "max_new_tokens": 14}
SURE = {"num_assistant_tokens": 4, "assistant_confidence_threshold": 0}


@pytest.mark.slow
@main_kinds
def test_a_draft_model_changes_no_token_and_saves_forwards(kind):
    model, memory, tolerance = set_up(kind)
    batcher = Batcher(model, assistant_model=near_twin(model), **SURE, **NO_END, **memory)
    if kind[0] == "stock":
        with pytest.raises(CacheError, match="cannot speculate"):
            batcher.add([4])
        return
    cases = [(ids(60), {}), (ids(7, 1), {"repetition_penalty": 1.3}), (ids(20, 2), SAMPLED)]
    requests = [batcher.add(given, generator=seeded(1), logprobs=0, **own) for given, own in cases]
    counts = []
    while batcher.step():
        counts.append(tuple(len(own.tokens) for own in requests))
    assert len(counts) < 12
    for request, (given, own) in zip(requests, cases, strict=True):
        assert_as_alone(model, request, given, tolerance, seed=1, **NO_END, **own)


def test_rows_of_one_forward_accept_their_own_numbers():
    model, calls = tiny("falcon_h1"), iter(range(100))
    batcher = Batcher(model, assistant_model=near_twin(model, 0), **SURE, **NO_END)

    def second_is_another(history, scores):  # which the draft model does not know of
        return scores.roll(1, 1) if next(calls) == 2 else scores

    requests = [batcher.add(ids(9)), batcher.add(ids(9, 1), logits_processor=[second_is_another])]
    batcher.step()
    with forwards(model) as seen:
        batcher.step()
    assert seen == [(2, 5)] and [len(own.tokens) for own in requests] == [6, 3]


@pytest.mark.slow
@pytest.mark.parametrize("drafts", ["lookup", "model"])
def test_sampling_keeps_its_distribution(drafts):
    """Against the exact distribution of the second and third token, of which the drafts make most."""
    model, count, allowed = tiny("llama"), 500, [4, 5, 6]
    options = {"prompt_lookup_num_tokens": 2} if drafts == "lookup" else {"assistant_model": tiny("gpt2"), **SURE}
    banned = [token for token in range(zoo.VOCAB) if token not in allowed]
    options |= {"do_sample": True, "temperature": 3.0, "suppress_tokens": banned, "max_new_tokens": 3, "max_rows": 500}
    batcher, given, generator = Batcher(model, eos_token_id=None, **options), [4, 5, 4, 6, 6, 5, 5, 4, 4], seeded(0)
    requests = [batcher.add(given, generator=generator) for _ in range(count)]
    with forwards(model) as seen:
        batcher.run()
    found, expected = torch.zeros(3, 3), torch.zeros(3, 3)
    for request in requests:
        found[request.tokens[1] - 4, request.tokens[2] - 4] += 1
    for first in range(3):
        for second in range(3):
            steps = (predictions(model, given, [first + 4, second + 4, 0])[:, allowed] / 3).softmax(1)
            expected[second] += count * steps[0, first] * steps[1, second] * steps[2]
    assert ((found - expected) ** 2 / expected).sum() < 26  # chi-squared with 8 degrees, passed once in 1,000
    assert any(width == 2 for _, width in seen)


def test_a_draft_model_must_share_the_vocabulary():
    with pytest.raises(CacheError, match="must share a tokenizer"):
        Batcher(tiny("llama"), assistant_model=zoo.tiny_model("llama", vocab_size=200))
