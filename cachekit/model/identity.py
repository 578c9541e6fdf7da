"""Who made some keys. Keys are shared, kept and saved only under the identity that made all of them."""

import weakref
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch

from cachekit.errors import CacheError
from cachekit.model.digests import hashed
from cachekit.model.walk import WEIGHTS, Version

_WEIGHTS_OR_ADAPTER = "weights or adapter"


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
            return _WEIGHTS_OR_ADAPTER
        names = [name for name in names if name not in now.passing]
        if self.version.foreign != now.version.foreign:  # which may have brought modules of its own
            names = [name for name in names if name.startswith(("config.", "function "))]
        return names[0] if names else "autocast" if self.autocast != now.autocast else None

    def has_other_code(self, now: "Identity") -> bool:
        return self.mixed_code or has_other_code(self.version, now.version)

    def made_as(self, now: "Identity") -> bool:
        """Whether `now` would have made the same keys."""
        return not (self.difference(now) or self.has_other_code(now))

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
