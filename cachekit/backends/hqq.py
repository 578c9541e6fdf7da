"""Ranges from hqq's half-quadratic solver."""

import torch

from cachekit.backends.base import Backend, Ranges, library, on_unit_range


class Hqq(Backend):
    def __init__(self, key_bits: int, value_bits: int) -> None:
        super().__init__(key_bits, value_bits)
        self.quantizer = library("hqq.core.quantize", "hqq").Quantizer

    def ranges(self, lines: torch.Tensor, bits: int) -> Ranges:
        def fit(unit: torch.Tensor) -> Ranges:
            options = {"group_size": unit.shape[1], "axis": 1, "bitpack": False, "device": unit.device}
            _, found = self.quantizer.quantize(unit, nbits=bits, **options)
            scale = found["scale"].float()
            return scale, -found["zero"] * scale

        return on_unit_range(lines, fit)
