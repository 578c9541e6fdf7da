"""Calls the hooks of a replayed step, and finishes the step eagerly if one does what the graph cannot follow."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from cachekit.errors import CacheError
from cachekit.graphs.cuts import AtHooks, Cut, Tensors, around_the_cut, taken_apart
from cachekit.hf.module_calls import (
    Args,
    Forward,
    Hook,
    Kwargs,
    hooks_of,
    run_after,
    run_before,
    stop_taking_over_hooks,
    taken_over,
)
from cachekit.model.frozen import Frozen
from cachekit.model.identity import Watch
from cachekit.model.walk import Version

_WRITES, _ADDRESS = attrgetter("_version"), torch.Tensor.data_ptr


class Diverged(Exception):
    """The hooks at the last cut have run, and the rest of the graph cannot."""


class _Done(NamedTuple):
    """What the hooks at one cut did."""

    cut: Cut
    given: Tensors
    result: Any
    values: list[tuple[torch.Tensor, torch.Tensor]]  # each tensor that they may have written to, and a copy of it


class HookCalls:
    """Serves one step. Calling it with a cut and its tensors gives the tensors to go on with."""

    def __init__(self, watch: Watch, cuts: list[Cut]) -> None:
        self.watch, self.walk, self.version, self.cuts = watch, watch.walk, watch.latest, cuts
        self.done: list[_Done] = []
        self._tests = self.walk.guards(cuts, [cut.following for cut in cuts])
        self._shown: Tensors = []  # a hook may keep any of these, and edit it at a later cut
        self._writes: list[int] = []
        self._addresses: list[int] = []
        self._has_written = self.walk.writes_from_now()

    def __call__(self, cut: Cut, tensors: Tensors) -> Tensors:
        module, given = self.walk.module_at(cut.module), cut.given.filled(tensors)
        hooks = around_the_cut(hooks_of(module, cut.is_before))[1]
        inputs = tensors if cut.is_before else taken_apart(given[:2])[1]
        addresses = self._addresses + list(map(_ADDRESS, inputs))
        result = (run_before if cut.is_before else run_after)(hooks, module, *given)
        form, results = taken_apart(result)
        new = list({id(own): own for own in (*tensors, *results)}.values())
        # A graph would go on reading the old memory of a tensor whose `.data` has been assigned.
        has_moved = addresses != list(map(_ADDRESS, (*self._shown, *inputs)))
        moved = [own for own, old in zip(self._shown, addresses, strict=False) if has_moved and own.data_ptr() != old]
        self.done.append(_Done(cut, tensors, result, [(own, own.clone()) for own in (*self._edited(), *moved, *new)]))
        self._shown += (new := [own for own in new if not own.is_inference()])
        self._writes += map(_WRITES, new)
        self._addresses += map(_ADDRESS, new)
        if has_moved or form != cut.result:
            raise Diverged
        # After the last hook the whole model is read, so that nobody need read it again for this step.
        is_unchanged = len(self.done) == len(self.cuts) and self.watch.read() is self.version
        if not (is_unchanged or self._tests[len(self.done) - 1]() or self._has_same_graph()):
            raise Diverged
        return results

    def _edited(self) -> Tensors:
        """Since the last cut."""
        before, self._writes = self._writes, list(map(_WRITES, self._shown))
        if before == self._writes:
            return []
        return [own for own, old, new in zip(self._shown, before, self._writes, strict=True) if old != new]

    def _has_same_graph(self) -> bool:
        paths = {self.walk.modules[place].path for place in self._ahead()}
        return _for_a_graph(self.watch.read(), paths) == _for_a_graph(self.version, paths)

    def _ahead(self) -> set[int]:
        """The modules that have yet to finish in this step."""
        return set().union(*(cut.following for cut in self.cuts[len(self.done) - 1 :]))

    def finish(self, eager: Callable[[], torch.Tensor], frozen: Frozen) -> torch.Tensor:
        """Takes the step again with the model's own Python, which calls only the hooks that have not run."""
        if self._has_written(set(range(len(self.walk.modules))) - (ahead := self._ahead())):
            raise CacheError(
                "A hook has written to weights that this step had used, and done more that a replay cannot follow. "
                "Pass compile=False, so that steps are eager."
            )
        with taken_over(around=_CatchingUp(self.done, frozen, {id(self.walk.module_at(own)) for own in ahead})):
            return eager()


def _for_a_graph(version: Version, paths: set[str]) -> tuple[Any, ...]:
    cuts = [cut for cut in version.cuts if cut[0] in paths]
    return version.skeleton, cuts, version.numbers, version.objects, version.addresses, version.training


class _CatchingUp(AtHooks):
    """Up to the last cut that is `done`, a forward runs the model as it was `frozen`, and repeats what the hooks did.

    Modules that are `unfinished` at that cut run as they are now.
    """

    def __init__(self, done: list[_Done], frozen: Frozen, unfinished: set[int]) -> None:
        self.left, self.twins, self.unfinished = done[::-1], frozen.twins(), unfinished

    def __call__(self, module: Any, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
        old = self.twins.get(id(module), module)
        if id(module) not in self.unfinished and forward == module.forward:
            forward = old.forward
        args, kwargs = self.before(old, args, kwargs)
        output = forward(*args, **kwargs)
        if self.left:
            return self.after(old, args, kwargs, output)
        had_hooks = old._forward_hooks or old._forward_pre_hooks  # else torch looks for none after the forward
        return run_after(hooks_of(module, before=False), module, args, kwargs, output) if had_hooks else output

    def takes_kwargs(self, hooks: list[Hook]) -> bool:
        done = self.left[-1]
        return done.cut.given.filled(done.given)[1] is not None

    def cut(self, module: Any, is_before: bool, given: Any, going: Any) -> Any:
        done = self.left.pop()
        for tensor, value in done.values:
            if not tensor.equal(value):
                tensor.data.copy_(value)
        for ours, theirs in zip(taken_apart(given)[1], done.given, strict=True):
            if not ours.equal(theirs):
                ours.copy_(theirs)  # for the views that have been made of it
            ours.data = theirs  # for a hook that edits it later
        if not self.left:
            stop_taking_over_hooks()
        return done.result
