"""What the shared suite does not reach of indexed and compressed layers. Every index here picks 8 tokens."""

import copy
from functools import cache

import pytest
import torch
from transformers import DynamicCache

import cachekit
from cachekit import CacheError
from cachekit.model import kinds
from tests import zoo
from tests.helpers import assert_right, close, left_padded, oracle, set_up, tiny, tokens

UNEVEN = {"compressed_sparse_attention": 3, "heavily_compressed_attention": 7}  # neither divides an entry's width


@cache
def compressed():
    return zoo.tiny_model("deepseek_v4", num_hidden_layers=2, compress_rates=UNEVEN)


def feed(model, cache, ids, mask, steps):
    """Bare calls, which store every column."""
    positions, stop = (mask.cumsum(1) - 1).clamp(min=0), cache.get_seq_length()
    for count in steps:
        new = slice(stop, stop := stop + count)
        logits = model(ids[:, new], attention_mask=mask[:, :stop], position_ids=positions[:, new], cache=cache).logits
    return logits[:, -1]


@pytest.mark.parametrize("make", [compressed, lambda: tiny("deepseek_v32")], ids=["pooled", "per token"])
def test_streams_hold_what_transformers_layers_do_whatever_the_mask(make):
    model, ids, mask = make(), tokens(2, 75), left_padded(75, 0, 5)
    mask[0, 20:24] = 0
    ours, theirs = cachekit.prepare_cache(model), DynamicCache(config=model.config)
    close(*(feed(model, cache, ids, mask, [7, 1, 30, 1, 35, 1]) for cache in (ours, theirs)), 1e-4)
    layer, stock = copy.deepcopy(ours.layers[1]), theirs.layers[1]
    assert layer.compressed_states.keys() == stock.compressed_states.keys() != set()
    torch.testing.assert_close(layer.compression_tails, stock.compression_tails, atol=1e-4, rtol=0)
    for name, pool in layer.spec.streams:
        for row, final in enumerate((mask.sum(1) // pool).tolist()):
            close(layer.compressed_states[name][row, :final], stock.compressed_states[name][row, :final], 1e-4)


def test_a_recorded_step_is_cropped_back_into_any_pool():
    model, ids, mask = compressed(), tokens(2, 36), left_padded(36, 0, 2)
    feed(model, cache := cachekit.prepare_cache(model), ids, mask, [20])
    cache.activate_past_recording(recurrent_states_to_keep=8)
    feed(model, cache, torch.cat([ids[:, :21], tokens(2, 8, seed=1)], 1), mask, [9])
    for count in (1, 4, 3):  # over tokens that are not those of `ids`
        cache.crop(-count)
    close(feed(model, cache, ids, mask, [15]), oracle(model, ids, mask))


def test_gradients_reach_earlier_forwards_through_unfinished_pools():
    model, ids = compressed(), tokens(1, 24)
    weight, mask = model.model.layers[0].self_attn.compressor.kv_proj.weight, torch.ones_like(ids)
    with torch.enable_grad():
        (expected,) = torch.autograd.grad(model(ids, use_cache=False).logits[:, -1].sum(), weight)
        cache = cachekit.prepare_cache(model)
        (found,) = torch.autograd.grad(feed(model, cache, ids, mask, [17, 5, 2]).sum(), weight)
        close(found, expected)
        torch.autograd.grad(model(tokens(1, 7), cache=cache).logits.sum(), weight)  # stops at the graph that was freed


def test_transformers_own_layers_open_what_pages_saved(tmp_path, monkeypatch):
    model = compressed()
    cachekit.prefill(model, tokens(2, 23), left_padded(23, 0, 6)).save(tmp_path / "state")
    for name in UNEVEN:
        monkeypatch.delitem(kinds._KINDS, name)
    with pytest.warns(UserWarning, match="computed again"):
        state = cachekit.load(tmp_path / "state", model)
    assert state.cache.plan.has_stock_layers
    state.extend(tokens(2, 9))
    assert_right(model, state)


def test_a_stored_prefix_shares_its_index():
    model, store = tiny("deepseek_v32"), cachekit.PrefixCache(10**8)
    first = store.prefill(model, ids := tokens(1, 150))
    second = store.prefill(model, torch.cat([ids[:, :131], tokens(1, 5, seed=1)], 1))
    pages = [{page for track in state.cache.core.pager.tracks for page in track.pages} for state in (first, second)]
    assert store.tokens_reused == 131 and len(pages[0] & pages[1]) == 4  # two of keys and values, two of the index
    assert_right(model, second)


def test_what_a_stream_cannot_hold_is_refused():
    model = tiny("deepseek_v32")
    model(tokens(1, 12), cache=(cache := cachekit.prepare_cache(model)))
    states, counts = torch.zeros(1, 1, 16), torch.arange(14)[None]
    with pytest.raises(CacheError, match="index_group_size"):
        cache.update_compressed_states(states, 0, counts, 1, group_size=2)
    with pytest.raises(CacheError, match="packed sequences"):
        cache.update_compressed_states(states, 0, counts[0], 1)
    for layer in cache.layers:
        layer.keys, layer.values = layer.keys[:, :, 4:], layer.values[:, :, 4:]
    with pytest.raises(CacheError, match="9 keys and 13 tokens in its indexer"):
        model(tokens(1, 1), cache=cache)


def test_a_model_that_insists_on_transformers_layers_says_so():
    model = set_up(("stock", "growing"))[0]
    with pytest.raises(CacheError, match="recurrent_kv_cache_mode='last_loop' its code accepts only"):
        cachekit.prefill(model, tokens(1, 4), compile=True)


def test_no_graph_is_built_in_the_background_as_it_would_keep_one_side_of_the_top_k():
    model = tiny("deepseek_v32")
    with pytest.warns(UserWarning, match="branches on whether the length passes its top-k"):
        (state := cachekit.prefill(model, tokens(1, 9), compile="background")).step([4])
    assert_right(model, state)
