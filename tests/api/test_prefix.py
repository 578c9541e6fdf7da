import asyncio
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import cachekit
from cachekit import CacheError, PrefixCache
from tests import zoo
from tests.helpers import assert_right, every_kind, fed, forwards, longrope, set_up, tiny, tokens


def joined(*parts):
    return torch.cat(parts, 1)


@every_kind
def test_a_turn_whose_end_was_rewritten_still_hits(kind):
    model, options, tolerance = set_up(kind)
    store, turn = PrefixCache(10**8), tokens(1, 150)
    store.prefill(model, turn, **options)
    with forwards(model) as seen:
        state = store.prefill(model, joined(turn[:, :-12], tokens(1, 20, seed=1)), **options)
    probes = len(state.cache.layers) > len(state.cache.plan.specs)  # a model that loops adds layers in a forward
    assert (store.hits, store.misses) == (1, 1) and store.tokens_reused == 158 - fed(seen) + probes >= 110
    assert_right(model, state, tolerance)


def test_the_longest_prefix_wins_and_an_equal_prompt_runs_nothing():
    model, store, ids = tiny("llama"), PrefixCache(10**8), tokens(1, 60)
    for prompt in (ids[:, :50], joined(ids[:, :20], tokens(1, 40, seed=1)), ids):
        store.prefill(model, prompt)
    assert store.tokens_reused == 20 + 50
    with forwards(model) as seen:
        state = store.prefill(model, ids)
    assert not seen
    assert_right(model, state)


def test_the_least_recently_used_goes_first():
    model, (first, second, third) = tiny("llama"), (tokens(1, 30, seed) for seed in range(3))
    (probe := PrefixCache(10**8)).prefill(model, first)
    store = PrefixCache(2 * probe.nbytes)
    for prompt, hits in [(first, 0), (second, 0), (first, 1), (third, 1), (first, 2), (second, 2)]:
        store.prefill(model, prompt)
        assert store.hits == hits and 0 < store.nbytes <= 2 * probe.nbytes
    store.clear()
    assert store.nbytes == 0


def test_nothing_crosses_models_weights_or_settings():
    model, store, ids = zoo.tiny_model("llama"), PrefixCache(10**8), tokens(1, 30)
    store.prefill(model, ids)
    store.prefill(tiny("llama", seed=1), ids)
    store.prefill(model, ids, cache_implementation="quantized")
    model.model.layers[0].self_attn.k_proj.weight.mul_(2)
    assert_right(model, store.prefill(model, ids))
    assert (store.hits, store.misses) == (0, 4)


def test_a_prefix_does_not_cross_longropes_threshold():
    model, store, ids = longrope(16), PrefixCache(10**8), tokens(1, 30)
    for length in (14, 30, 15, 20):
        assert_right(model, store.prefill(model, ids[:, :length]))
    assert store.hits == 2


@pytest.mark.slow
def test_threads_can_share_a_store():
    model, store, document = tiny("falcon_h1"), PrefixCache(10**6), tokens(1, 60)

    def ask(seed):
        with torch.no_grad():
            assert_right(model, store.prefill(model, joined(document, tokens(1, 5, seed % 7))))
        assert store.nbytes <= 10**6

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(ask, range(40)))
    assert store.hits + store.misses == 40 and store.hits >= 24


@pytest.mark.slow
def test_a_thousand_turns_stay_under_the_cap_and_leak_nothing():
    model, store, held = zoo.tiny_model("mistral", num_hidden_layers=1), PrefixCache(50_000), []
    for turn in range(1001):
        state = store.prefill(model, joined(tokens(1, 20, turn % 5), tokens(1, 6, turn)))
        next(cachekit.decode(state))
        assert store.nbytes <= 50_000
        if turn in (200, 1000):
            gc.collect()
            held.append(sum(t.untyped_storage().nbytes() for t in gc.get_objects() if type(t) is torch.Tensor))
    assert held[1] - held[0] < 50_000 and store.hits > 100


@pytest.mark.parametrize("size", [-1, 1.5, "1GB", None])
def test_a_bad_cap_is_refused(size):
    with pytest.raises(CacheError, match="max_bytes"):
        PrefixCache(size)


def test_a_scope_belongs_to_its_thread_or_task_and_shares_with_its_name_alone():
    model, store, ids = tiny("llama"), PrefixCache(10**8), tokens(1, 20)

    def hit():
        before = store.hits
        store.prefill(model, ids)
        return store.hits > before

    async def tenant(name):
        with store.scope(name):
            await asyncio.sleep(0)
            return hit()

    async def tenants():
        return await asyncio.gather(tenant("c"), tenant("a"), tenant("d"))

    with store.scope("a"), ThreadPoolExecutor(1) as pool:
        assert [hit(), hit(), pool.submit(hit).result()] == [False, True, False]
        with store.scope("b"):
            assert not hit()
        assert hit()
    assert hit() and asyncio.run(tenants()) == [False, True, False]
    with pytest.raises(CacheError, match="scope's name"), store.scope(None):
        pass
