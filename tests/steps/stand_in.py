"""What a CUDA graph does, on a CPU: it repeats the operators that it saw, on the same memory, and runs no Python."""

from functools import partial
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from cachekit.kernels import compiler

aten = torch.ops.aten


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.entries = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        indexed = operator.overloadpacket in (aten.index, aten.index_put, aten.index_put_)
        if indexed:
            syncs = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            syncs = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags)
        if syncs:
            raise RuntimeError(f"operation not permitted when stream is capturing: {operator}")
        result = operator(*args, **(kwargs or {}))
        self.entries.append((operator, (args, kwargs or {}), result))
        return result

    def launch(self, launch, kernel, arguments):
        launch(kernel, arguments)
        self.entries.append((partial(launch, kernel, arguments), ((), {}), None))

    def play(self):
        for operator, (args, kwargs), result in self.entries:
            if isinstance(operator, partial):  # one of cachekit's kernels, with the addresses that it was given then
                operator()
            elif not operator.is_view:  # a view still looks at the same memory
                fresh = operator(*args, **kwargs)
                for old, new in zip(tree_leaves(result), tree_leaves(fresh), strict=True):
                    if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)


class Device:
    """Counts captures and replays."""

    def __init__(self, monkeypatch):
        self.captures = self.replays = 0
        self.capturing = False
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: self.capturing)

    def capture(self, action, device):
        action()
        self.capturing = True
        try:
            with Tape() as tape, mock.patch.object(compiler, "launch", partial(tape.launch, compiler.launch)):
                action()
        finally:
            self.capturing = False
        self.captures += 1
        # As on a GPU, a tensor that is later given other memory leaves the graph with the old.
        tape.entries = tree_map_only(torch.Tensor, torch.Tensor.detach, tape.entries)

        def replay():
            self.replays += 1
            tape.play()

        return replay
