"""steering-vectors and nnsight under the patch. They are no dependency of the tests, so this runs only when named."""

import nnsight
import pytest
import steering_vectors
import torch
import transformers

import cachekit
from tests.helpers import LOGITS, SMOL, as_stock, close

PAIRS = [("I love this.", "I hate this."), ("What a fine day!", "What a foul day!")]
PROMPTS = ["The film that we saw was", "My week has been"]
NEW = {"max_new_tokens": 8, "do_sample": False}


@pytest.fixture
def model():
    return transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)


@pytest.fixture
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(SMOL, padding_side="left")


@pytest.mark.parametrize("options", [{}, {"min_token_index": 2}, {"min_token_index": None, "token_indices": [-1]}])
def test_a_steering_vector(model, tokenizer, options):
    vector = steering_vectors.train_steering_vector(model, tokenizer, PAIRS, layers=[10, 20])
    inputs = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    plain = model.generate(**inputs, **NEW, **LOGITS)
    with vector.apply(model, multiplier=2, **options):
        assert not torch.allclose(model(**inputs).logits[:, -1], plain.logits[0], atol=0.1)
        call = as_stock(lambda: model.generate(**inputs, **NEW, **LOGITS))
    assert call.served and call.replayed == 7


def test_recorded_activations(model, tokenizer):
    def recorded():
        with steering_vectors.record_activations(model) as found:
            model.generate(**tokenizer(PROMPTS, padding=True, return_tensors="pt"), **NEW)
        return torch.stack([torch.cat(steps, 1) for steps in found.values()])

    expected = recorded()
    with cachekit.patch(strict=True) as patch:
        torch.testing.assert_close(recorded(), expected, atol=1e-2, rtol=1e-3)  # some are above 10,000
    assert patch.calls[0].replayed == 7


@pytest.mark.parametrize("is_served", [False, True])
def test_nnsight_reads_and_edits_each_step(model, tokenizer, is_served):
    """It replaces the forwards that handle the cache, so only a call that asks for cachekit's is served."""
    wrapped = nnsight.TransformersModel(model, tokenizer=tokenizer, task="text-generation")

    def traced(**options):
        with wrapped.generate(PROMPTS[0], **NEW, **options) as tracer:
            kept = nnsight.save([])
            for step in tracer.iter[:8]:
                wrapped.model.layers[10].mlp.output[0, -1] *= step
                kept.append(wrapped.output.logits[:, -1])
        return torch.stack(kept)

    expected = traced()
    with cachekit.patch() as patch:
        close(traced(**{"cache": cachekit.prepare_cache(model)} if is_served else {}), expected)
    assert patch.calls[0].served == is_served, patch.calls[0].reason
