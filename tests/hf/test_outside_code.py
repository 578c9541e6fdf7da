"""Other people's code at the cache: it assigns, edits, keeps, pickles and differentiates what the layers hold."""

import copy
import io
from contextlib import nullcontext

import pytest
import torch
from transformers import DynamicCache

import cachekit
from cachekit import CacheError
from tests import rounding, zoo
from tests.helpers import (
    FIVE,
    MEMORY,
    assert_right,
    assert_twins_agree,
    close,
    every_kind,
    left_padded,
    oracle,
    served,
    set_up,
    tiny,
    tokens,
    watching,
)


def both(model, run, memory="growing"):
    """The results of `run` on transformers' cache and on ours."""
    return run(DynamicCache(config=model.config)), run(cachekit.prepare_cache(model, **MEMORY[memory]))


def assert_as_on_stock(model, run, memory, tolerance=1e-3, steps=1):
    """Beside a packed cache, transformers' sees the same rounded past."""
    ours, stock = cachekit.prepare_cache(model, **MEMORY[memory]), DynamicCache(config=model.config)
    found, expected, was_rounded = rounding.twins(run, ours, stock, steps)
    close(found, expected, tolerance)
    assert was_rounded == (memory == "packed")
    return found


@pytest.mark.parametrize("memory", ["growing", "static", "packed"])
@pytest.mark.parametrize("patched", [nullcontext, cachekit.patch])
def test_a_hook_may_evict_tokens_in_the_middle_of_a_forward(memory, patched):
    model = zoo.tiny_model("llama")

    def evict(module, args, kwargs, output):
        if kwargs["hidden_states"].shape[1] > 1:
            layer = kwargs["cache"].layers[module.layer_idx]
            assert layer.device == torch.device("cpu")
            layer.keys, layer.values = layer.keys[:, :, ::2], layer.values[:, :, ::2]

    def run(cache):
        logits = torch.stack(model.generate(tokens(2, 40), cache=cache, **FIVE).logits)
        assert cache.get_seq_length() == 24
        return logits[:2]

    for layer in model.model.layers:
        layer.self_attn.register_forward_hook(evict, with_kwargs=True)
    # The patch gives up its own prefill, and transformers' begins anew.
    with patched(), watching(model, lambda _, given: given["input_ids"].shape[1] > 1 and rounding.forwards.clear()):
        assert_as_on_stock(model, run, memory)
    with pytest.raises(CacheError, match="left 20 tokens in the cache, not 40"):
        cachekit.prefill(model, tokens(2, 40))


def test_a_hook_may_evict_tokens_in_each_step_of_a_served_call():
    model = zoo.tiny_model("llama")

    def evict(module, args, kwargs, output):
        for layer in kwargs["cache"].layers if kwargs["input_ids"].shape[1] == 1 else ():
            layer.keys, layer.values = layer.keys[:, :, -20:], layer.values[:, :, -20:]

    model.register_forward_hook(evict, with_kwargs=True)
    expected = model.generate(tokens(2, 40), **FIVE).logits
    with served():
        found = model.generate(tokens(2, 40), cache=cachekit.prepare_cache(model), **FIVE).logits
    close(torch.stack(found), torch.stack(expected))


@pytest.mark.parametrize("memory", ["growing", "packed"])
def test_what_is_written_into_padding_stays(memory):
    cache = cachekit.prefill(tiny("llama"), tokens(2, 40), left_padded(40, 0, 17), **MEMORY[memory]).cache
    for layer in cache.layers:
        layer.keys[1], layer.values[1] = layer.keys[0], layer.values[0]
    close(*tiny("llama")(torch.tensor([[5], [5]]), cache=cache).logits)


@pytest.mark.parametrize(("name", "memory"), [("llama", "growing"), ("mistral", "growing"), ("llama", "packed")])
def test_a_hook_that_writes_into_padding_moves_no_row_of_a_state(name, memory, tmp_path):
    model, ids, mask = zoo.tiny_model(name), tokens(2, 40), left_padded(40, 0, 35)

    def shift(module, args, kwargs, output):
        kwargs["cache"].layers[module.layer_idx].values.add_(0.05)

    def run(options, ids=ids, mask=mask):
        state = cachekit.prefill(model, ids, mask, **options)
        for token in tokens(3, 1):
            state.save(tmp_path / "state")
            state = cachekit.load(tmp_path / "state", model)
            state.step(token.expand(len(ids)))
        return state.logits[-1]

    model.model.layers[1].self_attn.register_forward_hook(shift, with_kwargs=True)
    if memory == "packed":
        assert_twins_agree(run, MEMORY[memory], {}, steps=2)  # each edit packs the layer again
    else:
        close(run({}), run({}, ids[1:, 35:], None))


EDITS = {
    "method": lambda layer: layer.values.mul_(0.9),
    "slice": lambda layer: layer.keys[:, :1, -3:].zero_(),
    "numpy": lambda layer: layer.values.numpy().__imul__(0.9),
    "assigned": lambda layer: setattr(layer, "values", layer.values * 0.9),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize(("name", "memory"), [("mistral", "growing"), ("gemma2", "static"), ("llama", "packed")])
def test_edits_stay(name, memory, edit):
    def run(cache, change=EDITS[edit]):
        for step in tokens(1, 40).split([20, *[1] * 20], 1):
            logits = tiny(name)(step, cache=cache).logits
            change(cache.layers[1])
        return logits

    found = assert_as_on_stock(tiny(name), run, memory, steps=4)  # each edit packs the layer again
    assert (found - run(cachekit.prepare_cache(tiny(name)), lambda layer: None)).abs().max() > 0.15


def test_an_edit_of_what_update_returned_stays():
    def run(cache):
        cache.update(*torch.ones(2, 1, 2, 5, 16), 0)[1].mul_(3)
        cache.update(*torch.ones(2, 1, 2, 1, 16), 0)[0][:, :, :2].zero_()
        return torch.stack([tensor.clone() for tensor in cache.update(*torch.ones(2, 1, 2, 1, 16), 0)])

    assert torch.equal(*both(tiny("llama"), run))


@every_kind
def test_kept_keys_stay_as_they_were_and_reading_them_is_no_write(kind):
    model, options, tolerance = set_up(kind)
    state = cachekit.prefill(model, tokens(2, 70), **options)
    kept = [tensor for keys, values, _ in state.cache for tensor in (keys, values) if tensor is not None]
    copies = [tensor.clone() for tensor in kept]
    state.extend(tokens(2, 9))
    assert_right(model, state, tolerance)
    state.cache.reorder_cache(torch.tensor([1, 1]))
    assert all(map(torch.equal, kept, copies))


def test_an_edit_ends_a_state_and_reaches_no_fork():
    state = cachekit.prefill(tiny("llama"), tokens(1, 70))
    twin = state.fork()
    state.cache.layers[2].keys[:, :, 3] = 0
    with pytest.raises(CacheError, match="changed from outside"):
        state.step([4])
    twin.step([4])
    assert_right(tiny("llama"), twin)


@every_kind
def test_a_refused_or_interrupted_call_on_its_cache_leaves_a_state_alive(kind):
    model, options, tolerance = set_up(kind)
    state = cachekit.prefill(model, tokens(1, 30), **{**options, "max_cache_len": 40})
    first = next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))[0]

    def interrupt(output):
        raise KeyboardInterrupt

    for call in (
        lambda ids: cachekit.prefill(model, ids, cache=state.cache),
        lambda ids: model(ids, cache=state.cache),
        lambda ids: model.generate(ids, cache=state.cache, max_new_tokens=2, num_beams=2),
    ):
        with cachekit.patch():
            with pytest.raises(CacheError, match="may hold 40 tokens"):
                call(tokens(1, 50, seed=1))
            with watching(first, after=interrupt), pytest.raises(KeyboardInterrupt):
                call(tokens(1, 3, seed=1))
        state.step([4])
        assert_right(model, state, tolerance)


@every_kind
def test_a_cache_can_be_pickled(kind):
    (model, options, tolerance), file = set_up(kind), io.BytesIO()
    with served() as patch:
        torch.save(model.generate(tokens(2, 70), **FIVE, **options), file)
        result = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        found = model.generate(result.sequences, attention_mask=result.sequences >= 0, cache=result.cache, **FIVE)
    close(found.logits[0], oracle(model, result.sequences), tolerance)
    assert patch.calls[1].computed == 2
    with pytest.raises(CacheError, match="another model"):
        cachekit.prefill(tiny("llama", seed=1), tokens(2, 9), cache=result.cache)


@pytest.mark.parametrize(("name", "memory"), [("llama", "growing"), ("mistral", "static"), ("deepseek_v3", "growing")])
def test_gradients_flow_through_earlier_forwards(name, memory):
    model, ids = tiny(name), tokens(2, 30)
    weights = list(model.model.layers[0].self_attn.parameters())

    def run(cache):
        with torch.enable_grad():
            model(ids[:, :20], cache=cache)
            cache.reorder_cache(torch.tensor([1, 0]))
            model(ids[:, 20:21], cache=cache)
            gradients = torch.autograd.grad(model(ids[:, 21:], cache=cache).logits.square().mean(), weights)
        return torch.cat([gradient.flatten() for gradient in gradients])

    expected, found = both(model, run, memory)
    close(found / expected.norm(), expected / expected.norm(), 1e-5)


@pytest.mark.filterwarnings("error:On a quantized")
@pytest.mark.parametrize("memory", ["growing", "packed"])
@pytest.mark.parametrize("retain", [False, True])
def test_backward_may_follow_each_forward(memory, retain):
    model, retain = tiny("llama"), retain and memory == "growing"
    weight = model.model.layers[0].self_attn.v_proj.weight

    def run(cache):
        for ids in tokens(1, 27).split(9, 1):
            with torch.enable_grad():
                loss = model(ids, cache=cache).logits.square().mean()
                (gradient,) = torch.autograd.grad(loss, weight, retain_graph=retain)
            for layer in cache.layers if isinstance(cache, DynamicCache) and not retain else ():
                layer.keys, layer.values = layer.keys.detach(), layer.values.detach()
        return gradient / gradient.norm()

    assert_as_on_stock(model, run, memory, 1e-5)


def test_a_quantized_cache_warns_that_gradients_stop():
    model, cache = tiny("llama"), cachekit.prepare_cache(tiny("llama"), **MEMORY["packed"])
    with torch.enable_grad():
        model(tokens(1, 20), cache=cache)
        with pytest.warns(UserWarning, match="gradients do not reach"):
            model(tokens(1, 2), cache=cache)


def test_record_past_can_be_set_on_an_indexed_layer():
    cache = cachekit.prefill(tiny("deepseek_v32"), tokens(1, 9)).cache
    cache.layers[0].record_past = True
    assert cache.is_recording_past(0)


def test_one_layer_may_be_copied_reordered_and_cropped_by_itself():
    def run(cache):
        tiny("llama")(tokens(2, 70), cache=cache)
        twin = copy.deepcopy(cache.layers[1])
        cache.layers[1].reorder_cache(torch.tensor([1, 0]))
        cache.layers[2].crop(-9)
        return torch.cat([twin.keys, *(layer.keys for layer in cache.layers)], 2)

    close(*both(tiny("llama"), run))


def swap(cache, other):
    cache.layers[0], cache.layers[1] = cache.layers[1], cache.layers[0]


def graft(cache, other):
    cache.layers[1] = copy.deepcopy(other.layers[1])


def put_back(cache, other):
    own = cache.layers[1]
    graft(cache, other)
    cache.crop(0)
    cache.layers[1] = own


def go_on_with_a_shallow_copy(cache, other):
    twin = copy.copy(cache)
    twin.layers = [copy.copy(layer) for layer in cache.layers]
    tiny("llama")(tokens(2, 4), cache=twin)


def edit_after_a_copy(cache, other):
    values = cache.layers[0].values
    for _ in range(2):
        copy.deepcopy(cache)
        values.mul_(0.5)


@pytest.mark.parametrize("change", [swap, graft, put_back, go_on_with_a_shallow_copy, edit_after_a_copy])
def test_layers_may_be_moved_and_copied(change):
    def run(cache):
        other = copy.deepcopy(cache)
        for seed, own in enumerate((cache, other)):
            tiny("llama")(tokens(2, 70, seed), cache=own)
        change(cache, other)
        cache.reorder_cache(torch.tensor([1, 0]))
        return torch.cat([tiny("llama")(tokens(2, 3), cache=own).logits for own in (cache, other)])

    close(*both(tiny("llama"), run))


def test_moving_its_layers_ends_a_state():
    swap((state := cachekit.prefill(tiny("llama"), tokens(1, 9))).cache, None)
    with pytest.raises(CacheError, match="changed from outside"):
        state.step([4])
