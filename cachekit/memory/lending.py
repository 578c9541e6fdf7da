"""Lets callers treat pages as the ordinary tensors of transformers' layers: read, edit, replace and differentiate."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import torch

from cachekit.errors import CacheError
from cachekit.memory.group import Group, Write
from cachekit.memory.pager import Pager, check_pair
from cachekit.memory.pages import Layout
from cachekit.memory.parts import FixedState, StateRows, Tensors
from cachekit.memory.span import Pair, Span
from cachekit.plan.plan import CachePlan


@dataclass
class Loan:
    """A layer's `.keys` and `.values` in a caller's hands. They are copies, which the caller may edit or replace."""

    span: Span | None  # what they were copied from; None once either has been replaced
    tensors: list[torch.Tensor | None]


class Attached(NamedTuple):
    """What gradients flow through, beside the pages."""

    keys: torch.Tensor
    values: torch.Tensor
    freed: list[bool]  # not empty once a backward pass has freed the graph behind them


class LendingPager(Pager):
    def __init__(self, plan: CachePlan) -> None:
        super().__init__(plan)
        self._loans: dict[int, Loan] = {}
        self._watched: dict[tuple[int, int], tuple[torch.Tensor, int]] = {}  # by layer and side, with its version
        self._attached: dict[int, Attached] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_loans": {}, "_attached": {}}

    def copy_of(self, layer: int) -> Self:
        self._take_back()
        return super().copy_of(layer)

    def length(self, layer: int) -> int:
        if layer in self._loans and (keys := self._loans[layer].tensors[0]) is not None:
            return self._length_with(layer, keys)
        return super().length(layer)

    def update(self, layer: int, keys: torch.Tensor, values: torch.Tensor, later: bool = False) -> Span | Pair:
        if self._loans or self._watched:
            self._take_back()
            self._loans = {}
        if keys.requires_grad or values.requires_grad or layer in self._attached:
            return self._update_attached(layer, keys, values)
        return super().update(layer, keys, values, later)

    def flush(self) -> None:
        if self._loans or self._watched:
            self._take_back()
        super().flush()

    def regroup(self, layers: Iterable[int], groups: Iterable[Group]) -> None:
        super().regroup(layers := set(layers), groups)
        if self._loans:
            self._loans = {layer: loan for layer, loan in self._loans.items() if layer not in layers}

    def show(self, groups: dict[int, Group], pads: tuple[int, ...] | None = None) -> None:
        self._loans, self._watched, self._attached = {}, {}, {}
        super().show(groups, pads)

    def edit(self, layers: Iterable[int], change: Callable[[Group], Group | None], on_tensor: Any = None) -> None:
        """`on_tensor` makes the same change to whatever gradients flow through."""
        super().edit(layers := set(layers), change)
        for layer in layers & self._attached.keys():
            keys, values, freed = self._attached.pop(layer)
            if on_tensor:
                self._attached[layer] = Attached(on_tensor(keys), on_tensor(values), freed)

    # Loans.

    def lend(self, layer: int) -> Loan:
        """What the layer's next step will attend to, as ordinary tensors."""
        if layer not in self._loans:
            if (span := self._span(layer)) is None:
                return Loan(None, [None, None])
            self._loans[layer] = Loan(span, list(self._history(layer) or _gathered(span)))
        return self._loans[layer]

    def assign(self, layer: int, side: int, tensor: torch.Tensor | None) -> None:
        self._watched.pop((layer, side), None)
        self._loans[layer] = loan = self.lend(layer)
        loan.span, loan.tensors[side], self.edited = None, tensor, True
        self.show_extent()

    def watch(self, layer: int, side: int, tensor: torch.Tensor) -> None:
        """`update` returned this, and the caller may edit it through a view until the next one."""
        self._watched.setdefault((layer, side), (tensor, tensor._version))

    def _take_back(self) -> None:
        """Take over any edit. The loans stay open until their layers go on."""
        watched, self._watched = self._watched, {}
        for (layer, side), (tensor, version) in watched.items():
            if tensor._version != version:
                self.assign(layer, side, tensor)
        loans = dict(self._loans)
        for layer, loan in loans.items():
            # By contents, as a write through `.data` or NumPy leaves no other sign.
            if loan.span is None or not all(map(_same_bits, loan.tensors, _gathered(loan.span))):
                try:
                    self._take_over(layer, *loan.tensors)
                finally:
                    self._loans = loans
                loan.span = self._span(layer)
        self._loans = {layer: loan for layer, loan in loans.items() if loan.span}

    def _span(self, layer: int) -> Span | None:
        return Span(group.columns(), group.layers.index(layer)) if (group := self.group_of(layer)) else None

    def _length_with(self, layer: int, keys: torch.Tensor) -> int:
        """As on transformers' layers: a window goes on counting, and a full layer is as long as its keys."""
        group, count = self.group_of(layer), keys.shape[2] if keys.ndim == 4 else 0
        return max(group.length, count) if group and count and self.kinds[layer].window else count

    def _take_over(self, layer: int, keys: torch.Tensor | None, values: torch.Tensor | None) -> None:
        groups, old = [], self.group_of(layer)
        if any(tensor is not None and tensor.numel() for tensor in (keys, values)):
            if keys is None or values is None:
                raise CacheError(f"Layer {layer} was given only one of .keys and .values. Assign both.")
            check_pair(keys, values)
            length, (rows, _, count, _) = self._length_with(layer, keys), keys.shape
            pads = (0,) * rows
            if old and (old.length, len(old.pads)) == (length, rows) and any(old.pads):  # while it is still zeros
                blank = ~(keys.any(3).any(1) | values.any(3).any(1))
                pads = tuple(map(min, old.pads, (blank.cumprod(1).sum(1) + length - count).tolist()))
            stored = [tensor.detach().to("cpu" if self.sizing.offloaded else keys.device) for tensor in (keys, values)]
            layout = Layout(self.kinds[layer].paging(keys, values), 1, stored[0].device)
            write = Write.anew((layer,), layout, length, pads, count, self.undo, self.spare)
            write.add(layer, *stored)
            groups.append(write.result((layer,)))
        if layer in self._writes:
            self._close(self._writes[layer][0])
        if old := self.groups.get(layer):
            groups += [old.only(rest)] if (rest := tuple(other for other in old.layers if other != layer)) else []
        self.regroup(old.layers if old else (), groups)
        self.edited = True
        self._attached.pop(layer, None)
        if keys is not None and values is not None and (keys.requires_grad or values.requires_grad):
            self._attached[layer] = Attached(keys, values, [])

    # Gradients.

    def _history(self, layer: int) -> Pair | None:
        if layer not in self._attached or self._attached[layer].freed or not (group := self.group_of(layer)):
            return None
        (keys, values, _), count = self._attached[layer], group.length - group.needed_from
        return (keys[:, :, -count:], values[:, :, -count:]) if 0 < count <= keys.shape[2] else None

    def _update_attached(self, layer: int, keys: torch.Tensor, values: torch.Tensor) -> Pair:
        history, new, packs = self._history(layer), keys.shape[2], self.kinds[layer].packing is not None
        if packs and history is not None and torch.is_grad_enabled():
            warnings.warn(
                "On a quantized cache gradients do not reach the keys and values of earlier forwards. "
                "Use an exact cache, or torch.no_grad().",
                stacklevel=1,
            )
        before = self._attached.pop(layer, None)
        freed = before.freed if before and history else []
        span = super().update(layer, keys.detach(), values.detach())
        if history is None or packs:
            held = span.count - new
            history = span.ordered()[0][:, :, :held].to(keys.device), span.ordered()[1][:, :, :held].to(keys.device)
        pair = torch.cat([history[0], keys], 2), torch.cat([history[1], values], 2)
        for tensor in (tensor for tensor in pair if tensor.requires_grad):
            tensor.register_hook(partial(_note_if_freed, freed))
            # A packed layer keeps no copy, only the sign that it should warn.
            kept = (keys.new_empty(()).expand(pair[0].shape).detach(),) * 2 if packs else pair
            self._attached[layer] = Attached(*kept, freed)
        return pair


class AttachedState(FixedState):
    """State that the model only reads, so that gradients can flow through it to earlier forwards."""

    def __init__(self) -> None:
        super().__init__()
        self._attached: Tensors = {}
        self._freed: list[bool] = []

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_attached": {}, "_freed": []}

    def get(self, name: str) -> torch.Tensor | None:
        if self._freed:
            self._attached, self._freed = {}, []
        return self._attached.get(name, self.tensors.get(name))

    def detach_with(self, result: torch.Tensor) -> None:
        """Let go of the graph once a backward pass through `result` has freed it."""
        if result.requires_grad:
            result.register_hook(partial(_note_if_freed, self._freed))

    def write(self, name: str, value: torch.Tensor) -> torch.Tensor:
        self._attached.pop(name, None)
        if value.requires_grad:
            self._attached[name] = value
        return super().write(name, value)

    def restore(self, rows: StateRows, length: int) -> None:
        super().restore(rows, length)
        self._attached = {}

    def select(self, rows: list[int]) -> None:
        super().select(rows)
        self._attached = {name: tensor[rows] for name, tensor in self._attached.items()}

    def reset(self) -> None:
        super().reset()
        self._attached = {}


def _note_if_freed(freed: list[bool], gradient: torch.Tensor) -> None:
    """So that a loop may call `backward` after each forward, where stock's cache raises."""
    if not torch._C._autograd._get_current_graph_task_keep_graph():
        freed.append(True)


def _gathered(span: Span) -> Pair:
    """A new copy, which the span does not keep."""
    return Span(span.columns, span.member).ordered()


def _same_bits(lent: torch.Tensor | None, held: torch.Tensor) -> bool:
    if lent is None or (lent.shape, lent.dtype) != (held.shape, held.dtype):
        return False
    return torch.equal(lent.detach().to(held.device).contiguous().view(torch.uint8), held.view(torch.uint8))
