"""The Triton kernel: on a GPU if there is one, else under Triton's interpreter."""

import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import cachekit
from cachekit.attention import cuda
from cachekit.attention.dispatch import attend
from cachekit.attention.scoring import Scoring
from cachekit.memory import transfer
from tests.attention.test_attention import LAYOUTS, written_out
from tests.helpers import MEMORY, assert_right, left_padded, tiny, tokens
from tests.memory.stored import Stored

pytest.importorskip("triton")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = [torch.float32, torch.float16, *[torch.bfloat16] * (DEVICE == "cuda")]  # the interpreter has no bfloat16


@settings(max_examples=30)
@given(
    layout=st.sampled_from(LAYOUTS),
    window=st.none() | st.sampled_from([5, 100]),
    length=st.sampled_from([1, 40, 63, 130, 257]),
    new=st.sampled_from([1, 1, 3, 8]),
    widths=st.sampled_from([(16, 16), (24, 16), (80, 96), (6, 10), (128, 128)]),
    sharing=st.sampled_from([1, 3, 9]),
    dtype=st.sampled_from(DTYPES),
    extras=st.sets(st.sampled_from(["float", "softcap", "sinks", "fixed"])),
)
def test_the_kernel_matches_float64(layout, window, length, new, widths, sharing, dtype, extras):
    def noise(*shape):
        return torch.randn(shape).to(DEVICE, dtype)

    torch.manual_seed(length)
    store = Stored(window, layout, pads=(0, length // 3))
    real = left_padded(length + new, 0, length // 3).bool().to(DEVICE)
    store.add(*(noise(2, 2, length, width) for width in widths))
    pair = [noise(2, 2, new, width) for width in widths]
    if "fixed" in extras:  # as in a graph
        (write := store.write(*pair, origin=0)).fix(300)
        span = write.add(1, *pair)
        mask = torch.ones(new, 300, dtype=torch.bool, device=DEVICE).tril(length)
        mask[:, : store.group.needed_from] = False
        mask = mask & torch.nn.functional.pad(real, (0, 300 - length - new))[:, None, None]
    else:
        span = store.add(*pair)
        mask = torch.ones(new, span.count, dtype=torch.bool, device=DEVICE).tril(span.count - new)
        mask = mask & real[:, None, None, -span.count :]
    query, scoring = noise(2, new, 2 * sharing, widths[0]).transpose(1, 2), Scoring(widths[0] ** -0.5, mask)
    scoring.mask = scoring.additive(dtype) if "float" in extras else mask
    scoring.softcap = 1.5 if "softcap" in extras else None
    scoring.sinks = noise(2 * sharing) + 3 if "sinks" in extras else None
    found = cuda.launch(query, span, scoring).double()
    tolerance = {torch.float32: 5e-5, torch.float16: 0.02, torch.bfloat16: 0.1}[dtype]
    torch.testing.assert_close(found, written_out(query, *span.ordered(), scoring), atol=tolerance, rtol=0)


@pytest.fixture
def launches(monkeypatch):
    """Sends this machine's CPU tensors to the kernel, and counts its launches."""
    if DEVICE == "cuda":
        pytest.skip("the interpreter is off")
    seen, launch = [], cuda.launch
    for module in ("attention.dispatch", "memory.transfer"):
        monkeypatch.setattr(f"cachekit.{module}.TRITON_DEVICES", {"cpu"})
    monkeypatch.setattr(cuda, "_verdicts", {})
    monkeypatch.setattr(cuda, "launch", lambda *args: seen.append(1) or launch(*args))
    return seen


@pytest.mark.parametrize(("name", "memory"), [("gemma2", "growing"), ("gpt_oss", "static"), ("llama", "packed")])
def test_a_model_decodes_through_the_kernel(launches, name, memory):
    state = cachekit.prefill(tiny(name), tokens(2, 30), left_padded(30, 0, 7), **MEMORY[memory])
    state.step([4, 5])
    assert len(launches) > 4 and all(cuda._verdicts.values()) and all(transfer._verdicts.values())
    assert_right(tiny(name), state, 0.3 if memory == "packed" else 1e-3)


@pytest.mark.parametrize("fault", [lambda query, *args: query.transpose(1, 2), lambda *args: 1 / 0])
def test_a_kernel_that_fails_its_check_is_never_used(launches, monkeypatch, fault):
    monkeypatch.setattr(cuda, "launch", fault)
    query, span = torch.randn(1, 2, 1, 16), Stored().add(*torch.randn(2, 1, 2, 16, 16))
    with pytest.warns(UserWarning, match="CUDA attention is not available") as caught:
        found = [attend(query, span, Scoring(0.25), False)[0] for _ in range(2)]
    assert len(caught) == 1
    torch.testing.assert_close(found[1].double(), written_out(query, *span.ordered(), Scoring(0.25)), atol=1e-5, rtol=0)


def test_the_kernel_compiles_for_real_gpus():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    output = subprocess.check_output(
        [sys.executable, "-m", "tests.attention.ahead_of_time"], env=environment, text=True
    )
    assert output.count("sm_80") == output.count("sm_90") >= 9
