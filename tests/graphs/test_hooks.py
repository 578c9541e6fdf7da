"""Replays that are cut at hooks. Each case runs on stock and under the patch, and the hooks' own logs are compared."""

import copy
from contextlib import ExitStack

import pytest
import torch
from torch.nn.utils import prune

import cachekit
from cachekit.graphs.replay import replays_of
from tests import zoo
from tests.helpers import LOGITS, close, left_padded, served, tokens
from tests.shallow import shallow

pytestmark = pytest.mark.filterwarnings("error:cachekit")
STEPS = 6


def first(output):
    return output[0] if isinstance(output, tuple) else output


def collecting(model, log):
    """It keeps what it is given, with no copy."""
    for layer in model.model.layers:
        yield layer.register_forward_pre_hook(lambda module, args: log.append(args[0]))
        yield layer.register_forward_hook(lambda module, args, output: log.append(first(output)))
    yield model.lm_head.register_forward_hook(lambda module, args, output: log.extend([args[0], output]))


def counting(model, log):
    def hook(module, args, output):
        log.append(output.clone())
        return output + len(log) % 3

    yield model.model.layers[0].register_forward_hook(hook)
    yield model.model.layers[0].register_forward_hook(hook, prepend=True)


def editing_in_place(model, log):
    """The norm's input is also the residual."""
    layer = model.model.layers[1]
    yield layer.input_layernorm.register_forward_pre_hook(lambda module, args: log.append(args[0].mul_(2).clone()))
    yield layer.self_attn.q_proj.register_forward_hook(lambda module, args, output: args[0].data.add_(1) * 0 + output)


def replacing_an_input(model, log):
    """The residual must stay as it was."""
    norm = model.model.layers[1].input_layernorm
    yield norm.register_forward_pre_hook(lambda module, args: log.append(args[0]) or args[0].flip(-1))


def editing_what_it_kept(model, log):
    layer = model.model.layers[1]
    yield layer.register_forward_pre_hook(lambda module, args: log.append(args[0]))
    yield layer.self_attn.o_proj.register_forward_hook(lambda module, args, output: (log[-1].neg_(), None)[1])


def returning_other_strides(model, log):
    vector = torch.linspace(-1, 1, model.config.hidden_size, device=model.device)
    yield model.model.layers[0].self_attn.o_proj.register_forward_hook(lambda module, args, out: vector.expand_as(out))


def writing_to_a_weight(model, log):
    attention = model.model.layers[1].self_attn
    yield attention.q_proj.register_forward_hook(lambda *_: (attention.k_proj.weight.mul_(1.1), None)[1])


def with_kwargs(model, log):
    def hook(module, args, kwargs):
        log.append(args[0])
        return (args[0] * 0.5,), kwargs

    yield model.model.layers[0].input_layernorm.register_forward_pre_hook(hook, with_kwargs=True)


def editing_an_earlier_weight_once(model, log):
    def hook(module, args, output):
        log.append(output)
        if len(log) == 4:
            model.model.layers[0].self_attn.v_proj.weight.mul_(3)
            handle.remove()

    yield (handle := model.model.layers[1].register_forward_hook(hook))


def assigning_data(model, log):
    def hook(module, args):
        args[0].data = args[0].data * 2

    yield model.model.layers[1].input_layernorm.register_forward_pre_hook(hook)


def assigning_data_later(model, log):
    layer = model.model.layers[1]
    yield layer.register_forward_pre_hook(lambda module, args: log.append(args[0]))
    yield layer.self_attn.o_proj.register_forward_hook(lambda *_: setattr(log[-1], "data", -log[-1]))


def assigning_data_that_is_read_again(model, log):
    layer = model.model.layers[1]
    yield layer.input_layernorm.register_forward_hook(lambda module, args, output: log.append(output))
    yield layer.self_attn.q_proj.register_forward_hook(lambda *_: setattr(log[-1], "data", -log[-1]))


def assigning_data_that_has_a_view(model, log):
    """The view keeps the old memory."""
    attention = model.model.layers[1].self_attn
    yield attention.k_proj.register_forward_hook(lambda module, args, output: log.append(output))
    yield attention.v_proj.register_forward_hook(lambda *_: (log[-1].set_(-log[-1]), None)[1])


def editing_unseen(model, log):
    """torch counts no write through `.data`. The forward holds the second tensor, and has let go of the first."""
    layer = model.model.layers[1]
    yield model.model.layers[0].self_attn.q_proj.register_forward_hook(lambda module, args, output: log.append(output))
    yield layer.register_forward_pre_hook(lambda module, args: log.append(args[0]))
    yield layer.self_attn.o_proj.register_forward_hook(lambda *_: [own.data.mul_(-2) for own in log[-2:]] and None)


REPLAYED = [
    *(collecting, counting, editing_in_place, replacing_an_input, editing_what_it_kept),
    *(returning_other_strides, writing_to_a_weight, with_kwargs, editing_unseen),
]


def at_the_fourth_call(module, log, action):
    calls = iter(range(100))

    def hook(module, args, output):
        log.append(output.clone())
        return action(output) if next(calls) == 3 else None

    return module.register_forward_hook(hook)


def changing_a_shape(model, log):
    yield from editing_what_it_kept(model, log)
    yield at_the_fourth_call(model.model.layers[1].self_attn.v_proj, [], lambda output: output[None])
    yield from counting(model, [])


def editing_unseen_and_then_changing_a_shape(model, log):
    yield from editing_unseen(model, log)
    yield at_the_fourth_call(model.model.norm, [], lambda output: output.repeat(1, 2, 1))


def changing_the_model(model, log):
    """Before and after its own place."""

    def change(output):
        for layer in model.model.layers:
            layer.input_layernorm.variance_epsilon = 0.5
            layer.self_attn.v_proj.weight = torch.nn.Parameter(-layer.self_attn.v_proj.weight)

    yield from collecting(model, log)
    yield at_the_fourth_call(model.model.layers[1].input_layernorm, log, change)


def moving_a_weight(model, log):
    weight = model.lm_head.weight
    yield at_the_fourth_call(model.model.layers[0], log, lambda output: setattr(weight, "data", weight.flip(0)))


def adding_a_hook(model, log):
    def add(output):
        model.model.norm.register_forward_hook(lambda module, args, output: log.append(output) or -output)
        model.model.layers[1].register_forward_hook(lambda module, args, output: log.append(output) or -output)

    yield at_the_fourth_call(model.model.layers[1].input_layernorm, log, add)


def calling_the_model(model, log):
    def call(output):
        log.append(model.generate(tokens(2, 5).to(model.device), max_new_tokens=4).float())

    yield at_the_fourth_call(model.model.layers[1].input_layernorm, log, call)


def pruned(model, log):
    prune.l1_unstructured(model.model.layers[1].self_attn.v_proj, "weight", 0.5)
    yield from counting(model, log)


def seeing_the_cache(model, log):
    def hook(module, args, kwargs, output):
        log.append(kwargs["cache"].layers[0].keys[0].clone())

    yield model.model.layers[0].register_forward_hook(hook, with_kwargs=True)


def seeing_attention_weights(model, log):
    model.set_attn_implementation("eager")
    yield model.model.layers[0].self_attn.register_forward_hook(lambda module, args, output: log.append(output[1][0]))


def needed_by_the_forward(model, log):
    layer = model.model.layers[0].self_attn.o_proj.double()
    yield layer.register_forward_pre_hook(lambda module, args: args[0].double())
    yield layer.register_forward_hook(lambda module, args, output: log.append(output) or output.float())


OTHERS = [
    *(assigning_data_that_is_read_again, assigning_data_that_has_a_view),
    *(changing_a_shape, changing_the_model, moving_a_weight, adding_a_hook, calling_the_model, pruned),
    *(seeing_the_cache, seeing_attention_weights, needed_by_the_forward),
    *(editing_an_earlier_weight_once, assigning_data, assigning_data_later, editing_unseen_and_then_changing_a_shape),
]


def compare(hooks, name="llama", device="cpu", pads=(0, 3), **options):
    """Returns the report of the patched call."""
    ids, mask, results = tokens(2, 9).to(device), left_padded(9, *pads).to(device), []
    for is_patched in (False, True):
        model, log = copy.deepcopy(shallow(name)).to(device), []
        with ExitStack() as stack:
            patch = stack.enter_context(served()) if is_patched else None
            list(map(stack.enter_context, hooks(model, log)))
            found = model.generate(ids, attention_mask=mask, max_new_tokens=STEPS + 1, **LOGITS, **options)
        results.append([*found.logits, *log])
    assert [(own.shape, own.dtype) for own in results[1]] == [(own.shape, own.dtype) for own in results[0]]
    for ours, stocks in zip(results[1], results[0], strict=True):
        close(ours, stocks)
    return patch.calls[-1]


@pytest.fixture(params=["native", "driver"])
def unreplayed(request):
    """The steps that a graph takes to be ready."""
    return 0 if request.param == "native" else request.getfixturevalue("device") and 1


@pytest.mark.parametrize("hooks", REPLAYED)
def test_a_replay_calls_hooks_as_stock_does(hooks, unreplayed):
    assert compare(hooks).replayed == STEPS - unreplayed


@pytest.mark.parametrize("hooks", OTHERS)
def test_a_step_that_no_graph_can_finish_calls_no_hook_twice(hooks, unreplayed):
    assert compare(hooks).replayed < STEPS or hooks in (calling_the_model, editing_an_earlier_weight_once)


@pytest.mark.parametrize("name", ["gemma2", "falcon_h1", "deepseek_v3"])
def test_other_layers_and_beams(name):
    assert compare(collecting, name, num_beams=2).replayed == STEPS


def test_a_step_whose_weights_are_gone_is_not_taken_again():
    def hooks(model, log):
        weight = model.model.layers[0].self_attn.v_proj.weight
        yield at_the_fourth_call(model.model.layers[1].self_attn.v_proj, log, lambda out: (weight.neg_(), out[None])[1])

    with pytest.raises(cachekit.CacheError, match="compile=False"):
        compare(hooks)


def test_hooks_see_the_columns_in_which_all_rows_are_padded():
    compare(collecting, pads=(2, 3))


def test_hooks_see_a_chunk_that_is_all_padding():
    with pytest.raises(cachekit.CacheError, match="nothing but padding"):  # so that stock serves it
        compare(collecting, pads=(4, 5), prefill_chunk_size=3)


def test_a_hook_inside_the_latents_fold_turns_it_off():
    def hooks(model, log):
        yield model.model.layers[0].self_attn.kv_b_proj.register_forward_hook(lambda m, a, out: log.append(out[0]))

    compare(hooks, "deepseek_v3")


def test_other_hooks_in_the_same_places_share_a_graph():
    model = zoo.tiny_model("llama", num_hidden_layers=2)
    with served() as patch:
        for strength in range(3):
            with model.model.layers[0].register_forward_hook(lambda module, args, out, by=strength: out + by):
                model.generate(tokens(1, 5), max_new_tokens=4)
    assert len(replays_of(model)) == 1 and [call.replayed for call in patch.calls] == [3] * 3


def test_a_hooks_error_reaches_the_caller_and_leaves_the_state_as_it_was():
    model, fails = zoo.tiny_model("llama", num_hidden_layers=2), []
    with model.model.layers[1].register_forward_hook(lambda *_: (fails and 1 / 0) or None):
        state = cachekit.prefill(model, tokens(1, 5))
        for token in range(4):
            fails.append(True)
            with pytest.raises(ZeroDivisionError):
                state.step([token])
            fails.clear()
            state.step([token])
    close(state.logits, model(state.tokens).logits[:, -1])
    assert state.inner.engine.tally.replayed == 4


def test_a_hook_that_holds_the_callers_cache_sees_it_as_on_stock():
    model, lengths = zoo.tiny_model("llama", num_hidden_layers=2), []
    cache = cachekit.prepare_cache(model)
    with model.model.layers[0].register_forward_hook(lambda *_: lengths.append(cache.get_seq_length())), served():
        model.generate(tokens(1, 5), cache=cache, max_new_tokens=4)
    assert lengths == [5, 6, 7, 8]


def test_a_hook_that_evicts_in_the_prefill_is_called_once_for_it():
    model, calls = zoo.tiny_model("llama", num_hidden_layers=2), []

    def evict(module, args, kwargs, output):
        calls.append(count := output[0].shape[1])
        if count > 1:
            layer = kwargs["cache"].layers[module.layer_idx]
            layer.keys, layer.values = layer.keys[:, :, 4:], layer.values[:, :, 4:]

    for layer in model.model.layers:
        layer.self_attn.register_forward_hook(evict, with_kwargs=True)
    expected = model.generate(tokens(1, 20), max_new_tokens=3, **LOGITS)
    with cachekit.patch() as patch:
        found = model.generate(tokens(1, 20), max_new_tokens=3, **LOGITS)
    close(torch.stack(found.logits), torch.stack(expected.logits))
    assert calls[:6] == calls[6:] and "removes tokens" in patch.calls[0].reason
