import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import DynamicCache

import cachekit
from cachekit import CacheError
from tests import zoo
from tests.helpers import MEMORY, close, oracle, tiny, tokens


def pair(count, seed=0, rows=1):
    return torch.randn(2, rows, 2, count, 16, generator=torch.Generator().manual_seed(seed)).unbind()


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_a_direct_update_returns_what_stock_returns_for_good(name):
    ours, stock = cachekit.prepare_cache(tiny(name)), DynamicCache(config=tiny(name).config)
    results = []
    for seed, count in enumerate([3, 1, 20, *[1] * 40, 4, 100]):
        assert ours.get_mask_sizes(count, 0) == stock.get_mask_sizes(count, 0)
        results.append((ours.update(*pair(count, seed), 0), stock.update(*pair(count, seed), 0)))
        assert torch.equal(ours.layers[0].keys, stock.layers[0].keys)
    for found, expected in results:  # read only now, after the window has dropped many pages
        assert torch.equal(found[0], expected[0]) and found[1].tolist() == expected[1].tolist()


@pytest.mark.parametrize(
    "change",
    [lambda t: t.repeat(2, 1, 1, 1), lambda t: t[..., :8], lambda t: t[:, :1], torch.Tensor.half, lambda t: t[0]],
)
def test_an_update_of_another_shape_or_type_is_refused(change):
    cache = cachekit.prepare_cache(tiny("llama"))
    for _ in range(2):
        cache.update(*pair(1), 0)
    with pytest.raises(CacheError):
        cache.update(*map(change, pair(1)), 0)
    assert cache.get_seq_length() == 2


def test_a_sliding_layer_holds_its_window_and_slack_during_a_long_prefill():
    model = tiny("mistral")
    cache = cachekit.prepare_cache(model)
    model(tokens(1, 500), cache=cache)
    assert cache.nbytes == 4 * (8 + 8) * 2 * 2 * 16 * 4  # layers, slots, keys and values, heads, width, bytes


def test_like_layers_grow_by_one_page_for_all():
    state, grown = cachekit.prefill(tiny("llama"), tokens(1, 310)), []
    for token in tokens(12, 1):
        before = state.cache.nbytes
        state.step(token)
        grown.append(state.cache.nbytes - before)
    assert grown == [0] * 10 + [4 * 64 * 2 * 2 * 16 * 4, 0]


class LargestResult(TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not (func.is_view or func._schema.is_mutable):
            self.largest = max(self.largest, result.numel())
        return result


@pytest.mark.parametrize("memory", MEMORY)
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("name", ["llama", "mistral", "gemma4_text"])
def test_a_step_copies_no_history(name, attention, memory):
    model = zoo.tiny_model(name, window=200)
    model.set_attn_implementation(attention)
    cache = cachekit.prepare_cache(model, **MEMORY[memory])
    model(tokens(1, 300), cache=cache)
    with LargestResult() as mode:
        model(tokens(1, 1), cache=cache)
    assert mode.largest < 200 * 16  # less than one head's keys


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("name", ["mistral", "falcon_h1"])
def test_half_precision_is_as_near_to_float32_as_a_forward_without_cache(name, attention, dtype):
    model, ids = zoo.tiny_model(name), tokens(4, 40)
    model.set_attn_implementation(attention)
    exact = model(ids).logits[:, 20:]
    allowed = 1.5 * (model.to(dtype)(ids).logits[:, 20:] - exact).abs().mean()
    cache = cachekit.prepare_cache(model)
    found = torch.cat([model(step, cache=cache).logits for step in ids.split([20] + [1] * 20, 1)], 1)
    assert (found[:, 20:] - exact).abs().mean() < allowed


def test_attention_weights_come_in_token_order():
    model, ids = zoo.tiny_model("mistral"), tokens(1, 21)
    model.set_attn_implementation("eager")
    cache = cachekit.prepare_cache(model)
    model(ids[:, :20], cache=cache)
    found = model(ids[:, 20:], cache=cache, output_attentions=True).attentions[-1]
    close(found, model(ids, output_attentions=True).attentions[-1][:, :, -1:, -8:], 1e-5)


def test_gradients_reach_the_keys_of_the_running_forward():
    model, ids = zoo.tiny_model("mistral"), tokens(1, 12)
    weight = model.model.layers[0].self_attn.k_proj.weight
    with torch.enable_grad():
        (found,) = torch.autograd.grad(model(ids, cache=cachekit.prepare_cache(model)).logits.sum(), weight)
        (expected,) = torch.autograd.grad(model(ids, use_cache=False).logits.sum(), weight)
    close(found, expected)


def test_a_model_that_scans_only_from_zero_takes_one_token_at_a_time():
    model, ids = tiny("zamba"), tokens(1, 20)
    state = cachekit.prefill(model, ids[:, :10], prefill_chunk_size=4)
    with pytest.raises(CacheError, match="one token a call"):
        model(ids[:, 10:], cache=state.cache)
    state.extend(ids[:, 10:])
    close(state.logits, oracle(model, ids))
