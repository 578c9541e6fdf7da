"""Prompts whose tokens attend to those after them."""

import pytest
import torch

import cachekit
from cachekit import CacheError
from tests import zoo
from tests.helpers import FIVE, as_stock, assert_right, close, forwards, left_padded, oracle, served, tokens

IDS = tokens(4, 140)  # more than a chunk


@pytest.fixture(params=["config", "sliding", "gemma", "modules"])
def model(request):
    if request.param == "gemma":
        return zoo.tiny_model(
            "gemma3_text", use_bidirectional_attention=True, num_hidden_layers=2, layer_types=[zoo.SLIDING, zoo.FULL]
        )
    model = zoo.tiny_model("mistral" if request.param == "sliding" else "llama", num_hidden_layers=2)
    if request.param == "modules":
        model.model.layers[0].self_attn.is_causal = False
    else:
        model.config.is_causal = False
    return model


def test_one_forward_and_no_part_of_a_prefix(model):
    store = cachekit.PrefixCache(10**8)
    assert as_stock(lambda: model.generate(IDS, **FIVE)).served
    for length in (30, 20, 40, 30):
        assert_right(model, store.prefill(model, IDS[:1, :length]))
    assert store.tokens_reused == 30
    assert as_stock(lambda: model.generate(IDS[:1, :50], **FIVE), prefix_cache=store).reused == 0


def test_a_longer_or_shorter_prompt_is_read_anew(model):
    state = cachekit.prefill(model, IDS[:2, :20])
    state.extend(IDS[:2, 20:30])
    assert_right(model, state)
    state.rewind(12)
    assert_right(model, state)
    with served():
        close(model.generate(IDS[:2, :25], cache=state.cache, **FIVE).logits[0], oracle(model, IDS[:2, :25]))


def test_a_reply_is_computed_again_as_it_was_at_first(model):
    mask = left_padded(20, 0, 3)
    expected = model.generate(IDS[:2, :20], attention_mask=mask, **FIVE | {"max_new_tokens": 30})
    list(cachekit.decode(state := cachekit.prefill(model, IDS[:2, :20], mask), max_new_tokens=30))
    for steps in (24, 3, 0):
        state.rewind(20 + steps)
        close(state.logits, expected.logits[steps])


def test_chunks_are_refused_or_left_to_stock(model):
    with forwards(model) as seen, pytest.raises(CacheError, match="attends both ways"):
        cachekit.prefill(model, IDS, prefill_chunk_size=8)
    assert not seen
    for options in ({"prefill_chunk_size": 8}, {"prompt_lookup_num_tokens": 2}):
        assert "both ways" in as_stock(lambda: model.generate(IDS[:1, :20], **options, **FIVE)).reason  # noqa: B023


def test_is_causal_as_an_argument():
    model = zoo.tiny_model("llama")
    assert "is_causal" in as_stock(lambda: model.generate(IDS, is_causal=False, **FIVE)).reason
    with pytest.raises(CacheError, match="cannot carry is_causal"):
        cachekit.prefill(model, torch.tensor([[5]]), is_causal=False)
