"""A chunk's attention on CUDA, with torch's operators replaced by what their documentation says they compute."""

from functools import cache
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode

from cachekit.attention import chunk
from cachekit.kernels.verdicts import Verdict

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"))]


def written_out(query, keys, values, scale, last=None, window=None):
    """With `last`, the key that the first query sees last."""
    keys, values = (t.float().repeat_interleave(query.shape[1] // t.shape[1], 1) for t in (keys, values))
    scores = query.float() @ keys.mT * scale
    if last is not None:
        distance = (torch.arange(query.shape[2])[:, None] + last - torch.arange(keys.shape[2])).to(query.device)
        scores = scores.masked_fill((distance < 0) | (distance >= (window or 10**9)), -torch.inf)
    return scores.softmax(-1) @ values, scores.logsumexp(-1)


def flash(query, keys, values, _, __, new, count, dropout, causal, debug, scale, window_size_left=None, **right):
    window = window_size_left and window_size_left + 1
    output, _ = written_out(*(t.transpose(1, 2) for t in (query, keys, values)), scale, count - new, window)
    return (output.transpose(1, 2),)


@pytest.fixture
def shapes(monkeypatch):
    seen = set()

    def cudnn(query, keys, values, bias, with_logs, is_causal, scale):
        seen.add((query.shape, keys.shape, keys.stride(), is_causal))
        output, logs = written_out(query, keys, values, scale, 0 if is_causal else None)
        return output, logs[..., None]

    operators = SimpleNamespace(_flash_attention_forward=flash, _scaled_dot_product_cudnn_attention=cudnn)
    monkeypatch.setattr(chunk, "aten", operators)
    monkeypatch.setattr(chunk, "_verdict_on", cache(Verdict))
    return seen


def case(new, count, device="cpu", dtype=torch.float32):
    torch.manual_seed(count)
    return [torch.randn(2, heads, n, 64, device=device, dtype=dtype) for heads, n in ((4, new), (2, count), (2, count))]


@pytest.mark.filterwarnings("error:cachekit")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("kernel", "window"), [("_with_flash", None), ("_with_flash", 40), ("_with_cudnn", None)])
def test_each_kernel_lines_the_chunk_up_with_the_end_of_its_history(request, device, kernel, window):
    if device == "cpu":
        request.getfixturevalue("shapes")
    for count in (32, 64, 128):
        tensors = case(32, count, device, torch.float32 if device == "cpu" else torch.bfloat16)
        found = chunk._checked(getattr(chunk, kernel), *tensors, 0.2, window)
        expected = written_out(*tensors, 0.2, count - 32, window)[0].transpose(1, 2)
        torch.testing.assert_close(found.float(), expected, atol=1e-5 if device == "cpu" else 0.04, rtol=0)


def test_cudnn_plans_two_shapes_whatever_the_length(shapes):
    for count in range(32, 200, 32):
        chunk._with_cudnn(*case(32, count), 0.2, None)
    assert len(shapes) == 2


@pytest.mark.parametrize(("kernel", "window"), [(chunk._with_flash, 40), (chunk._with_cudnn, None)])
def test_torch_takes_the_calls(kernel, window):
    with FakeTensorMode():
        output = kernel(*case(32, 96, dtype=torch.bfloat16), 0.2, window)
    assert (output.shape, output.dtype, output.is_contiguous()) == ((2, 32, 4, 64), torch.bfloat16, True)


def test_a_kernel_that_is_wrong_is_left_after_one_warning(shapes):
    chunk.aten._flash_attention_forward = lambda *args, **kwargs: flash(*args[:6], args[5], *args[7:], **kwargs)
    with pytest.warns(UserWarning, match="differs from the reference") as caught:
        assert [chunk._checked(chunk._with_flash, *case(32, 64), 0.2, None) for _ in range(2)] == [None, None]
    assert len(caught) == 1


def test_a_kernel_is_checked_once_on_a_machine(shapes, monkeypatch):
    first = chunk._checked(chunk._with_flash, *case(32, 64), 0.2, None)
    monkeypatch.setattr(chunk, "_verdict_on", cache(Verdict))
    monkeypatch.setattr(chunk, "attend_exact", None)
    assert torch.equal(chunk._checked(chunk._with_flash, *case(32, 64), 0.2, None), first)
