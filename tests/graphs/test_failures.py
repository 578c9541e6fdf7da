"""Which graphs are tried, and which are tried again."""

from unittest import mock

import pytest
import torch
from transformers import CompileConfig
from transformers.integrations import moe

import cachekit
from cachekit.graphs import capture
from cachekit.graphs.limits import graph_loses
from tests import zoo
from tests.batching.helpers import assert_as_alone, ids
from tests.graphs.test_capture import DEVICE, cuda  # noqa: F401
from tests.graphs.test_replay import steps
from tests.helpers import assert_right, served, tokens

pytestmark = pytest.mark.filterwarnings("error:cachekit")


@pytest.fixture
def model():
    return zoo.tiny_model("llama", num_hidden_layers=1)


@pytest.fixture
def capturer(device, monkeypatch):
    """Give it a `side_effect`, in which `mock.DEFAULT` is a capture that works."""
    monkeypatch.setitem(capture.CAPTURERS, "cpu", capturer := mock.Mock(wraps=device.capture))
    return capturer


def test_a_lasting_failure_is_met_once_for_all_calls_and_batch_sizes(capturer, model):
    capturer.side_effect = RuntimeError("operation not permitted when stream is capturing")
    with pytest.warns(UserWarning, match="It goes on without") as caught:
        for rows in (1, 2):
            steps(state := cachekit.prefill(model, tokens(rows, 9)), 6)
            with served():
                model.generate(tokens(rows, 9), max_new_tokens=4)
    assert capturer.call_count == len(caught) == 1
    assert_right(model, state)
    capturer.side_effect, model.model.norm.variance_epsilon = None, 0.1  # another model, as far as a graph can tell
    steps(cachekit.prefill(model, tokens(1, 9)), 2)
    assert capturer.call_count == 2


def hidden_by_another():
    error = RuntimeError("operation failed due to a previous error during capture")
    error.__context__ = torch.OutOfMemoryError()
    return error


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError(), RuntimeError("CUDA error: out of memory"), hidden_by_another()]
)
def test_a_batcher_replays_again_after_a_lack_of_memory(device, capturer, model, error):
    capturer.side_effect = [error, mock.DEFAULT]
    batcher, options = cachekit.Batcher(model), {"max_new_tokens": 12, "eos_token_id": None}
    request = batcher.add(ids(9), logprobs=0, **options)
    with pytest.warns(UserWarning, match="try again later"):
        batcher.run()
    assert device.replays >= 4
    assert_as_alone(model, request, ids(9), cache={"compile": False}, **options)


def test_a_lack_of_memory_that_goes_on_is_met_ever_more_seldom(capturer, model):
    capturer.side_effect = torch.OutOfMemoryError
    with pytest.warns(UserWarning, match="try again later") as caught:
        steps(cachekit.prefill(model, tokens(1, 9)), 40)
    assert (capturer.call_count, len(caught)) == (3, 1)


def test_a_compiled_step_outlives_a_lack_of_memory(model):
    errors = [torch.OutOfMemoryError()]

    def backend(graph, inputs):
        def run(*given):
            if errors:
                raise errors.pop()
            return graph(*given)

        return run

    state = cachekit.prefill(model, tokens(1, 9), compile_config=CompileConfig(backend=backend))
    with pytest.raises(torch.OutOfMemoryError):
        steps(state, 1)
    steps(state, 2)
    assert_right(model, state)


def test_the_allocators_idle_memory_is_released_before_a_capture(cuda, monkeypatch):  # noqa: F811
    events = []
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: events.append(("emptied", len(cuda.pools))))
    capture.capture_on_cuda(lambda: events.append(("ran", len(cuda.pools))), DEVICE)
    assert events == [("ran", 0), ("emptied", 0), ("ran", 2)]


def gpu_with(monkeypatch, grouped_kernel):
    """Its memory is so slow that a tiny model's experts weigh as much as a large one's."""
    monkeypatch.setitem(moe._DEVICE_STRATEGIES, "cpu", lambda device: (5e8, grouped_kernel))


def test_experts_replay_only_while_a_copy_for_each_token_pays(device, monkeypatch):
    gpu_with(monkeypatch, grouped_kernel=False)
    model = zoo.tiny_model("mixtral", num_hidden_layers=1)
    for rows in (1, 64):
        steps(state := cachekit.prefill(model, tokens(rows, 3)), 3)
        assert (device.captures, device.replays) == (1, 2)
        assert_right(model, state)


@pytest.mark.parametrize(
    ("grouped_kernel", "dtype", "implementation", "loses"),
    [
        (True, torch.bfloat16, "auto", False),
        (True, torch.float16, "auto", True),
        (False, torch.bfloat16, "auto", True),
        (False, torch.bfloat16, "batched_mm", False),  # an eager step copies too
    ],
)
def test_a_graph_loses_only_where_a_capture_changes_the_experts(
    monkeypatch, grouped_kernel, dtype, implementation, loses
):
    gpu_with(monkeypatch, grouped_kernel)
    model = zoo.tiny_model("mixtral", num_hidden_layers=1).to(dtype)
    model.set_experts_implementation(implementation)
    assert graph_loses(model, 256) == loses
