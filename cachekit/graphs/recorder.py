"""Writes down the operators of a step. It keeps no tensor alive, so a recording needs no more memory than a step."""

import sys
import weakref
from collections.abc import Callable, Sequence
from functools import cache
from types import CodeType
from typing import Any, NamedTuple

import torch
import xxhash
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from cachekit.errors import Unrecordable
from cachekit.graphs.cuts import Cut, copies_of, sent_to
from cachekit.kernels.verdicts import unobserved
from cachekit.memory.pages import Table
from cachekit.memory.parts import Tensors
from cachekit.model.digests import digest
from cachekit.model.storage import PLAIN

aten = torch.ops.aten
_READS = {torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__, torch.Tensor.__dlpack__}
_FROM_DATA = {torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.new_tensor}


class Buffer:
    """The memory of one tensor and its views. It is the step's `own` unless it was there before."""

    __slots__ = "is_own", "kept", "nbytes", "storage"

    def __init__(self, nbytes: int, storage: torch.UntypedStorage | None = None, is_own: bool = True) -> None:
        self.nbytes, self.is_own = nbytes, is_own
        self.storage = None if storage is None else weakref.ref(storage)
        self.kept: torch.UntypedStorage | None = None  # for a constant, which nobody else holds


class View(NamedTuple):
    """A tensor in a recording. The offset is in bytes, and the strides are in elements."""

    buffer: Buffer
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Operation(NamedTuple):
    """One of torch's operators, with views in place of tensors."""

    operator: Any
    args: Any
    kwargs: dict[str, Any]
    result: Any


class Launch(NamedTuple):
    """One of cachekit's kernels. Each word of its arguments is a number, or a view that stands for its address."""

    kernel: Any
    words: Sequence[int | View]
    outputs: Sequence[View] = ()  # all that it writes, and none of which it reads. With none, it may write to any.
    on_a_tie: Operation | None = None  # takes over, and writes to the same views


class Pause(NamedTuple):
    """At a cut. Its hooks get the tensors that are `given`, and their own become the `results`."""

    cut: Cut
    given: list[View]
    results: list[View]


class Traits(NamedTuple):
    is_composite: bool
    is_view: bool
    written: tuple[tuple[int, str], ...]  # the places and names of the arguments that it writes to
    needs_a_look: bool  # by `_why_not`


@cache
def traits_of(operator: Any) -> Traits:
    arguments, tags = operator._schema.arguments, set(operator.tags)
    only_reshapes = torch.Tag.inplace_view in tags and not operator.__name__.startswith(("resize", "set_"))
    doubtful = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.nondeterministic_seeded}
    return Traits(
        operator._can_decompose(),
        (operator.is_view or only_reshapes or operator is aten._unsafe_view.default)
        and "lift" not in operator.__name__,
        tuple((place, own.name) for place, own in enumerate(arguments) if own.alias_info and own.alias_info.is_write),
        bool(tags & {*doubtful, torch.Tag.inplace_view}),
    )


def by_name(operator: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments that were given."""
    return dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False), **kwargs)


def draws_random_numbers(operator: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    names = [argument.name for argument in operator._schema.arguments]
    drops = by_name(operator, args, kwargs).get("dropout_p") or "dropout_p" not in names
    return torch.Tag.nondeterministic_seeded in operator.tags and bool(drops)


def _why_not(operator: Any, args: Any, kwargs: dict[str, Any]) -> str | None:
    if torch.Tag.nondeterministic_seeded in operator.tags:
        return "draws random numbers" if draws_random_numbers(operator, args, kwargs) else None
    if operator is aten.index.Tensor and not any(own.itemsize == 1 for own in args[1] if own is not None):
        return None  # only a mask gives a shape that depends on the data
    return "depends on the data"


class StepInputs(NamedTuple):
    """A step writes to a copy of the `state`, and finds its pages through the `tables`. `constants` seldom change."""

    given: Tensors
    state: Tensors
    constants: Tensors
    tables: list[Table]


Recordable = Callable[[Tensors], torch.Tensor]  # takes all but the tables, and returns the logits


class Recorder(TorchDispatchMode):
    """Making one runs the `step` on copies of its inputs. It may write only to its state and to tensors of its own."""

    def __init__(self, step: Recordable, inputs: StepInputs) -> None:
        super().__init__()
        self.recorded = step, inputs
        self.entries: list[Operation | Launch | Pause] = []
        self.ran: dict[CodeType, dict[str, Any]] = {}  # the functions that have led to an operator, with their globals
        self._buffers: dict[int, Buffer] = {}  # by their storages' ids
        named = inputs.given | inputs.state | inputs.constants
        named = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in named.items()}
        self.state = {name: torch.empty_like(named[name]) for name in inputs.state}  # after the step
        tables = [own.tensor for own in inputs.tables]
        self.inputs = [self.view_of(tensor) for tensor in (*named.values(), *tables, *self.state.values())]
        self._tables = {table.data_ptr(): self.view_of(table) for table in tables}
        self._writable = {self.view_of(tensor).buffer for tensor in self.state.values()}
        with _NoReads(self), self, sent_to(self._note_cut):
            copies = {name: named[name].clone() for name in inputs.state}
            self.logits = step(named | copies)
            for name, tensor in copies.items():
                self.state[name].copy_(tensor)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is being compiled, and telling dynamo so takes longer than most operators do

    def view_of(self, tensor: torch.Tensor, is_new: bool = False) -> View:
        """A tensor that `is_new` is an operator's result, and so the step's own unless its memory is known."""
        storage = tensor.untyped_storage()
        buffer = self._buffers.get(id(storage))
        if buffer is None or buffer.storage() is not storage:  # type: ignore[misc]
            buffer = self._buffers[id(storage)] = Buffer(storage.nbytes(), storage, is_new)
        if tensor.is_conj() or tensor.is_neg():
            raise Unrecordable("it has a tensor that is conjugated lazily")
        return View(buffer, tensor.storage_offset() * tensor.itemsize, tensor.dtype, tensor.shape, tensor.stride())  # type: ignore[arg-type]

    def _described(self, value: Any, is_new: bool = False) -> Any:
        if isinstance(value, torch.Tensor):
            return self.view_of(value, is_new)
        return [self._described(own, is_new) for own in value] if isinstance(value, list | tuple) else value

    def compute(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return operator(*args, **kwargs)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(kind not in PLAIN for kind in types):
            return NotImplemented  # a quantized weight now runs its own operators, and those come here
        traits, kwargs = traits_of(operator), kwargs or {}
        if traits.is_composite:  # only inference tensors leave one whole, and it may or may not copy
            with self:
                return operator.decompose(*args, **kwargs)
        if traits.is_view:
            return operator(*args, **kwargs)
        if traits.needs_a_look and (reason := _why_not(operator, args, kwargs)):
            raise Unrecordable(f"{operator} {reason}")
        if operator is aten.lift_fresh.default:  # from Python's data
            self.entries.append(Operation(aten.clone.default, [constant(args[0])], {}, self.view_of(args[0], True)))
            return args[0]
        self._note_callers()
        given = self._described(args), {name: self._described(own) for name, own in kwargs.items()}
        for view in views_in(written_by(operator, *given)) if traits.written else ():
            if not (view.buffer.is_own or view.buffer in self._writable) or not view.buffer.nbytes:
                raise Unrecordable(f"{operator} changes a tensor that outlasts the step")
        result = self.compute(operator, args, kwargs)
        if isinstance(result, int | float):
            raise Unrecordable(f"{operator} hands a number to Python")
        entry = Operation(operator, *given, self._described(result, True))
        if operator.overloadpacket is aten.arange:
            entry = Operation(aten.clone.default, [constant(result)], {}, entry.result)
        self.entries.append(entry)
        return result

    def _note_callers(self) -> None:
        frame: Any = sys._getframe()
        while (code := frame.f_code) is not Recorder.__init__.__code__:
            self.ran[code], frame = frame.f_globals, frame.f_back

    def note_launch(self, kernel: Any, arguments: bytes, tensors: Sequence[Any], outputs: int) -> None:
        with torch._C.DisableTorchFunction():
            known = self._tables | {own.data_ptr(): self.view_of(own) for own in tensors if own is not None}
            written = list(map(self.view_of, tensors[:outputs]))
        known.pop(0, None)  # an empty tensor's
        words = memoryview(arguments).cast("q").tolist()
        self.entries.append(Launch(kernel, list(map(known.get, words, words)), written))

    def _note_cut(self, cut: Cut, given: list[torch.Tensor], going: list[torch.Tensor]) -> list[torch.Tensor]:
        with unobserved():
            results = copies_of(going)
            self.entries.append(Pause(cut, self._described(given), self._described(results, True)))
        return results

    def digest(self) -> str:
        """Equal for two recordings of a model that have the same operators, numbers and constants."""
        places = {view.buffer: place for place, view in enumerate(self.inputs)}

        def named(value: Any) -> Any:
            if isinstance(value, View):
                if (own := value.buffer).kept is not None:
                    return digest(torch.empty(0, dtype=torch.uint8, device=own.kept.device).set_(own.kept)), value[1:]
                name = len(places) if own.is_own else id(own.storage and own.storage())
                return places.setdefault(own, name), value[1:]
            if isinstance(value, dict):
                return {name: named(own) for name, own in value.items()}
            return list(map(named, value)) if isinstance(value, list | tuple) else getattr(value, "variant", value)

        return xxhash.xxh3_128_hexdigest(repr(named(self.entries)).encode())


class _NoReads(TorchFunctionMode):
    """These take a tensor's values out of torch without an operator."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (
            func in _READS
            or (func is torch.Tensor.data_ptr and args[0].is_cpu and self.recorder.view_of(args[0]).buffer.is_own)
            or (func in _FROM_DATA and any(_holds_tensors(own) for own in args))
        ):
            raise Unrecordable(f"{func.__name__} reads a tensor in Python")
        return func(*args, **kwargs) if kwargs else func(*args)


def _holds_tensors(value: Any) -> bool:
    return isinstance(value, list | tuple) and any(map(torch.is_tensor, tree_leaves(value)))


def constant(tensor: torch.Tensor) -> View:
    storage = (tensor := tensor.clone()).untyped_storage()
    buffer = Buffer(storage.nbytes(), storage, is_own=False)
    buffer.kept = storage
    return View(buffer, 0, tensor.dtype, tensor.shape, tensor.stride())


def written_by(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    return [args[place] if place < len(args) else kwargs.get(name) for place, name in traits_of(operator).written]


def views_in(values: Any) -> list[View]:
    if isinstance(values, View):
        return [values]
    return [view for own in values for view in views_in(own)] if isinstance(values, list | tuple) else []
