"""The stand-ins for transformers' functions of gated delta nets and Mamba 2."""

import pickle
from types import MethodType
from unittest import mock

import pytest
import torch
from transformers.models.mamba2 import modeling_mamba2
from transformers.models.qwen3_5 import modeling_qwen3_5

import cachekit
from cachekit.graphs import replay
from cachekit.graphs.native import graph
from cachekit.graphs.recorder import Launch
from cachekit.hf import recurrences
from cachekit.kernels.interface import RecurrentVariant
from tests import zoo
from tests.helpers import assert_right, left_padded, tokens

pytestmark = pytest.mark.filterwarnings("error:cachekit")


def scans():
    return mock.patch.object(recurrences, "_scanned", wraps=recurrences._scanned)


@pytest.mark.parametrize("name", ["qwen3_5_text", "kimi_linear", "mamba2"])
def test_prefills_and_steps_take_the_kernel_and_the_state_is_touched_by_nothing_else(name):
    model = zoo.tiny_model(name, **{"n_groups": 2} if name == "mamba2" else {})
    with scans() as scanned:
        state = cachekit.prefill(model, tokens(2, 37), left_padded(37, 0, 5))
    assert scanned.called
    fork = state.fork()
    with mock.patch.object(graph, "Program", wraps=graph.Program) as program:
        for token in tokens(3, 2):
            state.step(token)
    assert_right(model, state)
    fork.step(tokens(1, 2, seed=1)[0])
    assert_right(model, fork)
    (ready,) = replay.replays_of(model).values()
    assert set(ready.graph.in_torch) <= {torch.ops.aten.log.default}
    calls = next(own.args[0] for own in program.call_args_list if len(own.args) == 3)
    kernels = [own for own in calls if isinstance(own, Launch) and type(own.kernel.variant) is RecurrentVariant]
    states = {word.buffer for own in kernels for word in own.words[8:10]}  # after and before
    users = [own for own in calls if any(getattr(word, "buffer", None) in states for word in getattr(own, "words", ()))]
    assert kernels and users == kernels and not any(buffer.is_own for buffer in states)


def test_stock_calls_and_replaced_helpers_keep_the_reference():
    model = zoo.tiny_model("qwen3_5_text")
    state = cachekit.prefill(model, tokens(1, 9))
    with scans() as scanned:
        model.generate(tokens(1, 9), max_new_tokens=2)
        with mock.patch.object(modeling_qwen3_5, "l2norm", lambda x, **options: x / 9):
            state = cachekit.prefill(model, tokens(1, 9))
            state.step(tokens(1, 1)[0])
            assert_right(model, state)
    assert not scanned.called


def test_a_stand_in_that_differs_is_dropped():
    def scan(x, *args, **options):
        return reference(x * 1.1, *args, **options)

    reference, (x, b, c) = modeling_mamba2.mamba2_chunk_scan, torch.randn(3, 1, 6, 2, 8)
    given = x, torch.rand(1, 6, 2), -torch.rand(2), b, c
    with recurrences.standing_in(), pytest.warns(UserWarning, match="leaves mamba2_chunk_scan to transformers"):
        found = recurrences.with_stand_in("mamba2_chunk_scan", scan)(*given, chunk_size=4)
    torch.testing.assert_close(found, scan(*given, chunk_size=4))


def test_a_models_own_hub_kernel_runs_and_a_model_can_be_pickled():
    def negated(self, *args, **options):
        output, state = type(self).forward(self, *args, **options)
        return -output, state

    state = cachekit.prefill(model := zoo.tiny_model("qwen3_5_text"), tokens(1, 9))
    twin = pickle.loads(pickle.dumps(model))
    for kernel in vars(twin.model.layers[0].linear_attn)["_kernel_funcs"].values():
        if type(kernel) is type(modeling_qwen3_5.torch_chunk_gated_delta_rule):
            kernel.forward = MethodType(negated, kernel)  # as `kernels.kernelize` does
    assert_right(twin, other := cachekit.prefill(twin, tokens(1, 9)))
    assert not torch.allclose(other.logits, state.logits, atol=0.01)
