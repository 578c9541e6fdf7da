"""Finds out, by running a step and taking it back, what kind of graph a model allows."""

import random
import sys
import threading
import weakref
from pathlib import Path
from typing import Any

import torch
from cachetools import LRUCache
from torch.utils._python_dispatch import TorchDispatchMode

from cachekit.errors import CacheError
from cachekit.graphs.call import StepCall
from cachekit.graphs.limits import padded_count, runs_other_code
from cachekit.graphs.traced import Step, step_for
from cachekit.kernels.compiler import switched_off
from cachekit.kernels.verdicts import Verdict

_KEPT = 256  # verdicts for each model
_verdicts: "weakref.WeakKeyDictionary[Any, LRUCache[Any, Verdict]]" = weakref.WeakKeyDictionary()
_lock = threading.RLock()


def steps_for(call: StepCall) -> list[Step]:
    """The forms in which a graph can take this call, the best first."""
    if call.version.training and not _is_steady(call):
        return []
    specs = tuple(layer.spec for layer in call.core.own_layers)
    direct, masked = (step_for(call.profile.convention, specs, reach) for reach in (call.reach, None))
    return [direct, masked] if _runs_direct(call, direct) else [masked]


def _runs_direct(call: StepCall, step: Step) -> bool:
    if runs_other_code(call.version) or call.version.compiled or call.stores_padding:
        return False
    verdict = shared_verdict(call, "direct", call.layouts, padded_count(call.new), call.tokens.ndim)
    if not (verdict.passed or verdict.skips()):
        expected = call.eager_logits()
        with verdict.guard(), call.taken_back():
            call.require_near(call.run(step, step, as_captured=True), expected)
            verdict.keep()
    return verdict.passed


def _is_steady(call: StepCall) -> bool:
    """For training mode: the step must draw no random number and leave the model as it is."""
    if runs_other_code(call.version):
        return False
    verdict = shared_verdict(call, "steady")
    if not (verdict.passed or verdict.skips()):
        weights, state = {t.data_ptr() for t in (*call.model.parameters(), *call.model.buffers())}, random.getstate()
        with verdict.guard(), call.taken_back():
            with _Steady(weights):
                call.eager()
            if random.getstate() != state:
                raise CacheError("it draws random numbers")
            verdict.keep()
    return verdict.passed


class _Steady(TorchDispatchMode):
    """Raises before the operator runs, so that a seed gives the same tokens as without the trial."""

    def __init__(self, weights: set[int]) -> None:
        super().__init__()
        self.weights = weights

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = dict(
            zip((argument.name for argument in operator._schema.arguments), args, strict=False), **kwargs or {}
        )
        may_drop = any(argument.name == "dropout_p" for argument in operator._schema.arguments)
        if torch.Tag.nondeterministic_seeded in operator.tags and (given.get("dropout_p") or not may_drop):
            raise CacheError("it draws random numbers")
        written = [given.get(a.name) for a in operator._schema.arguments if a.alias_info and a.alias_info.is_write]
        written += [given.get("running_mean")] if given.get("training") else []
        if any(isinstance(tensor, torch.Tensor) and tensor.data_ptr() in self.weights for tensor in written):
            raise CacheError("it changes the model")
        return operator(*args, **kwargs or {})


def shared_verdict(call: StepCall, *facts: Any, on_disk: bool = True) -> Verdict:
    """The one verdict that all states and calls have for these `facts`, while the model's code stays as it is."""
    key = call.version.structure, call.version.objects, call.facts, facts
    with _lock:
        known = _verdicts.setdefault(call.model, LRUCache(_KEPT))
        if key not in known:
            known[key] = new_verdict(call, *facts) if on_disk else Verdict(call.model.device)
        return known[key]


def new_verdict(call: StepCall, *facts: Any) -> Verdict:
    """For a check on the model's step. On disk, its weights' values play no part and all of its code does."""
    model, walk = call.model, call.profile.watch.walk
    if call.version.foreign:  # what that does cannot be told from its name
        return Verdict(model.device)
    homes = [sys.modules.get(cls.__module__) for cls in walk.classes] + [part.origin for part in walk.functions]
    files = [Path(name) for name in sorted({getattr(home, "__file__", None) or "" for home in homes})]
    written = [file.stat().st_mtime_ns for file in files if file.is_file()]
    return Verdict(model.device, model.dtype, call.facts, written, switched_off(), facts)
