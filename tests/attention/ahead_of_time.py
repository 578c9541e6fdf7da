"""Compiles the launches that cachekit really makes, with no GPU. Triton itself decides what is a new variant.

`python -m tests.attention.ahead_of_time` covers the default layouts on sm_90, and `--all` others and sm_80 too.
"""

import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from cachekit.attention import cuda
from cachekit.attention.exact import Weighting
from cachekit.kernels import triton_attention, triton_blocks, triton_transfer
from cachekit.kernels.interface import Direction
from cachekit.memory import cuda_blocks
from cachekit.plan.packing import Packing
from tests.memory.stored import Stored

SHARED_MEMORY = 99 * 1024  # the least that a GPU of these generations gives a program


class Compiling:
    """Stands for a kernel, and compiles it in place of each launch."""

    def __init__(self, kernel, built):
        self.kernel, self.built = kernel, built

    def __getitem__(self, grid):
        return lambda *args, **named: self.built.append(self.kernel.warmup(*args, grid=grid, **named))


def aim_at(architecture):
    driver = SimpleNamespace(
        get_current_device=lambda: architecture,  # Triton keeps its kernels by device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    triton.runtime.driver.set_active(driver)


def attend(
    packing=None, window=None, batch=1, length=200, new=1, width=128, dtype=torch.bfloat16, extras=False, keep=None
):
    """A step of Llama's shape. With an odd `length` the query is not aligned, and the new tokens are stored already."""
    odd, stored = length % 2, Stored(window, packing)
    stored.add(*(pair := torch.zeros(2, batch, 2, length, width, dtype=dtype)))
    if keep:
        stored.compress(torch.rand(2, length) < keep, *pair[:, 0])
    pair = torch.zeros(2, batch, 2, new, width, dtype=dtype)
    span = stored.write(*pair).add(odd, *pair, later=not odd)
    query, weighting = torch.zeros(batch, 8, new, width + odd, dtype=dtype)[..., odd:], Weighting(0.1, causal=not odd)
    if extras:
        mask = torch.ones(batch, 1, new, span.count, dtype=torch.bool)
        weighting = Weighting(0.1, mask, mask.to(dtype), softcap=30.0, sinks=torch.ones(8))
    cuda.launch(query, span, weighting)


def attend_to_a_latent(packing, is_masked):
    """Of DeepSeek's shape."""
    stored = Stored(None, packing)
    stored.add(*(torch.zeros(1, 1, 200, width, dtype=torch.bfloat16) for width in (512, 64)))
    pair = [torch.zeros(1, 1, 1, width, dtype=torch.bfloat16) for width in (512, 64)]
    span, mask = stored.write(*pair).add(0, *pair, later=True), torch.ones(1, 1, 1, 201, dtype=torch.bool)
    weighting = Weighting(0.1, mask if is_masked else None, causal=not is_masked, latent=True)
    cuda.launch(torch.zeros(1, 16, 1, 576, dtype=torch.bfloat16), span, weighting)


def pack_and_unpack(packing, length, width=128, dtype=torch.bfloat16):
    (stored := Stored(None, packing)).add(*(pair := tuple(torch.zeros(2, 1, 2, length, width, dtype=dtype))))
    columns, counted = stored.group.columns(), torch.ones(1, packing.block, dtype=torch.bool) if length % 2 else None
    cuda_blocks._unpack(columns.blocks, length % 2, pair, columns.paging)
    if not packing.floating:
        cuda_blocks._pack(tuple(dense[:, :, : packing.block] for dense in pair), counted, columns.paging)


def variants(built):
    """Those since the last call."""
    found = list({kernel.hash: kernel for kernel in built}.values())
    built.clear()
    for kernel in found:
        assert kernel.asm["cubin"] and kernel.metadata.shared <= SHARED_MEMORY, (kernel.name, kernel.metadata.shared)
    return found


def defaults(built):
    for packing, count in [(None, 2), (Packing(), 3)]:
        for batch, length in [(1, 200), (1, 15), (3, 1), (16, 832)]:
            attend(packing, batch=batch, length=length)
        found = variants(built)
        assert len(found) == count, [kernel.name for kernel in found]
        code = found[0].asm["ptx"]
        assert "cp.async.cg" in code and "ldmatrix" in code, "pages are not read 16 bytes at a time, ahead of their use"
        assert ("lop3.b32 a, a, 0x000f000f" in code) == bool(packing)
        for length, keep in [(200, 0.3), (832, 0.5)]:
            attend(packing, length=length, keep=keep)
        assert len(variants(built)) == count + 1
    for new, length in [(2, 200), (7, 15), (16, 64)]:
        attend(new=new, length=length, extras=True)
    assert len(variants(built)) == 2

    for length in (101, 320):
        pack_and_unpack(Packing(), length)
    assert len(variants(built)) == 2

    (stored := Stored()).add(*(pair := torch.zeros(2, 1, 2, 200, 128, dtype=torch.bfloat16)))
    for direction in Direction:
        triton_transfer.launch(pair[0], stored.group.columns().exact.tensor, 4096, 64, direction)
    assert len(variants(built)) == 3


def others(built):
    for packing in (None, Packing(), Packing("native", 2, 8, 128), Packing("fp8", 8, 8, 32)):
        attend(packing, window=700, new=3, extras=True)
        attend_to_a_latent(packing, is_masked=packing is None)
        attend(packing, width=256)
        attend(packing, width=80, dtype=torch.float16)
        attend(packing, width=64, dtype=torch.float32)
        if packing:
            pack_and_unpack(packing, 320, 256)
            pack_and_unpack(packing, 320, 64, torch.float32)
        variants(built)


if __name__ == "__main__":
    built, everything = [], "--all" in sys.argv
    cuda._runs_ptx = lambda device: True
    for module, name in [
        (triton_attention, "partial_attention"),
        (triton_attention, "merge"),
        (triton_blocks, "pack"),
        (triton_blocks, "unpack"),
        (triton_transfer, "transfer"),
    ]:
        setattr(module, name, Compiling(getattr(module, name), built))
    for architecture in (90, 80) if everything else (90,):
        aim_at(architecture)
        defaults(built)
        if everything:
            others(built)
        print(f"sm_{architecture}: compiled")
