"""What decides a step's speed on a GPU, counted on the stand-in for one."""

import re
import sys
from collections import Counter
from functools import partial
from itertools import islice
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from transformers import TextIteratorStreamer
from transformers.generation.utils import DeferredStopCheck

import cachekit
from cachekit import CacheError, decode, prefill
from cachekit.api import decode as decoding
from cachekit.engine.engine import Engine
from tests import zoo
from tests.graphs.stand_in import Traffic, capturable
from tests.helpers import MEMORY, assert_right, forwards, left_padded, options_for, served, tiny, tokens

pytestmark = [pytest.mark.filterwarnings("error:cachekit"), pytest.mark.usefixtures("device")]
IDS, MASK = tokens(3, 14), left_padded(14, 0, 4, 9)
SAMPLED = {"do_sample": True, "top_k": 20, "repetition_penalty": 1.2}
STOPS = {"eos_token_id": list(range(3, 12)), "pad_token_id": 0, "max_new_tokens": 60}


@pytest.mark.parametrize("memory", ["growing", "packed"])
@pytest.mark.parametrize("name", ["gemma2", "falcon_h1"])
def test_a_loop_that_runs_ahead_gives_the_same_tokens_state_and_random_numbers(device, name, memory):
    found = []
    for compile in (None, False):
        torch.manual_seed(0)
        state = prefill(tiny(name), IDS, MASK, compile=compile, **options_for(memory))
        yielded = torch.stack(list(decode(state, **SAMPLED, **STOPS)))
        found.append([yielded, state.tokens, state.attention_mask, state.finished, torch.rand(1)])
        assert_right(tiny(name), state)
    assert all(map(torch.equal, *found)) and state.finished.all()
    assert (device.captures, device.replays) == (1, len(yielded) - 1)


@pytest.mark.parametrize("options", [{}, SAMPLED], ids=["greedy", "sampled"])
@pytest.mark.parametrize("memory", ["growing", "packed"])
def test_each_token_is_one_copy_up_one_launch_and_then_one_wait(device, memory, options):
    model = tiny("gemma2")
    with Traffic(model) as traffic:
        device.on_replay = partial(traffic.events.append, "launch")
        loop = decode(prefill(model, IDS, MASK, **MEMORY[memory]), max_new_tokens=30, eos_token_id=1, **options)
        for _ in range(6):
            next(loop)
        traffic.events.clear()
        for _ in range(20):
            next(loop)
    # Packing a block sends up which of its tokens count.
    assert re.fullmatch(f"(up launch (up ){{0,{int(memory == 'packed')}}}sync ){{20}}", " ".join(traffic.events) + " ")


def python_calls(device, layers):
    """From one token's arrival to the next launch."""
    calls, counts = Counter(), []
    loop = decode(prefill(zoo.tiny_model("llama", num_hidden_layers=layers), IDS, MASK), max_new_tokens=12)
    for _ in range(6):
        next(loop)

    def arrived(*args, original=decoding._arrived):
        if not counts:
            sys.setprofile(lambda frame, event, _: calls.update([frame.f_code.co_qualname] * (event == "call")))
            device.on_replay = lambda: counts.append(sys.setprofile(None) or calls)
        return original(*args)

    with mock.patch.object(decoding, "_arrived", arrived):
        next(loop), next(loop)
    device.on_replay = None
    return counts[0]


def test_python_does_no_more_for_a_token_in_a_deeper_model(device):
    assert python_calls(device, 2) == python_calls(device, 6)


@pytest.mark.parametrize("memory", ["growing", "packed"])
def test_a_direct_step_has_no_mask_and_no_gather_and_attention_is_one_kernel(device, memory):
    model = tiny("gpt_oss", 56)
    list(decode(prefill(capturable(model), IDS, MASK, **MEMORY[memory]), max_new_tokens=4))
    kernels = [operator for operator, *_ in device.tape.entries if isinstance(operator, partial)]
    results = [result for *_, result in device.tape.entries if isinstance(result, torch.Tensor)]
    assert len(kernels) == model.config.num_hidden_layers
    assert max(size for result in results for size in result.shape) <= 256  # its tables reach 131,072 columns


def test_weights_changed_between_two_tokens_count_as_they_do_without_running_ahead():
    found = []
    for compile in (None, False):
        state = prefill(model := zoo.tiny_model("llama"), IDS, MASK, compile=compile)
        with pytest.warns(UserWarning, match="weights or adapter changed"):
            for count, _ in enumerate(decode(state, max_new_tokens=10)):
                if count == 6:
                    model.lm_head.weight.neg_()
        found.append(state.tokens)
    assert torch.equal(*found)


def test_a_hook_added_between_two_tokens_runs_from_the_next_on():
    found = []
    for compile in (None, False):
        state = prefill(model := zoo.tiny_model("llama"), IDS, MASK, compile=compile)
        for count, _ in enumerate(decode(state, max_new_tokens=10)):
            if count == 6:
                model.model.norm.register_forward_hook(lambda module, args, output: -output)
        found.append(state.tokens)
    assert torch.equal(*found)


def test_the_last_token_is_not_fed_past_the_models_positions():
    model = zoo.tiny_model("gpt2", n_positions=22)
    state = prefill(model, IDS[:1])
    ends = lambda ids, scores: torch.tensor([ids.shape[1] == 23])  # noqa: E731
    assert len(list(decode(state, max_new_tokens=30, stopping_criteria=[ends]))) == 9


def test_a_step_that_fails_after_its_launch_leaves_the_state_as_it_was(monkeypatch):
    state = prefill(tiny("falcon_h1"), IDS, MASK)
    spoil = lambda ids, scores: scores * (torch.nan if ids.shape[1] == 21 else 1)  # noqa: E731
    with pytest.raises(CacheError, match="NaN"):
        list(decode(state, max_new_tokens=12, do_sample=True, logits_processor=[spoil]))
    assert state.length == 21
    assert_right(tiny("falcon_h1"), state)


def test_running_out_of_memory_ahead_costs_no_token(monkeypatch):
    expected = list(decode(prefill(tiny("llama"), IDS, MASK), max_new_tokens=8))
    monkeypatch.setattr(Engine, "_in_places", failing := mock.Mock(side_effect=torch.OutOfMemoryError))
    assert all(map(torch.equal, decode(prefill(tiny("llama"), IDS, MASK), max_new_tokens=8), expected))
    assert failing.called


@pytest.fixture
def deferring(monkeypatch):
    """transformers checks a step late whether to stop only on a GPU."""
    monkeypatch.setattr(DeferredStopCheck, "is_supported", lambda *args, is_compiled, **kwargs: bool(is_compiled))
    monkeypatch.setattr(torch, "Event", mock.Mock())


@pytest.mark.usefixtures("deferring")
@pytest.mark.parametrize("options", [{}, {"return_dict_in_generate": True}, {"max_new_tokens": 7}])
def test_patched_generate_runs_ahead_unnoticed(device, options):
    model, found, options = tiny("gemma2"), [], {**SAMPLED, **STOPS, **options}
    for patch in (mock.MagicMock(), served()):
        torch.manual_seed(0)
        with patch, mock.patch.object(Engine, "run_ahead", autospec=True, side_effect=Engine.run_ahead) as fed:
            result = model.generate(IDS, attention_mask=MASK, **options)
        found.append([getattr(result, "sequences", result), torch.rand(1)])
    assert all(map(torch.equal, *found))
    assert fed.called != ("return_dict_in_generate" in options)  # whoever gets the cache would see the extra step


@pytest.mark.usefixtures("deferring")
def test_a_stream_and_a_prefix_cache_get_nothing_of_the_step_too_many():
    model, streams, store = tiny("llama"), [], cachekit.PrefixCache(10**8)
    for patch in (mock.MagicMock(), served(prefix_cache=store)):
        streams.append([])
        streamer = TextIteratorStreamer(SimpleNamespace(decode=lambda ids, **options: f"{ids}\n"))
        torch.manual_seed(0)
        with patch:
            sequences = model.generate(IDS[:1], streamer=streamer, **SAMPLED, **STOPS)
        streams[-1] += streamer
    assert streams[0] == streams[1] and len(streams[0]) > 6
    longer = torch.cat([sequences, tokens(1, 2)], 1)
    with forwards(model) as seen:
        state = store.prefill(model, longer)
    assert seen == [(1, 2)]
    assert_right(model, state)


@pytest.mark.usefixtures("deferring")
def test_a_streamer_of_the_callers_own_acts_on_the_next_token():
    found = []
    for patch in (mock.MagicMock(), served()):
        model, count = zoo.tiny_model("llama"), iter(range(99))
        put = partial(lambda head, count, ids: next(count) == 6 and head.weight.neg_(), model.lm_head, count)
        with patch:
            found.append(model.generate(IDS[:1], max_new_tokens=10, streamer=SimpleNamespace(put=put, end=int)))
    assert torch.equal(*found)


@pytest.mark.usefixtures("deferring")
def test_the_step_too_many_does_not_count_against_the_caches_limit():
    model, options = tiny("llama"), {"do_sample": True, "temperature": 5.0, "top_k": None, "pad_token_id": 0}
    torch.manual_seed(0)
    expected = model.generate(IDS[:1], max_new_tokens=10, **options)
    state = prefill(model, IDS[:1], cache_implementation="static", max_cache_len=23)
    torch.manual_seed(0)
    assert torch.equal(state.generate(max_new_tokens=30, eos_token_id=int(expected[0, -1]), **options), expected)


def test_logits_that_have_been_read_stay_when_the_weights_change():
    state = prefill(model := zoo.tiny_model("llama"), IDS, MASK)
    list(islice(decode(state, max_new_tokens=20), 7))
    before = state.logits
    model.lm_head.weight.neg_()
    with pytest.warns(UserWarning, match="weights or adapter changed"):
        assert torch.equal(state.logits, before)


def test_a_tokenizer_for_stop_strings_does_not_stop_the_replays(device):
    with served():
        tiny("llama").generate(IDS[:1], max_new_tokens=5, tokenizer=object())
    assert device.replays == 3
