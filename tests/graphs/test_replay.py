import copy
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
import transformers

import cachekit
from cachekit.graphs import capture, replay, stepper
from cachekit.patching.stand_in import StandIn
from tests import zoo
from tests.api.test_rolling import predicted
from tests.graphs.attributes import ATTRIBUTE_CHANGES, with_attributes
from tests.graphs.stand_in import capturable
from tests.helpers import (
    FIVE,
    GROWING,
    KINDS,
    LOGITS,
    MEMORY,
    Counting,
    assert_as_near_as,
    assert_right,
    close,
    forwards,
    left_padded,
    logits_along,
    lora,
    options_for,
    oracle,
    served,
    set_up,
    tiny,
    tokens,
    watching,
)
from tests.masked import assert_masked, choices

pytestmark = pytest.mark.filterwarnings("error:cachekit")


def steps(state, count):
    for token in tokens(count, len(state.tokens), seed=count):
        state.step(token)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind[0] not in GROWING], ids="-".join)
def test_one_capture_replays_across_windows_blocks_and_rewinds(device, kind):
    model, options, tolerance = set_up(kind)
    model = capturable(model)
    state = cachekit.prefill(model, tokens(2, 40), left_padded(40, 0, 7), **options)
    steps(state, 25)
    assert (device.captures, device.replays) == (1, 24)
    assert_right(model, state, tolerance)
    state.rewind(50)
    state.select([1, 0])
    state.extend(tokens(2, 3))
    steps(state, 3)
    assert_right(model, state, tolerance)
    assert device.replays >= 26


@pytest.mark.parametrize("memory", ["growing", "packed"])
def test_compressed_states_share_a_graph_of_their_own(device, memory):
    model = capturable(tiny("gemma2"))
    steps(cachekit.prefill(model, tokens(1, 9), **MEMORY[memory]), 3)
    for length in (60, 90):
        state = cachekit.prefill(model, tokens(1, length), **options_for(memory))
        with choices() as kept:
            state.compress(0.5)
        before = device.replays
        steps(state, 20)
        assert device.captures == 2 and device.replays - before >= 19
        assert_masked(model, state, kept)


def test_a_rolling_context_keeps_its_graph_and_its_tokens(device):
    model, options = capturable(tiny("llama")), {"max_new_tokens": 40, "eos_token_id": None}
    state = cachekit.prefill(model, tokens(1, 9), cache_config={"rolling_length": 16})
    new = [int(token) for token in cachekit.decode(state, **options)]
    with served():
        result = model.generate(tokens(1, 9), cache_config={"rolling_length": 16}, **options, **LOGITS)
    assert device.captures == 1 and device.replays > 60 and result.sequences[0, 9:].tolist() == new
    close(torch.cat(result.logits), predicted(model, tokens(1, 9)[0].tolist(), new, length=16))
    assert_right(model, state)


def test_a_ready_replay_repeats_no_decision_until_something_changes(device):
    steps(state := cachekit.prefill(model := tiny("llama"), tokens(2, 9)), 3)
    with mock.patch.object(stepper, "steps_for", wraps=stepper.steps_for) as decided:
        steps(state, 5)
        assert decided.call_count == 0
        state.select([1])
        steps(state, 5)
        assert decided.call_count == 3  # to capture, to check, and to find it checked
    assert_right(model, state)


def test_logits_that_a_replay_gave_outlast_the_next(device):
    model, ids, kept = tiny("llama"), tokens(1, 9), []
    steps(state := cachekit.prefill(model, ids), 3)
    twin = state.fork()  # shares the logits of the third step
    steps(state, 2)
    assert device.replays == 4
    assert_right(model, twin)
    update = model._update_model_kwargs_for_generation

    def keep(outputs, *args, **kwargs):
        kept.append(outputs.logits)  # as the loop gets them, before it makes a copy
        return update(outputs, *args, **kwargs)

    with served(), mock.patch.object(StandIn, "_update_model_kwargs_for_generation", staticmethod(keep), create=True):
        sequences = model.generate(ids, max_new_tokens=6)
    close(torch.cat(kept, 1), model(sequences[:, :-1], use_cache=False).logits[:, 8:])


def scaled(model):
    model.model.norm.weight.data = model.model.norm.weight * 2


def replaced(model):
    model.lm_head = torch.nn.Linear(64, 128)
    model.eval()


@pytest.mark.parametrize("change", [scaled, replaced])
def test_a_graph_is_dropped_when_weights_are_replaced(recorded, change):
    model = zoo.tiny_model("llama")
    steps(state := cachekit.prefill(model, tokens(1, 9)), 3)
    change(model)
    with pytest.warns(UserWarning, match="weights or adapter changed"):
        steps(state, 3)
    assert len(recorded) == 2
    assert_right(model, state)


def test_a_hook_is_replayed_around_and_a_replaced_forward_is_not(device):
    model, seen = zoo.tiny_model("llama"), []
    steps(state := cachekit.prefill(model, tokens(1, 9)), 3)
    with model.model.layers[1].register_forward_hook(lambda *args: seen.append(1)):
        steps(state, 2)
    forward = model.lm_head.forward
    with mock.patch.object(model.lm_head, "forward", lambda hidden: seen.append(1) or forward(hidden)):
        steps(state, 2)
    assert len(seen) == 4 and state.inner.engine.tally.replayed == 3
    with torch.enable_grad():  # a state records no gradient, so only a bare call can need one
        assert model(tokens(1, 1), cache=state.fork().cache).logits.requires_grad


@pytest.mark.parametrize(("name", "captures"), [("gemma2", 2), ("llama4_text", 4)])
def test_states_share_a_graph_and_only_one_with_masks_is_captured_again_as_it_grows(device, name, captures):
    model = capturable(tiny(name))
    steps(state := cachekit.prefill(model, tokens(1, 508)), 8)
    steps(twin := state.fork(2), 3)
    steps(state, 1)
    steps(other := cachekit.prefill(model, tokens(2, 30)).fork(1), 3)
    replays = device.replays
    steps(another := cachekit.prefill(model, tokens(2, 9)), 3)
    assert device.captures == captures and device.replays == replays + 3
    for each in (state, twin, other, another):
        assert_right(model, each)


def test_training_mode_replays_and_follows_the_optimizer(device):
    model = zoo.tiny_model("llama").train()
    for _ in range(2):
        steps(state := cachekit.prefill(model, tokens(2, 9)), 4)
        assert_right(model, state)
        for weight in model.parameters():
            weight.mul_(1.1)
    assert (device.captures, device.replays) == (1, 7)


class Noisy(torch.nn.RReLU):
    __module__ = "torch.nn"  # not foreign, and with no dropout rate to see


@pytest.mark.parametrize(
    "layer", [torch.nn.Dropout(0.5), Noisy(), torch.nn.BatchNorm1d(1)], ids=["dropout", "noise", "statistics"]
)
def test_training_mode_that_changes_a_step_is_not_replayed(device, layer):
    found = []
    for compile in (None, False):
        state = cachekit.prefill(model := zoo.tiny_model("llama"), tokens(2, 9), compile=compile)
        model.model.norm = torch.nn.Sequential(model.model.norm, own := copy.deepcopy(layer))
        torch.manual_seed(0)
        with pytest.warns(UserWarning, match="weights or adapter changed") if list(own.parameters()) else nullcontext():
            steps(state, 4)
        found.append([state.logits, torch.rand(1), *list(own.buffers())[:2]])
    assert device.captures == 0 and all(map(torch.equal, *found))


def test_lora_replays_and_each_adapter_has_its_graph(device):
    model = lora()
    for adapter in "ab":
        model.set_adapter(adapter)
        steps(state := cachekit.prefill(model, tokens(2, 9)), 4)
        assert_right(model, state)
    assert (device.captures, device.replays) == (2, 6)


class Speaker(transformers.LlamaForCausalLM):
    """Adds an embedding for its place to each token's, as text-to-speech models do."""

    def prepare_inputs_for_generation(self, *args, **kwargs):
        inputs = super().prepare_inputs_for_generation(*args, **kwargs)
        embed = self.get_input_embeddings()
        return {
            **inputs,
            "input_ids": None,
            "inputs_embeds": embed(inputs["input_ids"]) + embed(inputs["position_ids"]),
        }


def test_steps_that_feed_embeddings_replay(device):
    model, ids, mask = zoo.tiny_model("llama"), tokens(2, 9), left_padded(9, 0, 4)
    model.__class__ = Speaker
    expected, state = model.generate(ids, attention_mask=mask, **FIVE), cachekit.prefill(model, ids, mask)
    close(torch.stack(state.generate(**FIVE).logits), torch.stack(expected.logits))
    assert (device.captures, device.replays) == (1, 3)
    list(cachekit.decode(state, max_new_tokens=4))
    close(state.logits, expected.logits[-1])
    assert (device.captures, device.replays) == (1, 7)


def test_a_step_with_a_mask_of_the_models_own_is_not_replayed(device):
    model, ids = zoo.tiny_model("llama"), tokens(1, 9)
    prepare = model.prepare_inputs_for_generation

    def hiding(ids, **kwargs):
        return {**prepare(ids, **kwargs), "attention_mask": (torch.arange(ids.shape[1]) != 3)[None].long()}

    model.prepare_inputs_for_generation = hiding
    list(cachekit.decode(state := cachekit.prefill(model, ids), max_new_tokens=4))
    close(state.logits, model.generate(ids, **FIVE).logits[-1])
    assert device.captures == 0


@pytest.mark.parametrize("kind", [("sliding", "growing"), ("full", "packed"), ("full", "static")], ids="-".join)
def test_drafts_of_any_length_share_three_graphs(device, kind):
    model, options, tolerance = set_up(kind)
    cache = (state := cachekit.prefill(model, ids := tokens(1, 30), **options)).cache
    for new in [*range(1, 17), 3, 9, 1]:
        ids, own = torch.cat([ids, tokens(1, new, new)], 1), state.inner.engine.stepper
        eager = partial(lambda given: model(given, cache=cache).logits, ids[:, -new:])
        logits = own.run(cache, ids[:, -new:], torch.arange(ids.shape[1])[None, -new:], [0], None, eager)
        close(logits[0], logits_along(model, ids[0], ids.shape[1] - new), tolerance)
    assert (device.captures, device.replays) == (3, 16)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model.model.layers[1].self_attn, "scaling", 2.0),
        lambda model: setattr(model.config, "final_logit_softcapping", 0.5),
        lambda model: setattr(model.model.rotary_emb, "attention_scaling", 2.0),
    ],
    ids=["module", "config", "rotary"],
)
def test_a_graph_does_not_outlive_a_changed_number(recorded, change):
    model = zoo.tiny_model("gemma2")
    steps(cachekit.prefill(model, tokens(1, 9)), 3)
    change(model)
    steps(state := cachekit.prefill(model, tokens(1, 9)), 3)
    assert len(recorded) == 2
    assert_right(model, state)


@pytest.mark.parametrize("change", ATTRIBUTE_CHANGES)
def test_a_graph_does_not_outlive_any_other_attribute(recorded, monkeypatch, change):
    model = with_attributes(monkeypatch)
    steps(cachekit.prefill(model, tokens(1, 9)), 3)
    ATTRIBUTE_CHANGES[change](model.model.layers[2].mlp)
    for _ in range(2):
        steps(state := cachekit.prefill(model, tokens(1, 9)), 3)
        assert_right(model, state)
    assert len(recorded) == 2


@pytest.mark.parametrize(
    ("scale", "captures"), [(lambda n: 1 + (n > 14), 2), (lambda n: n / 4, 4)], ids=["once", "ever"]
)
def test_an_override_that_sets_a_number_is_followed(recorded, scale, captures):
    model, ids = zoo.tiny_model("llama"), tokens(1, 9)
    prepare = model.prepare_inputs_for_generation

    def scaling(ids, position_ids=None, **kwargs):
        model.model.layers[1].self_attn.scaling = scale(ids.shape[1])
        return prepare(ids, position_ids=position_ids, **kwargs)

    model.prepare_inputs_for_generation = scaling
    list(cachekit.decode(state := cachekit.prefill(model, ids), max_new_tokens=10))
    close(state.logits, model.generate(ids, **{**FIVE, "max_new_tokens": 11}).logits[-1])
    assert len(recorded) == captures


def test_autocast_replays(device):
    model = zoo.tiny_model("llama")
    with torch.autocast("cpu"):
        steps(state := cachekit.prefill(model, tokens(2, 9)), 4)
        found, plain = state.logits, oracle(model, state.tokens)
    assert_as_near_as(found, plain, oracle(model, state.tokens))
    assert device.replays == 3


@pytest.mark.parametrize("memory", ["growing", "packed"])
def test_a_check_that_has_passed_is_not_repeated_in_another_process(device, memory):
    counts = []
    for seed, options in enumerate([{}, {}, {"rms_norm_eps": 0.1}]):
        model = zoo.tiny_model("llama", seed=seed, **options)
        state = cachekit.prefill(model, tokens(1, 9), **options_for(memory))
        with forwards(model) as seen:
            steps(state, 3)
        assert_right(model, state)
        counts.append(len(seen))
    assert counts == [8, 2, 8]  # a capture takes two


def test_a_step_that_counts_in_python_is_caught_by_its_first_replay(device):
    model = zoo.tiny_model("llama")
    state = cachekit.prefill(model, tokens(1, 9))
    with (
        watching(model.lm_head, after=lambda logits: logits.mul_(state.length)),
        pytest.warns(UserWarning, match="cannot replay .* differ from one step to the next") as caught,
    ):
        steps(state, 5)
    assert len(caught) == 1 and device.replays == 0
    close(state.logits / 13, oracle(tiny("llama"), state.tokens))


def test_a_failed_capture_warns_once_and_decoding_goes_on(device):
    model = zoo.tiny_model("falcon_h1")
    state = cachekit.prefill(model, tokens(1, 9))
    with (
        watching(model.lm_head, after=lambda logits: logits.sum().item()),
        pytest.warns(UserWarning, match="not permitted when stream is capturing") as caught,
    ):
        steps(state, 4)
    assert len(caught) == 1
    assert_right(model, state)


@pytest.mark.parametrize("options", [{"compile": False}, {"disable_compile": True}])
def test_replay_can_be_turned_off(device, options):
    steps(cachekit.prefill(tiny("llama"), tokens(1, 9), **options), 3)
    assert device.captures == 0


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"prompt_lookup_num_tokens": 3}])
def test_patched_generate_replays(device, options):
    model, ids = tiny("gemma2"), tokens(1, 6).repeat(1, 3)
    expected = model.generate(ids, max_new_tokens=25, **options)
    with served():
        assert torch.equal(model.generate(ids, max_new_tokens=25, **options), expected)
    assert device.replays > 5 and device.captures <= 2


def test_the_compiled_step_is_what_gets_captured(monkeypatch):
    monkeypatch.setitem(capture.CAPTURERS, "cpu", lambda action, device: action)  # no mode can watch compiled code
    model, compiler = zoo.tiny_model("falcon_h1"), Counting()
    steps(state := cachekit.prefill(model, tokens(2, 9), compile_config=compiler.config), 6)
    assert len(compiler.graphs) == 1 and compiler.runs == 5
    assert [own.verdict.passed for own in replay.replays_of(model).values()] == [True]
    assert_right(model, state)
