import copy
from contextlib import nullcontext
from unittest import mock

import pytest
import torch

import cachekit
from cachekit import CacheError
from tests import media_zoo
from tests.batching.helpers import assert_as_alone
from tests.helpers import FIVE, as_stock, assert_right, close, fed, forwards, left_padded, steer, tokens
from tests.shallow import shallow

PROMPTS = torch.cat([tokens(1, 40).repeat(3, 1), tokens(3, 4, seed=1)], 1)


@pytest.fixture
def model():
    return copy.deepcopy(shallow("llama"))


def shifted(module, args, output):
    return output + torch.linspace(-1, 1, output.shape[-1])


def replaced_forward(layer):
    forward = layer.forward
    return mock.patch.object(layer, "forward", lambda *args, **kwargs: shifted(None, (), forward(*args, **kwargs)))


def overridden(model):
    prepare = model.prepare_inputs_for_generation
    return mock.patch.object(model, "prepare_inputs_for_generation", lambda *args, **kwargs: prepare(*args, **kwargs))


WAYS = {
    "hook": lambda model: model.model.layers[0].register_forward_hook(shifted),
    "forward": lambda model: replaced_forward(model.model.layers[0]),
    "override": overridden,
}


@pytest.mark.parametrize("way", WAYS)
def test_rows_share_their_prefix_within_the_block_and_not_after_it(model, way):
    with WAYS[way](model):
        with cachekit.per_token(model):
            call = as_stock(lambda: model.generate(PROMPTS, **FIVE))
            assert_right(model, cachekit.prefill(model, PROMPTS, left_padded(44, 0, 0, 5), prefill_chunk_size=7))
        assert call.served and call.reused == 80
        assert not as_stock(lambda: model.generate(PROMPTS, **FIVE)).reused


def test_a_hook_that_comes_later_is_tested_once_and_its_requests_are_batched(model):
    with cachekit.per_token(model), WAYS["hook"](model):
        batcher = cachekit.Batcher(model, max_new_tokens=4, eos_token_id=None)
        with forwards(model) as seen:
            requests = [batcher.add(ids, logprobs=0) for ids in PROMPTS]
            assert len(seen) == 5
            batcher.run()
        assert fed(seen[5:]) == 40 + 3 * 4 + 3 * 3 and seen[-1] == (3, 1)
        for request, ids in zip(requests, PROMPTS.tolist(), strict=True):
            assert_as_alone(model, request, ids, max_new_tokens=4, eos_token_id=None)


def at_the_last_token(module, args, output):
    output[:, -1] += 1


def by_row(module, args, output):
    return output + torch.arange(len(output))[:, None, None]


def in_prompts_only(module, args, output):
    return shifted(module, args, output) if output.shape[1] > 1 else None


@pytest.mark.parametrize("hook", [steer, at_the_last_token, by_row, in_prompts_only])
def test_a_false_word_is_refused_and_leaves_nothing_behind(model, hook):
    with model.model.layers[0].register_forward_hook(hook):
        with pytest.raises(CacheError, match="per_token does not hold"):
            cachekit.per_token(model)
        assert not as_stock(lambda: model.generate(PROMPTS, **FIVE)).reused
    with cachekit.per_token(model), model.model.layers[0].register_forward_hook(hook), cachekit.patch():
        for call in (model.generate, lambda ids: cachekit.prefill(model, ids), cachekit.Batcher(model).add):
            with pytest.raises(CacheError, match="per_token does not hold"):
                call(PROMPTS[:1])


def edit_in_place(strength, hidden):
    hidden[:, -1] += strength


def edited(strength, hidden):
    return hidden + strength * (torch.arange(hidden.shape[1]) == 0)[:, None]


@pytest.mark.parametrize("edit", [edit_in_place, edited])
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_hook_at_strength_zero_does_not_pass_in_silence(model, edit, when):
    layer, strength = model.model.layers[0], 0
    layer.register_forward_hook(shifted)  # it acts, and must not hide the other
    if when == "before":
        layer.register_forward_pre_hook(lambda module, args: edit(strength, args[0]))
    else:
        layer.register_forward_hook(lambda module, args, output: edit(strength, output))
    with pytest.warns(UserWarning, match="cannot test the hook .*<lambda>"), cachekit.per_token(model):
        pass
    strength = 1
    with pytest.raises(CacheError, match="does not hold"):  # the warning's way out
        cachekit.per_token(model)


def test_a_word_that_is_given_again_is_tested_again_and_its_failure_ends_the_first(model):
    is_on = False
    model.model.layers[0].register_forward_hook(lambda *given: at_the_last_token(*given) if is_on else None)
    with cachekit.per_token(model):
        is_on = True
        for call in (cachekit.per_token, lambda model: cachekit.prefill(model, PROMPTS)):
            with pytest.raises(CacheError, match="does not hold"):
                call(model)


def test_one_word_may_be_entered_twice(model):
    with WAYS["hook"](model):
        word = cachekit.per_token(model)
        for _ in range(2):
            with word:
                assert as_stock(lambda: model.generate(PROMPTS, **FIVE)).reused == 80
            assert not as_stock(lambda: model.generate(PROMPTS, **FIVE)).reused


@pytest.mark.parametrize("ban", [-1e4, -1e9, torch.finfo(torch.float32).min, -torch.inf])
def test_banned_tokens_pass_the_test_and_hide_no_other_hook(model, ban):
    def banning(places):
        def hook(module, args, output):
            output[:, places, 5:7] = ban

        return model.lm_head.register_forward_hook(hook)

    with banning(slice(None)):
        with cachekit.per_token(model):
            assert as_stock(lambda: model.generate(PROMPTS, **FIVE)).reused == 80
        with (
            model.model.layers[0].register_forward_hook(at_the_last_token),
            pytest.raises(CacheError, match="not hold"),
        ):
            cachekit.per_token(model)
    with banning(-1), pytest.raises(CacheError, match="not hold"):
        cachekit.per_token(model)


@pytest.mark.parametrize("scope", [None, "the same"])
def test_a_later_request_gets_no_keys_of_a_running_one_without_a_scope(model, scope):
    store, strength, options = cachekit.PrefixCache(10**8), 1, {"max_new_tokens": 4, "eos_token_id": None}
    model.model.layers[0].register_forward_hook(lambda *given: given[2].lerp(shifted(*given), strength))
    batcher = cachekit.Batcher(model, prefix_cache=store if scope else None, **options)
    with cachekit.per_token(model), store.scope(scope) if scope else nullcontext():
        batcher.add(PROMPTS[0])
        batcher.step()
        strength = 1 if scope else -1
        later = [batcher.add(ids, logprobs=0) for ids in PROMPTS[1:]]
        with forwards(model) as seen:
            batcher.run()
        assert fed(seen) == (0 if scope else 40) + 2 * 4 + 3 * 3
        for request, ids in zip(later, PROMPTS[1:].tolist(), strict=True):
            assert_as_alone(model, request, ids, **options)


@pytest.mark.parametrize("hook", [at_the_last_token, by_row])
def test_scoring_does_not_trust_the_word_for_an_encoder(hook):
    model, pairs = media_zoo.tiny_model("t5"), [(tokens(1, length, length)[0], [5, 6]) for length in (3, 4, 7)]
    with model.encoder.final_layer_norm.register_forward_hook(hook), cachekit.per_token(model):
        for (context, labels), score in zip(pairs, cachekit.score(model, pairs), strict=True):
            logits = model(context[None], labels=torch.tensor([labels])).logits[0]
            close(score.logprobs, logits.log_softmax(-1)[[0, 1], labels])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_hooks_that_only_read_or_that_act_get_no_warning(model, mode):
    first, kept = model.model.layers[0], []
    first.register_forward_hook(shifted)
    first.mlp.register_forward_hook(lambda module, args, output: kept.append(output) or output.detach())
    first.self_attn.register_forward_hook(lambda module, args, output: (output[0], output[0].to_sparse()))
    first.self_attn.register_forward_hook(lambda module, args, output: (output[0], output[1]))
    first.self_attn.register_forward_pre_hook(lambda module, args, kwargs: (args, kwargs), with_kwargs=True)
    with mode(), cachekit.per_token(model):
        assert len(kept) == 5
        assert as_stock(lambda: model.generate(PROMPTS, **FIVE)).served


def test_an_error_in_the_test_says_whose_rows_those_are(model):
    hook = model.model.layers[0].register_forward_hook(lambda module, args, output: output + torch.ones(3, 1, 1))
    with hook, pytest.raises(RuntimeError, match="per_token's test"):
        cachekit.per_token(model)


def test_reuse_between_calls_still_needs_a_scope(model):
    store = cachekit.PrefixCache(10**8)

    def reused():
        return as_stock(lambda: model.generate(PROMPTS, **FIVE), prefix_cache=store).reused

    with WAYS["hook"](model), cachekit.per_token(model):
        assert [reused(), reused()] == [80, 80]
        with store.scope("shifted"):
            assert [reused(), reused()] == [80, 132]


def test_a_decoder_behind_an_encoder_is_tested_too():
    model = media_zoo.tiny_model("t5")
    with model.decoder.final_layer_norm.register_forward_hook(shifted), cachekit.per_token(model):
        state = cachekit.prefill(model, tokens(1, 5))
        close(state.logits, model(tokens(1, 5), decoder_input_ids=state.tokens).logits[:, -1])
    with model.decoder.final_layer_norm.register_forward_hook(steer), pytest.raises(CacheError, match="does not hold"):
        cachekit.per_token(model)
