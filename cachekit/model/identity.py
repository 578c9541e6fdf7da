"""Who made some keys. Keys are shared, kept and saved only under the identity that made all of them."""

import re
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch._C._dynamo.guards import dict_version

from cachekit.errors import CacheError
from cachekit.model.digests import digests, hashed, offloaded_weights, repacks
from cachekit.model.walk import WEIGHTS, Version, Walk

_ATTRIBUTE = "_cachekit_walk"
_AUTOCAST_DEVICES = ("cpu", "cuda", "mps", "xpu")
_SAMPLED_WEIGHTS = 8
# What transformers' own forwards write on their modules: tables that grow, and notes of the last input.
_SET_BY_FORWARDS = re.compile(
    r"\.(cached_\w+|_\w+_cached|pe|pos_encoding|input_dtype|expert_capacity|padding_side|embed_positions\.weights)$"
)


def changed_names(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    return [] if before == after else [name for name in before | after if before.get(name) != after.get(name)]


def has_other_code(before: Version, after: Version) -> bool:
    """Whether foreign code has come, gone or been replaced."""
    return bool(before.foreign or after.foreign) and before.structure != after.structure


@dataclass(frozen=True, eq=False)
class Identity:
    """One model object as it was at one moment, from `Watch.identify`."""

    model: "weakref.ref[Any] | None"  # None once pickled
    version: Version = field(repr=False)
    data: dict[str, Any] = field(repr=False)  # digests of the tensors that the version has marks for
    autocast: tuple[tuple[str, torch.dtype], ...]
    sample: list[list[float]] = field(repr=False)  # see `Watch.identify`
    passing: set[str] = field(repr=False)  # the facts that the model's own forward changes
    # For keys that were made partly under another identity:
    mixed: str | None = None  # what differed
    mixed_code: bool = False  # or only that the foreign code did

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "model": None}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Identity":
        return self

    def __eq__(self, other: object) -> bool:
        """Only if all is equal, whoever changed it. Foreign code counts by its name and place."""
        return isinstance(other, Identity) and (self.model, self._digest) == (other.model, other._digest)

    def __hash__(self) -> int:
        return hash(self._digest)

    @cached_property
    def _digest(self) -> str:
        return hashed(self.version.numbers, self.data, self.autocast, self.version.foreign)

    def difference(self, now: "Identity") -> str | None:
        """What keeps these keys from being those that `now` would make, foreign code aside. For people to read."""
        if self.mixed or now.mixed or self is now:
            return self.mixed or now.mixed
        names = changed_names(self.data, now.data) + changed_names(self.version.facts, now.version.facts)
        if self.model not in (None, now.model) or WEIGHTS in names or "adapter" in names:
            return "weights or adapter"
        names = [name for name in names if name not in now.passing]
        if self.version.foreign != now.version.foreign:  # which may have brought modules of its own
            names = [name for name in names if name.startswith(("config.", "function "))]
        return names[0] if names else "autocast" if self.autocast != now.autocast else None

    def has_other_code(self, now: "Identity") -> bool:
        return self.mixed_code or has_other_code(self.version, now.version)

    def made_as(self, now: "Identity") -> bool:
        """Whether `now` would have made the same keys."""
        return not (self.difference(now) or self.has_other_code(now))

    def is_only_switched(self, now: "Identity") -> bool:
        """Whether all that differs is which adapter is active."""
        changed = changed_names(self.data, now.data) + changed_names(self.version.facts, now.version.facts)
        is_alike = (self.version.scales, self.autocast) == (now.version.scales, now.autocast)
        return changed == ["adapter"] and is_alike and not (self.mixed or now.mixed or self.has_other_code(now))

    def joined(self, now: "Identity") -> "Identity":
        """The identity of these keys once `now` has added some."""
        if self is now or self.made_as(now):
            return now
        return replace(now, mixed=self.difference(now), mixed_code=self.has_other_code(now))

    @property
    def is_pure(self) -> bool:
        return not (self.mixed or self.mixed_code)

    def check(self, now: "Identity") -> None:
        """Before a state's keys are saved or computed again."""
        if not self.made_as(now):
            what = self.difference(now) or "hooks or other foreign code"
            raise CacheError(f"The model's {what} changed after this state was made. Prefill again.")


@dataclass
class Word:
    """The caller's, from `per_token`. It counts while it has `holders`, for each `structure` that was `tested`."""

    holders: set[object] = field(default_factory=set)
    tested: set[int] = field(default_factory=set)


class _Kept:
    """Lies on the model. Kept anywhere else, a walk would keep alive each model that has a reference to itself."""

    def __init__(self, model: Any) -> None:
        self.owner, self.walk = weakref.ref(model), None
        self.word = Word()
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
    """Tells a model's version, which is nearly free, and its identity, which reads every weight.

    `root` is what the caller gave, with `model` in it.
    """

    def __init__(self, root: Any, model: Any) -> None:
        self.root, self.model = root, model
        self._passing, self._notes, self._kept = _kept_on(model).passing, _kept_on(model).notes, _kept_on(root)
        self.word: Word = _kept_on(model).word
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

    @property
    def is_per_token(self) -> bool:
        return bool(self.word.holders) and self.latest.structure in self.word.tested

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

    def own_forward(self, is_fresh: Callable[[], bool] = bool) -> AbstractContextManager[None]:
        """Other libraries' modules, and hooks, may keep notes or tables on the model.

        `is_fresh` tells, before the forward and after it, whether none of them has run since the last read.
        """
        can_change = self.latest.foreign or self.walk.may_change_itself or self.walk.adapted
        if not can_change:
            return nullcontext()
        return self._noting_changes(lambda: self.latest if is_fresh() else self.read())

    @contextmanager
    def _noting_changes(self, now: Callable[[], Version]) -> Iterator[None]:
        before = now() if self.latest.foreign or self.walk.may_change_itself else None
        adapted = [] if self.latest.foreign else self.walk.adapted
        switches = list(map(dict_version, adapted))
        yield
        self.was_switched |= switches != list(map(dict_version, adapted))
        if before is not None and (after := now()) is not before:
            changed = changed_names(before.facts, after.facts) + changed_names(before.marks, after.marks)
            self._passing.update(name for name in changed if name not in (WEIGHTS, "adapter"))
            if notes := self.walk.only_foreign.intersection(changed):
                self._notes |= notes
                self._kept.walk = None

    def has_changed(self, then: Version) -> bool:
        """As of the last read, and by more than its own forwards change it. A weight that was written counts."""
        if (now := self.latest) is then and not self.was_switched:
            return False
        names = {*changed_names(then.facts, now.facts), *changed_names(then.marks, now.marks)}
        return self.was_switched or then.structure != now.structure or not names <= self._passing

    def has_other_strays(self, then: Version) -> bool:
        """Whether the caller has changed an attribute that a hook may take its settings from."""
        return not self.walk.strays.isdisjoint(set(changed_names(then.facts, self.latest.facts)) - self._passing)
