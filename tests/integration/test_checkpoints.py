"""Real weights, from the hub."""

import pytest
import torch
import transformers

import cachekit
from tests.helpers import SMOL, close, forwards, oracle


@pytest.mark.parametrize("options", [{"do_sample": False}, {"do_sample": True}, {"num_beams": 3, "do_sample": False}])
def test_a_pipeline_gives_stocks_text_from_one_prefill(options):
    pipe = transformers.pipeline("text-generation", "distilbert/distilgpt2")
    torch.manual_seed(0)
    expected = pipe("The capital of France is", max_new_tokens=8, **options)
    torch.manual_seed(0)
    with cachekit.patch(prefix_cache=(store := cachekit.PrefixCache(10**8))), forwards(pipe.model) as seen:
        assert pipe("The capital of France is", max_new_tokens=8, **options) == expected
    assert store.misses == 1 and {rows for rows, count in seen if count > 1} == {1}


def test_real_weights_under_a_window():
    config = transformers.MistralConfig.from_pretrained(SMOL, sliding_window=16, model_type="mistral")
    model = transformers.MistralForCausalLM.from_pretrained(SMOL, config=config, dtype=torch.float32)
    text = "The lighthouse keeper counted the ships that passed in the night, and wrote each one down. " * 2
    state = cachekit.prefill(model, **transformers.AutoTokenizer.from_pretrained(SMOL)(text, return_tensors="pt"))
    list(cachekit.decode(state, max_new_tokens=12))
    assert {layer.window for layer in state.cache.plan.layers} == {16}
    close(state.logits, oracle(model, state.tokens))
