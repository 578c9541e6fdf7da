"""What a backend is, and what several of them need."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch

from cachekit.errors import CacheError

Ranges = tuple[torch.Tensor, torch.Tensor]


class Backend(ABC):
    widths: tuple[int, ...] = (8, 4, 2)
    default_width = 4
    floating: torch.dtype | None = None  # float8_e4m3fn or float8_e5m2, if codes are such numbers and not integers

    def __init__(self, key_bits: int, value_bits: int) -> None:
        for bits in (key_bits, value_bits):
            if bits not in self.widths:
                name, valid = type(self).__name__.lower(), " or ".join(map(str, self.widths))
                raise CacheError(f"The {name} backend packs {valid} bits, not {bits}. Drop the width, or use 'native'.")

    @abstractmethod
    def ranges(self, lines: torch.Tensor, bits: int) -> Ranges:
        """float32 `[count, width]` -> scale and zero `[count, 1]`, such that a line is near `code * scale + zero`."""


def on_unit_range(lines: torch.Tensor, fit: Callable[[torch.Tensor], Ranges]) -> Ranges:
    """Run `fit` on lines moved into 0 to 1, where squares cannot overflow and a constant line is all 0."""
    low, high = lines.amin(1, keepdim=True), lines.amax(1, keepdim=True)
    half_span = high / 2 - low / 2
    scale, zero = fit((lines / 2 - low / 2) / half_span.clamp(min=1e-30))
    return scale * 2 * half_span, low + zero * 2 * half_span
