"""What a CUDA graph does, on a CPU: it repeats the operators that it saw, on the same memory, and runs no Python."""

import copy
import weakref
from functools import partial
from itertools import pairwise

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from cachekit.graphs import capture
from cachekit.kernels import compiler

aten = torch.ops.aten


def capturable(model):
    """On a GPU transformers picks this by itself while a graph is captured."""
    model = copy.deepcopy(model)
    if any("expert" in name for name in vars(model.config)) and model._can_set_experts_implementation():
        model.set_experts_implementation("batched_mm")
    return model


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.entries = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        indexed = operator.overloadpacket in (aten.index, aten.index_put, aten.index_put_)
        if indexed:
            syncs = any(index is not None and index.dtype == torch.bool for index in args[1])
            syncs &= not (
                len(args) == 3 and len(args[1]) == 1 and args[2].numel() == 1
            )  # torch makes that a masked_fill
        else:
            syncs = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags)
        if syncs:
            raise RuntimeError(f"operation not permitted when stream is capturing: {operator}")
        result = operator(*args, **(kwargs or {}))
        self.entries.append((operator, (args, kwargs or {}), result))
        return result

    def note_launch(self, kernel, arguments, tensors, outputs):
        self.entries.append((partial(compiler.launch, kernel, arguments), (tensors, {}), None))

    def play(self, start, stop):
        for operator, (args, kwargs), result in self.entries[start:stop]:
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
        self.capturing, self.tape, self.on_replay = False, None, None
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: self.capturing)

    def capture(self, action, device):
        action()
        self.capturing, tape, cuts = True, Tape(), []
        token = capture.ends_a_piece.set(lambda: cuts.append(len(tape.entries)))
        try:
            with tape:
                action()
        finally:
            capture.ends_a_piece.reset(token)
            self.capturing = False
        self.captures += 1
        # As on a GPU, a tensor that is later given other memory leaves the graph with the old.
        tape.entries = tree_map_only(torch.Tensor, torch.Tensor.detach, tape.entries)

        def play(start, stop):
            with torch._C.DisableTorchFunction():
                tape.play(start, stop)

        def replay(between=None):
            self.replays += 1
            if self.on_replay:
                self.on_replay()
            capture.in_turn([partial(play, *ends) for ends in pairwise([0, *cuts, None])], between)

        self.tape = tape
        return replay


class Traffic(TorchFunctionMode):
    """Notes what would cross between host and device, if all that the weights have touched lay on a device.

    cachekit names the model's device with a `torch.device`, and the host with the string "cpu".
    """

    READS = ("item", "tolist", "numpy", "cpu", "equal", "nonzero", "__bool__", "__int__", "__index__", "__float__")

    def __init__(self, model):
        super().__init__()
        self.events = []  # "up" for a copy to the device, "sync" for a wait for it, and "launch"
        self.hosts = {}  # the `.device` of tensors that lie on the host
        self.memory = weakref.WeakSet(t.untyped_storage() for t in (*model.parameters(), *model.buffers()))

    def on_device(self, value):
        return type(value) in (torch.Tensor, torch.nn.Parameter) and value.untyped_storage() in self.memory

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        given = tree_leaves((args, kwargs))
        was = any(map(self.on_device, given))
        names_device = any(isinstance(leaf, torch.device) and id(leaf) not in self.hosts for leaf in given)
        if name == "__get__":
            if isinstance(value := func(*args), torch.device) and not was:
                self.hosts[id(value)] = value
            return value and not was if func.__self__ is torch.Tensor.is_cpu else value
        if was and (name in self.READS or (name == "to" and any(isinstance(leaf, str) for leaf in given))):
            self.events.append("sync")
            result = func(*args, **kwargs)
            return result.clone() if isinstance(result, torch.Tensor) else result
        result = func(*args, **kwargs)
        if (name in ("to", "tensor") and names_device and not was) or (name == "copy_" and not self.on_device(args[1])):
            self.events += ["up"] * (was or names_device)
            result = result.clone() if name == "to" else result
        if was or names_device:
            made = [leaf for leaf in tree_leaves(result) if type(leaf) is torch.Tensor]
            self.memory.update(tensor.untyped_storage() for tensor in made)
        return result
