"""Launches that a GPU would refuse."""

from functools import cache
from unittest import mock

import pytest
import torch

from cachekit.attention import chunk
from cachekit.kernels import verdicts
from cachekit.kernels.interface import Direction
from cachekit.kernels.verdicts import Verdict
from cachekit.memory import cuda_blocks, transfer
from cachekit.plan.packing import Packing
from tests.memory.stored import Stored

triton_transfer = pytest.importorskip("cachekit.kernels.triton_transfer")


@pytest.mark.parametrize("working", [0, 2])
def test_a_copy_that_cannot_launch_falls_back_although_its_check_has_passed(monkeypatch, working):
    def launch(*args):
        launches.append(1)
        if len(launches) > working:
            raise RuntimeError("Failed to find C compiler")
        transfer._with_torch(*args)
        return True

    launches = []
    monkeypatch.setattr(transfer, "TRITON_DEVICES", {"cpu"})
    monkeypatch.setattr(transfer, "_with_triton", launch)
    monkeypatch.setattr(verdicts, "triton_verdicts", {})
    monkeypatch.setattr(Verdict, "passed", True)
    with pytest.warns(UserWarning, match="CUDA copy is not available .*C compiler") as caught:
        (stored := Stored()).add(*(data := torch.randn(2, 2, 1, 9, 8)))
    assert len(caught) == 1 and torch.equal(stored.read(), data)


def test_so_does_a_prefills_attention(monkeypatch):
    monkeypatch.setattr(chunk, "_verdict_on", cache(Verdict))
    monkeypatch.setattr(Verdict, "passed", True)
    kernel = mock.Mock(side_effect=RuntimeError("No execution plans"), __name__="kernel")
    with pytest.warns(UserWarning, match="slower attention"):
        assert chunk._checked(kernel, *torch.ones(3, 1, 1, 4, 8), 1.0, None) is None


def test_a_capture_that_fails_does_not_count_against_a_kernel(monkeypatch):
    (verdict := Verdict(device := torch.device("cuda"))).keep()
    monkeypatch.setattr(verdicts, "triton_verdicts", {("copy", device, ()): verdict})
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(ZeroDivisionError):
        verdicts.checked("copy", device, (), pytest.fail, lambda: 1 / 0)
    assert verdict.passed


def test_only_a_grids_first_axis_grows_with_rows_and_columns(monkeypatch):
    monkeypatch.setattr("cachekit.kernels.triton_blocks.unpack", kernel := mock.MagicMock())
    monkeypatch.setattr(triton_transfer, "transfer", kernel)
    (stored := Stored(None, Packing())).add(*torch.ones(2, 1, 2, 300, 64))
    columns, dense = stored.group.columns(), torch.ones(64).expand(40_000, 2, 300, 64)
    cuda_blocks._unpack(columns.blocks, 0, (dense, dense), columns.paging)
    for many in (dense, torch.ones(64).expand(1, 2, 1 << 22, 64)):
        triton_transfer.launch(many, columns.exact.tensor, 0, 64, Direction.READ)
    grids = [call.args[0] for call in kernel.__getitem__.call_args_list]
    assert len(grids) == 3 and all(max(grid[1:]) <= 65_535 < grid[0] for grid in grids)
