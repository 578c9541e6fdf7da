"""Calls the hooks of a replayed step, and finishes the step eagerly if one does what the graph cannot follow."""

from collections.abc import Callable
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

Pairs = list[tuple[torch.Tensor, torch.Tensor]]


class Diverged(Exception):
    """The hooks at the last cut have run, and the rest of the graph cannot."""


class _Done(NamedTuple):
    """What the hooks at one cut did."""

    cut: Cut
    given: Tensors
    result: Any
    tensors: Tensors  # those that were given or returned. A hook may keep any, and edit it at a later cut
    values: Pairs  # each tensor that the forward may go on to read, and a copy
    moves: Pairs  # each whose `.data` was assigned, and what to


class HookCalls:
    """Serves one step, whose `cuts` an eager forward has met. Call it with each cut's tensors, for those that go on."""

    def __init__(self, watch: Watch, cuts: list[Cut]) -> None:
        self.watch, self.walk, self.version, self.cuts = watch, watch.walk, watch.latest, cuts
        self.done: list[_Done] = []
        self._tests = self.walk.guards(cuts, [cut.following for cut in cuts])
        self._has_written = self.walk.writes_from_now()

    @property
    def held(self) -> Tensors:
        """The tensors of earlier cuts in which an edit by the next hooks would matter to the forward."""
        return [own for place in self.cuts[len(self.done)].held for own in self.done[place].tensors]

    def __call__(self, tensors: Tensors) -> Tensors:
        cut, held = self.cuts[len(self.done)], self.held
        module, given = self.walk.module_at(cut.module), cut.given.filled(tensors)
        hooks = around_the_cut(hooks_of(module, cut.is_before))[1]
        inputs = held + (tensors if cut.is_before else taken_apart(given[:2])[1])
        memory = [own.data for own in inputs]
        result = (run_before if cut.is_before else run_after)(hooks, module, *given)
        form, results = taken_apart(result)
        # A graph would go on reading the old memory of a tensor whose `.data` has been assigned.
        moved = [(own, old, own.data) for own, old in zip(inputs, memory, strict=True) if not own.is_set_to(old)]
        for own, old, _ in moved:  # until the eager step has come this far
            own.data = old
        values, moves = _with_copies(held + tensors + results), [(own, new) for own, _, new in moved]
        self.done.append(_Done(cut, tensors, result, tensors + results, values, moves))
        if moved or form != cut.result:
            raise Diverged
        # After the last hook the whole model is read, so that nobody need read it again for this step.
        is_unchanged = len(self.done) == len(self.cuts) and self.watch.read() is self.version
        if not (is_unchanged or self._tests[len(self.done) - 1]() or self._has_same_graph()):
            raise Diverged
        return results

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
        # Catching up gives each tensor its old values in turn. Those that the forward has let go of need theirs back.
        self.done[-1].values[:0] = _with_copies([own for done in self.done for own in done.tensors])
        with taken_over(around=_CatchingUp(self.done, frozen, {id(self.walk.module_at(own)) for own in ahead})):
            return eager()


def _with_copies(tensors: Tensors) -> Pairs:
    """Only a copy shows a write through `.data` or NumPy."""
    return [(own, own.clone()) for own in {id(own): own for own in tensors}.values()]


def _for_a_graph(version: Version, paths: set[str]) -> tuple[Any, ...]:
    cuts = [cut for cut in version.cuts if cut[0] in paths]
    return version.skeleton, cuts, version.numbers, version.objects, version.addresses, version.training


class _CatchingUp(AtHooks):
    """Up to the last cut that is `done`, a forward runs the model as it was `frozen`, and repeats what the hooks did.

    Modules that are `unfinished` at that cut run as they are now.
    """

    def __init__(self, done: list[_Done], frozen: Frozen, unfinished: set[int]) -> None:
        self.left, self.twins, self.unfinished = done[::-1], frozen.twins(), unfinished
        self.stand_ins: Pairs = []  # each tensor of this forward, and the one that the hooks got for it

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
            self.stand_ins.append((ours, theirs))
        for tensor, data in done.moves:
            for own in (tensor, *(ours for ours, theirs in self.stand_ins if theirs is tensor)):
                own.data = data
        if not self.left:
            stop_taking_over_hooks()
        return done.result
