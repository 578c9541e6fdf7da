"""A mask that would only say "causal" is not built, and whoever looks at it finds it all the same."""

import pickle
from unittest import mock

import pytest
import torch
from transformers import masking_utils

import cachekit
from tests import zoo
from tests.helpers import assert_right, left_padded, tiny, tokens, watching


@pytest.fixture
def built():
    expand = masking_utils._non_vmap_expansion_sdpa
    with mock.patch.object(masking_utils, "_non_vmap_expansion_sdpa", wraps=expand) as building:
        yield building


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss", "qwen3_5_text"])
def test_steps_of_a_padded_batch_build_no_mask(built, name):
    state = cachekit.prefill(tiny(name), tokens(2, 20), left_padded(20, 0, 7))
    built.reset_mock()
    state.step([4, 5])
    state.extend(tokens(2, 9))
    assert not built.called
    assert_right(tiny(name), state)


def test_chunks_of_a_prompt_build_no_mask(built):
    state = cachekit.prefill(tiny("llama"), tokens(2, 100), prefill_chunk_size=30)
    assert not built.called
    assert_right(tiny("llama"), state)


def test_a_mask_that_a_layer_edits_is_obeyed():
    model, ids = zoo.tiny_model("mistral"), tokens(1, 20)

    def hide_the_token_before(args, kwargs):
        if kwargs["attention_mask"].shape[2] == 1:
            kwargs["attention_mask"][..., -2] = False

    with watching(model.model.layers[1], before=hide_the_token_before):
        expected = model.generate(ids, max_new_tokens=2, return_dict_in_generate=True, output_logits=True)
        (state := cachekit.prefill(model, ids)).step(expected.sequences[:, 20])
    torch.testing.assert_close(state.logits, expected.logits[1], atol=1e-4, rtol=0)
    with pytest.raises(AssertionError):
        assert_right(model, state)


def test_hooks_get_an_ordinary_mask():
    model, seen = zoo.tiny_model("mistral"), []
    keep = lambda module, args, kwargs: seen.append(pickle.loads(pickle.dumps(kwargs["attention_mask"])))  # noqa: E731
    model.model.layers[0].register_forward_pre_hook(keep, with_kwargs=True)
    cachekit.prefill(model, tokens(1, 20)).step([4])
    assert [type(mask) for mask in seen] == [torch.Tensor] * 2


@pytest.mark.slow
def test_a_layer_that_its_owner_has_compiled_gets_an_ordinary_mask():
    model = zoo.tiny_model("mistral")
    state = cachekit.prefill(model, tokens(1, 20))
    model.model.layers[1].compile(backend="eager")
    with watching(model.model.layers[2], before=lambda args, kwargs: seen.append(type(kwargs["attention_mask"]))):
        seen = []
        state.step([4])
    assert seen == [torch.Tensor]
    assert_right(tiny("mistral"), state)
