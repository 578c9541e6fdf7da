"""The same promises on a real GPU."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

import cachekit
from cachekit.cli.options import Loading
from cachekit.cli.weights import quantizing
from cachekit.graphs import capture
from cachekit.graphs.replay import replays_of
from tests.api import test_hidden
from tests.batching import test_adapters
from tests.graphs import test_hooks
from tests.helpers import (
    FIVE,
    GROWING,
    KINDS,
    as_stock,
    assert_as_near_as,
    assert_right,
    left_padded,
    oracle,
    served,
    set_up,
    tiny,
    tokens,
)
from tests.shallow import shallow
from tests.sweep import survey, table
from tests.test_architectures import ROWS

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
    with served():
        assert torch.equal(model.generate(ids, max_new_tokens=25, **options), expected)


@pytest.mark.parametrize(("section", "name"), ROWS, ids=[name for _, name in ROWS])
def test_each_operation_is_as_on_a_cpu(section, name):
    cells = table.read()[section, name][0]
    pinned = {key: cell for key, cell in cells.items() if key.split()[0] not in ("stock", "compiled")}
    if name in ("gpt_neo", "moshi"):  # they have no CUDA graph, and transformers would compile its static cache
        pinned |= {"replayed": cells["replayed"].replace("masked", "eager"), "patch": "served, not static"}
    assert survey(section, name, tuple(pinned), "cuda")[0] == pinned


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["llama", "gemma2", "qwen3_moe", "gpt_oss", "deepseek_v3", "qwen3_5_text", "mamba2"])
def test_half_precision_replays(name, dtype):
    exact = copy.deepcopy(tiny(name)).cuda()
    model = copy.deepcopy(exact).to(dtype)
    state, found, plain, expected = cachekit.prefill(model, tokens(2, 40), prefill_chunk_size=20), [], [], []
    for token in tokens(24, 2, seed=1):
        state.step(token)
        found.append(state.logits)
        plain.append(oracle(model, state.tokens))
        expected.append(oracle(exact, state.tokens))
    assert_as_near_as(*map(torch.stack, (found, plain, expected)))
    assert state.inner.engine.tally.replayed > 20


@pytest.mark.parametrize("name", ["llama", "gemma2", "qwen3_5_text"])
def test_guesses_change_no_token(name):
    model, ids = copy.deepcopy(tiny(name)).cuda(), tokens(1, 6).repeat(1, 5)
    states = [cachekit.prefill(model, ids, lookahead=guesses) for guesses in (True, False)]
    for state in states:
        list(cachekit.decode(state, max_new_tokens=60, eos_token_id=None))
        assert_right(model, state)
    assert states[0].tokens.equal(states[1].tokens)


@pytest.mark.parametrize("hooks", test_hooks.REPLAYED + test_hooks.OTHERS)
def test_hooks_are_called_as_on_stock(hooks):
    assert test_hooks.compare(hooks, device="cuda").replayed >= 4 * (hooks in test_hooks.REPLAYED)


def test_hidden_states_are_replayed():
    model = copy.deepcopy(shallow("llama")).cuda()
    assert test_hidden.as_stock(model, input_ids=tokens(2, 9).cuda(), output_hidden_states=True).replayed
    state = cachekit.prefill(model, tokens(2, 9), hidden_layers=[1, -1])
    list(cachekit.decode(state, max_new_tokens=9))
    test_hidden.assert_hidden(model, state, [1, -1])


def test_adapters_share_a_graph():
    batcher = test_adapters.batcher_for(model := test_adapters.adapted().cuda())
    requests = [batcher.add(test_adapters.PROMPT, adapter=name, logprobs=0) for name in test_adapters.NAMES]
    batcher.run()
    assert batcher.scheduler.engine.tally.replayed
    for name, request in zip(test_adapters.NAMES, requests, strict=True):
        test_adapters.assert_under(copy.deepcopy(model).cpu(), name, request)


@pytest.mark.parametrize(("bits", "library"), [(8, "optimum.quanto"), (4, "bitsandbytes")])
def test_quantized_weights(tmp_path, bits, library):
    pytest.importorskip(library)
    tiny("llama").save_pretrained(tmp_path)
    options = quantizing(Loading(str(tmp_path), weight_bits=bits), tiny("llama").config, torch.device("cuda"))
    model = AutoModelForCausalLM.from_pretrained(tmp_path, **options)
    assert type(model.model.layers[0].mlp.up_proj) is not torch.nn.Linear
    state = cachekit.prefill(model, tokens(2, 40), left_padded(40, 0, 7))
    list(cachekit.decode(state, max_new_tokens=12, eos_token_id=None))
    assert_right(model, state)
    assert as_stock(lambda: model.generate(tokens(2, 20).cuda(), **FIVE)).served


def test_threads_and_streams_share_a_model():
    model = copy.deepcopy(tiny("gemma2")).cuda()

    def reply(seed):
        with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream()):
            state = cachekit.prefill(model, tokens(1 + seed % 2, 30, seed))
            list(cachekit.decode(state, max_new_tokens=40, eos_token_id=None))
            assert_right(model, state)

    torch.cuda.synchronize()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(reply, range(8)))


def test_a_graph_outlives_the_workspaces_that_torch_compile_drops(monkeypatch):
    monkeypatch.setattr(capture, "_graphs", {})
    rows, weight, found = torch.randn(2, 1 << 15).cuda(), torch.randn(64, 1 << 15).cuda(), []

    def product():  # so deep that cuBLAS sums it in parts, in its workspace
        found[:] = [F.linear(rows, weight) + F.linear(rows, weight, weight[:, 0].contiguous())]

    for _ in range(3):
        for _ in range(2):  # the second is in another pool than the first
            replay = None
            found.clear()
            replay = capture.capture_on_cuda(product, rows.device)
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        replay()
        torch.testing.assert_close(found[0], 2 * rows @ weight.T + weight[:, 0], atol=0.05, rtol=0)


def test_a_default_device_changes_nothing():
    model, ids = copy.deepcopy(tiny("gemma2")).cuda(), tokens(2, 20).cuda()
    with torch.device("cuda"):
        assert as_stock(lambda: model.generate(ids, **FIVE)).served
