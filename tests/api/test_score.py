import pytest
import torch

import cachekit
from cachekit import CacheError
from cachekit.engine import chunks
from tests import media_zoo, zoo
from tests.batching.helpers import ids, logprobs, predictions
from tests.helpers import (
    MEMORY,
    close,
    every_kind,
    failing,
    fed,
    forwards,
    greedy,
    left_padded,
    longrope,
    set_up,
    steer,
    tiny,
    tokens,
    watching,
)
from tests.rounding import INTEGER_NOISE

STEM = ids(40, 9)
PAIRS = [(STEM + ids(5, q), ids(n, 20 + n)) for q in range(2) for n in (1, 3, 3, 30)] + [([7], ids(4)), (STEM, [])]


def stepwise(state, continuation):
    found = []
    for token in continuation:
        found.append(state.logits[0].log_softmax(0)[token])
        state.step([token])
    return torch.stack(found)


@every_kind
def test_scores_are_the_oracles_in_the_order_given(kind, monkeypatch):
    model, memory, tolerance = set_up(kind)
    monkeypatch.setattr(chunks, "UNPADDED_DEVICES", {"cpu"} if kind[1] == "growing" else set())
    for found, pair in zip(cachekit.score(model, iter(PAIRS), **memory), PAIRS, strict=True):
        close(found.logprobs, logprobs(model, *pair, found.logprobs), tolerance)


def test_greedy_says_whether_every_token_was_the_likeliest():
    model = tiny("llama")
    best = greedy(model, torch.tensor([STEM]), 4)[0, 40:].tolist()
    found = cachekit.score(model, [(STEM, best), (STEM, [*best[:3], best[3] ^ 1]), (STEM, [best[0] ^ 1]), (STEM, [])])
    assert [own.greedy for own in found] == [True, False, False, True]


@pytest.mark.parametrize("name", ["llama", "gemma2", "qwen3_5_text"])
def test_contexts_that_begin_alike_are_computed_once(name):
    questions = [[*STEM, 10 + q, *ids(11, q)] for q in range(5)]
    pairs = [(question, ids(3, choice)) for choice in range(4) for question in questions]
    with forwards(tiny(name)) as seen:
        cachekit.score(tiny(name), pairs)
    assert fed(seen) == 40 + 5 * 12 + 20 * 2 and len(seen) == 3


def test_the_sharing_goes_on_from_one_window_of_pairs_to_the_next(monkeypatch):
    monkeypatch.setattr("cachekit.api.score.ROWS_AT_A_TIME", 3)
    model, pairs = tiny("llama"), [([*STEM, first, *ids(9)], [5, 6]) for first in range(10, 20)]
    with forwards(model) as seen:
        found = cachekit.score(model, pairs)
    assert fed(seen) == 40 + 10 * 11
    close(torch.stack([own.logprobs for own in found]), torch.stack([logprobs(model, *pair) for pair in pairs]))


def test_logits_exist_for_one_chunk_at_a_time(monkeypatch):
    monkeypatch.setattr(chunks, "_CPU_CHUNK", 32)
    model, sizes, pairs = tiny("llama"), [], [(STEM, ids(100)), *((STEM, ids(9, seed)) for seed in range(9))]
    with watching(model.lm_head, after=lambda logits: sizes.append(logits[..., 0].numel())):
        found = cachekit.score(model, pairs)
    assert max(sizes) == 32
    close(found[0].logprobs, logprobs(model, *pairs[0]))


@pytest.mark.parametrize("kind", [("full", "packed"), ("wide-sliding", "packed"), ("hybrid", "packed")], ids=str)
def test_on_a_quantized_cache_scores_are_those_of_decoding(kind):
    model, memory, _ = set_up(kind)
    memory = {**memory, "cache_config": {**memory["cache_config"], "nbits": 2}}
    with forwards(model) as seen:
        (found,) = cachekit.score(model, [(STEM, ids(70))], **memory)
    close(found.logprobs, logprobs(model, STEM, ids(70)), INTEGER_NOISE)
    # The rounding is the subject: it must be that of decoding, but for a code that noise flips, and far from none.
    close(found.logprobs, stepwise(cachekit.prefill(model, torch.tensor([STEM]), **memory), ids(70)), 0.03)
    assert (found.logprobs - predictions(model, STEM, ids(70))[range(70), ids(70)]).abs().max() > 0.3 and len(seen) < 15


def test_a_continuation_may_cross_the_length_at_which_rotary_frequencies_change():
    model = longrope()
    for found, length in zip(
        cachekit.score(model, [(ids(n), ids(12, 1)) for n in (2, 10, 20)]), (2, 10, 20), strict=True
    ):
        close(found.logprobs, stepwise(cachekit.prefill(model, tokens(1, length)), ids(12, 1)))


def test_a_hook_sees_each_pair_in_one_forward():
    model = zoo.tiny_model("llama")
    model.model.layers[0].register_forward_hook(steer)
    for found, pair in zip(cachekit.score(model, PAIRS[:4]), PAIRS[:4], strict=True):
        close(found.logprobs, logprobs(model, *pair))


@pytest.mark.parametrize("name", ["t5", "bart"])
def test_with_an_encoder_the_context_is_its_input_and_is_encoded_once(name):
    model, rows = media_zoo.tiny_model(name), []
    pairs = [(ids(length), ids(count, count)) for length in (9, 14) for count in (2, 5)]
    with watching(model.get_encoder(), lambda args, kwargs: rows.append(len(kwargs["input_ids"]))):
        found = cachekit.score(model, pairs)
    assert sum(rows) == 2
    for own, (context, continuation) in zip(found, pairs, strict=True):
        given = torch.tensor([[model.generation_config.decoder_start_token_id, *continuation[:-1]]])
        expected = model(torch.tensor([context]), decoder_input_ids=given).logits[0].log_softmax(1)
        close(own.logprobs, expected[range(len(continuation)), continuation])


def test_a_store_carries_contexts_from_call_to_call():
    model, store = tiny("falcon_h1"), cachekit.PrefixCache(1e8)
    cachekit.score(model, [(STEM, [4, 5])], prefix_cache=store)
    with forwards(model) as seen:
        (found,) = cachekit.score(model, [(STEM, [6, 7, 8])], prefix_cache=store)
    assert fed(seen) == 2
    close(found.logprobs, logprobs(model, STEM, [6, 7, 8]))


@pytest.mark.parametrize(
    ("pair", "options", "words"),
    [
        (([], [4]), {}, r"pairs\[1\].*is empty"),
        (([4], [10**6]), {}, r"pairs\[1\]"),
        (("text", [4]), {}, r"pairs\[1\]"),
        ([[4]], {}, r"pairs\[1\]: It must be a pair"),
        ((ids(9), ids(9)), {"max_cache_len": 12}, "Raise max_cache_len"),
        (([4], [5]), {"temperature": 0.5}, "score takes"),
    ],
)
def test_bad_input_is_refused_before_any_forward(pair, options, words):
    with forwards(tiny("llama")) as seen, pytest.raises(CacheError, match=words):
        cachekit.score(tiny("llama"), [([4], [5]), pair], **options)
    assert not seen


@every_kind
def test_a_state_scores_padded_continuations_and_stays_as_it_is(kind):
    model, memory, tolerance = set_up(kind)
    state = cachekit.prefill(model, tokens(2, 30), left_padded(30, 0, 11), **memory)
    before, new, mask = state.logits.clone(), tokens(2, 12, 1), torch.tensor([[1] * 12, [0, 0, *[1] * 7, 0, 0, 0]])
    found = state.score(new, mask)
    close(found[0], logprobs(model, state.tokens[0].tolist(), new[0].tolist()), tolerance)
    close(found[1, 2:9], logprobs(model, state.tokens[1, 11:].tolist(), new[1, 2:9].tolist()), tolerance)
    assert not found[mask == 0].any() and state.length == 30 and torch.equal(state.logits, before)


def test_a_state_of_one_row_serves_any_batch_and_survives_an_interrupt():
    model, new = tiny("falcon_h1"), tokens(5, 4, 1)
    state = cachekit.prefill(model, torch.tensor([STEM]), **MEMORY["static"])
    with failing(model), pytest.raises(KeyboardInterrupt):
        state.score(new)
    close(state.score(new), torch.stack([logprobs(model, STEM, row) for row in new.tolist()]))
    state.step([4])
    close(state.logits.log_softmax(1), predictions(model, [*STEM, 4], [0]))
    with pytest.raises(CacheError, match="rows"):
        state.fork(2).score(new)


@pytest.mark.parametrize("pair", [("a", [4]), ([4], "b")])
def test_text_in_place_of_ids_names_the_way_out(pair):
    with pytest.raises(cachekit.CacheError, match=r"not text. Pass tokenizer.encode"):
        cachekit.score(tiny("llama"), [pair])
