"""Finds out, by running a step and taking it back, what kind of graph a model allows."""

import random
import sys
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from cachekit.errors import CacheError
from cachekit.kernels.compiler import switched_off
from cachekit.kernels.verdicts import Verdict
from cachekit.model.watch import Watch
from cachekit.steps.call import StepCall

_KEPT = 256  # answers for each model
_answers: "weakref.WeakKeyDictionary[Any, dict[Any, bool]]" = weakref.WeakKeyDictionary()


def passes(trial: Callable[[StepCall], Any], call: StepCall, watch: Watch, facts: tuple[Any, ...]) -> bool:
    """Whether `trial` raises nothing. It runs once for a model's code and these `facts`, and changes nothing."""
    known, key = _answers.setdefault(call.model, {}), (trial, watch.latest.structure, watch.latest.objects, facts)
    if (answer := known.get(key)) is None:
        verdict = verdict_on(watch, trial.__name__, facts)
        if not (answer := verdict is not None and verdict.passed):
            undo = call.core.layers_undo_point()
            try:
                trial(call)
                if verdict is not None:
                    verdict.keep()
                answer = True
            except torch.OutOfMemoryError:
                raise
            except Exception:  # a model's code can fail in any way
                if call.fails_eagerly:
                    raise
            finally:
                undo()
        if len(known) >= _KEPT:
            known.clear()
        known[key] = answer
    return answer


def runs_direct(call: StepCall) -> None:
    call.checked(lambda: call.run(call.step, fixed=True))


def is_steady(call: StepCall) -> None:
    """For training mode: the step must draw no random number and leave the model as it is."""
    state = random.getstate()
    with _Steady({t.data_ptr() for t in (*call.model.parameters(), *call.model.buffers())}):
        call.eager()
    if random.getstate() != state:
        raise CacheError("it draws random numbers")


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


def verdict_on(watch: Watch, *facts: Any) -> Verdict | None:
    """For a check on the model's step. Its weights' values play no part, and all of its code does."""
    if watch.latest.foreign:  # what that does cannot be told from its name
        return None
    homes = [
        *(sys.modules.get(cls.__module__) for cls in watch.walk.classes),
        *(p.origin for p in watch.walk.functions),
    ]
    files = [Path(name) for name in sorted({getattr(home, "__file__", None) or "" for home in homes})]
    written = [file.stat().st_mtime_ns for file in files if file.is_file()]
    return Verdict(watch.model.device, watch.model.dtype, watch.latest.numbers, written, switched_off(), facts)
