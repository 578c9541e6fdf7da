"""Ranges from optimum-quanto."""

import torch

from cachekit.backends.base import Backend, Ranges, library


class Quanto(Backend):
    def __init__(self, key_bits: int, value_bits: int) -> None:
        super().__init__(key_bits, value_bits)
        quanto = library("optimum.quanto", "optimum-quanto")
        self.optimizer, self.types = quanto.MaxOptimizer(), {8: quanto.qint8, 4: quanto.qint4, 2: quanto.qint2}

    def ranges(self, lines: torch.Tensor, bits: int) -> Ranges:
        # Given a single line, the optimizer reduces along the wrong axis.
        scale, shift = self.optimizer(lines.expand(max(len(lines), 2), -1), self.types[bits], axis=0)
        return scale[: len(lines)], -shift[: len(lines)]
