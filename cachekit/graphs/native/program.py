"""Runs a list of calls. It holds no memory for their tensors and no address, so any number of threads may run it."""

import struct
from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from operator import call, lt
from typing import Any

import torch

from cachekit.errors import Unrecordable
from cachekit.graphs.native.calls import strides_over, touched_by
from cachekit.graphs.recorder import Buffer, Launch, Operation, Pause, View, aten, views_in
from cachekit.kernels import compiler
from cachekit.kernels.interface import MOST_WORDS, PlayerVariant
from cachekit.kernels.products import BY_KERNEL, kernel_pays, linear_by_kernel
from cachekit.kernels.widening import widened
from cachekit.model.storage import require_storage

_ALIGNMENT = 64
_BYTES_A_RUN = 1 << 30  # of weights, after which Python has a turn to notice Ctrl-C
_NOTHING, _ARENA = 0, 1  # places among the bases. The inputs follow, then what was there before, then the rest
_PLAYER_ARGUMENTS = struct.Struct("=3q")
_PRODUCTS = {
    aten.addmm: torch.addmm,
    aten.bmm: torch.bmm,
    aten.mm: torch.matmul,
    aten._grouped_mm: torch._grouped_mm,
    aten.convolution: torch.convolution,
}
Storage = torch.UntypedStorage
Hooks = Callable[[list[torch.Tensor]], list[torch.Tensor]]


class Outdated(Exception):
    """A tensor that the program reads is gone. Nothing has run."""


class _Memory:
    """Of one run: each base's address, and the storage that it lies in."""

    def __init__(self, storages: list[Any], addresses: list[int], hooks: Hooks | None) -> None:
        self.storages, self.addresses, self.hooks = storages, array("q", addresses), hooks

    def hold(self, base: int, storage: Storage | None) -> None:
        self.storages[base], self.addresses[base] = storage, 0 if storage is None else storage.data_ptr()


class Program:
    """Each run is given tensors for the `inputs`, and returns the `result`. `is_outside` is for what is there before.

    The buffers of native calls share one arena, in which a dead one's place is used again. Those that torch's operators
    return stay where torch has put them, and those that a hook is given are its to keep.
    """

    def __init__(
        self,
        calls: Sequence[Launch | Operation | Pause],
        inputs: Sequence[View] = (),
        result: View | None = None,
        is_outside: Callable[[Buffer], bool] = lambda buffer: not buffer.is_own,
    ) -> None:
        touched = [{view.buffer: None for views in touched_by(own) for view in views} for own in calls]
        last_use = {buffer: place for place, buffers in enumerate(touched) for buffer in buffers}
        last_use |= {result.buffer: len(calls)} if result else {}
        self.used = [place for place, view in enumerate(inputs) if view.buffer in last_use]
        given = [inputs[place].buffer for place in self.used]
        outside = [buffer for buffer in last_use if is_outside(buffer) and buffer not in given]
        # Held only during a run, or a model that moves would leave its old weights behind.
        self._outside, self._sizes = [own.storage for own in outside], [own.nbytes for own in outside]
        if None in map(call, self._outside):  # type: ignore[arg-type]
            raise Unrecordable("it makes a tensor in a way that torch does not show")
        self._constants = [own.kept for own in outside]
        self._places = {buffer: (base, 0) for base, buffer in enumerate(given + outside, _ARENA + 1)}
        self._result, self.arena_bytes, self._bases = result, 0, _ARENA + 1 + len(self._places)
        self._parts: list[Callable[[_Memory], None]] = []
        self._apart = {view.buffer for own in calls if isinstance(own, Pause) for view in own.given}
        self._apart |= {result.buffer} if result else set()
        self._player = compiler.kernel_for(PlayerVariant())

        free: dict[int, list[int]] = defaultdict(list)  # offsets in the arena, by size
        code, weights = array("q"), 0
        for place, (own, buffers) in enumerate(zip(calls, touched, strict=True)):
            if not isinstance(own, Launch) or weights > _BYTES_A_RUN:
                self._end_run(code)
                code, weights = array("q"), 0
            returned = set() if isinstance(own, Launch) else _returned_by(own)
            for buffer in buffers:
                if buffer not in self._places:
                    self._place(buffer, free, buffer in returned)
            dead = [buffer for buffer in buffers if last_use[buffer] == place and not is_outside(buffer)]
            if isinstance(own, Operation):
                self._parts.append(partial(self._in_torch, own, returned))
            elif isinstance(own, Pause):
                self._parts.append(partial(self._pause, own))
            else:
                self._encode(own, code)
                if own.on_a_tie:
                    self._parts.append(partial(self._play_or, code, own.on_a_tie))
                    code = array("q")
                weights += sum([buffer.nbytes for buffer in buffers])
            for buffer in dead:
                base, offset = self._places[buffer]
                if base == _ARENA:
                    free[_aligned(buffer.nbytes)].append(offset)
                elif buffer.nbytes > _BYTES_A_RUN >> 10:  # such as weights that were dequantized
                    self._end_run(code)
                    code = array("q")
                    self._parts.append(partial(_Memory.hold, base=base, storage=None))
        self._end_run(code)

    def _place(self, buffer: Buffer, free: dict[int, list[int]], is_returned: bool) -> None:
        if is_returned or buffer in self._apart:
            self._places[buffer] = base, _ = self._bases, 0
            self._bases += 1
            if not is_returned:
                self._parts.append(lambda memory: memory.hold(base, _new_storage(buffer.nbytes)))
        elif same_size := free[size := _aligned(buffer.nbytes)]:
            self._places[buffer] = _ARENA, same_size.pop()
        else:
            self._places[buffer] = _ARENA, self.arena_bytes
            self.arena_bytes += size

    def _encode(self, launch: Launch, code: "array[int]") -> None:
        """As `kernels/player.py` reads it."""
        if launch.kernel is None or self._player is None or len(launch.words) > MOST_WORDS:
            raise Unrecordable("one of its kernels is not available")
        words = [launch.kernel.address, len(launch.words)]
        for word in launch.words:
            if type(word) is View:
                base, offset = self._places[word.buffer]
                words += offset + word.offset, base
            else:
                words += word, _NOTHING
        code.extend(words)

    def _end_run(self, code: "array[int]") -> None:
        if code:
            self._parts.append(partial(_play, self._player, code))

    def __call__(self, inputs: Sequence[torch.Tensor] = (), hooks: Hooks | None = None) -> Any:
        """`inputs` are contiguous, and those at the places that are `used`. A trial has no `hooks`."""
        outside: list[Any] = list(map(call, self._outside))  # type: ignore[arg-type]
        if None in outside or any(map(lt, map(Storage.nbytes, outside), self._sizes)):
            raise Outdated
        storages = [None, arena := _new_storage(self.arena_bytes), *map(torch.Tensor.untyped_storage, inputs), *outside]
        addresses = [0, arena.data_ptr(), *map(torch.Tensor.data_ptr, inputs), *map(Storage.data_ptr, outside)]
        rest = self._bases - len(storages)
        memory = _Memory(storages + [None] * rest, addresses + [0] * rest, hooks)
        for part in self._parts:
            part(memory)
        return self._tensors(self._result, memory)

    def _tensors(self, value: Any, memory: _Memory) -> Any:
        """With a tensor in place of each view."""
        if type(value) is not View:
            return [self._tensors(own, memory) for own in value] if type(value) is list else value
        base, offset = self._places[value.buffer]
        storage = memory.storages[base]
        start = (memory.addresses[base] - storage.data_ptr() + offset + value.offset) // value.dtype.itemsize
        return torch.empty(0, dtype=value.dtype, device="cpu").set_(storage, start, value.shape, value.strides)

    def _in_torch(self, call: Operation, new: set[Buffer], memory: _Memory) -> None:
        kwargs = {name: self._tensors(own, memory) for name, own in call.kwargs.items()}
        self._keep(call.result, computed(call.operator, self._tensors(call.args, memory), kwargs), new, memory)

    def _pause(self, pause: Pause, memory: _Memory) -> None:
        """Later calls read a hook's tensors where they lie, so an edit shows wherever it would in an eager forward."""
        given = self._tensors(pause.given, memory)
        found = memory.hooks(given) if memory.hooks else given[len(given) - len(pause.results) :]
        for view, tensor in zip(pause.results, found, strict=True):
            base, shape = self._places[view.buffer][0], view.shape
            if strides_over(shape, shape, tensor.stride()) != strides_over(shape, shape, view.strides):
                tensor = tensor.new_empty_strided(shape, view.strides).copy_(tensor)
            require_storage(tensor := tensor.resolve_conj().resolve_neg())
            memory.storages[base], memory.addresses[base] = tensor.untyped_storage(), tensor.data_ptr()

    def _play_or(self, code: "array[int]", on_a_tie: Operation, memory: _Memory) -> None:
        try:
            _play(self._player, code, memory)
        except compiler.Tie:  # in the last call
            results = on_a_tie.operator(*self._tensors(on_a_tie.args, memory))
            for tensor, found in zip(self._tensors(on_a_tie.result, memory), results, strict=True):
                tensor.copy_(found)

    def _keep(self, view: Any, tensor: Any, new: set[Buffer], memory: _Memory) -> None:
        """Have an operator's result lie where later calls look for it."""
        if type(view) is list and len(view) == len(tensor):
            for pair in zip(view, tensor, strict=True):
                self._keep(*pair, new, memory)
        elif (view is None) != (tensor is None) or (view and (view.shape, view.dtype) != (tensor.shape, tensor.dtype)):
            raise Unrecordable("the shape of an operator's result depends on the data")
        elif view and view.buffer in new:
            base, storage = self._places[view.buffer][0], tensor.untyped_storage()
            found = tensor.storage_offset() * tensor.itemsize, tensor.stride(), storage.nbytes()
            if found == (view.offset, view.strides, view.buffer.nbytes):
                return memory.hold(base, storage)
            if memory.storages[base] is None:
                memory.hold(base, _new_storage(view.buffer.nbytes))
            self._tensors(view, memory).copy_(tensor)


def _returned_by(call: Operation | Pause) -> set[Buffer]:
    """The buffers that torch or a hook allocates for it."""
    return {view.buffer for view in views_in(call[-1])} - {view.buffer for view in touched_by(call)[0]}


def _play(player: Any, code: "array[int]", memory: _Memory) -> None:
    start, count = code.buffer_info()
    compiler.launch(player, _PLAYER_ARGUMENTS.pack(start, start + 8 * count, memory.addresses.buffer_info()[0]))


def _aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT


def _new_storage(nbytes: int) -> Storage:
    return torch.empty(nbytes, dtype=torch.uint8, device="cpu").untyped_storage()


def computed(operator: Any, args: Any, kwargs: dict[str, Any], by_kernel: bool = True) -> Any:
    """What torch gives, but with products as fast as an eager forward has them."""
    function, result = _PRODUCTS.get(operator.overloadpacket), None
    if by_kernel and function in (torch.matmul, torch.addmm) and not kwargs:
        *bias, input, weight = args
        result = linear_by_kernel(input, weight.T, *bias) if kernel_pays(input.dtype, len(input)) else None
    elif by_kernel and function in BY_KERNEL and kernel_pays(args[0].dtype, 1):
        result = BY_KERNEL[function](*args, **kwargs)
    if function and result is None:
        result = widened(function, tuple(args), kwargs)
    return operator(*args, **kwargs) if result is None else result
