"""Compiles the launches that cachekit really makes for sm_80 and sm_90, with no GPU."""

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from cachekit.attention import cuda
from cachekit.attention.scoring import Scoring
from cachekit.kernels import triton_attention, triton_transfer
from cachekit.kernels.interface import Direction
from cachekit.plan.packing import Packing
from tests.memory.stored import Stored

TYPES = {torch.bfloat16: "bf16", torch.float32: "fp32", torch.int64: "i64", torch.uint8: "u8", torch.bool: "u1"}
TYPES[torch.int16] = "i16"
SHARED_MEMORY = 99 * 1024  # the least that a GPU of these generations gives a program


class Compiling:
    def __init__(self, kernel):
        self.kernel = kernel

    def __getitem__(self, grid):
        return self.compile

    def compile(self, *arguments, **named):
        options = {name: named.pop(name) for name in ("num_warps", "num_stages") if name in named}
        given = {**dict(zip(self.kernel.arg_names, arguments, strict=False)), **named}
        constants = {item.name: given[item.name] for item in self.kernel.params if item.is_constexpr}
        signature = {name: "constexpr" if name in constants else kind(given[name]) for name in self.kernel.arg_names}
        # Triton specializes on what is a multiple of 16, which is what lets it pipeline loads through shared memory.
        aligned = {
            (item.num,): [["tt.divisibility", 16]]
            for item in self.kernel.params
            if not (item.is_constexpr or item.do_not_specialize) and is_aligned(given[item.name])
        }
        for architecture in (80, 90):
            source, target = ASTSource(self.kernel, signature, constants, aligned), GPUTarget("cuda", architecture, 32)
            built = triton.compile(source, target, options)
            assert built.asm["cubin"] and built.metadata.shared <= SHARED_MEMORY, built.metadata.shared
            print(f"sm_{architecture}", built.name, built.metadata.shared)


def kind(value):
    return f"*{TYPES[value.dtype]}" if isinstance(value, torch.Tensor) else {int: "i32", float: "fp32"}[type(value)]


def is_aligned(value):
    return isinstance(value, torch.Tensor) or (isinstance(value, int) and value % 16 == 0)


if __name__ == "__main__":
    for name in ("partial_attention", "merge"):
        setattr(triton_attention, name, Compiling(getattr(triton_attention, name)))
    keys, values = torch.randn(2, 1, 8, 200, 128).bfloat16()
    query, mask = torch.randn(1, 32, 1, 128).bfloat16(), torch.ones(1, 1, 1, 201, dtype=torch.bool)
    for store, scoring in [
        (Stored(), Scoring(0.1, mask.bfloat16(), softcap=30.0, sinks=torch.ones(32))),
        (Stored(packing=Packing()), Scoring(0.1, mask)),
    ]:
        store.add(keys, values)
        cuda.launch(query, store.add(keys[:, :, :1], values[:, :, :1]), scoring)
    triton_transfer.transfer = Compiling(triton_transfer.transfer)
    for direction in Direction:
        triton_transfer.launch(keys, store.group.columns().exact.tensor, 4096, 64, direction)
