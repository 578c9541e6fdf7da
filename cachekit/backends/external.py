"""Ranges from other libraries: optimum-quanto, and hqq's half-quadratic solver."""

from importlib import import_module
from typing import Any

import torch

from cachekit.backends.base import Backend, Ranges, on_unit_range


def library(module: str, package: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This backend needs {package}, which cannot be imported ({error}). Run `pip install {package}`, "
            "or use backend='native'."
        ) from error


class Quanto(Backend):
    def __init__(self, key_bits: int, value_bits: int) -> None:
        super().__init__(key_bits, value_bits)
        quanto = library("optimum.quanto", "optimum-quanto")
        self.optimizer, self.types = quanto.MaxOptimizer(), {8: quanto.qint8, 4: quanto.qint4, 2: quanto.qint2}

    def ranges(self, lines: torch.Tensor, bits: int) -> Ranges:
        # Given a single line, the optimizer reduces along the wrong axis.
        scale, shift = self.optimizer(lines.expand(max(len(lines), 2), -1), self.types[bits], axis=0)
        return scale[: len(lines)], -shift[: len(lines)]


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
