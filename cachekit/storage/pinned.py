"""A store addressed through a tensor, so that the same recorded operators serve every position."""

import torch

from cachekit.storage.blocks import BLOCK_NAMES, unpack
from cachekit.storage.packed import PackedStore
from cachekit.storage.plain import PlainStore
from cachekit.storage.tape import AXIS


class PinnedSpan:
    """Writes a step's tokens, for which `store.make_room` has been called, and stands for columns 0 to `count`.

    `cursor` holds the store's length before the step, and how many of its tokens are packed.
    """

    def __init__(
        self,
        store: PlainStore | PackedStore,
        cursor: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        count: int,
    ) -> None:
        self.held, self.cursor, self.count, self.new = store.tensors, cursor, count, keys.shape[AXIS]
        self.keys, self.values = self.held["keys"], self.held["values"]
        self.layout = store.layout if isinstance(store, PackedStore) else None
        self.reach = min(store.window - 1 + self.new, count) if store.window else count  # columns attended to, at most
        self.gathered: tuple[torch.Tensor, torch.Tensor] | None = None
        slots = torch.arange(self.new, device=keys.device).add_(cursor[0]).remainder_(self.keys.shape[AXIS])
        self.keys.index_copy_(AXIS, slots, keys)
        self.values.index_copy_(AXIS, slots, values)
        if self.layout:
            self.held["real"].index_fill_(AXIS, slots, True)

    def visible(self) -> torch.Tensor:
        """`[count]`: the columns that the step may attend to."""
        behind = self.cursor[0] + self.new - torch.arange(self.count, device=self.cursor.device)
        return (behind > 0) & (behind <= self.reach)

    def ordered(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Keys and values `[batch, heads, count, width]`, zero where not visible."""
        if self.gathered is None:
            columns, visible = torch.arange(self.count, device=self.cursor.device), self.visible()[:, None]
            keys, values = (_around(tensor, columns) for tensor in (self.keys, self.values))
            if self.layout:
                keys, values = self._with_blocks(keys, values, columns)
            self.gathered = keys.where(visible, 0), values.where(visible, 0)
        return self.gathered

    def _with_blocks(self, keys: torch.Tensor, values: torch.Tensor, columns: torch.Tensor) -> list[torch.Tensor]:
        assert self.layout
        held, first = self.held, self.layout.first
        blocks = unpack({name: held[name] for name in BLOCK_NAMES}, values.shape[3], self.layout)
        index = (columns - held["origins"][:, None])[:, None, :, None]
        result = []
        for name, exact, packed in zip(("first_keys", "first_values"), (keys, values), blocks, strict=True):
            if exact.dtype.itemsize < 4:
                packed = packed.clamp(torch.finfo(exact.dtype).min, torch.finfo(exact.dtype).max)
            packed = _around(packed, columns).to(exact.dtype)
            if first:
                own = held[name].take_along_dim(index.clamp(0, first - 1), AXIS)
                packed = own.where((index >= 0) & (index < first), packed)
            result.append(packed.where(columns[:, None] < self.cursor[1], exact))
        return result


def _around(tensor: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    return tensor.index_select(AXIS, columns % tensor.shape[AXIS])
