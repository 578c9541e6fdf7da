"""The CPU's kernel for a chunk of a prompt."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import cachekit
from cachekit.attention import chunk
from cachekit.kernels import compiler
from tests import zoo
from tests.helpers import assert_right, tokens


@pytest.fixture(autouse=True)
def runs(monkeypatch):
    """Has the kernel chosen as on AMD Zen, and collects the new tokens and the window of each of its runs."""
    found, by_kernel = [], chunk._by_kernel
    monkeypatch.setattr(chunk, "processor", lambda: "znver3")
    monkeypatch.setattr(
        chunk, "_by_kernel", lambda *args: found.append((args[0].shape[2], args[4])) or by_kernel(*args)
    )
    return found


def written_out(query, keys, values, scale, window):
    new, count = query.shape[2], keys.shape[2]
    distance = torch.arange(count - new, count)[:, None] - torch.arange(count)
    given = *(own.double() for own in (query, keys, values)), (distance >= 0) & (distance < (window or count))
    return F.scaled_dot_product_attention(*given, scale=scale, enable_gqa=True).transpose(1, 2)


@pytest.mark.usefixtures("registers")
@pytest.mark.parametrize(("dtype", "width"), [(torch.float32, 16), (torch.bfloat16, 80), (torch.float16, 32)])
def test_random_chunks_match_float64(dtype, width, runs, monkeypatch):
    draw = random.Random(0)
    for _ in range(20):
        batch, kv_heads, sharing, new = (draw.randint(*span) for span in ((1, 2), (1, 3), (1, 7), (24, 110)))
        count, window = max(new + draw.choice([0, 1, 77]), 64), draw.choice([None, 1, 5, 32, 50])
        query = torch.randn(batch, new, kv_heads * sharing, width).to(dtype).transpose(1, 2)
        keys, values = torch.randn(2, batch, kv_heads, count + 3, width + 1).to(dtype)[..., 3:, 1:]
        scale, outputs = draw.choice([0.01, 0.3, 4]), []
        for threads in (1, 3):
            monkeypatch.setattr(torch, "get_num_threads", lambda count=threads: count)
            outputs.append(chunk.attend_chunk(query, keys, values, scale, window))
        expected = written_out(query, keys, values, scale, window)
        torch.testing.assert_close(outputs[0].double(), expected, atol=2e-4, rtol=torch.finfo(dtype).eps)
        assert torch.equal(*outputs)
    assert len(runs) == 40


def test_a_key_that_is_not_finite_spoils_the_queries_that_see_it_and_no_other():
    query, keys, values = torch.randn(3, 1, 1, 100, 16)
    keys[0, 0, 40] = torch.nan
    is_spoilt = chunk.attend_chunk(query, keys, values, None, 30)[0, :, 0].isnan().all(-1)
    assert is_spoilt.nonzero().flatten().tolist() == [*range(40, 70)]


def test_wide_heads_fit_a_thread_with_a_small_stack():
    given = *torch.randn(3, 1, 1, 64, 512), None
    expected, usual = chunk.attend_chunk(*given), threading.stack_size(128 * 1024)
    try:
        with ThreadPoolExecutor(1) as pool:
            assert torch.equal(pool.submit(chunk.attend_chunk, *given).result(), expected)
    finally:
        threading.stack_size(usual)


def test_what_the_kernel_cannot_serve_is_left_to_torch(monkeypatch):
    query, keys, values = torch.randn(3, 1, 1, 64, 32)
    assert chunk.attend_chunk(query, keys, values, None) is not None
    for change in (lambda own: own.double(), lambda own: own[..., :24], lambda own: own[..., ::2]):
        assert chunk.attend_chunk(*map(change, (query, keys, values)), None) is None
    assert chunk.attend_chunk(query, keys, values.clone().requires_grad_(), None) is None
    monkeypatch.setattr(compiler, "kernel_for", lambda variant: None)
    assert chunk.attend_chunk(query, keys, values, None) is None


def test_a_prefill_runs_it_on_full_and_sliding_layers(runs):
    model = zoo.tiny_model(
        "gemma3_text",
        head_dim=16,
        sliding_window=20,
        layer_types=["sliding_attention", "full_attention"],
        num_hidden_layers=2,
    )
    assert_right(model, cachekit.prefill(model, tokens(2, 150), prefill_chunk_size=80))
    assert runs == [(80, 20), (80, None), (70, 20), (70, None)]
