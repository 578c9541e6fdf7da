"""The CPU kernel and the torch version, each against attention written out in float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cachekit.attention.chunk import attend_chunk
from cachekit.attention.cpu import attend_on_cpu
from cachekit.attention.exact import attend_exact
from cachekit.attention.scoring import Scoring
from cachekit.plan.packing import Packing
from tests.helpers import left_padded
from tests.memory.stored import Stored

LAYOUTS = [
    None,
    None,
    Packing(),
    Packing("native", 2, 8, 16, 3, 0),
    Packing("native", 8, 2, 12, 0, 20),
    Packing("fp8", 8, 8, 32),
]


def written_out(query, keys, values, scoring):
    keys, values = (t.double().repeat_interleave(query.shape[1] // t.shape[1], 1) for t in (keys, values))
    scores = query.double() @ keys.mT * scoring.scale
    if scoring.softcap:
        scores = (scores / scoring.softcap).tanh() * scoring.softcap
    if (added := scoring.additive(torch.float64)) is not None:
        scores = scores + added
    if scoring.sinks is not None:
        scores = torch.cat([scores, scoring.sinks.double()[:, None, None].expand(*scores.shape[:3], 1)], -1)
    return (scores.softmax(-1)[..., : keys.shape[2]] @ values).transpose(1, 2)


def case(layout, window, length, new, widths=(16, 16), sharing=2, dtype=torch.float32):
    torch.manual_seed(length)
    store = Stored(window, layout, pads=(0, length // 3 * (length % 2)))  # the padding is stored in half the cases
    real = left_padded(length + new, 0, length // 3).bool()
    for own in real.split([length, new], 1):
        span = store.add(*(torch.randn(2, 2, own.shape[1], width).to(dtype) for width in widths), own)
    causal = torch.ones(new, span.count, dtype=torch.bool).tril(span.count - new)
    query = torch.randn(2, new, 2 * sharing, widths[0]).to(dtype).transpose(1, 2)
    return query, span, causal & real[:, None, None, -span.count :]


@pytest.mark.usefixtures("registers")
@settings(max_examples=22)
@given(
    layout=st.sampled_from(LAYOUTS),
    window=st.none() | st.sampled_from([5, 100, 700]),
    length=st.integers(1, 1300),
    new=st.sampled_from([1, 1, 3, 8]),
    widths=st.sampled_from([(16, 16), (64, 64), (24, 16), (80, 80), (6, 10), (128, 128)]),
    sharing=st.sampled_from([1, 3, 7]),
    dtype=st.sampled_from([torch.float32, torch.float32, torch.bfloat16, torch.float16]),
    extras=st.sets(st.sampled_from(["mask", "float", "bias", "softcap", "sinks"])),
)
def test_both_match_float64(layout, window, length, new, widths, sharing, dtype, extras):
    query, span, mask = case(layout, window, length, new, widths, sharing, dtype)
    scoring = Scoring(widths[0] ** -0.5, mask if extras & {"mask", "float"} or length % 2 else None)
    if "float" in extras:
        scoring.mask = scoring.additive(dtype)
    scoring.bias = torch.randn(1, 2 * sharing, new, span.count).to(dtype) if "bias" in extras else None
    scoring.softcap = 1.5 if "softcap" in extras else None
    scoring.sinks = torch.randn(2 * sharing) + 3 if "sinks" in extras else None
    found = [attend_on_cpu(query, span, scoring)]
    found.append(attend_exact(query, *span.ordered(), scoring)[0])
    expected = written_out(query, *span.ordered(), scoring)
    for output in found:
        assert output.dtype == dtype
        torch.testing.assert_close(output.double(), expected, atol=2e-5 if dtype == torch.float32 else 0.04, rtol=0)


@pytest.mark.parametrize("layout", [None, Packing()])
def test_the_thread_count_changes_nothing(layout):
    query, span, mask = case(layout, None, 3000, 1)
    alone = attend_on_cpu(query, span, Scoring(0.25, mask))
    torch.set_num_threads(2)
    try:
        assert torch.equal(attend_on_cpu(query, span, Scoring(0.25, mask)), alone)
    finally:
        torch.set_num_threads(1)


def test_a_row_that_sees_nothing_is_finite_and_a_nan_is_not_hidden():
    query, span, mask = case(None, None, 100, 1)
    for hidden in (torch.zeros_like(mask), torch.full(mask.shape, -torch.inf)):
        assert attend_on_cpu(query, span, Scoring(0.25, hidden)).isfinite().all()
    span.columns.exact.entries[0].run.pages[0].view("keys", 1)[0, 50] = torch.nan
    assert attend_on_cpu(query, span, Scoring(0.25))[0, 0, :2].isnan().all()


def test_shapes_that_the_kernel_cannot_read_are_declined():
    query, span, mask = case(None, None, 100, 1)
    for bad in (query[:1], query[..., :8], query.half(), query[:, :3]):
        assert attend_on_cpu(bad, span, Scoring(0.25)) is None
    assert attend_on_cpu(query, span, Scoring(0.25, mask[..., :50])) is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_chunk_is_split_only_under_a_plainly_causal_mask(dtype):
    query, span, padded = case(None, None, 100, 40, sharing=3, dtype=dtype)
    mask, pair = padded[:1], span.ordered()
    expected = written_out(query, *pair, Scoring(0.3, mask))
    found = attend_chunk(query, *pair, mask, 0.3).double()
    torch.testing.assert_close(found, expected, atol=2e-5 if dtype == torch.float32 else 0.04, rtol=0)
    for row, column in [(17, 60), (3, 139), (30, 120)]:
        (other := mask.clone())[..., row, column] ^= True
        assert attend_chunk(query, *pair, other, 0.3) is None
    assert attend_chunk(query, *pair, padded, 0.3) is None
