"""The same promises on a real GPU."""

import copy

import pytest
import torch

import cachekit
from cachekit.graphs.replay import replays_of
from tests.helpers import GROWING, KINDS, assert_right, left_padded, set_up, tiny, tokens

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
    pytest.mark.filterwarnings("error:cachekit"),
]


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind[0] not in GROWING], ids="-".join)
def test_the_default_step_replays(kind):
    model, options, tolerance = set_up(kind)
    model = copy.deepcopy(model).cuda()
    state = cachekit.prefill(model, tokens(2, 40), left_padded(40, 0, 7), **options)
    list(cachekit.decode(state, max_new_tokens=30))
    assert_right(model, state, tolerance)
    assert any(own.verdict.passed for own in replays_of(state.inner.engine.model).values())


@pytest.mark.parametrize("options", [{"compile": True}, {"cache_implementation": "offloaded"}])
def test_compiled_and_offloaded_steps(options):
    model = copy.deepcopy(tiny("gemma2")).cuda()
    state = cachekit.prefill(model, tokens(2, 40), **options)
    list(cachekit.decode(state, max_new_tokens=12))
    assert_right(model, state)
    assert state.cache.layers[1].keys.is_cuda == ("compile" in options)


@pytest.mark.parametrize("options", [{"do_sample": True}, {"num_beams": 3}, {"prompt_lookup_num_tokens": 3}])
def test_patched_generate_gives_stocks_tokens(options):
    model, ids = copy.deepcopy(tiny("gemma2")).cuda(), tokens(1, 6).repeat(1, 3).cuda()
    torch.manual_seed(0)
    expected = model.generate(ids, max_new_tokens=25, **options)
    torch.manual_seed(0)
    with cachekit.patch():
        assert torch.equal(model.generate(ids, max_new_tokens=25, **options), expected)
