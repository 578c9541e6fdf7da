"""The CPU kernel and the torch version, each against attention written out in float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cachekit.attention.chunk import attend_chunk, is_causal
from cachekit.attention.cpu import attend_on_cpu
from cachekit.attention.exact import Weighting, attend_exact
from cachekit.memory.codes import rotate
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


def written_out(query, keys, values, weighting):
    keys, values = (t.double().repeat_interleave(query.shape[1] // t.shape[1], 1) for t in (keys, values))
    scores = query.double() @ keys.mT * weighting.scale
    if weighting.softcap:
        scores = (scores / weighting.softcap).tanh() * weighting.softcap
    if (added := weighting.additive(torch.float64)) is not None:
        scores = scores + added
    if weighting.sinks is not None:
        scores = torch.cat([scores, weighting.sinks.double()[:, None, None].expand(*scores.shape[:3], 1)], -1)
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


@pytest.mark.slow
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
    weighting = Weighting(widths[0] ** -0.5, mask if extras & {"mask", "float"} or length % 2 else None)
    if "float" in extras:
        weighting.mask = weighting.additive(dtype)
    weighting.bias = torch.randn(1, 2 * sharing, new, span.count).to(dtype) if "bias" in extras else None
    weighting.softcap = 1.5 if "softcap" in extras else None
    weighting.sinks = torch.randn(2 * sharing) + 3 if "sinks" in extras else None
    found = [attend_on_cpu(query, span, weighting)]
    found.append(attend_exact(query, *span.ordered(), weighting)[0])
    expected = written_out(query, *span.ordered(), weighting)
    tolerance = 0.04 if dtype != torch.float32 else 2e-4 if layout == Packing() else 2e-5  # that uses integer products
    for output in found:
        assert output.dtype == dtype
        torch.testing.assert_close(output.double(), expected, atol=tolerance, rtol=0)


@pytest.mark.slow
@pytest.mark.usefixtures("registers")
@pytest.mark.parametrize(("bits", "block", "width"), [(4, 64, 128), (2, 512, 128)])
def test_integer_products_err_far_less_than_the_codes(bits, block, width):
    torch.manual_seed(0)
    stored, query = Stored(None, Packing("native", bits, bits, block, 0, 0)), torch.randn(2, 3, 1, width) * 2
    keys, values = torch.randn(2, 2, 1, 1025, width)
    keys[..., 3] = keys[..., 3] * 20 + 50  # one channel that dwarfs the other factors
    # In the second row all weights, scales and nearly all codes are alike, which gives the greatest sums.
    query[1], values[1] = 0, rotate(torch.arange(width).clamp(max=1.0))
    stored.add(keys[:, :, :-1], values[:, :, :-1])
    span, weighting = stored.add(keys[:, :, -1:], values[:, :, -1:]), Weighting(width**-0.5)
    found, unpacked = attend_on_cpu(query, span, weighting), written_out(query, *span.ordered(), weighting)
    assert (found - unpacked)[0].norm() < (unpacked - written_out(query, keys, values, weighting))[0].norm() / 100
    torch.testing.assert_close(found[1], unpacked[1].float())
    span.columns.blocks.entries[0].run.pages[1].view("key_ranges", 1)[0, 0, 5] = torch.nan  # a scale
    assert attend_on_cpu(query, span, weighting)[0].isnan().all()


@pytest.mark.parametrize("layout", [None, Packing()])
def test_the_thread_count_changes_nothing(layout):
    query, span, mask = case(layout, None, 3000, 1)
    alone = attend_on_cpu(query, span, Weighting(0.25, mask))
    torch.set_num_threads(2)
    try:
        assert torch.equal(attend_on_cpu(query, span, Weighting(0.25, mask)), alone)
    finally:
        torch.set_num_threads(1)


def test_scores_that_keep_rising_or_fall_far_are_weighed_rightly():
    stored, values = Stored(), torch.randn(2, 2, 700, 16)
    keys = torch.linspace(-30, 30, 700)[:, None].expand_as(values) + torch.randn_like(values)
    stored.add(keys[:, :, :-1], values[:, :, :-1])
    span, query = stored.add(keys[:, :, -1:], values[:, :, -1:]), torch.tensor([1, -1, 0.01, 0]).repeat(2, 1, 16, 1)
    query = query.permute(0, 3, 1, 2).contiguous()
    expected = written_out(query, keys, values, Weighting(0.25)).float()
    torch.testing.assert_close(attend_on_cpu(query, span, Weighting(0.25)), expected, atol=5e-5, rtol=0)


def test_a_row_that_sees_nothing_is_finite_and_a_nan_is_not_hidden():
    query, span, mask = case(None, None, 100, 1)
    for hidden in (torch.zeros_like(mask), torch.full(mask.shape, -torch.inf)):
        assert attend_on_cpu(query, span, Weighting(0.25, hidden)).isfinite().all()
    span.columns.exact.entries[0].run.pages[0].view("keys", 1)[0, 50] = torch.nan
    assert attend_on_cpu(query, span, Weighting(0.25))[0, 0, :2].isnan().all()


def test_shapes_that_the_kernel_cannot_read_are_declined():
    query, span, mask = case(None, None, 100, 1)
    for bad in (query[:1], query[..., :8], query.half(), query[:, :3]):
        assert attend_on_cpu(bad, span, Weighting(0.25)) is None
    assert attend_on_cpu(query, span, Weighting(0.25, mask[..., :50])) is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_chunk_is_split_only_under_a_plainly_causal_mask(dtype):
    query, span, padded = case(None, None, 100, 40, sharing=3, dtype=dtype)
    mask, pair = padded[:1], span.ordered()
    expected = written_out(query, *pair, Weighting(0.3, mask))
    found = attend_chunk(query, *pair, 0.3).double()
    torch.testing.assert_close(found, expected, atol=2e-5 if dtype == torch.float32 else 0.04, rtol=0)
    for row, column in [(17, 60), (3, 139), (30, 120)]:
        (other := mask.clone())[..., row, column] ^= True
        assert not is_causal(other, *mask.shape[2:])
    assert is_causal(mask, *mask.shape[2:]) and not is_causal(padded, *mask.shape[2:])
