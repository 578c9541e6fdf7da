"""The buffers from which a captured step reads what changes with each token."""

import numpy as np
import torch

from cachekit.memory.allocation import to_device
from cachekit.memory.parts import Tensors
from cachekit.memory.table import Table

_ALIGNMENT = 16  # numbers. Compiled kernels assume that their inputs are aligned
_UNKNOWN = np.iinfo(np.int64).min


class Inputs:
    """Tokens, positions and tables lie in one buffer, so that one copy from the host brings all that has changed."""

    def __init__(self, given: Tensors, tables: list[Table], device: torch.device) -> None:
        """The `tables` have been fixed, and move into the buffer."""
        numbers = {name: tensor for name, tensor in given.items() if not tensor.is_floating_point()}
        tensors = [*numbers.values(), *(table.tensor for table in tables)]
        starts = np.cumsum([0, *(-(-tensor.numel() // _ALIGNMENT) * _ALIGNMENT for tensor in tensors)])
        self._buffer = torch.zeros(starts[-1], dtype=torch.long, device=device)
        self._sent = np.full(starts[-1], _UNKNOWN)  # what the tables are known to hold
        places = [start + np.arange(t.numel()).reshape(t.shape) for start, t in zip(starts, tensors, strict=False)]
        views = [
            self._buffer[start : start + t.numel()].view(t.shape).copy_(t)
            for start, t in zip(starts, tensors, strict=False)
        ]
        self._places, self._table_places = dict(zip(numbers, places, strict=False)), places[len(numbers) :]
        self.given = {name: tensor.to(device, copy=True) for name, tensor in given.items() if name not in numbers}
        self.given |= zip(numbers, views, strict=False)
        for table, view in zip(tables, views[len(numbers) :], strict=True):
            table.move(view)

    def load(self, given: Tensors, tables: list[Table]) -> None:
        places, values = [], []
        for ours, table in zip(self._table_places, tables, strict=True):
            rows = table.on_host()
            ours = ours[:, : rows.shape[1]]
            changed = self._sent[ours] != rows
            places.append(ours[changed])
            values.append(rows[changed])
        for name, tensor in given.items():
            if name in self._places and tensor.is_cpu:
                places.append(self._places[name].ravel())
                values.append(tensor.numpy().ravel())
            else:
                self.given[name].copy_(tensor)
        changes = np.stack([np.concatenate(places), np.concatenate(values)]).astype(np.int64, copy=False)
        self._sent[changes[0]] = _UNKNOWN  # in case the copy is interrupted
        self._buffer.index_copy_(0, *to_device(torch.from_numpy(changes), self._buffer.device))
        self._sent[changes[0]] = changes[1]
