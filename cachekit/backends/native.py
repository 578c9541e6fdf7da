"""Ranges with no extra dependency: by least squares for integers, and around each line's mean for 8-bit floats."""

import torch

from cachekit.backends.base import Backend, Ranges, on_unit_range

# The fewer the levels, the more a line gains from giving up its extremes.
ROUNDS = {8: 0, 4: 2, 2: 6}


class Native(Backend):
    def ranges(self, lines: torch.Tensor, bits: int) -> Ranges:
        return on_unit_range(lines, lambda unit: _least_squares(unit, 2**bits - 1, ROUNDS[bits]))


def _least_squares(unit: torch.Tensor, top: int, rounds: int) -> Ranges:
    """Round to codes, fit a straight line from the codes to the data, and repeat."""
    mean = unit.mean(1, keepdim=True)
    scale, zero = torch.full_like(mean, 1 / top), torch.zeros_like(mean)
    for remaining in reversed(range(rounds)):
        codes = (unit - zero).div_(scale).round_().clamp_(0, top)
        middle = codes.mean(1, keepdim=True)
        codes -= middle
        spread = (codes * codes).sum(1, keepdim=True)
        if remaining:
            fitted = (codes * unit).sum(1, keepdim=True) / spread
        else:  # A least-squares fit shrinks the line, which flattens attention. End by matching its variance.
            fitted = ((unit - mean).square_().sum(1, keepdim=True) / spread).sqrt_()
        scale = torch.where(spread > 0, fitted, scale)
        zero = mean - scale * middle
    return scale, zero


class Fp8(Backend):
    widths = (8,)
    default_width = 8
    floating = torch.float8_e4m3fn

    def ranges(self, lines: torch.Tensor, bits: int) -> Ranges:
        zero = (lines / lines.shape[1]).sum(1, keepdim=True)
        return (lines - zero).abs().amax(1, keepdim=True) / torch.finfo(self.floating).max, zero
