"""How one layer's keys and values are cut into pages, and what lies where in a page."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import gcd, prod
from typing import NamedTuple

import torch

from cachekit.plan.packing import Packing
from cachekit.plan.sizing import window_and_slack

PAGE_TOKENS = 64
_SHORT_PAGE = 16  # where each row or head has a partly used one beside little else
_ALIGNMENT = 16  # bytes, which a GPU loads at once
# Rotated values may outgrow float16, and lie around 0, where bfloat16's few digits are enough.
_VALUE_RANGES = torch.bfloat16


class Heads(NamedTuple):
    """One token's keys, or its values."""

    number: int
    width: int
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Heads":
        return cls(tensor.shape[1], tensor.shape[3], tensor.dtype)


class Field(NamedTuple):
    """One tensor among a layer's bytes in a page. Its first axis is the head."""

    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def within(self, data: torch.Tensor) -> torch.Tensor:
        """A view of uint8 `[..., layer bytes]` as `[..., *shape]`."""
        return data.narrow(-1, self.offset, self.nbytes).view(self.dtype).unflatten(-1, self.shape)


class PageShape(NamedTuple):
    tokens: int
    fields: dict[str, Field]
    layer_bytes: int


def _page_shape(tokens: int, **tensors: tuple[tuple[int, ...], torch.dtype]) -> PageShape:
    fields, offset = {}, 0
    for name, (shape, dtype) in tensors.items():
        fields[name] = Field(offset, shape, dtype)
        offset += -(-fields[name].nbytes // _ALIGNMENT) * _ALIGNMENT
    return PageShape(tokens, fields, offset)


@dataclass(frozen=True)
class Paging:
    """A row has `exact` pages. A packed one also has `blocks` for its older tokens, and one page of `sinks`.

    Once compressed, its `survivors` lie in pages of one head each.
    """

    keys: Heads
    values: Heads
    window: int | None
    packing: Packing | None

    @cached_property
    def shapes(self) -> dict[str, PageShape]:
        if (packing := self.packing) is None:
            # A window drops whole pages, so they must be short beside its slack.
            exact = self._exact(min(max(self.window // 64, 1), _SHORT_PAGE) if self.window else PAGE_TOKENS)
            return {"exact": exact, "survivors": self.of_one_head._exact(_SHORT_PAGE)}
        return {
            "exact": self._exact(gcd(packing.block, _SHORT_PAGE)),
            "blocks": self._block(packing),
            "sinks": self._exact(packing.sinks),
            "survivors": self.of_one_head._block(packing),
        }

    @cached_property
    def of_one_head(self) -> "Paging":
        return replace(self, keys=self.keys._replace(number=1), values=self.values._replace(number=1))

    def _block(self, packing: Packing) -> PageShape:
        keys, values, block = self.keys, self.values, packing.block
        channels = packing.channels(values.width)
        groups = values.number, values.width // channels
        return _page_shape(
            block,
            key_codes=((keys.number, keys.width, block * packing.key_bits // 8), torch.uint8),
            key_ranges=((keys.number, 2, keys.width), keys.dtype),
            value_codes=((*groups, block, -(-channels * packing.value_bits // 8)), torch.uint8),
            value_ranges=((*groups, 2, block), _VALUE_RANGES),
        )

    def _exact(self, tokens: int) -> PageShape:
        keys, values = (((heads.number, tokens, heads.width), heads.dtype) for heads in (self.keys, self.values))
        return _page_shape(tokens, keys=keys, values=values)

    def page_counts(self, tokens: int) -> dict[str, int]:
        """The most pages of each kind that a row holds on its way to this length."""
        size, window, packing = self.shapes["exact"].tokens, self.window, self.packing
        exact = -(-tokens // size)
        if packing is None:
            return {"exact": min(exact, -(-(window_and_slack(window) - 1) // size) + 1) if window else exact}
        blocks = max(tokens - packing.recent, 0) // packing.block
        return {
            "exact": min(exact, -(-packing.exact_slots // size)),
            "blocks": min(blocks, packing.window_blocks(window)) if window else blocks,
            "sinks": min(packing.sinks, 1),
        }

    def row_bytes(self, tokens: int) -> int:
        return sum(count * self.shapes[kind].layer_bytes for kind, count in self.page_counts(tokens).items())
