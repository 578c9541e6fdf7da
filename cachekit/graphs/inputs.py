"""The buffers from which a captured step reads what changes with each token."""

import numpy as np
import torch

from cachekit.memory.allocation import to_device
from cachekit.memory.pages import Table
from cachekit.memory.parts import Tensors

_ALIGNMENT = 16  # numbers. Compiled kernels assume that their inputs are aligned


class Inputs:
    """Tokens, positions and tables lie in one buffer, so that one copy from the host brings them all."""

    def __init__(self, given: Tensors, tables: list[Table], device: torch.device) -> None:
        """The `tables` have been fixed, and move into the buffer."""
        numbers = {name: tensor for name, tensor in given.items() if not tensor.is_floating_point()}
        tensors = [*numbers.values(), *(table.tensor for table in tables)]
        starts = np.cumsum([0, *(-(-tensor.numel() // _ALIGNMENT) * _ALIGNMENT for tensor in tensors)])
        self._buffer = torch.zeros(starts[-1], dtype=torch.long, device=device)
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
        """Sends each number with its place in the buffer, as most of a table's room is not in use."""
        values = [table.on_host() for table in tables]
        places = [room[:, : rows.shape[1]] for room, rows in zip(self._table_places, values, strict=True)]
        for name, tensor in given.items():
            if name in self._places and tensor.is_cpu:
                places.append(self._places[name])
                values.append(tensor.numpy())
            else:
                self.given[name].copy_(tensor)
        pairs = np.concatenate(places + values, axis=None).astype(np.int64, copy=False).reshape(2, -1)
        self._buffer.index_copy_(0, *to_device(torch.from_numpy(pairs), self._buffer.device).unbind())
