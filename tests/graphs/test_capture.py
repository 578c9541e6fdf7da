"""What is asked of torch.cuda while a graph is captured."""

from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from cachekit.graphs import capture
from cachekit.graphs.background import _Loaded

DEVICE = torch.device("cuda", 0)


class Generator:
    state = "the user's"

    def graphsafe_get_state(self):
        return self.state

    def graphsafe_set_state(self, state):
        self.state = state

    def clone_state(self):
        return "a copy"


@pytest.fixture
def cuda(monkeypatch):
    seen = SimpleNamespace(streams=[], pools=[], marked=[], generator=Generator())

    class Graph:
        def capture_begin(self, pool, capture_error_mode):
            self.id = pool or len(seen.pools) + 1
            seen.pools.append(self.id)
            seen.marked.append(seen.generator.state)

        def capture_end(self):
            pass

        def pool(self):
            return self.id

        def replay(self):
            pass

    monkeypatch.setattr(capture, "_graphs", {})
    monkeypatch.setattr(capture, "_multiply", lambda device: None)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: object())
    monkeypatch.setattr(torch.cuda, "stream", lambda stream: nullcontext(seen.streams.append(stream)))
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "current_stream", mock.Mock())
    monkeypatch.setattr(torch.cuda, "default_generators", [seen.generator])
    return seen


def test_graphs_share_one_stream_and_a_pool_that_is_alive_and_workspaces_a_pool_that_stays(cuda):
    graphs = [capture.capture_on_cuda(lambda: None, DEVICE) for _ in range(40)]
    assert len(set(cuda.streams)) == 1 and cuda.pools == [1, 2] * 40
    graphs.clear()
    capture.capture_on_cuda(lambda: None, DEVICE)
    assert cuda.pools[-2:] == [1, 82]


def test_a_capture_leaves_the_default_generator_to_other_threads(cuda):
    during = []
    capture.capture_on_cuda(lambda: during.append(cuda.generator.state), DEVICE)
    assert cuda.marked == ["a copy"] * 2 and during == ["the user's"] * 2


def test_the_pool_of_a_failed_capture_is_not_used_again(cuda):
    kept = [capture.capture_on_cuda(lambda: None, DEVICE)]
    with pytest.raises(RuntimeError):
        capture.capture_on_cuda(mock.Mock(side_effect=[None, RuntimeError]), DEVICE)
    kept.append(capture.capture_on_cuda(lambda: None, DEVICE))
    assert cuda.pools == [1, 2, 1, 2, 5, 6] and cuda.generator.state == "the user's"


def test_a_step_from_the_background_is_loaded_so_that_it_can_be_captured(monkeypatch):
    monkeypatch.setattr(torch._C._aoti, "AOTIModelPackageLoader", loader := mock.Mock())
    _Loaded("step.pt2", DEVICE)
    assert loader.call_args.args[2] is True  # run_single_threaded
