"""Hooks, replaced forwards and classes from outside transformers: the model sees what stock would show it."""

import functools
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
from accelerate import cpu_offload
from accelerate.hooks import AlignDevicesHook, ModelHook, add_hook_to_module, remove_hook_from_module
from transformers import DynamicCache
from transformers.models.llama import modeling_llama

import cachekit
from tests import zoo
from tests.helpers import (
    FIVE,
    MEMORY,
    as_stock,
    assert_right,
    close,
    fed,
    forwards,
    left_padded,
    oracle,
    served,
    steer,
    tokens,
)

SAME_ROWS = tokens(1, 131).repeat(4, 1)  # more than a chunk


def steered(forward):
    @functools.wraps(forward)  # so that its name and module are transformers'
    def wrapper(*args, **kwargs):
        return steer(None, args, forward(*args, **kwargs))

    return wrapper


class Steering(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, hidden):
        return steer(None, (), self.inner(hidden))


class SteeredMLP(modeling_llama.LlamaMLP):
    forward = steered(modeling_llama.LlamaMLP.forward)


class AccelerateHook(ModelHook):
    def post_forward(self, module, output):
        return steer(module, (), output)


@contextmanager
def through_accelerate(layer, hook):
    add_hook_to_module(layer.mlp, hook)
    yield
    remove_hook_from_module(layer.mlp)


@contextmanager
def under_accelerate(layer):
    with (
        through_accelerate(layer, AlignDevicesHook("cpu")),
        swapped(layer.mlp, "_old_forward", steered(layer.mlp._old_forward)),
    ):
        yield


@contextmanager
def swapped(owner, name, value):
    old = getattr(owner, name)
    setattr(owner, name, value)
    yield
    setattr(owner, name, old)


# Each takes a decoder layer, and steers it within a block.
WAYS = {
    "hook": lambda layer: layer.register_forward_hook(steer),
    "pre-hook": lambda layer: layer.mlp.register_forward_pre_hook(lambda module, args: steer(module, (), args[0])),
    "global hook": lambda layer: torch.nn.modules.module.register_module_forward_hook(
        lambda module, *rest: steer(module, *rest) if module is layer else None
    ),
    "forward": lambda layer: swapped(layer.mlp, "forward", steered(layer.mlp.forward)),
    "class's forward": lambda layer: swapped(type(layer.mlp), "forward", steered(type(layer.mlp).forward)),
    "subclass": lambda layer: swapped(layer.mlp, "__class__", SteeredMLP),
    "wrapper": lambda layer: swapped(layer, "mlp", Steering(layer.mlp)),
    "accelerate's hook class": lambda layer: through_accelerate(layer, AccelerateHook()),
    "under accelerate": under_accelerate,
}
every_way = pytest.mark.parametrize("way", WAYS)


@pytest.fixture
def model():
    return zoo.tiny_model("llama", num_hidden_layers=2)


@every_way
def test_generate_and_a_state_feed_the_prompt_as_stock_does(model, way):
    with WAYS[way](model.model.layers[0]):
        call = as_stock(lambda: model.generate(SAME_ROWS, **FIVE))
        close(cachekit.prefill(model, SAME_ROWS).logits, model(SAME_ROWS).logits[:, -1])
    assert call.served and not call.reused and call.replayed == 4 * (way in ("hook", "pre-hook"))
    assert as_stock(lambda: model.generate(SAME_ROWS[:, :9], **FIVE)).served


@every_way
@pytest.mark.filterwarnings("ignore:The prefix store was skipped")
def test_nothing_is_reused_when_it_comes_or_goes(model, way):
    store, ids, other = cachekit.PrefixCache(10**8), tokens(1, 20), tokens(1, 20, seed=1)
    for scope in (store.scope("one"), nullcontext()):
        with scope:
            with WAYS[way](model.model.layers[0]):
                as_stock(lambda: model.generate(ids, **FIVE), prefix_cache=store)
            assert_right(model, store.prefill(model, ids))
            assert_right(model, store.prefill(model, other))
            with WAYS[way](model.model.layers[0]):
                assert_right(model, store.prefill(model, other))
        assert store.hits == 0


@every_way
def test_the_last_token_is_fed_as_if_when_it_was_yielded(model, way):
    state = cachekit.prefill(model, tokens(1, 9))
    list(cachekit.decode(state, max_new_tokens=3))
    expected, seen = oracle(model, state.tokens), []
    with (
        mock.patch(f"{__name__}.steer", lambda module, args, output: seen.append(1) or -output),
        WAYS[way](model.model.layers[0]),
    ):
        found = state.logits
    close(found, expected)
    assert not seen


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"do_sample": True, "num_return_sequences": 2}])
@pytest.mark.parametrize("name", ["llama", "mistral", "falcon_h1"])
def test_on_cachekits_cache_a_hook_sees_stocks_forwards(name, options):
    model, ids, seen = zoo.tiny_model(name, num_hidden_layers=2), SAME_ROWS[:2].repeat(1, 2), []

    def record(module, args, kwargs):
        seen.append({key: value.tolist() for key, value in kwargs.items() if isinstance(value, torch.Tensor)})

    def call():
        ours = {"cache": cachekit.prepare_cache(model)} if seen else {}
        return model.generate(ids, attention_mask=left_padded(262, 0, 5), **ours, **FIVE, **options)

    with model.model.layers[0].register_forward_hook(steer), model.register_forward_pre_hook(record, with_kwargs=True):
        assert as_stock(call).served
    assert seen[:5] == seen[5:]


def test_a_hook_does_not_cost_a_call_its_quantized_cache(model):
    with model.model.layers[0].register_forward_hook(steer), served():
        found = model.generate(SAME_ROWS, **MEMORY["packed"], **FIVE)
        close(found.logits[0], model(SAME_ROWS).logits[:, -1])
    assert "8-bit keys" in repr(found.cache.plan)


def test_a_scope_vouches_for_hooks(model):
    store, ids = cachekit.PrefixCache(10**8), tokens(1, 30)

    def run(length, rows=1):
        with model.model.layers[0].register_forward_hook(lambda module, args, output: output + 1):
            return as_stock(lambda: model.generate(ids[:, :length].repeat(rows, 1), **FIVE), prefix_cache=store)

    assert [run(20).reused for _ in range(2)] == [0, 0]
    with store.scope("plus one"):
        assert [run(length).reused for length in (20, 30)] == [0, 20]
        assert not run(30, rows=2).reused
    with pytest.warns(UserWarning, match="store was skipped"), model.register_forward_hook(lambda *args: None):
        store.prefill(model, ids)


def test_a_hook_that_comes_during_a_call_keeps_its_result_out_of_the_store(model):
    store, handles = cachekit.PrefixCache(10**8), []

    def toggle(ids, scores):
        if handles:
            handles.pop().remove()
        elif ids.shape[1] < 22:
            handles.append(model.model.layers[0].register_forward_hook(lambda module, args, output: -output))
        return scores

    with served(prefix_cache=store):
        sequences = model.generate(tokens(1, 20), logits_processor=[toggle], max_new_tokens=6)
    assert_right(model, store.prefill(model, sequences))


def test_known_code_is_served(model):
    class Named(type(model)):
        def __init__(self, config):
            super().__init__(config)

        def describe(self):
            return "no part of a forward"

    model.__class__ = Named
    model(tokens(1, 3), output_hidden_states=True)  # leaves hooks behind
    model.enable_input_require_grads()
    model.gradient_checkpointing_enable()
    add_hook_to_module(model.model.layers[0], AlignDevicesHook("cpu"))
    with forwards(model) as seen:
        assert as_stock(lambda: model.generate(SAME_ROWS, **FIVE)).served
    assert fed(seen) == (4 * 131 + 16) + (131 + 16)


def test_mixed_precision_in_training_mode_is_served_as_in_a_trainer(model):
    from accelerate.utils import convert_outputs_to_fp32

    forward = convert_outputs_to_fp32(torch.autocast("cpu", enabled=False)(type(model).forward))
    model.train().forward = forward.__get__(model)
    assert as_stock(lambda: model.generate(SAME_ROWS, do_sample=True, **FIVE)).reused == 3 * 131


@pytest.mark.parametrize("how", ["asked", "fsdp"])
def test_ranks_in_step_run_stocks_forwards(model, how, monkeypatch):
    from transformers.generation import utils

    monkeypatch.setattr(torch.distributed, "all_reduce", lambda *args, **kwargs: None)
    if how == "fsdp":
        monkeypatch.setattr(utils, "is_fsdp_managed_module", lambda module: True)
        monkeypatch.setattr(utils, "_get_torch_distributed_world_size", lambda: 2)
    options = {"synced_gpus": True} if how == "asked" else {}
    with forwards(model) as seen:
        call = as_stock(lambda: model.generate(SAME_ROWS, **options, **FIVE), prefix_cache=cachekit.PrefixCache(10**8))
    assert seen[:5] == seen[5:] and "synced_gpus" in call.reason


@pytest.mark.parametrize("hooked_first", [False, True])
def test_a_warm_cache_starts_anew_when_a_hook_comes_or_goes_unless_the_prompt_continues_it(model, hooked_first):
    def turns(cache, again):
        ids = tokens(1, 20)
        for hooked in (hooked_first, not hooked_first):
            with model.model.layers[0].register_forward_hook(steer) if hooked else nullcontext():
                result = model.generate(ids, cache=cache, **FIVE)
            ids = ids if again else torch.cat([result.sequences, tokens(1, 9, seed=1)], 1)
        return torch.stack(result.logits)

    for again in (True, False):
        expected = turns(None if again else DynamicCache(config=model.config), again)
        with served():
            close(turns(cachekit.prepare_cache(model), again), expected)


def test_dropout_differs_between_equal_rows_and_calls():
    model, store = zoo.tiny_model("llama", attention_dropout=0.3).train(), cachekit.PrefixCache(10**8)
    for _ in range(2):
        for call in (
            lambda: model.generate(SAME_ROWS, **FIVE),
            lambda: model.generate(SAME_ROWS[:1], do_sample=True, num_return_sequences=2, **FIVE),
        ):
            report = as_stock(call, prefix_cache=store)
            assert report.served and not report.reused


def test_the_forward_that_trl_adds_is_served_and_hides_nothing_beneath_it(model):
    scope = {"__name__": "trl.trainer.utils"}
    exec(TRL_FORWARD, scope)
    with mock.patch.object(model, "forward", model.forward):
        scope["add_fused_lm_head"](model)
        assert as_stock(lambda: model.generate(SAME_ROWS, **FIVE)).served
        list(cachekit.decode(state := cachekit.prefill(model, tokens(1, 9)), max_new_tokens=2))
        with model.lm_head.register_forward_hook(lambda module, args, output: -output):
            found = state.logits
        close(found, oracle(model, state.tokens))
    forward = model.forward
    with mock.patch.object(model, "forward", functools.wraps(forward)(lambda **kwargs: forward(**kwargs))):
        scope["add_fused_lm_head"](model)
        assert "a replaced forward" in as_stock(lambda: model.generate(SAME_ROWS, **FIVE)).reason


# The shape of TRL's wrapper. tests/patching/trl_rollouts.py runs the real one.
TRL_FORWARD = """
import functools, types
def add_fused_lm_head(model):
    original_forward = model.forward
    @functools.wraps(type(model).forward)
    def _fused_forward(self, *args, **kwargs):
        return original_forward(*args, **kwargs)
    model.forward = types.MethodType(_fused_forward, model)
"""


def test_an_edit_of_an_offloaded_weight_is_a_miss(model):
    store, ids = cachekit.PrefixCache(10**8), tokens(1, 20)
    cpu_offload(model, "cpu")
    for _ in range(2):
        store.prefill(model, ids)
    model.model.layers[0].self_attn.v_proj._hf_hook.weights_map["weight"].mul_(2)
    assert_right(model, store.prefill(model, ids))
    assert store.hits == 1
