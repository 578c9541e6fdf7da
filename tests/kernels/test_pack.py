"""The packing kernel against torch's packing."""

import pytest
import torch

from cachekit.kernels import compiler
from cachekit.memory import blocks
from cachekit.memory.pages import Layout, Spare
from cachekit.memory.track import Track, settled
from cachekit.plan.packing import Packing
from cachekit.plan.paging import Heads, Paging


def paging_of(packing, widths, dtype):
    return Paging(*(Heads(2, width, dtype) for width in widths), None, packing)


@pytest.mark.parametrize(
    ("packing", "widths", "dtype"),
    [
        (Packing(), (64, 128), torch.bfloat16),
        (Packing("native", 8, 2, 12), (7, 10), torch.float32),
        (Packing("native", 2, 8, 16), (24, 48), torch.float16),
    ],
)
def test_the_kernel_packs_as_torch_does(packing, widths, dtype):
    torch.manual_seed(0)
    paging, counted = paging_of(packing, widths, dtype), torch.rand(9, packing.block) < 0.8
    counted[:5], counted[5] = True, False
    pair = [torch.randn(9, packing.block, 2, width).mul(3).add(5).to(dtype).transpose(1, 2) for width in widths]
    for dense in pair:
        dense[0] = 2.5
        dense[1] *= torch.finfo(dtype).max / 400
        dense[2, 0, 3, 1], dense[3, 1, 0, 0] = torch.nan, torch.inf
        dense.masked_fill_(~counted[:, None, :, None], torch.nan)
    found, expected = (pack(*pair, counted, paging) for pack in (blocks.pack, blocks._with_torch))
    assert blocks._kernel(paging) and (found != expected)[4:].float().mean() < 0.1
    for ours, theirs in zip(*(blocks.unpack(data[:, None], paging) for data in (found, expected)), strict=True):
        assert torch.equal(ours.isfinite(), theirs.isfinite())
        ours, theirs = (side.nan_to_num(0, 0, 0).flatten(1).double() for side in (ours, theirs))
        # A number that lies between two codes may go to either, and that moves its line's fit.
        assert ((ours - theirs).norm(dim=1) <= 0.01 * theirs.norm(dim=1)).all()
        assert ((ours - theirs).abs() <= 1e-4 * theirs.abs().amax(1, keepdim=True)).float().mean() > 0.98


@pytest.mark.parametrize("kernels", [True, False])
def test_a_step_packs_all_layers_of_a_page_at_once(kernels, monkeypatch):
    paging, calls = paging_of(Packing("native", 8, 2, 12, 0), (7, 10), torch.float32), []
    tracks = [Track.empty(Layout(paging, 5, torch.device("cpu"))).grown(24, Spare()) for _ in range(3)]
    pages = [track.exact.pages[start : start + 3] for track in tracks for start in (0, 3)]  # of four tokens each
    pairs = [
        [torch.cat([page.field(name).normal_() for page in own], 2) for name in ("keys", "values")] for own in pages
    ]
    if not kernels:
        monkeypatch.setattr(compiler, "kernel_for", lambda variant: None)
        monkeypatch.setattr(blocks, "_PIECE", 15 * tracks[0].exact.pages[0].data.nbytes)
    counted = [(torch.arange(12) >= sinks).expand(5, -1) for sinks in (4, 0)] * 3
    expected = [blocks.pack(*pair, own, paging) for pair, own in zip(pairs, counted, strict=True)]
    own = getattr(blocks, name := "_with_llvm" if kernels else "_with_torch")
    monkeypatch.setattr(blocks, name, lambda *args: calls.append(1) or own(*args))
    found = [page.data for track in settled(tracks, 0, Spare()) for page in track.blocks.pages]
    assert torch.equal(torch.stack(found), torch.stack(expected))
    assert len(calls) == (6 if kernels else 2)
