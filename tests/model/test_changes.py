"""A model that changes while a store or a state is in use."""

import warnings

import pytest
import torch

import cachekit
from cachekit import CacheError
from cachekit.model.digests import _on_a_device, digest, word_sums
from tests import zoo
from tests.helpers import assert_right, close, forwards, lora, oracle, tokens

IDS = tokens(1, 20)


def swap_rows(model):
    weight = model.model.embed_tokens.weight.data
    weight[[int(IDS[0, 5]), 1]] = weight[[1, int(IDS[0, 5])]]


WEIGHTS = {
    "a row": lambda model: model.model.embed_tokens.weight.data[IDS[0, 5]].zero_(),
    "one value": lambda model: model.model.layers[0].self_attn.v_proj.weight.data[7, 9].add_(1),
    "two rows swapped": swap_rows,
}
SETTINGS = {
    "a buffer": lambda model: model.model.rotary_emb.inv_freq.data[3].mul_(5),
    "an attribute": lambda model: setattr(model.model.layers[0].self_attn, "scaling", 1.0),
    "an activation": lambda model: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.Tanh()),
    "the config": lambda model: setattr(model.config, "is_causal", False),
}


@pytest.mark.parametrize("edit", [*WEIGHTS, *SETTINGS])
def test_any_edit_is_a_miss(edit):
    model, store = zoo.tiny_model("llama"), cachekit.PrefixCache(10**8)
    before = store.prefill(model, IDS).logits
    (WEIGHTS | SETTINGS)[edit](model)
    assert_right(model, state := store.prefill(model, IDS))
    assert store.hits == 0 and (state.logits - before).abs().max() > 1e-3


@pytest.mark.parametrize("edit", WEIGHTS)
@pytest.mark.filterwarnings("ignore:The model's weights")
def test_stale_keys_are_neither_saved_nor_matched(edit, tmp_path):
    model = zoo.tiny_model("llama")
    state = cachekit.prefill(model, IDS)
    WEIGHTS[edit](model)
    with pytest.raises(CacheError, match="changed after this state was made"):
        state.save(tmp_path / "state")
    with pytest.raises(CacheError, match="before the weights"):
        cachekit.prefill(model, IDS, cache=state.cache)


def test_the_sums_for_weights_on_a_device_show_edits_and_swaps():
    weight = torch.randn(3 * 2048 + 5, generator=torch.Generator().manual_seed(0))
    seen = [torch.cat(word_sums(weight.view(torch.uint8))).tolist()]
    for first, second in [(0, 1), (0, 2), (0, 2048), (6144, 6148)]:
        (other := weight.clone())[[first, second]] = weight[[second, first]]
        seen.append(torch.cat(word_sums(other.view(torch.uint8))).tolist())
    assert (
        len(set(map(tuple, seen))) == 5 and sum(map(len, word_sums(weight[1:].view(torch.uint8)))) < weight.nbytes / 2
    )


def test_one_copy_from_a_device_gives_each_tensor_the_digest_of_its_own_sums():
    """The store's folders are named by these."""
    tensors = dict(enumerate([torch.randn(70, 100), torch.randn(5).bfloat16(), torch.zeros(0), torch.randn(4096)]))
    sums = {key: torch.cat(word_sums(own.flatten().view(torch.uint8))) for key, own in tensors.items()}
    assert _on_a_device(tensors) == {key: digest(own) for key, own in sums.items()}


@pytest.mark.parametrize("device", ["cpu", "cuda", "mps", "xpu"])
def test_a_prefix_does_not_cross_a_change_of_autocast(device):
    model, store = zoo.tiny_model("llama"), cachekit.PrefixCache(10**8)
    store.prefill(model, IDS)
    torch.set_autocast_enabled(device, True)
    try:
        store.prefill(model, IDS)
    finally:
        torch.set_autocast_enabled(device, False)
    assert store.hits == 0


def optimize(model):
    with torch.enable_grad():
        model(IDS, labels=IDS).loss.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()


def optimize_through_data(model):
    for weight in model.parameters():
        weight.data.mul_(0.9 if weight.requires_grad else 1)


@pytest.mark.parametrize(
    "change",
    [
        optimize,
        optimize_through_data,
        lambda model: model.set_adapter("b"),
        lambda model: model.disable_adapter_layers(),
    ],
)
def test_a_live_state_goes_on_with_one_warning(change):
    model = lora()
    state = cachekit.prefill(model, IDS)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        state.step([4])
        assert not caught
        cache = state.fork().cache
        change(model)
        state.step([5])
        close(state.logits, model(input_ids=torch.tensor([[5]]), cache=cache).logits[:, -1])
        optimize_through_data(model)
        list(cachekit.decode(state, max_new_tokens=3))
    assert ["keeps its old keys" in str(warning.message) for warning in caught] == [True]


@pytest.mark.filterwarnings("ignore:The model's weights")
def test_the_last_token_keeps_the_adapter_that_it_was_yielded_under():
    model = lora()
    list(cachekit.decode(state := cachekit.prefill(model, IDS), max_new_tokens=3))
    expected = oracle(model, state.tokens)
    with model.disable_adapter():
        close(state.logits, expected)


@pytest.mark.parametrize("name", ["llama", "mamba2"])
def test_the_last_token_keeps_a_hook_that_has_gone_since(name):
    model = zoo.tiny_model(name)
    layer = next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))[1]
    with layer.register_forward_hook(lambda module, args, output: output + 1):
        list(cachekit.decode(state := cachekit.prefill(model, IDS), max_new_tokens=3))
        expected = oracle(model, state.tokens)
    with forwards(model) as seen:
        close(state.logits, expected)
    assert not seen
    with pytest.warns(UserWarning, match="hooks have changed"):
        state.rewind(10)


@pytest.mark.filterwarnings("error")
def test_steering_each_reply_to_one_prompt_is_right_and_quiet():
    model = zoo.tiny_model("llama")
    state = cachekit.prefill(model, IDS)
    for strength in (1, 2):
        state.rewind(20)
        twin = cachekit.prefill(model, IDS)
        with model.model.layers[0].register_forward_hook(lambda module, args, output, by=strength: output + by):
            for each in (state, twin):
                list(cachekit.decode(each, max_new_tokens=3))
        close(state.logits, twin.logits)
