"""Patched `generate` on a cache that already holds tokens, and speculation."""

import inspect

import pytest
import torch

import cachekit
from cachekit import CacheError
from tests.helpers import (
    LEFT_TO_STOCK,
    LOGITS,
    close,
    every_kind,
    failing,
    fed,
    forwards,
    greedy,
    logits_along,
    main_kinds,
    oracle,
    set_up,
    tiny,
    tokens,
    watching,
)

IDS = tokens(1, 70)
EDITED = torch.cat([IDS[:, :40], tokens(1, 25, seed=1)], 1)
REPEATING = tokens(1, 12).repeat(1, 5)


@pytest.fixture(autouse=True)
def patched(request):
    with cachekit.patch(strict="did_not_see" not in request.node.name):
        yield


@pytest.mark.slow
@every_kind
def test_equal_longer_shorter_and_edited_prompts(kind):
    model, options, tolerance = set_up(kind)
    state = cachekit.prefill(model, IDS[:, :60], **options)
    for ids, work in [(IDS[:, :60], 0), (IDS, 10), (IDS[:, :30], None), (EDITED, None), (tokens(2, 9, seed=2), 18)]:
        cache = state.fork().cache
        with forwards(model) as seen:
            result = model.generate(ids, cache=cache, max_new_tokens=3, **LOGITS)
        assert work in (None, fed(seen) - 2 * len(ids))
        close(result.logits[-1], oracle(model, result.sequences[:, :-1]), tolerance)


@pytest.mark.parametrize("name", ["mistral", "bamba"])
@pytest.mark.parametrize("options", [{"num_beams": 3}, {"do_sample": True, "num_return_sequences": 3}])
def test_beams_and_samples_from_a_prefilled_cache_or_state(name, options):
    model, results = tiny(name), []
    state = cachekit.prefill(model, IDS)
    for run in (
        lambda **more: inspect.unwrap(type(model).generate)(model, IDS, use_cache=False, **more),
        lambda **more: model.generate(IDS, cache=state.fork().cache, **more),
        state.generate,
    ):
        torch.manual_seed(0)
        with forwards(model) as seen:
            results.append(run(max_new_tokens=6, **options).tolist())
        assert len(results) == 1 or seen == [(3, 1)] * 5
    assert results[0] == results[1] == results[2] and state.length == 70


@pytest.mark.parametrize("name", ["mistral", "mamba2"])
def test_a_mask_longer_than_the_ids_means_continue(name):
    model = tiny(name)
    cache = cachekit.prefill(model, IDS[:, :60]).cache
    with pytest.raises(CacheError, match="continue after 1 x 50 tokens, and the cache holds 1 x 60"):
        model.generate(IDS[:, 60:], attention_mask=torch.ones(1, 60), cache=cache, max_new_tokens=4)
    found = model.generate(IDS[:, 60:], attention_mask=torch.ones_like(IDS), cache=cache, max_new_tokens=4)
    expected = greedy(model, IDS, 8)
    assert torch.equal(found, expected[:, 60:74])
    with forwards(model) as seen:
        assert torch.equal(model.generate(expected[:, :74], cache=cache, max_new_tokens=4), expected)
    assert fed(seen) == 4


def test_tokens_that_cachekit_did_not_see_follow_stocks_rule():
    model = tiny("mistral")
    model(IDS[:, :60], cache=(cache := cachekit.prepare_cache(model)))
    with pytest.raises(CacheError, match="holds 60 tokens that cachekit did not see"):
        model.generate(IDS[:, :60], cache=cache, max_new_tokens=4)
    assert torch.equal(model.generate(IDS, cache=cache, max_new_tokens=4), greedy(model, IDS, 4))


@pytest.mark.parametrize("name", ["llama", "mistral", "falcon_h1"])
@pytest.mark.parametrize(("ids", "beams"), [(IDS, 1), (IDS, 2), (EDITED, 1)])
def test_an_interrupted_call_leaves_the_cache_as_it_was(name, ids, beams):
    model = tiny(name)
    cache = cachekit.prefill(model, IDS[:, :60]).cache
    with failing(model, after=20), pytest.raises(KeyboardInterrupt):
        model.generate(ids, cache=cache, max_new_tokens=30, num_beams=beams)
    close(model(IDS[:, 60:61], cache=cache).logits[:, -1], oracle(model, IDS[:, :61]))


@pytest.mark.slow
@main_kinds
@pytest.mark.parametrize("drafts", ["lookup", "model"])
def test_speculation_gives_greedys_logits_cold_and_warm(kind, drafts):
    model, options, tolerance = set_up(kind)
    how = {"prompt_lookup_num_tokens": 5} if drafts == "lookup" else {"assistant_model": tiny("llama", seed=1)}
    for cache in (
        cachekit.prepare_cache(model, **options),
        cachekit.prefill(model, REPEATING[:, :50], **options).cache,
    ):
        held = cache.get_seq_length()
        with forwards(model) as seen:
            result = model.generate(REPEATING, cache=cache, max_new_tokens=14, **how, **LOGITS)
        expected = logits_along(model, result.sequences[0, :-1], 59, torch.cat(result.logits))
        close(torch.cat(result.logits), expected, tolerance)
        assert torch.equal(result.sequences[0, 60:], torch.cat(result.logits).argmax(-1)) and seen[0][1] < 70 - held


def test_memory_for_rollback_is_bounded():
    model, sizes = tiny("qwen3_5_text"), []
    cache = cachekit.prepare_cache(model, cache_implementation="static", max_cache_len=200)
    with watching(model, after=lambda output: sizes.append(cache.nbytes)):
        model.generate(REPEATING, cache=cache, max_new_tokens=100, prompt_lookup_num_tokens=4)
    state = sum(layer.nbytes for layer in cache.plan.layers if layer.kind == "recurrent")
    assert cache.nbytes == cache.plan.nbytes < max(sizes) <= cache.nbytes + 4 * state


@pytest.mark.parametrize("beams", [1, 2])
def test_a_cache_that_transformers_filled_and_cachekit_did_not_see_serves_no_other_prompt(beams):
    model = tiny("mistral")
    for continues in (True, False):
        cache = cachekit.prepare_cache(model)
        first = model.generate(IDS[:, :30], cache=cache, max_new_tokens=3, num_beams=beams, **LEFT_TO_STOCK)
        ids = torch.cat([first, IDS[:, :9]], 1) if continues else tokens(1, 42, seed=3)
        with forwards(model) as seen:
            result = model.generate(ids, cache=cache, max_new_tokens=1, **LOGITS)
        assert fed(seen) == (10 if continues and beams == 1 else 42)
        close(result.logits[0], oracle(model, ids))
