"""Packing and unpacking in Triton, each against torch: on a GPU if there is one, else under Triton's interpreter."""

import pytest
import torch

from cachekit.kernels import verdicts
from cachekit.memory import blocks, cuda_blocks
from cachekit.memory.span import Span
from cachekit.plan.packing import Packing
from cachekit.plan.paging import Heads, Paging
from tests.attention.interpreter import quick_interpreter  # noqa: F401
from tests.attention.test_triton import DEVICE, Recording
from tests.memory.stored import Stored

pytestmark = [pytest.mark.usefixtures("quick_interpreter"), pytest.mark.filterwarnings("error:cachekit")]
LAYOUTS = [
    (Packing(), (24, 128), torch.float16),
    (Packing("native", 2, 8, 16, 0, 2), (80, 16), torch.float32),
    (Packing("fp8", 8, 8, 32, 0), (16, 32), torch.float32),
]


@pytest.fixture
def through(monkeypatch):
    """Runs a function with these blocks' kernels on or off. Copies keep their own way."""

    def run(kernels, function, *args):
        devices = type("transfer", (), {"TRITON_DEVICES": {DEVICE} if kernels else set()})
        monkeypatch.setattr(cuda_blocks, "transfer", devices)
        return function(*args)

    monkeypatch.setattr(verdicts, "triton_verdicts", {})
    monkeypatch.setattr(blocks, "_kernel", lambda paging: None)  # the CPU's
    return run


def passed(kernel):
    return [verdict.passed for (name, *_), verdict in verdicts.triton_verdicts.items() if name == kernel]


def stored_columns(packing, widths, dtype):
    """Unequal rows, read from the middle of a block."""
    torch.manual_seed(0)
    stored, length = Stored(None, packing, pads=(0, packing.block - 3)), 2 * packing.block + packing.recent + 1
    stored.add(*(torch.randn(2, 1, length, width).to(DEVICE, dtype) for width in widths))
    return stored.group.columns(3)


@pytest.mark.parametrize(("packing", "widths", "dtype"), LAYOUTS)
def test_unpacking_gives_what_torch_does(through, packing, widths, dtype):
    columns = through(False, stored_columns, packing, widths, dtype)
    found, expected = (through(kernels, Span(columns, 1).ordered) for kernels in (True, False))
    assert passed("unpacking") == [True]
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(("packing", "widths", "dtype"), LAYOUTS[:2])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_packing_gives_what_torch_does(through, packing, widths, dtype):
    torch.manual_seed(0)
    keys, values = (torch.randn(3, packing.block, 1, width).to(DEVICE, dtype).transpose(1, 2) for width in widths)
    counted = torch.ones(3, packing.block, dtype=torch.bool, device=DEVICE)
    keys[..., 0], keys[..., 1] = 7, keys[..., 1] * 9000
    counted[0, :5], keys[0, :, :5], values[0, :, :5] = False, torch.inf, torch.inf
    keys[2, 0, 3, 4] = values[2, 0, 3, 4] = torch.nan
    paging = Paging(Heads.of(keys), Heads.of(values), None, packing)
    found, expected = (through(kernels, blocks.pack, keys, values, counted, paging) for kernels in (True, False))
    assert passed("packing") == [True]
    codes = paging.shapes["blocks"].fields["key_codes"]
    assert codes.within(found[:2]).ne(codes.within(expected[:2])).float().mean() < 0.03
    for ours, theirs in zip(*(blocks.unpack(data[:, None], paging) for data in (found, expected)), strict=True):
        assert torch.equal(ours.isnan(), theirs.isnan()) and ours[2].isnan().any()
        assert ((ours - theirs)[:2].norm(dim=2) <= 0.1 * theirs[:2].norm(dim=2)).all()


def test_kernels_that_fail_their_checks_are_never_used(through, monkeypatch):
    monkeypatch.setattr(cuda_blocks, "_pack", lambda pair, kept, paging: blocks._with_torch(*pair[::-1], kept, paging))
    monkeypatch.setattr(cuda_blocks, "_unpack", lambda table, member, pair, paging: pair)

    def read():
        return Span(stored_columns(Packing(), (64, 64), torch.float32), 1).ordered()

    with pytest.warns(UserWarning, match="packing is not available .*it is off by") as caught:
        torch.testing.assert_close(through(True, read), through(False, read), atol=0, rtol=0)
    assert len(caught) == 2


def test_a_step_packs_all_rows_and_layers_in_one_launch_and_a_layer_unpacks_in_one(through, monkeypatch):
    recording = Recording()
    for name in ("pack", "unpack"):
        monkeypatch.setattr(f"cachekit.kernels.triton_blocks.{name}", recording)
    monkeypatch.setattr(cuda_blocks, "checked", lambda *args: args[-1]())
    stored, pair = Stored(None, Packing()), torch.randn(2, 3, 2, 144, 64, device=DEVICE)
    stored.add(*pair[..., :143, :])
    through(True, stored.add, *pair[..., 143:, :])
    assert recording.grids == [(3 * 2, 2, 2)]
    through(True, stored.read)
    assert recording.grids[1:] == [(3 * 2, 2)]
