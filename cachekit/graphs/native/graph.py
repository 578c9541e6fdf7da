"""Records a step on a CPU, checks its native code, and runs that."""

import os
import platform
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from cachekit.graphs.native.copies import without_copies
from cachekit.graphs.native.fusion import optimized, optimized_in_pieces
from cachekit.graphs.native.operators import ATTENTION, lowered
from cachekit.graphs.native.program import Hooks, Program, computed
from cachekit.graphs.recorder import (
    Launch,
    Operation,
    Pause,
    Recordable,
    Recorder,
    StepInputs,
    aten,
    by_name,
    traits_of,
    views_in,
)
from cachekit.kernels.compiler import kernel_for, thread_team
from cachekit.kernels.interface import PlayerVariant
from cachekit.kernels.verdicts import Verdict
from cachekit.memory.pages import Table
from cachekit.memory.parts import Tensors
from cachekit.model.foreign import shows_operators

_HAS_RUN_ON = {("linux", "x86_64"), ("linux", "aarch64")}
# The operators that add up, and which argument has their terms.
_SUMS = {
    "_grouped_mm": 0,
    "addmm": 1,
    "baddbmm": 1,
    "bmm": 0,
    "convolution": 0,
    "cumsum": 0,
    "gemm_4bit": 0,
    "gemv_4bit": 0,
    "mean": 0,
    "mm": 0,
    "native_layer_norm": 0,
    "qbytes_mm": 0,
    "sum": 0,
    ATTENTION: 2,
}


def is_available() -> bool:
    """Where this code has never run, it takes `CACHEKIT_KERNELS=1`."""
    setting = os.environ.get("CACHEKIT_KERNELS")
    is_on = setting == "1" or (setting != "0" and (sys.platform, platform.machine()) in _HAS_RUN_ON)
    return is_on and kernel_for(PlayerVariant()) is not None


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
        self.cuts = [entry.cut for entry in recorder.entries if isinstance(entry, Pause)]
        plain: list[Any] = [call for entry in recorder.entries for call in lowered(entry)]
        calls: list[Any]
        if self.cuts:
            calls = optimized_in_pieces(plain, result.buffer)
        else:
            calls = optimized(without_copies(plain, result.buffer) if inputs.state else plain, {result.buffer})
        self.program = Program(calls, recorder.inputs, result)
        self.in_torch = [call.operator for call in calls if isinstance(call, Operation)]
        # Nothing tells whether the shapes that another library's operator returns depend on the data.
        self.may_fail = any(operator.namespace != "aten" for operator in self.in_torch)
        verdict = verdict_for([*dict.fromkeys(call.kernel.variant for call in calls if isinstance(call, Launch))])
        if not verdict.passed:
            checker, (logits, state) = _Checker(step, inputs), self(inputs)
            for found, expected in zip(
                (logits, *state.values()), (checker.logits, *checker.state.values()), strict=True
            ):
                if not torch.equal(found.nan_to_num(), expected.nan_to_num()):
                    raise ArithmeticError("its native calls give other results together than one by one")
            verdict.keep()

    def __call__(self, inputs: StepInputs, hooks: Hooks | None = None) -> tuple[torch.Tensor, Tensors]:
        """The logits, and the state after the step."""
        state = {name: own.new_empty(own.shape) for name, own in inputs.state.items()}
        tables = map(_with_room, inputs.tables, self._tables)
        tensors = [*inputs.given.values(), *inputs.state.values(), *inputs.constants.values(), *tables, *state.values()]
        return self.program([tensors[place].contiguous() for place in self.program.used], hooks), state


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
        entry: Any = self.entries[-1] if is_whole and len(self.entries) > count else None
        if entry is None or (calls := lowered(entry)) in ([entry], []):
            return result
        expected = (found := tree_leaves(result)[0]).clone()
        if before is not None:
            args[0].copy_(before)
        written = {view.buffer for view in views_in(entry.result)}
        Program(optimized(list[Any](calls), written), is_outside=lambda buffer: buffer.storage is not None)()
        if operator.overloadpacket in (aten.max, aten.sort, aten.topk):
            found, expected = _as_chosen(operator, args, kwargs or {}, result, expected)
        if not is_near(found, expected, operator, args):
            raise ArithmeticError(f"native code differs from {operator}")
        return result


def _as_chosen(operator: Any, args: Any, kwargs: dict[str, Any], result: Any, expected: torch.Tensor) -> Any:
    """What the native places point at, and torch's values, both sorted, as `topk` need not sort."""
    axis = by_name(operator, args, kwargs).get("dim", -1)
    places, expected = (own if own.ndim == args[0].ndim else own.unsqueeze(axis) for own in (result[1], expected))
    return args[0].gather(axis, places).sort(axis)[0], expected.sort(axis)[0]


def is_near(found: torch.Tensor, expected: torch.Tensor, operator: Any, args: Any) -> bool:
    """Within two roundings of 16-bit numbers. The terms of a sum may cancel, so its error goes with their size."""
    if found.is_complex():  # a product's parts are sums
        return torch.allclose(found, expected, 1e-4, 1e-6, equal_nan=True)
    if not found.is_floating_point():
        return torch.equal(found, expected)
    name, share, size = operator.overloadpacket.__name__, max(2 * torch.finfo(found.dtype).eps, 1e-4), 0.01
    if name in _SUMS:
        size = max(_largest(expected), _largest(args[_SUMS[name]]) * 1e-5 / share)
    return torch.allclose(found.float(), expected.float(), share, share * size, equal_nan=True)


def _largest(tensor: torch.Tensor) -> float:
    return float(tensor.nan_to_num(0, 0, 0).abs().max())
