"""Records a step on a CPU, checks its native code, and runs that."""

import os
import platform
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils._device import DeviceContext
from torch.utils._pytree import tree_leaves

from cachekit.graphs.native.fusion import optimized
from cachekit.graphs.native.operators import ATTENTION, lowered
from cachekit.graphs.native.program import Program, computed
from cachekit.graphs.recorder import Launch, Operation, Recordable, Recorder, StepInputs, traits_of, views_in
from cachekit.kernels.compiler import kernel_for, thread_team
from cachekit.kernels.interface import PlayerVariant
from cachekit.kernels.verdicts import Verdict
from cachekit.memory.pages import Table
from cachekit.model.foreign import replaces_operators

_HAS_RUN_ON = {("linux", "x86_64"), ("linux", "aarch64")}
# The operators that add up, and which argument has their terms.
_SUMS = {"addmm": 1, "mean": 0, "mm": 0, "native_layer_norm": 0, "sum": 0, ATTENTION: 2}


def is_available() -> bool:
    """Where this code has never run, it takes `CACHEKIT_KERNELS=1`."""
    setting = os.environ.get("CACHEKIT_KERNELS")
    is_on = setting == "1" or (setting != "0" and (sys.platform, platform.machine()) in _HAS_RUN_ON)
    return is_on and kernel_for(PlayerVariant()) is not None


def shows_operators() -> bool:
    """Whether a mode, or a function in place of one of torch's, expects to see each operator."""
    modes = map(torch._C._get_function_stack_at, range(torch._C._len_torch_function_stack()))
    has_modes = torch._C._len_torch_dispatch_stack() or any(type(mode) is not DeviceContext for mode in modes)
    return bool(has_modes) or replaces_operators()


def serves_this_thread() -> bool:
    """Autocast would convert all weights anew."""
    if shows_operators() or torch.is_autocast_enabled("cpu"):
        return False
    return bool(thread_team() or torch.get_num_threads() == 1)


class NativeGraph:
    """Made from a recording. The code is checked unless the verdict for its kernels has passed."""

    def __init__(self, recorder: Recorder, verdict_for: Callable[[Any], Verdict]) -> None:
        step, inputs = recorder.recorded
        self._tables = [table.tensor.shape for table in inputs.tables]
        result = recorder.view_of(recorder.logits)
        calls = optimized([call for entry in recorder.entries for call in lowered(entry)], {result.buffer})
        self.program = Program(calls, recorder.inputs, result)
        self.in_torch = [call.operator for call in calls if isinstance(call, Operation)]
        # Nothing tells whether the shapes that another library's operator returns depend on the data.
        self.may_fail = any(operator.namespace != "aten" for operator in self.in_torch)
        verdict = verdict_for([*dict.fromkeys(call.kernel.variant for call in calls if isinstance(call, Launch))])
        if not verdict.passed:
            expected = _Checker(step, inputs).logits
            found = self(inputs._replace(state={name: tensor.clone() for name, tensor in inputs.state.items()}))
            if not torch.equal(found.nan_to_num(), expected.nan_to_num()):
                raise ArithmeticError("its native calls give other logits together than one by one")
            verdict.keep()

    def __call__(self, inputs: StepInputs) -> torch.Tensor:
        state = [tensor.contiguous() for tensor in inputs.state.values()]
        tables = map(_with_room, inputs.tables, self._tables)
        tensors = [*inputs.given.values(), *state, *inputs.constants.values(), *tables]
        logits = self.program([tensors[place].contiguous() for place in self.program.used])
        for tensor, dense in zip(inputs.state.values(), state, strict=True):
            if dense is not tensor:
                tensor.copy_(dense)
        return logits


def _with_room(table: Table, shape: torch.Size) -> torch.Tensor:
    """A kernel has the length of a table's rows among its arguments. It reads no further than their pages go."""
    if table.entries is None:  # the recording's own
        return table.tensor
    rows, room = table.on_host(), np.empty(shape, np.int64)
    room[:, : rows.shape[1]] = rows
    return torch.from_numpy(room)


class FastRecorder(Recorder):
    def compute(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return computed(operator, args, kwargs)


class _Checker(Recorder):
    """Runs each operator's native calls after torch's, and compares the two. It goes on with the native result."""

    def __init__(self, step: Recordable, inputs: StepInputs) -> None:
        self._seen: set[Any] = set()
        super().__init__(step, inputs)

    def compute(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """torch's products may be very slow, so it computes each kind only in the first layer that has it."""
        kind = operator, *[(own.shape, own.stride(), own.dtype) for own in args if torch.is_tensor(own)]
        is_seen = kind in self._seen
        self._seen.add(kind)
        return computed(operator, args, kwargs, by_kernel=is_seen)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        traits, count = traits_of(operator), len(self.entries)
        is_whole = not (types or traits.is_composite or traits.is_view)
        before = args[0].clone() if is_whole and traits.written and torch.is_tensor(args[0]) else None
        result = super().__torch_dispatch__(operator, types, args, kwargs)
        if not is_whole or len(self.entries) == count or (calls := lowered(entry := self.entries[-1])) in ([entry], []):
            return result
        expected = (found := tree_leaves(result)[0]).clone()
        if before is not None:
            args[0].copy_(before)
        written = {view.buffer for view in views_in(entry.result)}  # type: ignore[union-attr]
        Program(optimized(calls, written), is_outside=lambda buffer: buffer.storage is not None)()
        if not is_near(found, expected, operator, args):
            raise ArithmeticError(f"native code differs from {operator}")
        return result


def is_near(found: torch.Tensor, expected: torch.Tensor, operator: Any, args: Any) -> bool:
    """Within two roundings of 16-bit numbers. The terms of a sum may cancel, so its error goes with their size."""
    if not found.is_floating_point():
        return torch.equal(found, expected)
    name, share, size = operator.overloadpacket.__name__, max(2 * torch.finfo(found.dtype).eps, 1e-4), 0.01
    if name in _SUMS:
        size = max(_largest(expected), _largest(args[_SUMS[name]]) * 1e-5 / share)
    return torch.allclose(found.float(), expected.float(), share, share * size, equal_nan=True)


def _largest(tensor: torch.Tensor) -> float:
    return float(tensor.nan_to_num(0, 0, 0).abs().max())
