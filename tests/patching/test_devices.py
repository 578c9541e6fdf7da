"""What transformers' loop does on other devices than a CPU, and what the store does there, on imitations."""

from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from transformers.generation import utils

import cachekit
from cachekit.patching.stand_in import StandIn
from cachekit.store import prefixes
from cachekit.store.disk import tier
from tests.helpers import assert_right, fed, forwards, served, tiny, tokens


@pytest.fixture
def deferred_stop(monkeypatch):
    """As on MPS, the loop learns one step late that all rows have stopped."""
    supported = utils.DeferredStopCheck.is_supported
    mps = lambda device, *args, **kwargs: supported(torch.device("mps"), *args, **kwargs)  # noqa: E731
    monkeypatch.setattr(utils.DeferredStopCheck, "is_supported", mps)
    monkeypatch.setattr(torch, "Event", mock.Mock())


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_a_reply_that_just_fills_a_limit_takes_no_step_too_many(name, deferred_stop):
    model, ids = tiny(name), tokens(1, 12)
    expected = model.generate(ids, max_new_tokens=4)
    cache = cachekit.prepare_cache(model, max_cache_len=15)
    with served(), forwards(model) as seen:
        found = model.generate(ids, cache=cache, max_new_tokens=9, eos_token_id=int(expected[0, -1]))
        state = cachekit.prefill(model, expected[:, :-1], cache=cache)
    assert torch.equal(found, expected) and fed(seen) == 15
    assert_right(model, state)


def test_the_loop_runs_with_the_models_gpu_as_the_current_one(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device", current := mock.Mock(return_value=nullcontext()))
    StandIn(SimpleNamespace(device=torch.device("cuda", 1))).sample(lambda self: current.assert_called_once())
    assert current.call_args.args == (torch.device("cuda", 1),)


def test_keys_are_published_only_once_their_stream_has_made_them(monkeypatch):
    track = SimpleNamespace(layout=SimpleNamespace(device=torch.device("cuda", 1)))
    monkeypatch.setattr(torch.cuda, "current_stream", stream := mock.Mock())
    wait, store, sizes = prefixes.wait_for, cachekit.PrefixCache(1e8), []

    def on_a_gpu(sequence):
        wait(SimpleNamespace(state=None, cross=None, tracks={0: track}))
        sizes.append(store.nbytes)

    monkeypatch.setattr(prefixes, "wait_for", on_a_gpu)
    store.prefill(tiny("llama"), tokens(1, 9))
    assert stream.mock_calls == [mock.call(track.layout.device), mock.call().synchronize()]
    assert sizes == [0] and store.nbytes


def test_the_writer_copies_on_one_stream_that_no_capture_can_have(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "Stream", made := mock.Mock())
    monkeypatch.setattr(torch.cuda, "stream", used := mock.Mock(return_value=nullcontext()))
    monkeypatch.setattr(tier, "_copying_stream", tier.cache(tier._copying_stream.__wrapped__))
    disk, gpu = tier.Disk(tmp_path, 1 << 20, 0), torch.device("cuda", 0)
    for _ in range(3):
        disk.later(list, devices=(torch.device("cpu"), gpu))
    disk.flush()
    assert made.mock_calls == [mock.call(gpu, priority=-1)] and used.call_count == 3
