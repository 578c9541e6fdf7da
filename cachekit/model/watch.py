"""Tells a model's version, which is nearly free, and its identity, which reads every weight."""

import re
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch._C._dynamo.guards import dict_version

from cachekit.model.digests import digests, hashed, offloaded_weights, repacks
from cachekit.model.identity import Identity, changed_names
from cachekit.model.walk import WEIGHTS, Version, Walk

_ATTRIBUTE = "_cachekit_walk"
_AUTOCAST_DEVICES = ("cpu", "cuda", "mps", "xpu")
_SAMPLED_WEIGHTS = 8
# What transformers' own forwards write on their modules: tables that grow, and notes of the last input.
_SET_BY_FORWARDS = re.compile(
    r"\.(cached_\w+|_\w+_cached|pe|pos_encoding|input_dtype|expert_capacity|padding_side|embed_positions\.weights)$"
)


class _Kept:
    """Lies on the model. Kept anywhere else, a walk would keep alive each model that has a reference to itself."""

    def __init__(self, model: Any) -> None:
        self.owner, self.walk = weakref.ref(model), None
        self.passing: set[str] = set()  # the facts that the model's own forward changes
        self.notes: set[str] = set()  # those of them that only foreign code reads. No walk looks at them again.

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of the model gets none

    def forget(self, dead: Any) -> None:
        """A walk holds the modules' dicts, so it must go with any module."""
        self.walk = None


def _kept_on(model: Any) -> Any:
    if (kept := vars(model).get(_ATTRIBUTE)) is None or kept.owner() is not model:
        kept = vars(model)[_ATTRIBUTE] = _Kept(model)
    return kept


class Watch:
    """`root` is what the caller gave, with `model` in it."""

    def __init__(self, root: Any, model: Any) -> None:
        self.root, self.model = root, model
        self._passing, self._notes, self._kept = _kept_on(model).passing, _kept_on(model).notes, _kept_on(root)
        self.was_switched = False  # another thread has switched adapters during a forward, if only for a moment
        self.read()

    def read(self) -> Version:
        """Also keeps the result as `latest`."""
        if (walk := self._kept.walk) is None or not walk.is_current:
            walk = self._kept.walk = Walk(self.root, self.model, walk, self._notes, self._kept.forget)
            self._note_passing(walk)
        self.walk, self.latest = walk, walk.version()
        return self.latest

    @property
    def modules(self) -> list[Any]:
        return self.walk.living

    def identify(self, known: Identity | None = None, can_wait: bool = True) -> Identity:
        """Reads every weight. Given an identity that is `known`, it reads only what shows a sign of change since.

        Weights on a device show a write through `.data` only to a caller who `can_wait` for that device.
        """
        version, autocast = self.read(), self._autocast()
        if self.was_switched:
            return replace(known or self.unnamed(), version=version, autocast=autocast, mixed="adapter")
        sample = self._sample() if can_wait or known is None else known.sample
        if known and known.version is version and (known.autocast, known.sample) == (autocast, sample):
            return known
        if known and known.mixed:  # it will equal nothing, whatever the weights are
            return replace(known, version=version, autocast=autocast, sample=sample)
        marks = known.version.marks if known and known.sample == sample else {}
        data = {
            name: known.data[name] if known and marks.get(name) == mark else self._data(name)
            for name, mark in version.marks.items()
        }
        return Identity(weakref.ref(self.model), version, data, autocast, sample, self._passing)

    def unnamed(self) -> Identity:
        """For keys that nobody will share. It reads no weight."""
        return Identity(None, self.latest, {}, (), [], self._passing, mixed="identity")

    def _data(self, name: str) -> Any:
        tensors = self.walk.tensors(name)
        if name != WEIGHTS:
            return hashed(digests(tensors), [tensor.device for tensor in tensors])
        plain = [weight for weight in tensors if type(weight) is torch.nn.Parameter]
        others = [(w.shape, w.dtype, w.device) if type(w) is torch.nn.Parameter else id(w) for w in tensors]
        offloaded = [digests([weight]) for weight in offloaded_weights(self.modules)]
        return b"".join(digests(plain)), hashed(others, offloaded)

    def _autocast(self) -> tuple[tuple[str, torch.dtype], ...]:
        if not torch._C._is_any_autocast_enabled() and not torch.is_autocast_enabled("mps"):
            return ()
        devices = sorted({*_AUTOCAST_DEVICES, self.model.device.type} - {"meta"})
        return tuple((own, torch.get_autocast_dtype(own)) for own in devices if torch.is_autocast_enabled(own))

    def _sample(self) -> list[list[float]]:
        """A few values of a few weights on a device. They show an optimizer that writes through `.data`."""
        if self.walk.is_on_host:
            return []
        plain = [w for w in self.walk.tensors(WEIGHTS) if type(w) is torch.nn.Parameter and w.requires_grad]
        chosen = [w.detach() for w in plain[:: len(plain) // _SAMPLED_WEIGHTS + 1] if w.is_contiguous()]
        return [w.view(-1)[:: w.numel() // 8 + 1].nan_to_num().tolist() for w in chosen]

    # What a model's own forward changes is no change to the model.

    def _note_passing(self, walk: Walk) -> None:
        new = set(walk.new)
        for part, module in zip(walk.modules, walk.living, strict=True):
            if part in new:
                self._passing.update(part.facts if repacks(module) else filter(_SET_BY_FORWARDS.search, part.facts))

    def own_forward(self) -> AbstractContextManager[None]:
        """Other libraries' modules, and hooks, may keep notes or tables on the model."""
        can_change = self.latest.foreign or self.walk.may_change_itself or self.walk.adapted
        return self._noting_changes() if can_change else nullcontext()

    @contextmanager
    def _noting_changes(self) -> Iterator[None]:
        before = self.read() if self.latest.foreign or self.walk.may_change_itself else None
        adapted = [] if self.latest.foreign else self.walk.adapted
        switches = list(map(dict_version, adapted))
        yield
        self.was_switched |= switches != list(map(dict_version, adapted))
        if before is not None and (after := self.read()) is not before:
            changed = changed_names(before.facts, after.facts) + changed_names(before.marks, after.marks)
            self._passing.update(name for name in changed if name not in (WEIGHTS, "adapter"))
            if notes := self.walk.only_foreign.intersection(changed):
                self._notes |= notes
                self._kept.walk = None

    def has_other_strays(self, then: Version) -> bool:
        """Whether the caller has changed an attribute that a hook may take its settings from."""
        return not self.walk.strays.isdisjoint(set(changed_names(then.facts, self.latest.facts)) - self._passing)
