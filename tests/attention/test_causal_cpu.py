"""The CPU kernel with no mask, storing a step's tokens itself."""

from dataclasses import replace

import pytest
import torch

from cachekit.attention.cpu import attend_on_cpu
from cachekit.attention.exact import Weighting
from cachekit.kernels import compiler
from cachekit.memory.span import Span
from cachekit.plan.packing import Packing
from tests.attention.test_attention import written_out
from tests.memory.stored import Stored

CAUSAL = Weighting(0.25, causal=True)
SMALL_BLOCKS = Packing("native", 4, 4, 16, 3, 2)


def pair(count):
    return [torch.randn(2, count, 2, width).transpose(1, 2) for width in (16, 8)]


def filled(length, window=None, layout=None, pad=7):
    torch.manual_seed(length)
    (stored := Stored(window, layout, pads=(0, pad))).add(*pair(length))
    return stored


def expected(query, span, weighting=CAUSAL):
    return written_out(
        query, *span.ordered(), replace(weighting, mask=span.columns.causal_mask(query.shape[2]))
    ).float()


@pytest.fixture
def launches(monkeypatch):
    seen, launch = [], compiler.launch
    monkeypatch.setattr(compiler, "launch", lambda *args: seen.append(args) or launch(*args))
    return seen


@pytest.mark.parametrize("layout", [None, SMALL_BLOCKS])
@pytest.mark.parametrize(("length", "window"), [(62, None), (1020, None), (9, 3), (200, 40), (1100, 515)])
@pytest.mark.parametrize("new", [1, 6])
def test_one_launch_stores_the_new_tokens_and_attends_causally(layout, length, window, new, launches):
    stored, (keys, values), query = filled(length, window, layout), pair(new), torch.randn(2, 4, new, 16)
    write = stored.write(keys, values)
    span = write.add(1, keys, values, later=True)
    launches.clear()
    found = attend_on_cpu(query, span, CAUSAL)
    assert len(launches) == 1 and span.unstored is None
    assert torch.equal(span.ordered()[0][:, :, -new:], keys) and torch.equal(span.ordered()[1][:, :, -new:], values)
    torch.testing.assert_close(found, expected(query, span))


def test_a_bias_is_added_to_causal_scores():
    span, query = filled(70).add(*pair(6)), torch.randn(2, 4, 6, 16)
    weighting = replace(CAUSAL, bias=torch.randn(1, 4, 6, 76))
    torch.testing.assert_close(attend_on_cpu(query, span, weighting), expected(query, span, weighting))


def test_tokens_that_the_kernel_cannot_read_are_stored_before_it():
    (keys, values), query = (t.mT.contiguous().mT for t in pair(6)), torch.randn(2, 4, 6, 16)
    span = filled(70).write(keys, values).add(1, keys, values, later=True)
    found = attend_on_cpu(query, span, CAUSAL)
    assert torch.equal(span.ordered()[0][:, :, -6:], keys)
    torch.testing.assert_close(found, expected(query, span))


@pytest.mark.parametrize("pad", [73, 90])
def test_tokens_and_rows_that_are_all_padding_give_zeros(pad):
    (keys, values), query = pair(6), torch.randn(2, 4, 6, 16)
    span = filled(70, pad=pad).write(keys, values).add(1, keys, values, later=True)
    found, want = attend_on_cpu(query, span, CAUSAL), expected(query, span)
    want[1, : pad - 70] = 0
    torch.testing.assert_close(found, want)


@pytest.mark.parametrize("layout", [None, SMALL_BLOCKS])
def test_a_repeated_launch_follows_its_tables(layout, launches):
    (keys, values), query = pair(1), torch.randn(2, 4, 1, 16)
    first = filled(30, layout=layout).write(keys, values, origin=0)
    attend_on_cpu(query, first.add(1, keys, values, later=True), CAUSAL)  # before its tables move
    tables = first.fix(4096)
    output = attend_on_cpu(query, first.add(1, keys, values, later=True), CAUSAL)
    captured = launches[-1]
    for length in (1500, 12):
        later = filled(length, layout=layout).write(keys.normal_(), values.normal_(), origin=0)
        for own, other in zip(tables, later.tables, strict=True):
            own.tensor[:, : other.tensor.shape[1]] = other.tensor
        compiler.launch(*captured)
        span = Span(later.columns, 1)
        assert torch.equal(span.ordered()[1][:, :, -1:], values)
        torch.testing.assert_close(output, expected(query, span))


def test_keys_and_values_are_stored_in_one_launch(launches):
    stored, (keys, values) = filled(60), pair(9)
    launches.clear()
    span = stored.write(keys, values).add(1, keys, values)
    assert len(launches) == 1
    assert torch.equal(span.ordered()[0][:, :, -9:], keys) and torch.equal(span.ordered()[1][:, :, -9:], values)
