"""The Triton kernel: on a GPU if there is one, else under Triton's interpreter."""

import importlib
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import cachekit
from cachekit.attention import cuda
from cachekit.attention.compressed import attend_compressed
from cachekit.attention.exact import Weighting
from cachekit.hf.routing import attend
from cachekit.kernels import verdicts
from cachekit.memory.span import Span, Unstored
from cachekit.plan.packing import Packing
from tests.attention.interpreter import quick_interpreter  # noqa: F401
from tests.attention.test_attention import written_out
from tests.helpers import assert_right, close, left_padded, options_for, tiny, tokens
from tests.masked import choices, masked_logits
from tests.memory.stored import Stored

pytest.importorskip("triton")
pytestmark = pytest.mark.usefixtures("quick_interpreter")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def step(packing, window, length, new, widths=(16, 16), heads=(1, 1), dtype=torch.float32, reach=None):
    """A query, its span with the new tokens unstored, and the same span as torch stores it. The second row is short."""

    def noise(number, count, width):
        return torch.randn(2, count, number, width).to(DEVICE, dtype).transpose(1, 2)

    torch.manual_seed(length)
    stored = Stored(window, packing, pads=(0, length // 3 if length > 2 else length + new // 2))
    stored.add(*(noise(heads[0], length, width) for width in widths))
    pair, spans = [noise(heads[0], new, width) for width in widths], []
    for later in (True, False):  # the second write takes copies of the last pages, from before the first has stored
        write = stored.write(*pair, origin=reach and 0)
        if reach:  # as in a graph
            write.fix(reach)
        spans.append(write.add(1, *pair, later=later))
    return noise(heads[1], new, widths[0]), *spans


def assert_attends(query, span, reference, weighting):
    found = cuda.launch(query, span, weighting).double()
    assert span.unstored is None and all(map(torch.equal, span.ordered(), reference.ordered()))
    columns, new = reference.columns, query.shape[2]
    held = reference.ordered()[0].ne(0).any(3)[:, :1, None]  # padding is gathered as zeros
    last = torch.arange(-new, 0, device=DEVICE)[:, None] + columns.stop - columns.origin
    age = last - torch.arange(span.count, device=DEVICE)
    seen = held & (age >= 0) & (age < (columns.paging.window or torch.inf)) if weighting.causal else held
    added = weighting.additive(torch.float64)
    keys, values = reference.ordered()
    pair = (torch.cat([keys, values], 3), keys) if weighting.latent else (keys, values)
    expected = written_out(query, *pair, replace(weighting, mask=seen, bias=added))
    real = (seen & (True if added is None else added > -1e4)).any(3).transpose(1, 2).expand(found.shape[:3])
    tolerance = {torch.float32: 5e-5, torch.float16: 0.02, torch.bfloat16: 0.1}[query.dtype]
    assert found.isfinite().all()
    torch.testing.assert_close(found[real], expected[real], atol=tolerance, rtol=0)


HALF = torch.bfloat16 if DEVICE == "cuda" else torch.float16  # the interpreter has no bfloat16
CASES = {
    # packing, window, length, new, widths, KV heads and query heads, dtype, reach
    "one token": (None, None, 257, 1, (128, 128), (2, 4), HALF),
    "a new page": (None, None, 128, 1, (24, 16)),
    "across pages": (None, None, 62, 3, (6, 10), (1, 1), torch.float32, 300),
    "two tiles of queries": (None, None, 30, 1, (16, 16), (1, 33)),
    "padding among the new": (None, None, 1, 4),
    "window": (None, 3, 40, 5),
    "window in pages of 3": (None, 200, 230, 2, (80, 96), (2, 2), torch.float16, 300),
    "4 bits": (Packing(), None, 240, 1, (128, 128), (2, 4), HALF, 400),
    "4 bits, odd sizes": (Packing(), None, 170, 2, (80, 96), (1, 3)),
    "4 bits, window": (Packing(block=32, recent=0, sinks=0), 50, 127, 3, (32, 128)),
    "nothing packed": (Packing(), None, 40, 1, (64, 64)),
    "many sinks": (Packing("native", 8, 2, 12, 0, 20), 30, 38, 2, (24, 24), (2, 2)),
    "2 bits": (Packing("native", 2, 8, 16, 3, 0), None, 40, 1, (6, 10)),
    "fp8": (Packing("fp8", 8, 8, 32), None, 70, 1, (16, 64), (1, 2), torch.float16),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_causal_attention_matches_float64_and_stores_the_new_tokens(case):
    query, span, reference = step(*CASES[case])
    assert span.unstored is not None
    assert_attends(query, span, reference, Weighting(query.shape[3] ** -0.5, causal=True))


@pytest.mark.parametrize(
    ("case", "extras"),
    [
        ("a new page", "bool softcap stored"),
        ("window in pages of 3", "float sinks"),
        ("across pages", "bias causal stored"),
        ("4 bits, window", "bool bias softcap sinks"),
        ("fp8", "bias sinks"),
    ],
)
def test_masks_and_extras_match_float64(case, extras):
    query, span, reference = step(*CASES[case])
    (_, heads, new, width), extras = query.shape, extras.split()
    weighting = Weighting(width**-0.5, causal="causal" in extras, softcap=1.5 if "softcap" in extras else None)
    if "bias" not in extras or "bool" in extras:
        weighting.mask = torch.rand(2, 1, new, span.count, device=DEVICE) > 0.3
        weighting.mask = weighting.additive(query.dtype) if "float" in extras else weighting.mask
    if "bias" in extras:
        weighting.bias = torch.randn(1, new, span.count, heads).to(query).permute(0, 3, 1, 2)  # as T5 lays it out
    weighting.sinks = torch.randn(heads).to(query) + 3 if "sinks" in extras else None
    if "stored" in extras:
        span.store()
    assert_attends(query, span, reference, weighting)


@pytest.mark.parametrize(
    ("case", "is_masked"),
    [
        ((None, None, 70, 1, (96, 24), (1, 3), HALF), False),
        ((None, None, 40, 2, (32, 16), (1, 2)), True),
        ((Packing(block=32, recent=8), None, 80, 2, (64, 96), (1, 2)), False),
        ((Packing("native", 8, 2, 12, 0, 0), None, 30, 1, (24, 10)), True),
    ],
)
def test_a_latent_matches_float64(case, is_masked):
    query, span, reference = step(*case)
    query = torch.cat([query, torch.randn(*query.shape[:3], case[4][1]).to(query)], 3)
    mask = torch.rand(2, 1, query.shape[2], span.count, device=DEVICE) > 0.7 if is_masked else None
    assert_attends(query, span, reference, Weighting(0.1, mask, causal=not is_masked, latent=True))


def test_a_row_that_sees_nothing_is_finite_and_a_nan_is_not_hidden():
    query, span, _ = step(None, None, 100, 1)
    hidden = torch.zeros(1, 1, 1, span.count, dtype=torch.bool, device=DEVICE)
    assert cuda.launch(query, span, Weighting(0.25, hidden, hidden.float() - torch.inf)).isfinite().all()
    span.columns.exact.entries[0].run.pages[0].view("keys", 1)[0, 50] = torch.nan
    assert cuda.launch(query, span, Weighting(0.25))[0].isnan().all()


@pytest.mark.parametrize("packing", [None, Packing()])
def test_a_row_that_only_keeps_its_place_stores_nothing(packing):
    stored, pair = Stored(None, packing, pads=(0, 11)), torch.randn(2, 2, 1, 10, 64, device=DEVICE)
    stored.add(*pair)
    write, pair = stored.write(*pair[..., :1, :]), pair[..., :1, :]
    span = Span(write.columns, 1, unstored=Unstored(*pair, write.targets[0]))
    assert not span.columns.exact.entries[1].pages  # so its address is 0
    found = cuda.launch(pair[0], span, Weighting(0.25, causal=True))
    assert found[0].all() and not found[1].any()


class Recording(TorchDispatchMode):
    """Notes torch's operators, and stands for the kernels."""

    def __init__(self):
        super().__init__()
        self.operators, self.grids = set(), []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not operator.is_view:
            self.operators.add(operator)
        return operator(*args, **kwargs or {})

    def __getitem__(self, grid):
        return lambda **named: self.grids.append(grid)


@pytest.mark.parametrize(("packing", "count"), [(None, 2), (Packing(), 3)])
def test_a_step_is_the_same_few_launches_at_any_length_and_nothing_else(monkeypatch, packing, count):
    recording = Recording()
    for name in ("partial_attention", "merge"):
        monkeypatch.setattr(f"cachekit.kernels.triton_attention.{name}", recording)
    monkeypatch.setattr(cuda, "_INTERPRETED_PROGRAMS", cuda._PROGRAMS)
    for length, reach in [(20, None), (2000, None), (20, 1 << 17)]:
        query, span, _ = step(packing, None, length, 3, reach=reach)
        mask = torch.ones(2, 1, 3, span.count + 5, dtype=torch.bool, device=DEVICE)[..., 5:]
        weighting = Weighting(0.25, mask, mask.float(), 2.0, torch.ones(1, device=DEVICE), causal=True)
        assert all(table.tensor.numel() for table in span.columns.tables[:3])  # a step makes them once, for all layers
        with recording:
            cuda.launch(query, span, weighting)
        assert span.unstored is None
    assert recording.operators == {torch.ops.aten.new_empty.default}
    assert recording.grids == recording.grids[:count] * 3


def test_the_work_follows_the_length_and_not_the_table(monkeypatch):
    if DEVICE == "cuda":
        pytest.skip("the interpreter is off")
    kernels, tiles = importlib.import_module("cachekit.kernels.triton_attention"), []
    weighed = kernels._weighed
    monkeypatch.setattr(kernels, "_weighed", lambda *args: tiles.append(1) or weighed(*args))
    cuda.launch(*step(None, None, 150, 1, reach=1 << 17)[:2], Weighting(0.25, causal=True))
    assert len(tiles) == 3 + 2  # rows of 150 and 100 tokens


@pytest.fixture
def launches(monkeypatch):
    """Sends this machine's CPU tensors to the kernel, and counts its launches."""
    if DEVICE == "cuda":
        pytest.skip("the interpreter is off")
    seen, launch = [], cuda.launch
    for module in ("hf.routing", "memory.transfer"):
        monkeypatch.setattr(f"cachekit.{module}.TRITON_DEVICES", {"cpu"})
    monkeypatch.setattr(verdicts, "triton_verdicts", {})
    monkeypatch.setattr(cuda, "launch", lambda *args: seen.append(1) or launch(*args))
    return seen


@pytest.mark.slow
@pytest.mark.parametrize(("name", "memory"), [("gemma2", "growing"), ("gpt_oss", "static"), ("llama", "packed")])
def test_a_model_decodes_through_the_kernel(launches, name, memory):
    state = cachekit.prefill(tiny(name), tokens(2, 30), left_padded(30, 0, 7), compile=False, **options_for(memory))
    state.step([4, 5])
    assert len(launches) > 4 and all(verdict.passed for verdict in verdicts.triton_verdicts.values())
    assert_right(tiny(name), state)


@pytest.mark.parametrize(
    ("packing", "width", "new"),
    [(None, 24, 1), (None, 64, 3), (Packing(), 64, 1), (Packing("native", 8, 2, 12), 24, 2)],
)
def test_survivors_match_the_reference(packing, width, new):
    """In the first row, one head has kept nothing and one nearly all. The second row is not compressed."""
    torch.manual_seed(0)
    stored = Stored(None, packing, pads=(0, 40))
    stored.add(*(pair := torch.randn(2, 2, 3, 150, width, device=DEVICE)))
    stored.compress(torch.rand(3, 150, device=DEVICE) < torch.tensor([[0], [0.3], [0.95]], device=DEVICE), *pair[:, 0])
    stored.add(*torch.randn(2, 2, 3, 110, width, device=DEVICE))
    pair, query = torch.randn(2, 2, 3, new, width, device=DEVICE), torch.randn(2, 6, new, width, device=DEVICE)
    span, weighting = stored.write(*pair).add(1, *pair, later=True), Weighting(width**-0.5, causal=True)
    found = cuda.launch(query, span, weighting)
    torch.testing.assert_close(found, attend_compressed(query, span, weighting), atol=5e-5, rtol=0)


@pytest.mark.slow
def test_a_compressed_state_decodes_through_the_kernel(launches):
    state = cachekit.prefill(model := tiny("llama"), tokens(1, 60))
    with choices() as kept:
        state.compress(0.5)
    state.step([4])
    assert any(name == "attention" and variant.survivors for name, _, variant in verdicts.triton_verdicts)
    assert all(verdict.passed for verdict in verdicts.triton_verdicts.values())
    close(state.logits[0], masked_logits(model, state.tokens, kept[0])[-1])


@pytest.mark.parametrize("fault", [lambda query, *args: query.transpose(1, 2), lambda *args: 1 / 0])
def test_a_kernel_that_fails_its_check_is_never_used(launches, monkeypatch, fault):
    monkeypatch.setattr(cuda, "launch", fault)
    query, span = torch.randn(1, 2, 1, 16), Stored().add(*torch.randn(2, 1, 2, 16, 16))
    with pytest.warns(UserWarning, match="CUDA attention is not available") as caught:
        found = [attend(query, span, Weighting(0.25), False)[0] for _ in range(2)]
    assert len(caught) == 1
    torch.testing.assert_close(
        found[1].double(), written_out(query, *span.ordered(), Weighting(0.25)), atol=1e-5, rtol=0
    )


def test_a_kernel_that_stores_wrongly_fails_its_check(launches, monkeypatch):
    def forgetful(query, span, weighting, launch=cuda.launch):
        output = launch(query, span, weighting)
        span.columns.exact.entries[0].run.pages[-1].view("values", 1)[0, 150 % 64, 0] += 0.01
        return output

    monkeypatch.setattr(cuda, "launch", forgetful)
    with pytest.warns(UserWarning, match="it stores wrongly"):
        assert cuda.attend_on_cuda(*step(None, None, 20, 1)[:2], Weighting(0.25)) is None


def test_a_check_runs_once_on_a_machine_and_leaves_the_generator_alone(launches, monkeypatch):
    query, span, _ = step(None, 9, 20, 2)
    weighting, state = Weighting(0.25, causal=True), torch.get_rng_state()
    with torch.autocast("cpu"):  # which must not blur the reference
        assert cuda.attend_on_cuda(query, span, weighting) is not None
    assert len(launches) == 2 and torch.equal(torch.get_rng_state(), state)
    verdicts.triton_verdicts.clear()  # as in a new process
    assert cuda.attend_on_cuda(*step(None, 9, 20, 4)[:2], weighting) is not None and len(launches) == 3
    verdicts.triton_verdicts.clear()
    monkeypatch.setattr(cuda, "launch", lambda *args: 1 / 0)  # Triton has lost its C compiler, say
    with pytest.warns(UserWarning, match="CUDA attention is not available"):
        assert cuda.attend_on_cuda(query, span, weighting) is None


def test_no_check_runs_inside_a_capture(monkeypatch):
    monkeypatch.setattr(verdicts, "triton_verdicts", {})
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    assert verdicts.checked("attention", torch.device("cuda"), (), pytest.fail, pytest.fail) is None
    assert not verdicts.triton_verdicts


@pytest.mark.slow
def test_few_variants_are_compiled_for_a_real_gpu():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.attention.ahead_of_time"]
    assert subprocess.check_output(command, env=environment, text=True) == "sm_90: compiled\n"
