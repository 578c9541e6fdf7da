"""What the host does for a step must not grow with the pages, nor its launches with the rows."""

import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from cachekit.kernels import compiler
from cachekit.memory import pages
from cachekit.memory.group import Write
from cachekit.memory.pages import Spare
from cachekit.plan.packing import Packing
from tests.memory.stored import Stored

PACKINGS = pytest.mark.parametrize("packing", [None, Packing("native", 8, 8, 16, 2, 2)], ids=["exact", "packed"])


def steps(stored, count):
    """The host's part of replayed steps on a GPU."""
    for _ in range(count):
        write = Write(stored.group, 1, 0, Spare(), origin=0)
        for own in write.tables:
            own.on_host()
            own._tell_allocator("a stream")
        stored.group = write.result(stored.group.layers)
        yield write


@PACKINGS
def test_a_step_makes_as_many_calls_at_any_length(monkeypatch, packing):
    monkeypatch.setattr(pages, "_CHECKS", False)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *args: None)
    counts = []
    for length in (256, 2048):
        (stored := Stored(None, packing)).add(*torch.randn(2, 2, 1, length, 16))
        list(steps(stored, 20))
        calls, before = [], sys.getprofile()
        sys.setprofile(lambda frame, event, _, calls=calls: "cachekit" in frame.f_code.co_filename and calls.append(1))
        try:
            list(steps(stored, 64))  # in which each row gains pages
        finally:
            sys.setprofile(before)
        counts.append(len(calls))
    assert counts[0] == counts[1] > 0


@PACKINGS
@pytest.mark.parametrize("window", [None, 70])
def test_the_allocator_hears_of_each_page_that_a_step_reads(monkeypatch, packing, window):
    told = {}  # which also keeps each id from being used again
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda data, stream: told.update({id(data): data}))
    (stored := Stored(window, packing)).add(*torch.randn(2, 1, 1, 150, 16))
    for cut in (0, 3):  # going on from a cut copies the last page
        stored.group = stored.group.cut(stored.group.length - cut)
        for write in steps(stored, 70):
            assert all(id(page.data) in told for own in write.tables for page in own.entries[0].run.pages)


class Launches(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += not operator.is_view
        return operator(*args, **kwargs or {})


@PACKINGS
@pytest.mark.parametrize("window", [None, 1070])
def test_without_kernels_all_rows_are_gathered_at_once(monkeypatch, packing, window):
    monkeypatch.setattr(compiler, "kernel_for", lambda variant: None)
    counts = []
    for pads in [(0, 1100, 3, 70, 1099), (0, 1100, 3, 70, 1099) * 2]:
        stored, data = Stored(window, packing, pads), torch.randn(2, len(pads), 2, 1100, 16)
        stored.add(*data)
        for row, pad in enumerate(pads):
            data[:, row, :, :pad] = 0
        stored.read()  # what runs for the first time makes some constants
        with Launches() as launches:
            found = stored.read()
        torch.testing.assert_close(found, data[:, :, :, -found.shape[3] :], atol=0.08 if packing else 0, rtol=0)
        counts.append(launches.count)
    assert counts[0] == counts[1]
