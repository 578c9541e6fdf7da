import pytest
import torch
from transformers import DynamicCache

import cachekit
from cachekit import CacheError, prefill
from tests import zoo
from tests.helpers import CORE, MEMORY, assert_right, close, fed, forwards, left_padded, longrope, oracle, tiny, tokens


@pytest.mark.parametrize("memory", ["growing", "static"])
@pytest.mark.parametrize("name", CORE)
def test_a_padded_batch_is_right_well_past_the_window(name, memory):
    model = tiny(name)
    state = prefill(model, tokens(3, 21), left_padded(21, 0, 6, 19), prefill_chunk_size=5, **MEMORY[memory])
    for count in range(20):
        if count % 6 == 0:
            assert_right(model, state)
        state.step(state.logits.argmax(-1))
    state.extend(tokens(3, 11, seed=1))
    assert_right(model, state)


def test_the_prompt_runs_once_in_chunks():
    model = tiny("llama")
    with forwards(model) as seen:
        state = prefill(model, tokens(2, 25), prefill_chunk_size=10)
        assert state.logits.shape == (2, 128) and state.cache.get_seq_length() == 25
        prefill(model, tokens(4, 300))
        prefill(model, tokens(1, 25), prefill_chunk_size=10, output_hidden_states=True)
    assert seen == [(2, 10), (2, 10), (2, 5), (4, 128), (4, 128), (4, 44), (1, 25)]


@pytest.mark.parametrize("name", ["mistral", "mamba", "gemma2"])
def test_embeddings_can_be_chunked_and_continued_with_ids(name):
    model, ids, mask = tiny(name), tokens(2, 24), left_padded(24, 0, 7)
    embeds = model.get_input_embeddings()(ids[:, :20])
    state = prefill(model, attention_mask=mask[:, :20], inputs_embeds=embeds, prefill_chunk_size=6)
    state.extend(ids[:, 20:])
    assert (state.tokens[:, :20] == -1).all()
    close(state.logits, oracle(model, ids, mask))
    state.rewind(9)
    close(state.logits, oracle(model, ids[:, :9], mask[:, :9]))


def test_longrope_has_the_keys_of_the_right_regime():
    model, ids = longrope(16), tokens(1, 30)
    assert_right(model, prefill(model, ids, prefill_chunk_size=4))
    state = prefill(model, ids[:, :14])
    for token in ids[0, 14:20]:
        state.step(token[None])
        assert_right(model, state)
    for length in (18, 16, 5):
        state.rewind(length)
        assert_right(model, state)


def test_dynamic_rotary_frequencies_prefill_in_one_shot_and_decode_as_stock():
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    ours, stock = (zoo.tiny_model("llama", rope_parameters=rope, max_position_embeddings=16) for _ in range(2))
    ids, cache = tokens(1, 33), DynamicCache()
    state = prefill(ours, ids[:, :30], prefill_chunk_size=4)
    close(state.logits, stock(ids[:, :30], cache=cache).logits[:, -1])
    for token in ids[0, 30:]:
        state.step(token[None])
        close(state.logits, stock(token[None, None], cache=cache).logits[:, -1])


def test_a_static_cache_shorter_than_the_window_is_right_until_full():
    model = tiny("mistral", 48)
    state = prefill(model, tokens(1, 11), cache_implementation="static", max_cache_len=12)
    state.step(torch.tensor([5]))
    with pytest.raises(CacheError, match="may hold 12 tokens and this call needs 13"):
        state.step(torch.tensor([5]))
    assert_right(model, state)


@pytest.mark.parametrize("name", ["mistral", "bamba"])
def test_a_cache_that_prefill_filled_keeps_what_matches(name):
    model, ids = tiny(name), tokens(1, 40)
    cache = prefill(model, ids[:, :30]).cache
    with forwards(model) as seen:
        state = prefill(model, ids, cache=cache)
    assert fed(seen) == 10
    assert_right(model, state)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input_ids": tokens(1, 0)}, "empty"),
        ({"input_ids": None}, "either input_ids or inputs_embeds"),
        ({"input_ids": "hello"}, "must be a tensor"),
        ({"input_ids": torch.tensor([1, 2])}, r"ids\[None\]"),
        ({"input_ids": torch.tensor([[1, 128]])}, "128 is outside"),
        ({"input_ids": torch.tensor([[-1]])}, "-1 is outside"),
        ({"input_ids": torch.ones(1, 2)}, "integers"),
        ({"attention_mask": torch.ones(2, 4)}, r"attention_mask is \[2, 4\]"),
        ({"attention_mask": left_padded(5, 0, 5)}, "Row 1 of the prompt is empty"),
        ({"attention_mask": torch.full((2, 5), 2)}, "only 1"),
        ({"position_ids": tokens(2, 5)}, "numbers positions itself"),
        ({"prefil_chunk_size": 3}, "Did you mean 'prefill_chunk_size'"),
        ({"prefill_chunk_size": 0}, "at least 1"),
        ({"compile": "yes"}, "compile"),
        ({"cache": DynamicCache()}, "prepare_cache"),
    ],
)
def test_bad_input_is_refused_before_any_forward(arguments, message):
    with forwards(tiny("llama")) as seen, pytest.raises(CacheError, match=message):
        prefill(tiny("llama"), **{"input_ids": tokens(2, 5), **arguments})
    assert not seen


def test_a_cache_of_another_model_or_with_unknown_tokens_is_refused():
    model, ids = tiny("llama"), tokens(1, 5)
    model(ids, cache=(unknown := cachekit.prepare_cache(model)))
    for cache, message in [
        (cachekit.prepare_cache(tiny("mistral")), "made for another model"),
        (prefill(tiny("llama", seed=1), ids).cache, "filled by another model"),
        (unknown, "did not see"),
    ]:
        with pytest.raises(CacheError, match=message):
            prefill(model, ids, cache=cache)


def test_running_out_of_learned_positions_is_explained():
    with pytest.raises(CacheError, match="positions for 512"):
        prefill(tiny("gpt2"), tokens(1, 513))
