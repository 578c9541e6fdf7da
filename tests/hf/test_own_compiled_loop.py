"""The caller's loop over `torch.compile(model, fullgraph=True)`, on a GPU if there is one."""

import copy
import gc
import pickle
import weakref

import pytest
import torch

import cachekit
from cachekit.hf import hooks
from tests.helpers import Counting, close, left_padded, oracle, tokens
from tests.shallow import shallow

pytestmark = pytest.mark.slow
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def no_earlier_graphs():
    torch._dynamo.reset()


def follow(compiled, model, cache, ids, start):
    for stop in range(start + 1, ids.shape[1] + 1):
        logits = compiled(ids[:, stop - 1 : stop], cache=cache, use_cache=True).logits[:, -1]
    close(logits, oracle(model, ids))
    assert cache.get_seq_length() == ids.shape[1]


@pytest.mark.parametrize("name", ["llama", "gemma2", "mistral", "falcon_h1", "lfm2", "gpt2", "qwen3_next"])
def test_one_graph_takes_every_step_of_every_cache(name):
    model, compiler, ids = copy.deepcopy(shallow(name)).to(DEVICE), Counting(), tokens(2, 70).to(DEVICE)
    compiled = torch.compile(model, fullgraph=True, backend=compiler.compile)
    for start, options in ((3, {}), (20, {"cache_implementation": "static", "max_cache_len": 99})):
        model(ids[:, :start], cache=(cache := cachekit.prepare_cache(model, **options)), use_cache=True)
        follow(compiled, model, cache, ids[:, :40], start)
        for twin in (copy.deepcopy(cache), pickle.loads(pickle.dumps(cache)), cache):
            follow(compiled, model, twin, ids[:, : 70 if twin is cache else 42], 40)
    assert len(compiler.graphs) == 1


@pytest.mark.parametrize("name", ["gemma2", "falcon_h1"])
def test_the_prompt_may_be_compiled_too_and_rows_padded(name):
    model, ids = copy.deepcopy(shallow(name)).to(DEVICE), tokens(2, 26).to(DEVICE)
    compiled, mask = torch.compile(model, fullgraph=True, backend="aot_eager"), left_padded(26, 0, 5).to(DEVICE)
    cache, positions = cachekit.prepare_cache(model), (mask.cumsum(1) - 1).clamp(min=0)
    for start, stop in ((0, 20), (20, 21), (21, 22), (22, 23)):
        given = {"attention_mask": mask[:, :stop].contiguous(), "position_ids": positions[:, start:stop].contiguous()}
        logits = compiled(ids[:, start:stop].contiguous(), cache=cache, use_cache=True, **given).logits[:, -1]
        close(logits, oracle(model, ids[:, :stop], mask[:, :stop]))


def test_it_follows_a_state_a_crop_and_a_reset_under_inductor():
    model, ids = copy.deepcopy(shallow("llama")).to(DEVICE), tokens(2, 30).to(DEVICE)
    compiled, cache = torch.compile(model, fullgraph=True), cachekit.prefill(model, ids[:, :9]).fork().cache
    follow(compiled, model, cache, ids[:, :14], 9)
    with torch.compiler.set_stance("fail_on_recompile"):
        cache.crop(-3)
        follow(compiled, model, cache, ids, 11)
        cache.reset()
        model(ids[:, :2], cache=cache, use_cache=True)
        follow(compiled, model, cache, ids[:, :5], 2)


def test_layers_may_be_compiled_one_by_one():
    model, ids = copy.deepcopy(shallow("gemma2")).to(DEVICE), tokens(2, 14).to(DEVICE)
    plain, cache = copy.deepcopy(model), cachekit.prepare_cache(model)
    model(ids[:, :3], cache=cache, use_cache=True)
    for layer in model.model.layers:
        layer.compile(backend="eager", fullgraph=True)
    follow(model, plain, cache, ids, 3)


def test_the_last_cache_may_be_collected_while_a_graph_is_made(monkeypatch):
    monkeypatch.setattr(hooks, "_leases", weakref.WeakSet())  # without those of other tests
    model, ids = copy.deepcopy(shallow("llama")).to(DEVICE), tokens(1, 3).to(DEVICE)
    caches = [cachekit.prepare_cache(model)]

    def backend(graph, inputs):
        caches.clear()
        gc.collect()
        return graph

    close(torch.compile(model, backend=backend)(ids, use_cache=False).logits[:, -1], oracle(model, ids))
    assert not caches and all(hook.installed for hook in hooks._HOOKS)
