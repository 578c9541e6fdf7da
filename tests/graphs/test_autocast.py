"""Graphs of a model whose forward enters autocast by itself, as accelerate's mixed precision makes it."""

from contextlib import nullcontext
from types import MethodType

import pytest
import torch
from accelerate.utils import convert_outputs_to_fp32

import cachekit
from cachekit.graphs.capture import CAPTURERS
from tests import zoo
from tests.helpers import close, lora, oracle, tokens, watching

pytestmark = pytest.mark.filterwarnings("error:cachekit")


def prepared(model):
    """What `Accelerator.prepare` does to it."""
    model.forward = MethodType(convert_outputs_to_fp32(torch.autocast("cpu")(type(model).forward)), model)
    return model


def stepped(model):
    state = cachekit.prefill(model, tokens(2, 9))
    for token in tokens(4, 2):
        state.step(token)
    return state


def assert_near(model, state):
    """Rounding to bfloat16 moves the logits by a few percent, and stale weights by about their own size."""
    expected = oracle(model, state.tokens)
    assert (state.logits - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("around", [nullcontext, lambda: torch.autocast("cpu")], ids=["alone", "within_autocast"])
@pytest.mark.parametrize("make", [lambda: zoo.tiny_model("llama"), lora], ids=["bare", "lora"])
def test_one_graph_follows_the_updates_of_a_mixed_precision_model(device, make, around):
    model = prepared(make().requires_grad_())
    for _ in range(2):
        with around():
            state = stepped(model)
        assert_near(model, state)
        for weight in model.parameters():
            weight.copy_(weight.flip(0))
    assert (device.captures, device.replays) == (1, 7)


def test_a_capture_leaves_no_cast_for_an_eager_forward_to_find(device):
    """On a GPU they are only recorded, so they hold no numbers yet."""
    model = prepared(zoo.tiny_model("llama").requires_grad_())
    with torch.autocast("cpu"):
        state = cachekit.prefill(model, ids := tokens(2, 9))
        expected = oracle(model, ids)

        def spoil(action, on, capture=device.capture):
            replay = capture(action, on)
            for operator, _, result in device.tape.entries:
                if operator is torch.ops.aten._to_copy.default:
                    result.zero_()
            return replay

        with pytest.MonkeyPatch.context() as patches:
            patches.setitem(CAPTURERS, "cpu", spoil)
            state.step([4, 5])
        close(oracle(model, ids), expected)
    assert device.captures == 1


@pytest.mark.parametrize("path", ["", "model.layers.1.mlp"])
def test_the_check_allows_for_the_rounding_of_a_hidden_autocast(device, path):
    model = zoo.tiny_model("llama")
    prepared(model.get_submodule(path))
    with watching(model.lm_head, after=lambda logits: device.capturing and logits.mul_(1.02)):
        stepped(model)
    assert device.replays == 3
