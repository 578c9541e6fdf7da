"""8-bit floats around each line's mean."""

import torch

from cachekit.backends.base import Backend, Ranges


class Fp8(Backend):
    widths = (8,)
    default_width = 8
    floating = torch.float8_e4m3fn

    def ranges(self, lines: torch.Tensor, bits: int) -> Ranges:
        zero = (lines / lines.shape[1]).sum(1, keepdim=True)
        return (lines - zero).abs().amax(1, keepdim=True) / torch.finfo(self.floating).max, zero
