"""Calls of the model itself, and of unpatched `generate`, that would come out wrong."""

import pytest
import torch

import cachekit
from cachekit import CacheError
from tests import media_zoo
from tests.helpers import close, left_padded, oracle, tiny, tokens

IDS, MASK = tokens(2, 22), left_padded(22, 0, 7)


def arguments(stop):
    return {"attention_mask": MASK[:, :stop], "position_ids": MASK[:, :stop].sum(1, keepdim=True) - 1}


@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma2", "qwen3_5_text", "gptj", "bloom"])
def test_padded_rows_need_their_mask_and_positions_in_every_call(name):
    cache = cachekit.prefill(model := tiny(name), IDS[:, :20], MASK[:, :20]).cache
    for stop in (21, 22):
        right, new = arguments(stop), IDS[:, stop - 1 : stop]
        masks = None, torch.ones(2, stop), MASK[:, :stop].flip(1), MASK[:, stop - 1 : stop]
        wrong = [{**right, "attention_mask": mask} for mask in masks]
        if name == "bloom":  # it takes no positions
            wrong, right = ([{"attention_mask": own["attention_mask"]} for own in some] for some in (wrong, [right]))
            (right,) = right
        else:
            wrong += [{**right, "position_ids": own} for own in (None, torch.tensor([[stop - 1]]))]
        for given in wrong:
            for call in (model, model.forward, model.base_model):
                with pytest.raises(CacheError, match="holds padded rows"):
                    call(new, cache=cache, **given)
        close(model(new, cache=cache, **right).logits[:, -1], oracle(model, IDS[:, :stop], MASK[:, :stop]))


def test_a_model_without_attention_needs_neither():
    cache = cachekit.prefill(model := tiny("mamba2"), IDS[:, :21], MASK[:, :21]).cache
    close(model(IDS[:, 21:], cache=cache).logits[:, -1], oracle(model, IDS, MASK))


def test_a_model_that_numbers_each_call_from_zero_needs_positions():
    cache = cachekit.prepare_cache(model := tiny("bamba"))
    model(IDS[:, :21], cache=cache)
    with pytest.raises(CacheError, match="Pass position_ids"):
        model(IDS[:, 21:], cache=cache)
    close(model(IDS[:, 21:], cache=cache, position_ids=torch.tensor([[21]])).logits[:, -1], oracle(model, IDS))


@pytest.mark.parametrize("filled_by", ["prefill", "generate", "generate after a reset"])
def test_unpatched_generate_must_go_on_from_what_the_cache_holds(filled_by):
    cache = cachekit.prefill(model := tiny("llama"), IDS[:, :12]).cache
    if filled_by != "prefill":
        cache = cachekit.prepare_cache(model) if filled_by == "generate" else cache.reset() or cache
        model.generate(IDS[:, :12], cache=cache, max_new_tokens=1)
    for prompt in (IDS[:, :12], IDS[:, :10], tokens(2, 22, 1)):
        with pytest.raises(CacheError, match="does not go on from the 12 tokens"):
            model.generate(prompt, cache=cache, max_new_tokens=2)
    assert torch.equal(model.generate(IDS, cache=cache, max_new_tokens=3), model.generate(IDS, max_new_tokens=3))


def test_unpatched_generate_needs_the_mask_of_padded_rows():
    cache = cachekit.prefill(model := tiny("llama"), IDS[:, :20], MASK[:, :20]).cache
    with pytest.raises(CacheError, match="holds padded rows"):
        model.generate(IDS, cache=cache, max_new_tokens=3)
    given = {"attention_mask": MASK, "max_new_tokens": 3}
    assert torch.equal(model.generate(IDS, cache=cache, **given), model.generate(IDS, **given))


def test_unpatched_generate_does_not_answer_an_old_encoder_input():
    cache = cachekit.prepare_cache(model := media_zoo.tiny_model("t5"))
    model.generate(IDS, cache=cache, max_new_tokens=3)
    with pytest.raises(CacheError, match="between prompts"):
        model.generate(tokens(2, 22, 1), cache=cache, max_new_tokens=3)
